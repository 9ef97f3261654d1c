// Tries the usual type, then f16, and then f32, on a few rows of each sum. All the sums get the first that holds.
#include "models/merging.h"

#include <fmt/ranges.h>

#include "ir/fail.h"
#include "ir/format.h"
#include "ir/stowage.h"
#include "models/snapshot.h"
#include "runtime/func_state.h"
#include "runtime/update_merging.h"

namespace cotan::models {
namespace {

struct Sum {
  UpdatableWeight weight;
  LowRankUpdate update;
  StoredTensor stored;
};

/// How one matrix is stored.
struct Form {
  DType dtype = DType::F32;
  std::optional<BlockFormat> format;

  std::string name() const { return format ? to_string(*format) : to_string(dtype); }
  Tensor round(const Tensor& rows) const {
    return format ? dequantize(quantize(rows, *format), *format) : rows.cast(dtype);
  }
};
using Forms = std::function<Form(const Sum&)>;

Forms all_in(DType dtype) {
  return [dtype](const Sum& /*sum*/) { return Form{dtype}; };
}

Forms usual_forms(const MergeTarget& target) {
  return [&target](const Sum& sum) -> Form {
    if (sum.stored.format && target.holds_blocks) return {.format = sum.stored.format};
    return {target.floats.value_or(sum.stored.format ? DType::F16 : sum.stored.data.dtype())};
  };
}

std::string name_of(const Forms& forms, const std::vector<Sum>& sums) {
  std::set<std::string> names;
  for (const Sum& sum : sums) names.insert(forms(sum).name());
  return fmt::to_string(fmt::join(names, " and "));
}

MergeLoss loss_in(const Forms& forms, const std::vector<Sum>& sums, const ParamTensors& params) {
  MergeLoss loss;
  for (const Sum& sum : sums)
    loss.add(sum.weight, params, sum.update, [&](const Tensor& rows) { return forms(sum).round(rows); });
  return loss;
}

Forms choose_forms(const std::vector<Sum>& sums, const ParamTensors& params, const MergeTarget& target,
                   std::vector<std::string>& remarks) {
  Forms usual = usual_forms(target);
  const MergeLoss loss = loss_in(usual, sums, params);
  const auto is_wide = [&](const Sum& sum) { return !usual(sum).format && size_of(usual(sum).dtype) >= sizeof(float); };
  if (loss.is_small() || std::ranges::all_of(sums, is_wide)) return usual;
  const DType dtype = loss_in(all_in(DType::F16), sums, params).is_small() ? DType::F16 : DType::F32;
  remarks.push_back(fmt::format(
      "The {} matrices that the update changes are stored in {}, which holds it. In {} they would be off by "
      "{:.0f}% of the update.",
      sums.size(), dtype, name_of(usual, sums), 100 * loss.error()));
  return all_in(dtype);
}

void remark_on_asked(const std::vector<Sum>& sums, const ParamTensors& params, const SaveOptions& asked,
                     std::vector<std::string>& remarks) {
  const auto store = [&](const Tensor& rows) {
    if (asked.quantize.empty()) return rows.cast(*asked.dtype);
    const std::string mostly = asked.quantize == "q4_k_m" ? "q4_k" : asked.quantize;
    return quantize_gguf({.tensors = {{"rows", rows}}}, mostly).tensors[0].numbers();
  };
  MergeLoss loss;
  for (const Sum& sum : sums) loss.add(sum.weight, params, sum.update, store);
  if (loss.is_small() || (asked.quantize.empty() && asked.dtype == DType::F32)) return;
  remarks.push_back(fmt::format(
      "In {} the matrices keep about {:.0f}% of the update, with rounding errors of {:.0f}% of its size. Without a "
      "type or a quantization, cotan chooses one that holds it; an adapter beside the base model loses nothing.",
      asked.quantize.empty() ? to_string(*asked.dtype) : asked.quantize, 100 * std::clamp(loss.kept(), 0.0, 1.0),
      100 * loss.error()));
}

StoredTensor merged(const Sum& sum, const Form& form) {
  const auto make = [sum, form] {
    const Tensor numbers = updated_weight(sum.weight, sum.stored.data, sum.update, DType::F32, Session(Device::Cpu));
    Stowage::drop_if_mapped(sum.stored.data);
    return form.format ? quantize(numbers, *form.format) : checked_cast(numbers, form.dtype, sum.weight.name);
  };
  return {deferred(form.format ? sum.stored.data.type() : TensorType{sum.stored.shape(), form.dtype}, make),
          form.format};
}

}  // namespace

Parameters merged_parameters(const Func& model, const std::map<std::string, BlockFormat>& formats,
                             const MergeTarget& target, std::vector<std::string>& remarks) {
  const Graph graph = some_graph(model);
  const ParamTensors params = param_tensors(graph);
  Parameters result;
  for (const auto& [name, value] : params) {
    const bool is_blocks = formats.contains(name) && !is_float(value.dtype());
    result.tensors[name] = {value, is_blocks ? std::optional(formats.at(name)) : std::nullopt};
  }
  std::vector<Sum> sums;
  for (const UpdatableWeight& weight : updatable_weights(graph)) {
    if (const std::optional<LowRankUpdate> update = update_of(weight, params))
      sums.push_back({weight, *update, result.tensors.at(weight.name)});
    for (const char* factor : {kUpdateA, kUpdateB}) result.tensors.erase(weight.name + factor);
  }
  for (const auto& [name, tensor] : result.tensors)
    require(!name.ends_with(kUpdateA), "\"{}\" cannot be merged: an embedding shares that weight", name);
  if (sums.empty()) return result;

  const bool is_asked = target.asked.dtype || !target.asked.quantize.empty();
  if (is_asked) remark_on_asked(sums, params, target.asked, remarks);
  const Forms forms = is_asked ? all_in(DType::F32) : choose_forms(sums, params, target, remarks);
  for (const Sum& sum : sums) {
    result.tensors[sum.weight.name] = merged(sum, forms(sum));
    if (!is_asked) result.settled.insert(sum.weight.name);
  }
  return result;
}

std::map<std::string, Tensor> as_numbers(const Parameters& parameters, std::optional<DType> dtype) {
  std::map<std::string, Tensor> tensors;
  for (const auto& [name, tensor] : parameters.tensors) {
    const TensorType type{tensor.shape(), dtype.value_or(tensor.format ? DType::F16 : tensor.data.dtype())};
    const auto make = [name = name, tensor = tensor, type] {
      const Tensor source = Stowage::lease(tensor.data).to(Device::Cpu);
      return checked_cast(tensor.format ? dequantize(source, *tensor.format) : source, type.dtype, name);
    };
    tensors[name] = type == tensor.data.type() ? tensor.data : deferred(type, make);
  }
  return tensors;
}

std::map<std::string, Tensor> merged_tensors(const Func& model, std::vector<std::string>& remarks) {
  return as_numbers(merged_parameters(model, {}, {.holds_blocks = false}, remarks), {});
}

}  // namespace cotan::models
