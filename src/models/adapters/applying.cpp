// Matches an adapter's modules and tensors with a model's, and refuses what does not match.
#include "models/adapters/applying.h"

#include <cmath>

#include "formats/tensor_formats.h"
#include "ir/same_data.h"
#include "models/adapters/identity.h"
#include "models/encoders/design.h"
#include "models/model_files.h"

namespace cotan::models {
namespace {

using Update = LoraAdapter::Update;

constexpr std::string_view kOtherModel = "it is for another model";
constexpr const char* kHeadWeight = "lm_head.weight";

std::string module_of(const std::string& tensor) { return tensor.substr(0, tensor.rfind('.')); }

/// The key of the table that is also the base's head, or nothing.
std::optional<std::string> tied_table(const AdapterBase& base) {
  if (!base.design || base.tensors.contains(kHeadWeight) || base.site("lm_head")) return std::nullopt;
  return base.design->names.embedding + ".weight";
}

// Reading.

const Site& site_for(const std::string& module, const Update& update, const AdapterBase& base) {
  const Site* site = base.site(module);
  if (!site && key_of(module) + ".weight" == kHeadWeight && tied_table(base))
    fail(ErrorKind::Unsupported, "cotan lacks updates of a head that is tied to the embedding, such as \"{}\"", module);
  if (!site && !base.unnamed.empty()) {
    fail(ErrorKind::Unsupported,
         "it adapts \"{}\", and the file does not say which modules its weights are, as for \"{}\"", module,
         base.unnamed[0]);
  }
  expect(site, "{}: it adapts \"{}\", and \"{}\" has no such linear layer", kOtherModel, module, base.name);
  const Shape shape{update.b.shape()[0], update.a.shape()[1]}, own{site->rows, site->weight.shape[1]};
  expect(shape == own, "{}: its update of \"{}\" is {}, and that weight of \"{}\" is {}", kOtherModel, module, shape,
         base.name, own);
  return *site;
}

/// One update for a weight, from those of its modules. Their A lie under each other, and each B reads only its own.
Update joined(const std::vector<std::pair<const Site*, Update>>& parts) {
  const Shape& shape = parts[0].first->weight.shape;
  int64_t rank = 0, done = 0;
  for (const auto& [site, update] : parts) rank += update.a.shape()[0];
  const Update whole{Tensor::empty({rank, shape[1]}), Tensor::zeros({shape[0], rank})};
  for (const auto& [site, update] : parts) {
    const int64_t own = update.a.shape()[0];
    std::ranges::copy(update.a.data<float>(), &whole.a.mutable_data<float>()[done * shape[1]]);
    for (int64_t row = 0; row < site->rows; ++row) {
      std::ranges::copy(update.b.data<float>().subspan(row * own, own),
                        &whole.b.mutable_data<float>()[(site->first_row + row) * rank + done]);
    }
    done += own;
  }
  return whole;
}

Feeds update_params(const AdapterFile& adapter, const AdapterBase& base) {
  std::map<std::string, std::vector<std::pair<const Site*, Update>>> by_weight;
  std::set<const Site*> seen;
  for (const auto& [module, update] : adapter.updates) {
    const Site& site = site_for(module, update, base);
    expect(seen.insert(&site).second, "it has two updates for \"{}\"", site.module);
    by_weight[site.weight.name].emplace_back(&site,
                                             Update{scaled(update.a, adapter.alpha / update.a.shape()[0]), update.b});
  }
  Feeds params;
  for (auto& [weight, parts] : by_weight) {
    const auto is_renamed = [](const auto& part) { return part.first->is_renamed; };
    if (!std::ranges::all_of(parts, is_renamed)) std::erase_if(parts, is_renamed);  // they repeat the older one
    Update update = joined(parts);
    params.push_back({weight + kUpdateA, std::move(update.a).frozen()});
    params.push_back({weight + kUpdateB, std::move(update.b).frozen()});
  }
  return params;
}

/// In PEFT a copied module parts from the one that it was tied to. So the two must have stayed equal.
void drop_tied_head(std::map<std::string, Tensor>& trained, const AdapterFile& adapter, const AdapterBase& base) {
  const std::optional<std::string> table = tied_table(base);
  if (!table) return;
  const auto is_table = [&](const std::string& module) { return key_of(module) == module_of(*table); };
  const bool has_head = trained.contains(kHeadWeight), has_table = trained.contains(*table);
  const bool stays_tied = has_head ? has_table && same_data(trained.at(kHeadWeight), trained.at(*table))
                                   : !has_table || std::ranges::none_of(adapter.copied_modules, is_table);
  if (!stays_tied) {
    fail(ErrorKind::Unsupported,
         "its modules_to_save part \"{}\" from \"{}\", which \"{}\" has tied; have PEFT merge it into the model",
         kHeadWeight, *table, base.name);
  }
  trained.erase(kHeadWeight);
}

void add_trained_params(const AdapterFile& adapter, const AdapterBase& base, Feeds& params) {
  std::map<std::string, Tensor> trained;
  for (const auto& [name, tensor] : adapter.trained) trained[key_of(name)] = tensor;
  drop_tied_head(trained, adapter, base);
  for (const auto& [key, tensor] : trained) {
    expect(base.tensors.contains(key), "{}: it replaces \"{}\", and \"{}\" has no such tensor", kOtherModel, key,
           base.name);
    const std::string& name = base.tensors.at(key);
    const Tensor& own = base.params.at(name);
    // Only the model knows the shape of a quantized table, and checks it when it is built.
    expect(!is_float(own.dtype()) || tensor.shape() == own.shape(), "{}: its \"{}\" is {}, and that of \"{}\" is {}",
           kOtherModel, key, tensor.shape(), base.name, own.shape());
    const bool is_exact = is_float(own.dtype()) && same_data(tensor.cast(own.dtype()).cast(tensor.dtype()), tensor);
    params.push_back({name, tensor.cast(is_exact || base.is_imported() ? own.dtype() : DType::F32).frozen()});
  }
}

// Writing.

bool is_in_head(const std::string& name) {
  return name.starts_with("classifier.") || name.starts_with("pre_classifier.");
}

void add_updates(const LoraAdapter& adapter, const AdapterBase& base, AdapterFile& file) {
  std::multimap<std::string, const Site*> by_weight;
  for (const auto& [key, site] : base.sites) by_weight.emplace(site.weight.name, &site);
  for (const auto& [weight, update] : adapter.updates) {
    require(by_weight.contains(weight), "\"{}\" has no linear layer with the weight \"{}\" that an adapter could name",
            base.name, weight);
    const Shape& shape = by_weight.find(weight)->second->weight.shape;
    require(update.a && update.b && update.a.shape().rank() == 2 && update.a.shape()[0] > 0 &&
                update.a.shape()[1] == shape[1] && update.b.shape() == Shape{shape[0], update.a.shape()[0]},
            "the update of \"{}\" must be A [rank, {}] and B [{}, rank]", weight, shape[1], shape[0]);
    const Tensor a = scaled(update.a, 1), b = scaled(update.b, 1);
    for (auto [entry, end] = by_weight.equal_range(weight); entry != end; ++entry) {
      const Site& site = *entry->second;
      file.updates[site.module] = {a, b.rows(site.first_row, site.first_row + site.rows)};
    }
  }
}

/// PEFT copies a classifier's head whole, and adapts nothing in it.
void add_head(const AdapterBase& base, AdapterFile& file) {
  for (const auto& [key, param] : base.tensors) {
    if (is_in_head(key) && param.find('#') == std::string::npos) file.trained.try_emplace(key, base.params.at(param));
  }
  std::erase_if(file.updates, [&](const auto& entry) {
    const auto& [module, update] = entry;
    if (!is_in_head(module + ".") || !file.trained.contains(module + ".weight")) return false;
    Tensor& weight = file.trained.at(module + ".weight");
    weight = updated_weight(base.site(module)->weight, weight,
                            {scaled(update.a, file.alpha / update.a.shape()[0]), update.b}, DType::F32,
                            Session(Device::Cpu));
    return true;
  });
}

/// PEFT also loads the tensors of modules that it does not copy, so an adapted or a tied one can stay as it is.
void choose_copied_modules(const AdapterBase& base, AdapterFile& file) {
  std::set<std::string> modules;
  for (const auto& [name, tensor] : file.trained) {
    const bool is_layers = name.ends_with(".weight") || name.ends_with(".bias");
    if (is_layers && !file.updates.contains(module_of(name)) && key_of(name) != tied_table(base))
      modules.insert(module_of(name));
  }
  for (const std::string& module : modules) {
    const auto own = [&](const char* part) { return base.tensors.find(key_of(module + part)); };
    if (own(".weight") == base.tensors.end() || !is_float(base.params.at(own(".weight")->second).dtype())) continue;
    for (const char* part : {".weight", ".bias"})
      if (own(part) != base.tensors.end()) file.trained.try_emplace(module + part, base.params.at(own(part)->second));
    file.copied_modules.insert(is_in_head(module + ".") ? module.substr(0, module.find('.')) : module);
  }
}

}  // namespace

void require_peft_terms(const AdapterBase& base) {
  if (!base.design || !base.design->has_scaled_queries) return;
  fail(ErrorKind::Unsupported,
       "\"{}\" has its scale of attention folded into its queries, so it takes only GGUF adapters", base.name);
}

Feeds adapter_params(AdapterFile adapter, const AdapterBase& base, std::span<const std::string> ignored_settings) {
  const std::string origin = adapter.origin;
  try {
    if (adapter.architecture.empty()) {
      require_peft_terms(base);
    } else {
      adapter = in_terms_of(base, std::move(adapter));
    }
    Feeds params = update_params(adapter, base);
    add_trained_params(adapter, base, params);
    if (std::ranges::count(ignored_settings, kBaseSetting) == 0) require_same_base(base, adapter);
    return params;
  } catch (const Error& error) {
    blame(origin, error);
  }
}

std::optional<Classifier> classifier_for(const AdapterFile& adapter, const Func& encoder,
                                         const std::filesystem::path& folder) {
  const auto scores = adapter.trained.find(design_encoder(read_config(folder)).head.classifier + ".weight");
  if (scores == adapter.trained.end() || adapter.task == "TOKEN_CLS") return std::nullopt;
  const Shape& shape = scores->second.shape();
  expect(shape.rank() == 2 && shape.element_count() > 0 && shape[1] >= design_encoder(read_config(folder)).width,
         "{}: {}: its \"{}\" is {}", adapter.origin, kOtherModel, scores->first, shape);
  Classifier classifier = as_classifier(encoder, folder, shape[0]);
  for (const std::string& param : classifier.new_params) {
    const auto is_it = [&](const auto& entry) { return key_of(entry.first) == key_of(param); };
    expect(std::ranges::any_of(adapter.trained, is_it), "{}: its head reads \"{}\", which neither it nor {} has",
           adapter.origin, param, folder.string());
  }
  return classifier;
}

AdapterFile adapter_file(const LoraAdapter& adapter, const AdapterBase& base, const std::string& task) {
  require(adapter.alpha > 0 && std::isfinite(static_cast<float>(adapter.alpha)),
          "an adapter's alpha must be above 0 and finite, not {}", adapter.alpha);
  AdapterFile file;
  file.alpha = adapter.alpha;
  file.task = task;
  add_updates(adapter, base, file);
  for (const auto& [name, tensor] : adapter.trained) {
    require(base.tensors.contains(key_of(name)) && base.params.contains(name) && tensor && is_float(tensor.dtype()),
            "\"{}\" has no parameter \"{}\" that an adapter could replace with those numbers", base.name, name);
    file.trained[base.published_name(name)] = tensor;
  }
  const bool trains_head = std::ranges::any_of(file.trained, [](const auto& entry) { return is_in_head(entry.first); });
  if (trains_head || task.ends_with("_CLS")) add_head(base, file);
  require(!file.updates.empty(), "the adapter has no low-rank updates");
  choose_copied_modules(base, file);
  for (const auto& [name, tensor] : std::map(file.trained)) file.trained.emplace(base.newer_name(name), tensor);
  for (const std::string& module : std::set(file.copied_modules)) file.copied_modules.insert(base.newer_name(module));
  file.base_samples = sample_base(base, file);
  return file;
}

}  // namespace cotan::models
