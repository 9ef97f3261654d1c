// llama.cpp's adapters: TENSOR.lora_a [rank, in] and TENSOR.lora_b [out, rank] for a tensor of the model's GGUF file.
// What that file does to the tensor's rows, the adapter does to those of B.
#include <cmath>
#include <utility>

#include "formats/gguf/format.h"
#include "models/adapters/adapter_file.h"
#include "models/gguf/design.h"

namespace cotan::models {
namespace {

constexpr const char *kTypeKey = "adapter.type", *kAlphaKey = "adapter.lora.alpha";
constexpr std::string_view kFactorA = ".lora_a", kFactorB = ".lora_b", kWeight = ".weight";

/// The base's linear layers, by their tensors in a GGUF file.
std::map<std::string, std::pair<const Site*, TensorPlace>> sites_by_tensor(const AdapterBase& base) {
  std::map<std::string, std::pair<const Site*, TensorPlace>> sites;
  for (const TensorPlace& place : places_of(*base.design, architecture_of_family(base.design->family))) {
    if (!place.parameter.ends_with(kWeight)) continue;
    const Site* site = base.site(place.parameter.substr(0, place.parameter.size() - kWeight.size()));
    if (site) sites[place.name] = {site, place};
  }
  return sites;
}

/// From the other order.
Tensor with_rows_as(RowOrder order, const Tensor& b, const TensorPlace& place, const DecoderDesign& design) {
  const int64_t rows = b.shape()[0];
  Tensor result = b.clone();
  if (place.permuted_heads > 0) {
    expect(rows % design.head_size == 0 && design.head_size % 2 == 0, "the {} rows of \"{}\" are not heads of {}", rows,
           place.name, design.head_size);
    with_row_order(b, rows / design.head_size, order, result);
  }
  const double factor = query_factor(design, architecture_of_family(design.family), place.layer);
  for (float& number : result.mutable_data<float>().first(std::min(place.query_rows, rows) * b.shape()[1]))
    number = static_cast<float>(order == RowOrder::Neighbours ? number * factor : number / factor);
  return result;
}

}  // namespace

AdapterFile read_gguf_adapter(const GgufFile& file) {
  const GgufMetadata& metadata = file.metadata;
  expect(gguf::is_adapter(metadata), "it is no adapter: its \"general.type\" is not \"adapter\"");
  if (metadata.text(kTypeKey) != "lora")
    fail(ErrorKind::Unsupported, "its {} is \"{}\", and cotan has only lora", kTypeKey, metadata.text(kTypeKey));
  if (const char* key = "adapter.alora.invocation_tokens"; metadata.find(key))
    fail(ErrorKind::Unsupported, "cotan lacks adapters that start at certain tokens, as \"{}\" says this does", key);

  AdapterFile adapter;
  adapter.architecture = metadata.text(gguf::kArchitectureKey);
  expect(!adapter.architecture.empty(), "its \"{}\" is empty", gguf::kArchitectureKey);
  if (metadata.find(kBaseSamplesKey)) adapter.base_samples = metadata.text(kBaseSamplesKey);
  for (const GgufTensor& tensor : file.tensors) {
    const bool is_a = tensor.name.ends_with(kFactorA);
    if (!is_a && !tensor.name.ends_with(kFactorB))
      fail(ErrorKind::Unsupported, "its tensor \"{}\" is no factor of a low-rank update", tensor.name);
    adapter.add_factor(tensor.name.substr(0, tensor.name.size() - kFactorA.size()),
                       is_a ? &LoraAdapter::Update::a : &LoraAdapter::Update::b, tensor.numbers().clone());
  }
  adapter.check_pairs();

  adapter.alpha = metadata.find(kAlphaKey) ? metadata.real(kAlphaKey) : 0;
  expect(std::isfinite(static_cast<float>(adapter.alpha)), "its \"{}\" is not finite", kAlphaKey);
  if (adapter.alpha != 0) return adapter;
  adapter.alpha = 1;  // llama.cpp does not scale the updates of such a file
  for (auto& [tensor, update] : adapter.updates) update.a = scaled(update.a, static_cast<double>(update.a.shape()[0]));
  return adapter;
}

void require_gguf_architecture(const AdapterBase& base) {
  if (base.design) return;
  fail(ErrorKind::Unsupported,
       "a GGUF adapter is for a decoder whose family cotan can tell, and \"{}\" is none; use a folder in PEFT's layout",
       base.name);
}

AdapterFile in_terms_of(const AdapterBase& base, AdapterFile adapter) {
  require_gguf_architecture(base);
  const std::string_view own = architecture_of_family(base.design->family).name;
  expect(adapter.architecture == own, "it is for another model: its architecture is \"{}\", and this one's is \"{}\"",
         adapter.architecture, own);
  const auto sites = sites_by_tensor(base);
  for (const auto& [tensor, update] : std::exchange(adapter.updates, {})) {
    expect(sites.contains(tensor),
           "it is for another model, or adapts what cotan does not: \"{}\" is no linear layer's own weight in \"{}\"",
           tensor, base.name);
    const auto& [site, place] = sites.at(tensor);
    const bool fits = update.b.shape()[0] == site->rows;  // or else that is reported, as for any adapter
    adapter.updates[site->module] = {update.a,
                                     fits ? with_rows_as(RowOrder::Halves, update.b, place, *base.design) : update.b};
  }
  return adapter;
}

GgufFile to_gguf_adapter(const AdapterFile& adapter, const AdapterBase& base) {
  require_gguf_architecture(base);
  if (!adapter.trained.empty()) {
    fail(ErrorKind::Unsupported,
         "a GGUF adapter holds only low-rank updates, and \"{}\" was trained in full; name a folder, for PEFT's layout",
         adapter.trained.begin()->first);
  }
  GgufFile file{.metadata = {{gguf::kArchitectureKey, std::string(architecture_of_family(base.design->family).name)},
                             {"general.type", "adapter"},
                             {kTypeKey, "lora"},
                             {kAlphaKey, static_cast<float>(adapter.alpha)},
                             {kBaseSamplesKey, adapter.base_samples}}};
  std::set<std::string> left;
  for (const auto& [module, update] : adapter.updates) left.insert(module);
  for (const auto& [tensor, found] : sites_by_tensor(base)) {
    const auto& [site, place] = found;
    if (left.erase(site->module) == 0) continue;
    const auto& [a, b] = adapter.updates.at(site->module);
    file.tensors.push_back({tensor + std::string(kFactorA), a});
    file.tensors.push_back(
        {tensor + std::string(kFactorB), with_rows_as(RowOrder::Neighbours, b, place, *base.design)});
  }
  if (!left.empty()) fail(ErrorKind::Unsupported, "a GGUF model has no tensor for the module \"{}\"", *left.begin());
  return file;
}

}  // namespace cotan::models
