#include "train/lora.h"

#include <cmath>
#include <set>

#include "ops/building.h"
#include "ops/rewrite.h"
#include "train/mode.h"
#include "train/output_layer.h"
#include "train/selection.h"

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

WeightViews find_weight_views(const Graph& graph) {
  WeightViews views(graph);
  for (size_t i = 0; i < graph.params().size(); ++i) {
    const TensorType& type = graph.type(graph.params()[i].id);
    if (type.shape.rank() == 2 && is_float(type.dtype)) views[graph.params()[i].id] = WeightView{i};
  }
  for (uint32_t i = 0; i < graph.nodes().size(); ++i) {
    const Node& node = graph.nodes()[i];
    if (node.operands.size() != 1 || !views[node.operands[0]]) continue;
    views[{i}] = through(node, graph.type(node.operands[0]).shape, *views[node.operands[0]]);
  }
  return views;
}

/// How a graph reads one matrix parameter.
struct Uses {
  /// Each matmul's name and the axis that it sums over. A model that is called twice repeats both, and is one use.
  std::set<std::pair<std::string, int>> matmuls;
  bool others = false;  ///< The output head, or anything that is no matmul.
};

std::vector<Uses> find_uses(const Graph& graph) {
  const WeightViews views = find_weight_views(graph);
  const std::vector<bool> live = live_nodes(graph);
  // Only the first output has a head. A language model's cache outputs are views of its attention projections.
  const Value head = final_matmul(graph.value(graph.outputs().at(0).id));
  std::vector<Uses> uses(graph.params().size());
  for (uint32_t i = 0; i < graph.nodes().size(); ++i) {
    if (!live[i] || views[{i}]) continue;
    const Node& node = graph.nodes()[i];
    for (size_t k = 0; k < node.operands.size(); ++k) {
      const std::optional<WeightView>& view = views[node.operands[k]];
      if (!view) continue;
      if (node.kind == OpKind::MatMul && !views[node.operands[1 - k]] && !(head && head.id().node == i)) {
        uses[view->param].matmuls.emplace(node.name, view->input_axis(k));
      } else {
        uses[view->param].others = true;
      }
    }
  }
  return uses;
}

double scale_of(const LoraOptions& lora) { return lora.alpha ? *lora.alpha / static_cast<double>(lora.rank) : 1; }

/// What the adapter adds to the matmul, whose operand `side` is the weight.
Value low_rank_product(const Application& op, size_t side, const Adapter& adapter, const TrainerOptions& options) {
  const Value& x = op[1 - side];
  const int64_t in = op[0].shape()[-1];
  const int64_t out = op.type().shape[side == 1 ? -1 : -2];
  const int64_t rank = options.lora.rank;
  const DType dtype = accumulator_type(x.dtype());
  const ParamOptions named{.aliases = adapter.weight.aliases};
  // A has the variance of a fresh linear layer, and B is zero, so training starts from the model as it is.
  const double deviation = 1 / std::sqrt(3.0 * static_cast<double>(in));
  const Tensor initial = Tensor::normal({rank, in}, derive_seed(options.seed, adapter.a_name()), deviation, dtype);
  const Value a = cast(op.graph.param(adapter.a_name(), initial, named) * scale_of(options.lora), x.dtype());
  const Value b = cast(op.graph.param(adapter.b_name(), Tensor::zeros({out, rank}, dtype), named), x.dtype());
  return side == 1 ? matmul(matmul(x, transpose(a)), transpose(b)) : matmul(b, matmul(a, x));
}

}  // namespace

void refuse_integer_weights(const Graph& model) {
  const std::vector<bool> depends = input_dependent_nodes(model);
  const std::vector<bool> live = live_nodes(model);
  std::vector<bool> quantised;
  for (const Node& node : model.nodes()) {
    const size_t index = quantised.size();
    const TensorType& type = node.results[0];
    const bool is_stored = node.kind == OpKind::Parameter || node.kind == OpKind::Constant;
    // An index selects from a weight, and does not make that weight an integer.
    const auto data_end = node.kind == OpKind::Gather ? node.operands.begin() + 1 : node.operands.end();
    const bool inherits = std::any_of(node.operands.begin(), data_end, [&](ValueId id) { return quantised[id.node]; });
    require(!(live[index] && depends[index] && node.kind == OpKind::MatMul && inherits),
            "{}: LoRA cannot adapt integer weights; use the model from before quantisation", describe_node(node));
    quantised.push_back(!depends[index] &&
                        (inherits || (is_stored && is_integer(type.dtype) && type.shape.rank() > 1)));
  }
}

std::vector<Adapter> choose_adapters(const Graph& model, const TrainerOptions& options) {
  const std::vector<Uses> uses = find_uses(model);
  std::vector<Adapter> adapters;
  for (size_t i = 0; i < uses.size(); ++i) {
    const Graph::Param& param = model.params()[i];
    if (uses[i].others || uses[i].matmuls.size() != 1 || treatment_of(param, options) != Treatment::Adapted) continue;
    require(bool(param.value), "the parameter \"{}\" has no value", param.name);
    adapters.push_back({param, uses[i].matmuls.begin()->second});
  }
  constexpr std::string_view kRule = "it takes float matmul weights that are neither shared nor the output head";
  for (const std::string& pattern : options.train_only) {
    const auto selected = [&](const Adapter& adapter) { return matches({pattern}, adapter.weight); };
    const auto trained = [&](const Graph::Param& param) {
      return matches({pattern}, param) && treatment_of(param, options) == Treatment::Trained;
    };
    require(std::any_of(adapters.begin(), adapters.end(), selected) ||
                std::any_of(model.params().begin(), model.params().end(), trained),
            "the train-only pattern \"{}\" matches nothing that LoRA can adapt: {}", pattern, kRule);
  }
  require(!adapters.empty(), "the model has nothing that LoRA can adapt: {}", kRule);
  return adapters;
}

Graph insert_adapters(const Graph& model, const std::vector<Adapter>& adapters, const TrainerOptions& options) {
  std::map<std::string_view, const Adapter*> by_name;
  for (const Adapter& adapter : adapters) by_name[adapter.weight.name] = &adapter;
  const WeightViews views = find_weight_views(model);
  return rewrite(model, [&](const Application& op, size_t) -> Values {
    if (op.node.kind != OpKind::MatMul) return {};
    for (const size_t side : {1, 0}) {
      const std::optional<WeightView>& view = views[op.node.operands[side]];
      const auto adapter = view ? by_name.find(model.params()[view->param].name) : by_name.end();
      if (adapter != by_name.end()) return {copy_node(op)[0] + low_rank_product(op, side, *adapter->second, options)};
    }
    return {};
  });
}

Tensor merge_adapter(const Adapter& adapter, const Tensor& a, const Tensor& b, const TrainerOptions& options) {
  const Tensor& weight = adapter.weight.value;
  Graph graph("merge");
  const Value update = matmul(graph.input("b", b.shape(), b.dtype()), graph.input("a", a.shape(), a.dtype()));
  const Value before = cast(graph.input("weight", weight.shape(), weight.dtype()), update.dtype());
  const Value after = before + (adapter.input_axis == 0 ? transpose(update) : update) * scale_of(options.lora);
  graph.set_outputs({cast(after, weight.dtype())});
  const Session host = Session(Device::Cpu).with_threads(options.threads);
  return host.compile(graph).run({{"a", a}, {"b", b}, {"weight", weight}})[0];
}

}  // namespace cotan
