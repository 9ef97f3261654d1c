// Finds the convolutions that can run together on strips, and makes each such chain one step.
#include <map>
#include <set>

#include "backends/cpu/kernels/layer_chain.h"
#include "backends/cpu/lowerings/layer_graph.h"
#include "backends/cpu/lowerings/layer_rewrites.h"
#include "compiler/per_channel.h"
#include "compiler/widened.h"
#include "ops/rewrite.h"

namespace cotan::cpu {
namespace {

constexpr int kChannelAxis = 3;

/// A convolution, with the bias and the nonlinearity that alone read it.
struct Layer {
  ValueId convolution, end;
  ConvolutionShape shape;
  std::optional<ValueId> bias;
  Nonlinearity nonlinearity;
};

/// The projection is only its convolution: what follows that is the step's epilogue.
struct Chain {
  std::optional<Layer> expansion;
  Layer window;
  std::optional<Layer> projection;
  std::optional<ValueId> sums;

  ValueId end() const { return projection ? projection->convolution : window.end; }

  ChainShape shape() const {
    ChainShape shape{.window = window.shape, .after_window = window.nonlinearity, .sums_pixels = sums.has_value()};
    if (expansion) shape.expansion = expansion->shape, shape.after_expansion = expansion->nonlinearity;
    if (projection) shape.projection = projection->shape;
    return shape;
  }
};

class ChainFinder {
 public:
  ChainFinder(const Graph& graph, int threads) : graph_(graph), layers_(graph), threads_(threads) {}

  /// By the node that each one replaces.
  std::map<uint32_t, Chain> find() && {
    for (uint32_t index = 0; index < graph_.nodes().size(); ++index) {
      const ValueId value{index, 0};
      if (sums_pixels(value)) sums_[layers_.node(value).operands[0]] = value;
      if (const std::optional<Layer> layer = layer_from(value)) by_end_.emplace(layer->end, *layer);
    }
    std::map<uint32_t, Chain> chains;
    for (const auto& [end, layer] : by_end_) {
      if (!has_narrow_groups(layer.shape, ConvolutionPass::Forward)) continue;
      const std::optional<Chain> chain = longest_around(layer);
      if (!chain) continue;
      if (chain->projection) projections_.insert(chain->projection->convolution);
      chains.emplace(chain->end().node, *chain);
    }
    return chains;
  }

 private:
  bool sums_pixels(ValueId value) const {
    const Node& node = layers_.node(value);
    return node.kind == OpKind::ReduceSum && layers_.uses(value) > 0 &&
           attributes<AxesAttributes>(node).axes == Ints{1, 2};
  }

  std::optional<Layer> layer_from(ValueId convolution) const {
    const std::optional<ConvolutionShape> shape = layers_.layer_at(convolution);
    if (!shape) return std::nullopt;
    Layer layer{.convolution = convolution, .end = convolution, .shape = *shape};
    std::optional<ValueId> next = layers_.only_reader(layer.end);
    if (const auto sum = next ? layers_.with_channels(*next, OpKind::Add) : std::nullopt) {
      layer.bias = sum->numbers, layer.end = *next;
      next = layers_.only_reader(layer.end);
    }
    if (const auto nonlinearity = next ? nonlinearity_of(layers_.node(*next)) : std::nullopt)
      layer.nonlinearity = *nonlinearity, layer.end = *next;
    return layer;
  }

  /// A chain's products read only f32. Weights that are stored in 16 bits stay so, in steps of their own.
  bool has_f32_filters(const Layer& layer) const {
    return !is_widened(graph_, layers_.node(layer.convolution).operands[1]);
  }

  std::optional<Layer> expansion_before(const Layer& window) const {
    const auto found = by_end_.find(layers_.node(window.convolution).operands[0]);
    if (found == by_end_.end() || layers_.uses(found->first) > 1) return std::nullopt;
    const Layer& layer = found->second;
    const bool is_one_product = is_pointwise(layer.shape) || is_first_layer(layer.shape);
    if (!is_one_product || !has_f32_filters(layer) || projections_.contains(layer.convolution)) return std::nullopt;
    return layer;
  }

  std::optional<Layer> projection_after(const Layer& window) const {
    const std::optional<ValueId> reader = layers_.only_reader(window.end);
    const std::optional<ConvolutionShape> shape = reader ? layers_.layer_at(*reader) : std::nullopt;
    if (!shape || !is_pointwise(*shape)) return std::nullopt;
    const Layer layer{.convolution = *reader, .end = *reader, .shape = *shape};
    return has_f32_filters(layer) ? std::optional(layer) : std::nullopt;
  }

  std::optional<Chain> longest_around(const Layer& window) const {
    if (window.shape.window[1].input == 1) return std::nullopt;  // one line makes no strips
    const std::optional<Layer> expansion = expansion_before(window), projection = projection_after(window);
    const auto found = sums_.find(window.end);
    const std::optional<ValueId> sums = found == sums_.end() ? std::nullopt : std::optional(found->second);
    for (const Chain& chain : {Chain{expansion, window, projection, sums}, Chain{expansion, window, {}, sums},
                               Chain{{}, window, projection, sums}}) {
      const bool joins_anything = chain.expansion || chain.projection || chain.sums;
      if (joins_anything && LayerChain::suits(chain.shape(), threads_)) return chain;
    }
    return std::nullopt;
  }

  const Graph& graph_;
  LayerGraph layers_;
  int threads_;
  std::map<ValueId, Layer> by_end_;
  std::map<ValueId, ValueId> sums_;  // by what they sum
  std::set<ValueId> projections_;    // which are taken
};

/// Where a layer's filters and bias are among a step's operands. The first of all is x, so 0 stands for none.
struct Places {
  size_t filters = 0, bias = 0;

  ChainOperands::Layer in(const Invocation& run) const {
    return {.filters = filters > 0 ? run.operand(filters) : nullptr, .bias = bias > 0 ? run.operand(bias) : nullptr};
  }
};

/// Collects a chain's operands, layer by layer, and then adds its step.
class ChainStep {
 public:
  ChainStep(const Graph& graph, Rewriter& rewriter, int threads)
      : graph_(graph), rewriter_(rewriter), threads_(threads) {}

  Values emit(const Chain& chain) && {
    const Node& first = graph_.nodes()[(chain.expansion ? *chain.expansion : chain.window).convolution.node];
    operands_.push_back(rewriter_[first.operands[0]]);
    const Places expansion = add(chain.expansion), window = add(chain.window), projection = add(chain.projection);
    const ChainShape shape = chain.shape();
    const std::string name = fmt::format("conv ({}){}", algorithms_, chain.sums ? " with sums" : "");
    const auto lower = [=, threads = threads_](const Site& site) {
      const LayerChain plan(placed(shape, layout_at(site)), threads);
      return Routine{name, plan.scratch_bytes(), [=](const Invocation& run) {
                       plan.run({.x = run.operand(0),
                                 .expansion = expansion.in(run),
                                 .window = window.in(run),
                                 .projection_filters = projection.in(run).filters,
                                 .epilogue = run.epilogue,
                                 .y = run.result(),
                                 .sums = shape.sums_pixels ? run.result(1) : nullptr},
                                run.scratch);
                     }};
    };
    const bool reads_planes = shape.expansion && is_first_layer(*shape.expansion);
    Types results{graph_.type(chain.end())};
    if (chain.sums) results.push_back(graph_.type(*chain.sums));
    const NameScope scope(operands_[0].graph(), graph_.nodes()[chain.window.convolution.node].name);
    return emit_step(name + identity_,
                     {.lower = lower,
                      .reads_strided = reads_planes ? reads_pitched_or_planar_image : reads_pitched_image,
                      .takes_epilogue = chain.projection.has_value(),
                      .writes_pitched = chain.projection.has_value(),
                      .flops = flops_},
                     operands_, results);
  }

 private:
  static ChainShape placed(ChainShape shape, const ImageLayout& layout) {
    (shape.expansion ? *shape.expansion : shape.window).layout = {.x_pitch = layout.x_pitch,
                                                                  .x_is_planar = layout.x_is_planar};
    if (shape.projection) shape.projection->layout.y_pitch = layout.y_pitch;
    return shape;
  }

  Places add(const std::optional<Layer>& layer) {
    if (!layer) return {};
    const Node &node = graph_.nodes()[layer->convolution.node], &end = graph_.nodes()[layer->end.node];
    const Convolution plan(layer->shape, ConvolutionPass::Forward, true, threads_);
    Places places{.filters = operands_.size()};
    operands_.push_back(emit_packed_filters(node, plan, rewriter_[node.operands[1]]));
    if (layer->bias) {
      places.bias = operands_.size();
      operands_.push_back(channel_vector(rewriter_[*layer->bias], kChannelAxis));
    }
    if (!algorithms_.empty()) algorithms_ += ", ";
    algorithms_ += is_pointwise(layer->shape) ? "1x1" : plan.algorithm();
    identity_ += fmt::format("; {}{} {} {}", node.attributes->text, layer->bias ? " bias" : "", op_of(end).name,
                             end.attributes ? end.attributes->text : "");
    flops_ += op_of(node).flops(node, operand_types(graph_, node));
    return places;
  }

  const Graph& graph_;
  Rewriter& rewriter_;
  int threads_;
  Values operands_;
  std::string algorithms_, identity_;
  double flops_ = 0;
};

}  // namespace

Graph chain_layers(Graph graph, int threads) {
  if (!LayerGraph::has_convolutions(graph)) return graph;
  const std::map<uint32_t, Chain> chains = ChainFinder(graph, threads).find();
  if (chains.empty()) return graph;

  Graph target(graph.name());
  Rewriter rewriter(graph, target);
  rewriter.copy_declarations();
  rewriter.run([&](const Application&, size_t index) -> Values {
    const auto found = chains.find(index);
    if (found == chains.end()) return {};
    const Chain& chain = found->second;
    const Values results = ChainStep(graph, rewriter, threads).emit(chain);
    if (chain.sums) rewriter[*chain.sums] = results[1];
    return {results[0]};
  });
  rewriter.finish();
  return target;
}

}  // namespace cotan::cpu
