// Giving a trained model a linear layer for other classes.
#include <cmath>

#include "ir/graph_state.h"
#include "ops/building.h"
#include "ops/open_sizes.h"
#include "train/mode.h"
#include "train/output_layer.h"

namespace cotan {
namespace {

/// What the final linear layer reads, in the shape that the model gave it and not the one that suits the matmul.
Value features_of_final_layer(const Value& output) {
  const Value product = final_matmul(output);
  if (!product || output.rank() == 0) return {};
  Graph& graph = output.graph();
  Value features = graph.value(product.node().operands[0]);
  if (!input_dependent_nodes(graph)[features.id().node]) return {};
  const Shape wanted = output.shape().with(-1, features.shape()[-1]);
  if (wanted.element_count() != features.shape().element_count()) return {};
  for (Value earlier = features;; earlier = graph.value(earlier.node().operands[0])) {
    if (earlier.shape() == wanted) return earlier;
    if (earlier.node().kind != OpKind::Reshape) return reshape_to(features, wanted);
  }
}

/// The value that the model was given as its mask. Null if it takes none.
Value attention_mask(Graph& graph, const std::vector<InputSpec>& inputs) {
  for (const InputSpec& input : inputs) {
    if (input.name == "attention_mask") return graph.input(input.name, input.shape, input.dtype);
  }
  return {};
}

Value pool_sequence(const Value& features, const Value& mask, Pooling pooling) {
  if (pooling == Pooling::First) return squeeze(slice(features, 1, {0, 1}), {1});
  if (!mask) return mean(features, {1});
  require(mask.shape() == Shape{features.shape()[0], features.shape()[1]},
          "new head: attention_mask is {}, which does not fit the features {}", mask.shape(), features.shape());
  const Value weights = unsqueeze(cast(cast(mask, DType::Bool), features.dtype()), {2});
  return sum(features * weights, {1}) / maximum(sum(weights, {1}), 1);
}

Value pool(const Value& features, const Value& mask, Pooling pooling) {
  if (pooling == Pooling::None || features.rank() <= 2) return features;
  if (features.rank() == 3) return pool_sequence(features, mask, pooling);
  require(pooling == Pooling::Mean, "new head: the features {} are not a sequence, so they have no first position",
          features.shape());
  Ints spatial = all_axes(features.rank());
  spatial.erase(spatial.begin(), spatial.begin() + 2);
  return mean(features, spatial);
}

/// "new_head", with a number if the model's output depends on an earlier head of that name.
std::string head_name(const Value& output) {
  const Graph& graph = output.graph();
  std::vector<bool> is_read(graph.nodes().size());
  is_read[output.id().node] = true;
  for (size_t i = is_read.size(); i-- > 0;) {
    if (!is_read[i]) continue;
    for (const ValueId operand : graph.nodes()[i].operands) is_read[operand.node] = true;
  }
  for (int number = 1;; ++number) {
    std::string name = number == 1 ? "new_head" : fmt::format("new_head{}", number);
    const Graph::Param* earlier = find_param(graph, name + ".weight");
    if (!earlier || !is_read[earlier->id.node]) return name;
  }
}

Value linear_head(const Value& features, const std::string& name, int64_t classes, uint64_t seed) {
  require(features.rank() > 0 && is_float(features.dtype()), "new head: {} cannot serve as features", features.type());
  Graph& graph = features.graph();
  const int64_t width = features.shape()[-1];
  // Small enough that training starts near the uniform prediction, which spares the pretrained layers a jolt.
  const double deviation = 0.1 / std::sqrt(static_cast<double>(width));
  const Tensor initial = Tensor::normal({width, classes}, derive_seed(seed, name), deviation, features.dtype());
  const ParamOptions options{.note = kNewHeadNote};
  const Value weight = graph.param(name + ".weight", initial, options);
  return matmul(features, weight) + graph.param(name + ".bias", Tensor::zeros({classes}, features.dtype()), options);
}

Value activate(const Value& logits, FinalActivation activation) {
  switch (activation) {
    case FinalActivation::Softmax: return softmax(logits);
    case FinalActivation::LogSoftmax: return log_softmax(logits);
    case FinalActivation::Sigmoid: return sigmoid(logits);
    case FinalActivation::None: break;
  }
  return logits;
}

}  // namespace

Func with_new_head(const Func& model, int64_t classes, HeadOptions options) {
  require(classes > 0, "a new head needs at least one class, not {}", classes);
  return {model.name(), [=, inputs = model.inputs()](Graph& graph) {
            const Value output = model.call(graph).at(0);
            const std::string name = state_of(graph).frames.back().returned[0].name;
            const NameScope scope(graph, "new_head");
            const Value features = features_of_final_layer(output);
            const Value pooled = pool(features ? features : output, attention_mask(graph, inputs), options.pooling);
            const Value logits = linear_head(pooled, head_name(output), classes, options.seed);
            const Value scores = features ? activate(logits, logits_of(output).activation) : logits;
            graph.add_output(features ? name : "logits", scores);
            state_of(graph).annotations.emplace_back(SizeFreeWrapper{{{scores.id(), scores.rank() - 1}}});
          }};
}

}  // namespace cotan
