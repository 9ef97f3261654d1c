// Chooses the weights that LoRA adapts, puts the adapters in a step, and merges them afterwards.
#include "train/lora.h"

#include <cmath>

#include "ops/bodies.h"
#include "ops/building.h"
#include "ops/guard.h"
#include "runtime/update_merging.h"
#include "train/mode.h"
#include "train/output_layer.h"
#include "train/selection.h"
#include "transforms/loops/outline.h"

namespace cotan {
namespace {

/// A value that is a matrix parameter, perhaps transposed, cast, or repeated along leading axes.
struct WeightView {
  size_t param = 0;
  bool transposed = false;

  int input_axis(size_t matmul_operand) const { return (matmul_operand == 0) != transposed; }
};
using WeightViews = ValueMap<std::optional<WeightView>>;

std::optional<WeightView> through(const Node& node, const Shape& from, WeightView view) {
  const Shape& to = node.results[0].shape;
  if (node.kind == OpKind::Transpose) {
    const Ints& order = attributes<TransposeAttributes>(node).order;
    const int last = to.rank() - 1;
    if (std::min(order[last], order[last - 1]) != last - 1) return std::nullopt;
    return WeightView{view.param, view.transposed != (order[last] != last)};
  }
  const bool is_view = node.kind == OpKind::Reshape || node.kind == OpKind::Broadcast ||
                       (node.kind == OpKind::Cast && is_float(node.results[0].dtype));
  if (is_view && to.rank() >= 2 && to[-1] == from[-1] && to[-2] == from[-2]) return view;
  return std::nullopt;
}

/// Adds the views of those that are there.
WeightViews followed(const Graph& graph, WeightViews views) {
  for (uint32_t i = 0; i < graph.nodes().size(); ++i) {
    const Node& node = graph.nodes()[i];
    if (node.operands.size() != 1 || !views[node.operands[0]]) continue;
    views[{i}] = through(node, graph.type(node.operands[0]).shape, *views[node.operands[0]]);
  }
  return views;
}

WeightViews find_weight_views(const Graph& graph) {
  WeightViews views(graph);
  for (size_t i = 0; i < graph.params().size(); ++i) {
    const TensorType& type = graph.type(graph.params()[i].id);
    if (type.shape.rank() == 2 && is_float(type.dtype)) views[graph.params()[i].id] = WeightView{i};
  }
  return followed(graph, std::move(views));
}

/// In a body of `node`, which takes weights as its invariants.
WeightViews find_weight_views(const Graph& body, const Node& node, const WeightViews& outer) {
  const auto* loop = find_attributes<LoopAttributes>(node);
  const size_t predicates = loop ? 0 : 1;
  WeightViews views(body);
  for (size_t i = loop ? loop->first_invariant() : 0; i < body.inputs().size(); ++i)
    views[body.inputs()[i].id] = outer[node.operands[predicates + i]];
  return followed(body, std::move(views));
}

/// How a graph reads one matrix parameter.
struct Uses {
  /// Each matmul's name and the axis that it sums over. A model that is called twice repeats both, and is one use.
  std::set<std::pair<std::string, int>> matmuls;
  bool is_head = false;
  bool others = false;  ///< Anything that is no matmul.
};

std::vector<Uses> find_uses(const Graph& graph, const Value& head) {
  const WeightViews views = find_weight_views(graph);
  const std::vector<bool> live = live_nodes(graph);
  std::vector<Uses> uses(graph.params().size());
  for (uint32_t i = 0; i < graph.nodes().size(); ++i) {
    if (!live[i] || views[{i}]) continue;
    const Node& node = graph.nodes()[i];
    for (size_t k = 0; k < node.operands.size(); ++k) {
      const std::optional<WeightView>& view = views[node.operands[k]];
      if (!view) continue;
      if (node.kind == OpKind::MatMul && !views[node.operands[1 - k]]) {
        uses[view->param].is_head |= head && head.id().node == i;
        uses[view->param].matmuls.emplace(node.name, view->input_axis(k));
      } else {
        uses[view->param].others = true;
      }
    }
  }
  return uses;
}

double scale_of(const LoraOptions& lora) { return lora.alpha ? *lora.alpha / static_cast<double>(lora.rank) : 1; }

/// For each node, whether a product that the outputs need may read it as its weights, and the head does not.
std::vector<bool> hidden_weights(const Graph& graph, const Value& head) {
  std::vector<ValueId> outputs, head_weights;
  for (const Graph::Output& output : graph.outputs()) outputs.push_back(output.id);
  const std::vector<bool> is_data = input_dependent_nodes(graph);
  if (head)
    std::ranges::copy_if(head.node().operands, std::back_inserter(head_weights),
                         [&](ValueId id) { return !is_data[id.node]; });
  std::vector<bool> is_hidden = nodes_behind(graph, outputs);
  const std::vector<bool> is_in_head = nodes_behind(graph, head_weights);
  for (size_t i = 0; i < is_hidden.size(); ++i) is_hidden[i] = is_hidden[i] && !is_in_head[i];
  return is_hidden;
}

/// What LoRA takes, and why this model may have none of that.
std::string explain_choice(const Graph& model) {
  std::string text = "it takes matmul weights that are neither shared nor the output head";
  if (any_node_within(model, [](const Node& node) { return node.kind == OpKind::Recurrent; }))
    text += ". Those of an LSTM, GRU or RNN are not among them: train such layers without LoRA, or unfreeze them";
  if (has_guards(model)) text += ". The first batch must reach one, and it may have taken another branch";
  return text;
}

void require_something_to_adapt(const Graph& model, const std::vector<Adapter>& adapters,
                                const TrainerOptions& options) {
  const std::string rule = explain_choice(model);
  for (const std::string& pattern : options.train_only) {
    const auto selected = [&](const Adapter& adapter) { return matches({pattern}, adapter.weight); };
    const auto trained = [&](const Graph::Param& param) {
      return matches({pattern}, param) && treatment_of(param, options) == Treatment::Trained;
    };
    require(std::any_of(adapters.begin(), adapters.end(), selected) ||
                std::any_of(model.params().begin(), model.params().end(), trained),
            "the train-only pattern \"{}\" matches nothing that LoRA can adapt: {}", pattern, rule);
  }
  const auto is_earlier_update = [&](const Graph::Param& param) {
    return param.name.ends_with(kUpdateA) && treatment_of(param, options) == Treatment::Trained;
  };
  require(!adapters.empty() || std::ranges::any_of(model.params(), is_earlier_update),
          "the model has nothing that LoRA can adapt: {}", rule);
}

/// Or the merged weight would not do what was trained.
void require_same_use(const Adapter& adapter, const Uses& uses) {
  const auto is_alike = [&](const auto& matmul) { return matmul.second == adapter.input_axis; };
  require(!uses.others && std::ranges::all_of(uses.matmuls, is_alike),
          "LoRA adapts \"{}\" as one matmul's weights, but this batch reads it in another way too; freeze it",
          adapter.weight.name);
}

/// A, with the scale, and B, for a weight [out, in].
std::pair<Value, Value> declare_factors(Graph& graph, const Adapter& adapter, const Shape& weight, DType dtype,
                                        const TrainerOptions& options) {
  const int64_t rank = options.lora.rank;
  const ParamOptions named{.aliases = adapter.weight.aliases};
  // A has the variance of a fresh linear layer, and B is zero, so training starts from the model as it is.
  const double deviation = 1 / std::sqrt(3.0 * static_cast<double>(weight[1]));
  const Tensor initial =
      Tensor::normal(weight.with(0, rank), derive_seed(options.seed, adapter.a_name()), deviation, dtype);
  return {graph.param(adapter.a_name(), initial, named) * scale_of(options.lora),
          graph.param(adapter.b_name(), Tensor::zeros(weight.with(1, rank), dtype), named)};
}

/// What the adapter adds to the matmul, whose operand `side` is the weight.
Value low_rank_product(const Application& op, size_t side, const Adapter& adapter, const TrainerOptions& options) {
  const Value& x = op[1 - side];
  const Shape weight{op.type().shape[side == 1 ? -1 : -2], op[0].shape()[-1]};
  const auto [wide_a, wide_b] = declare_factors(op.graph, adapter, weight, accumulator_type(x.dtype()), options);
  const Value a = cast(wide_a, x.dtype()), b = cast(wide_b, x.dtype());
  return side == 1 ? matmul(matmul(x, transpose(a)), transpose(b)) : matmul(b, matmul(a, x));
}

/// Adds the adapters' products to the matmuls that read `views`. `adapters` has an entry for each parameter.
RewriteRule adapting_rule(WeightViews views, const std::vector<const Adapter*>& adapters,
                          const TrainerOptions& options) {
  return [&, views = std::move(views)](const Application& op, size_t /*index*/) -> Values {
    if (has_bodies(op.node)) {
      return rebuild(op, [&](const Graph& body, const Values& arguments) {
        const RewriteRule rule = adapting_rule(find_weight_views(body, op.node, views), adapters, options);
        return inline_graph(body, op.graph, arguments, rule);
      });
    }
    if (op.node.kind != OpKind::MatMul) return {};
    for (const size_t side : {1, 0}) {
      const std::optional<WeightView>& view = views[op.node.operands[side]];
      if (view && adapters[view->param])
        return {copy_node(op)[0] + low_rank_product(op, side, *adapters[view->param], options)};
    }
    return {};
  };
}

}  // namespace

void allow_adapting(Graph& model, std::span<const UpdatableWeight> offered) {
  GraphState& state = state_of(model);
  for (const UpdatableWeight& weight : offered)
    state.params[state.param_index.at(weight.name)].trainable |= weight.is_quantized();
}

void add_adapters(std::vector<Adapter>& adapters, std::set<std::string>& read, const Graph& model,
                  std::span<const UpdatableWeight> offered, const TrainerOptions& options) {
  const std::optional<Graph> outline =
      has_bodies(model) ? std::optional(outline_of(model, output_ids(model))) : std::nullopt;
  const Graph& seen = outline ? *outline : model;
  // Only the first output has a head. A language model's cache outputs are views of its attention projections.
  const Value head = final_matmul(seen.value(seen.outputs().at(0).id));
  const std::vector<Uses> uses = find_uses(seen, head);
  for (const Adapter& adapter : adapters) {
    const Graph::Param* weight = adapter.is_quantized() ? nullptr : find_param(seen, adapter.weight.name);
    if (weight) require_same_use(adapter, uses[weight - seen.params().data()]);
  }
  const auto is_open = [&](const Graph::Param& param) {
    if (read.contains(param.name) || treatment_of(param, options) != Treatment::Adapted) return false;
    require(bool(param.value), "the parameter \"{}\" has no value", param.name);
    return !find_param(seen, param.name + kUpdateA);
  };
  for (size_t i = 0; i < uses.size(); ++i) {
    const Graph::Param& param = seen.params()[i];
    if (uses[i].others || uses[i].is_head || uses[i].matmuls.size() != 1 || !is_open(param)) continue;
    Adapter& adapter = adapters.emplace_back(Adapter{param, uses[i].matmuls.begin()->second});
    const auto offer = std::ranges::find(offered, param.name, &UpdatableWeight::name);
    if (offer != offered.end()) adapter.offer = *offer;
  }
  const std::vector<bool> is_hidden = hidden_weights(seen, head);
  for (const UpdatableWeight& weight : offered) {
    if (!weight.is_quantized()) continue;
    const Graph::Param& param = *find_param(seen, weight.name);
    if (is_hidden[param.id.node] && is_open(param)) adapters.push_back({.weight = param, .offer = weight});
  }
  if (read.empty()) require_something_to_adapt(model, adapters, options);

  const std::vector<bool> live = live_nodes(model);
  for (const Graph::Param& param : model.params()) {
    if (live[param.id.node]) read.insert(param.name);
  }
  for (const Adapter& adapter : adapters) read.insert(adapter.weight.name);
}

Feeds blank_updates(const std::vector<Adapter>& adapters, const TrainerOptions& options) {
  Feeds updates;
  for (const Adapter& adapter : adapters) {
    if (!adapter.is_quantized()) continue;
    const Shape& shape = adapter.offer->shape;
    updates.push_back({adapter.weight.name + kUpdateA, Tensor::zeros(shape.with(0, options.lora.rank))});
    updates.push_back({adapter.weight.name + kUpdateB, Tensor::zeros(shape.with(1, options.lora.rank))});
  }
  return updates;
}

Graph insert_adapters(const Graph& model, const std::vector<Adapter>& adapters, const TrainerOptions& options) {
  Graph graph(model.name());
  Rewriter rewriter(model, graph);
  std::vector<const Adapter*> by_param(model.params().size());
  for (const Adapter& adapter : adapters) {
    if (const Graph::Param* weight = find_param(model, adapter.weight.name))
      by_param[weight - model.params().data()] = &adapter;
    if (!adapter.is_quantized() || !find_param(model, adapter.weight.name + kUpdateA))
      continue;  // a stage has only some
    const auto blank = [&](const char* suffix) { return find_source(model, adapter.weight.name + suffix).id(); };
    std::tie(rewriter[blank(kUpdateA)], rewriter[blank(kUpdateB)]) =
        declare_factors(graph, adapter, adapter.offer->shape, DType::F32, options);
  }
  rewriter.declare_sources();
  rewriter.run(adapting_rule(find_weight_views(model), by_param, options));
  rewriter.finish();
  return graph;
}

Feeds merge_adapter(const Adapter& adapter, const Tensor& a, const Tensor& b,
                    const std::map<std::string, Tensor>& params, const TrainerOptions& options) {
  const Session host = Session(Device::Cpu).with_threads(options.threads);
  const std::string& name = adapter.weight.name;
  const double scale = scale_of(options.lora);
  const auto* floats = adapter.offer ? std::get_if<FloatCoding>(&adapter.offer->coding) : nullptr;
  const bool may_stay_apart = adapter.is_quantized() || (floats && !floats->is_imported);
  if (may_stay_apart && size_of(adapter.weight.value.dtype()) < sizeof(float)) {
    const LowRankUpdate update{scaled(a, scale), b.to(Device::Cpu).cast(DType::F32)};
    return merge_update(*adapter.offer, params, update, host)
        .value_or(Feeds{{name + kUpdateA, update.a}, {name + kUpdateB, update.b}});
  }
  return {{name, compute({adapter.weight.value, a, b}, host, [&](const Values& x) {
             const Value update = matmul(x[2], x[1]);
             return cast(cast(x[0], update.dtype()) + (adapter.input_axis == 0 ? transpose(update) : update) * scale,
                         x[0].dtype());
           })}};
}

}  // namespace cotan
