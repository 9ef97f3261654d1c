// Hands a model's tensors to its layers, and builds those layers.
#include "models/weights.h"

#include <fnmatch.h>

#include "cotan/nn.h"
#include "formats/file_tensors.h"
#include "formats/tensor_formats.h"
#include "ir/same_data.h"
#include "ir/stowage.h"
#include "ops/block_formats.h"
#include "ops/weight_updates.h"
#include "platform/system.h"

namespace cotan::models {
namespace {

/// Every run reads the norms and the biases. In a mapping, each would keep up to 2 MB of its neighbours in memory.
Tensor unmapped_if_small(const Tensor& tensor) {
  if (tensor.byte_count() >= Stowage::kLeastBytes) return tensor;
  const Bytes bytes{static_cast<const std::byte*>(tensor.raw()), tensor.byte_count()};
  if (!is_mapped(bytes)) return tensor;
  Tensor copy = tensor.clone().frozen();
  release_mapped_pages(bytes.data(), bytes.size());
  return copy;
}

/// Of the weight as `param` has declared it.
std::optional<BlockFormat> format_of(const Weight& weight, const Value& param) {
  return is_float(param.dtype()) ? std::nullopt : weight.stored->format;
}

}  // namespace

Shape StoredTensor::shape() const {
  if (!format) return data.shape();
  const BlockLayout& layout = layout_of(*format);
  return data.shape().with(-1, data.shape()[-1] / layout.bytes * layout.weights);
}

Value Weight::param(Graph& graph) const {
  if (size_of(stored->data.dtype()) < sizeof(float) && is_given_in_f32(graph, name))
    return graph.param(name, stored->shape(), DType::F32, {.aliases = stored->aliases});
  if (!stored->format) return graph.param(name, stored->data, {.aliases = stored->aliases});
  return graph.param(name, stored->data,
                     {.trainable = false, .aliases = stored->aliases, .note = to_string(*stored->format) + " weights"});
}

Value Weight::numbers(Graph& graph) const {
  if (!stored) return {};
  const Value declared = param(graph);
  const std::optional<BlockFormat> format = format_of(*this, declared);
  return format ? dequantize(declared, *format) : cast(declared, DType::F32);
}

Value Linear::operator()(const Value& x) const {
  Graph& graph = x.graph();
  const NameScope scope(graph, name);
  const Value declared = weight.param(graph);
  Value product;
  if (const std::optional<BlockFormat> format = format_of(weight, declared); format && !is_transposed) {
    product = quantized_matmul(x, declared, *format);
  } else {
    const Value matrix = is_transposed ? weight.numbers(graph) : transpose(weight.numbers(graph));
    const Shape shape{matrix.shape()[1], matrix.shape()[0]};
    product = matmul(x, matrix);
    if (!is_tied && !format) product = with_given_update(product, x, {weight.name, shape, FloatCoding{is_transposed}});
  }
  return bias ? product + bias.numbers(graph) : product;
}

Value Embedding::operator()(const Value& indices) const {
  Graph& graph = indices.graph();
  const NameScope scope(graph, name);
  const Value declared = table.param(graph);
  const std::optional<BlockFormat> format = format_of(table, declared);
  return format ? quantized_gather(declared, indices, *format) : gather(table.numbers(graph), indices);
}

Value Norm::operator()(const Value& x) const {
  if (!weight) return x;
  Graph& graph = x.graph();
  const NameScope scope(graph, name);
  const Value scale = design.adds_one ? weight.numbers(graph) + 1 : weight.numbers(graph);
  if (design.kind == NormDesign::Kind::Rms) return rms_norm(x, scale, {.eps = design.eps});
  return layer_norm(x, scale, bias.numbers(graph), {.eps = design.eps});
}

Weights::Weights(std::map<std::string, StoredTensor> tensors, std::string origin) : origin_(std::move(origin)) {
  for (auto& [name, tensor] : tensors) {
    tensor.data = unmapped_if_small(tensor.data);
    entries_[name].stored = std::make_shared<StoredTensor>(std::move(tensor));
  }
}

const StoredTensor* Weights::find(const std::string& name) const {
  const auto found = entries_.find(name);
  return found == entries_.end() ? nullptr : found->second.stored.get();
}

std::vector<std::string> Weights::names() const {
  std::vector<std::string> all;
  for (const auto& [name, entry] : entries_) all.push_back(name);
  return all;
}

std::string Weights::prefix_of(const std::string& name, std::span<const std::string> prefixes) const {
  const auto found = std::ranges::find_if(prefixes, [&](const std::string& prefix) { return has(prefix + name); });
  return found == prefixes.end() ? prefixes.front() : *found;
}

Weight Weights::take_sized(const std::string& name, const Ints& sizes) {
  const auto found = entries_.find(name);
  expect(found != entries_.end(), "{}: the configuration needs the tensor \"{}\", {}, which is not among the weights",
         origin_, name, sizes);
  const StoredTensor& stored = *found->second.stored;
  expect(stored.format || is_float(stored.data.dtype()), "{}: the tensor \"{}\" must hold floats, but is {}", origin_,
         name, stored.data.type());
  expect(stored.shape().to_vector() == sizes, "{}: by the configuration the tensor \"{}\" is {}, but it is {}", origin_,
         name, sizes, stored.shape());
  found->second.is_taken = true;
  return {name, found->second.stored};
}

Weight Weights::take(const std::string& name, const Shape& shape) { return take_sized(name, shape.to_vector()); }

Linear Weights::linear(const std::string& name, const LinearShape& shape) {
  const Ints sizes = shape.is_transposed ? Ints{shape.inputs, shape.outputs} : Ints{shape.outputs, shape.inputs};
  return {.name = name,
          .weight = take_sized(name + ".weight", sizes),
          .bias = shape.has_bias ? take_sized(name + ".bias", {shape.outputs}) : Weight{},
          .is_transposed = shape.is_transposed};
}

Embedding Weights::embedding(const std::string& name, int64_t rows, int64_t width) {
  return {name, take_sized(name + ".weight", {rows, width})};
}

Norm Weights::norm(const std::string& name, int64_t width, const NormDesign& design) {
  const bool is_old = has(name + ".gamma"), has_bias = design.kind == NormDesign::Kind::Layer;
  return {.name = name,
          .weight = take_sized(name + (is_old ? ".gamma" : ".weight"), {width}),
          .bias = has_bias ? take_sized(name + (is_old ? ".beta" : ".bias"), {width}) : Weight{},
          .design = design};
}

Linear Weights::tied_linear(const std::string& name, const Embedding& embedding) {
  const std::string own_name = name + ".weight";
  const StoredTensor *own = find(own_name), &table = *embedding.table.stored;
  if (own && own != &table) {
    const bool is_copy = own->format == table.format && same_data(own->data, table.data);
    Stowage::drop_if_mapped(own->data);
    if (!is_copy) return {name, take(own_name, table.shape())};
    entries_.erase(own_name);
  }
  return {.name = name, .weight = embedding.table, .is_tied = true};
}

void Weights::finish(const std::vector<std::string>& leftovers) {
  std::vector<std::string> unused;
  for (const auto& [name, entry] : entries_) {
    const auto fits = [text = name.c_str()](const std::string& pattern) {
      return fnmatch(pattern.c_str(), text, 0) == 0;
    };
    if (!entry.is_taken && std::ranges::none_of(leftovers, fits)) unused.push_back(name);
  }
  if (!unused.empty()) {
    fail(ErrorKind::BadFile, "{}: the configuration has no place for the tensor \"{}\"{}", origin_, unused[0],
         unused.size() > 1 ? fmt::format(", nor for {} more", unused.size() - 1) : "");
  }
  if (!files_to_copy_.empty()) copy_from_files();
}

void Weights::copy_from_files() {
  for (const auto& [name, entry] : entries_) {
    if (!entry.is_taken) continue;
    const Tensor source = Stowage::lease(entry.stored->data);
    const Bytes bytes = bytes_of(source);
    const auto holds = [&](const WatchedFile& file) {
      const Bytes all = file.contents().bytes;
      return std::less_equal{}(all.data(), bytes.data()) && std::less{}(bytes.data(), all.data() + all.size());
    };
    const auto file = std::ranges::find_if(files_to_copy_, holds);
    if (file == files_to_copy_.end()) continue;  // it was copied to align it
    entry.stored->data = file_tensor({bytes}, source.type());
    // Reading a page also maps its neighbours, which may be those of tensors that are done.
    if (const Bytes all = file->contents().bytes; is_mapped(all)) release_mapped_pages(all.data(), all.size());
  }
  for (const WatchedFile& file : files_to_copy_) file.check();
  files_to_copy_.clear();
}

}  // namespace cotan::models
