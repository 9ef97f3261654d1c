// Lays a decoder's parameters out as a GGUF file has them.
#include "models/gguf/saving.h"

#include "formats/gguf/format.h"
#include "ir/stowage.h"
#include "models/gguf/design.h"

namespace cotan::models {
namespace {

constexpr uint32_t kQuantizationVersion = 2;

/// What `general.file_type` calls a model whose matrices are so.
uint32_t file_type_of(DType dtype) {
  constexpr uint32_t kF32 = 0, kF16 = 1, kBF16 = 32;
  if (dtype == DType::F32) return kF32;
  return dtype == DType::F16 ? kF16 : kBF16;
}

Tensor laid_out(Tensor data, const TensorPlace& place, double factor) {
  if (place.is_transposed) data = transposed(data);
  if (place.permuted_heads > 0) data = with_row_order(data, place.permuted_heads, RowOrder::Neighbours);
  if (!place.has_one_added && factor == 1) return data;

  data = Stowage::lease(data).cast(DType::F32).clone();
  if (place.has_one_added)
    for (float& scale : data.mutable_data<float>()) scale += 1;
  const int64_t scaled = data.element_count() / data.shape()[0] * place.query_rows;
  for (float& weight : data.mutable_data<float>().first(scaled)) weight = static_cast<float>(weight * factor);
  return data;
}

/// Floats get `dtype`, and blocks stay blocks.
GgufTensor stored_at(const TensorPlace& place, const StoredTensor& parameter, DType dtype, double factor) {
  const TensorType type = parameter.format ? parameter.data.type() : TensorType{place.shape, dtype};
  const bool is_rearranged = place.is_transposed || place.permuted_heads > 0 || place.has_one_added || factor != 1;
  if (!is_rearranged && type == parameter.data.type()) return {place.name, parameter.data, parameter.format};
  const auto make = [place, source = parameter.data, type, factor] {
    Tensor result = checked_cast(laid_out(source, place, factor), type.dtype, place.parameter);
    Stowage::drop_if_mapped(source);
    return result;
  };
  return {place.name, deferred(type, make), parameter.format};
}

void remark_on_design(const DecoderDesign& design, const Architecture& architecture,
                      std::vector<std::string>& remarks) {
  if (scales_queries(design, architecture))
    remarks.emplace_back(
        "GGUF has no key for this model's scale of attention, so that is folded into the queries' weights.");
  int64_t window = design.context;
  for (const std::optional<int64_t>& own : design.windows) window = std::min(window, own.value_or(window));
  if (architecture.period == 0 && window < design.context) {
    remarks.push_back(fmt::format(
        "The file has the sliding window, but llama.cpp ignores that for {}, so past {} tokens its results differ.",
        architecture.name, window));
  }
}

}  // namespace

GgufFile gguf_of(const Snapshot& model, const SaveOptions& options, std::vector<std::string>& remarks) {
  const DecoderDesign& design = model.design;
  const Architecture& architecture = architecture_of_family(design.family);
  const std::vector<TensorPlace> places = places_of(design, architecture);
  const DType matrix_type = options.dtype.value_or(DType::F16);
  // Blocks are made from the stored numbers, and not from those rounded to f16.
  const auto tensor_at = [&](const TensorPlace& place, bool is_to_be_quantized) {
    const StoredTensor& parameter = model.parameter(place.parameter);
    const double factor = place.query_rows > 0 ? query_factor(design, architecture, place.layer) : 1;
    const DType exact_type = factor == 1 && size_of(parameter.data.dtype()) == 2 ? parameter.data.dtype() : DType::F32;
    const DType usual_type = model.settled.contains(place.parameter) ? parameter.data.dtype() : matrix_type;
    return stored_at(place, parameter, place.stays_f32 ? DType::F32 : (is_to_be_quantized ? exact_type : usual_type),
                     factor);
  };

  GgufFile file{.metadata = {{gguf::kArchitectureKey, std::string(architecture.name)}, {"general.type", "model"}}};
  for (const TensorPlace& place : places) file.tensors.push_back(tensor_at(place, !options.quantize.empty()));
  write_design(file, design, architecture);
  remark_on_design(design, architecture, remarks);
  if (std::ranges::none_of(file.tensors, [](const GgufTensor& tensor) { return tensor.format.has_value(); }))
    file.metadata.set("general.file_type", file_type_of(matrix_type));
  file.metadata.set("general.quantization_version", kQuantizationVersion);
  if (options.quantize.empty()) return file;

  file = quantize_gguf(std::move(file), options.quantize);
  for (size_t i = 0; i < places.size(); ++i)
    if (!file.tensors[i].format) file.tensors[i] = tensor_at(places[i], false);
  return file;
}

}  // namespace cotan::models
