// The modules that sentence-transformers puts behind an encoder, to give one vector for each text.
#include <cmath>

#include "ir/fail.h"
#include "models/encoders/network.h"

namespace cotan::models {
namespace {

namespace fs = std::filesystem;

constexpr ReduceOptions kKeep{.keep_dims = true};

// Each pools x [B, S, width] by weights [B, S, 1], which are 0 for padding and otherwise 1.

Value total_of(const Value& weights) { return maximum(sum(weights, {1}), 1e-9); }
Value counted(const Value& weights) { return weights * (weights.graph().iota(weights.shape(), 1, DType::F32) + 1); }

Value pool_first(const Value& x, const Value& /*weights*/) { return first_token(x); }
Value pool_largest(const Value& x, const Value& weights) { return reduce_max(where(weights > 0, x, -1e9), {1}); }
Value pool_mean(const Value& x, const Value& weights) { return sum(x * weights, {1}) / total_of(weights); }
Value pool_by_root(const Value& x, const Value& weights) { return sum(x * weights, {1}) / sqrt(total_of(weights)); }
Value pool_by_place(const Value& x, const Value& weights) { return pool_mean(x, counted(weights)); }
Value pool_last(const Value& x, const Value& weights) {
  const Value places = counted(weights);
  return sum(x * where(equal(places, reduce_max(places, {1}, kKeep)), weights, 0), {1});
}

using Pool = Value (*)(const Value&, const Value&);

/// Several are joined in this order. Older files have a flag for each, and newer ones name them.
constexpr struct {
  std::string_view name, flag;
  Pool pool;
} kPools[] = {
    {"cls", "pooling_mode_cls_token", pool_first},
    {"max", "pooling_mode_max_tokens", pool_largest},
    {"mean", "pooling_mode_mean_tokens", pool_mean},
    {"mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens", pool_by_root},
    {"weightedmean", "pooling_mode_weightedmean_tokens", pool_by_place},
    {"lasttoken", "pooling_mode_lasttoken", pool_last},
};

std::vector<Pool> read_pools(const Settings& config) {
  std::vector<Pool> flagged, named;
  for (const auto& each : kPools) {
    if (config.flag(each.flag, each.pool == pool_mean)) flagged.push_back(each.pool);
  }
  for (const std::string& name : config.texts("pooling_mode")) {
    const auto* found = std::ranges::find_if(kPools, [&](const auto& each) { return each.name == name; });
    if (found == std::end(kPools)) config.refuse("pooling_mode");
    named.push_back(found->pool);
  }
  if (flagged.empty() && named.empty()) config.fail("pooling_mode", "is missing, and no mode is turned on");
  config.ignore({"embedding_dimension", "word_embedding_dimension", "include_prompt"});  // nothing here adds a prompt
  return named.empty() ? flagged : named;
}

using Step = std::function<Value(const Value&)>;

Step take_dense(const fs::path& folder, const Settings& config, int64_t& width, const ModelOptions& options) {
  static constexpr std::string_view kNames[] = {"torch.nn.modules.linear.Identity", "torch.nn.modules.activation.Tanh",
                                                "torch.nn.modules.activation.ReLU", "torch.nn.modules.activation.GELU"};
  static constexpr std::optional<Activation> kKinds[] = {{}, Activation::Tanh, Activation::Relu, Activation::Gelu};
  const auto kind = kKinds[config.choice("activation_function", kNames, std::string(kNames[1]))];
  if (config.size("in_features") != width) config.fail("in_features", fmt::format("must be {}", width));
  for (const char* key : {"module_input_name", "module_output_name"}) config.only(key, R"("sentence_embedding")");

  Weights weights = Weights::open(folder, {.map_files = options.map_files});
  Linear layer = weights.linear("linear", {width, config.size("out_features"), config.flag("bias", true)});
  weights.finish({});
  for (std::string* name : {&layer.name, &layer.weight.name, &layer.bias.name}) {
    name->insert(0, folder.filename().string() + ".");
  }
  width = config.size("out_features");
  return [layer, kind](const Value& x) { return kind ? activation(*kind, layer(x)) : layer(x); };
}

Value to_unit_length(const Value& x) { return x / maximum(sqrt(sum(x * x, {1}, kKeep)), 1e-12); }

/// "Pooling" for "sentence_transformers.models.Pooling", wherever in that package it lives.
std::string kind_of(const Settings& module) {
  const std::string type = module.text("type");
  return type.starts_with("sentence_transformers.") ? type.substr(type.rfind('.') + 1) : type;
}

fs::path folder_of(const fs::path& model, const Settings& module) {
  const std::string name = module.text("path");
  if (name.find_first_of(std::string_view("/\\\0", 3)) != std::string::npos || name == "..") {
    module.fail("path", "must name a folder in the model's");
  }
  return model / name;
}

}  // namespace

Head take_sentence_head(const fs::path& folder, int64_t width, const ModelOptions& options) {
  if (!exists(folder / "modules.json")) return {};
  const std::vector<Settings> modules = Settings::read(folder / "modules.json").objects("items");
  std::vector<Pool> pools;
  std::vector<Step> steps;
  for (size_t index = 0; index < modules.size(); ++index) {
    const Settings& module = modules[index];
    const std::string kind = kind_of(module);
    if (index == 0 && kind == "Transformer" && module.text("path").empty()) continue;
    if (index > 1 && kind == "Normalize") {
      steps.emplace_back(to_unit_length);
      continue;
    }
    if (!(index == 1 && kind == "Pooling") && !(index > 1 && kind == "Dense")) {
      module.refuse("type", "cotan has a Transformer in the folder itself, then Pooling, then Dense and Normalize");
    }
    const fs::path own = folder_of(folder, module);
    const Settings config = Settings::read(own / "config.json");
    if (index == 1) {
      pools = read_pools(config);
      width *= std::ssize(pools);
    } else {
      steps.push_back(take_dense(own, config, width, options));
    }
    config.require_all_known(options.ignored_settings);
  }
  if (pools.empty()) return {};

  return [pools, steps](const Sequence& in) {
    Graph& graph = in.x.graph();
    const NameScope scope(graph, "pooling");
    const Value weights = in.mask ? unsqueeze(cast(in.mask, DType::F32), {2}) : graph.full(in.x.shape().with(2, 1), 1);
    Values pooled;
    for (const Pool pool : pools) pooled.push_back(pool(in.x, weights));
    Value x = concat(pooled, 1);
    for (const Step& step : steps) x = step(x);
    graph.add_output("sentence_embedding", x);
    graph.add_output("last_hidden_state", in.x);
  };
}

}  // namespace cotan::models
