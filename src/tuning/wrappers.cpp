// Pools a model's states, and changes the units of its numbers.
#include "tuning/wrappers.h"

#include "cotan/ops.h"
#include "ir/fail.h"
#include "ir/format.h"
#include "ir/graph_state.h"
#include "ops/open_sizes.h"
#include "train/output_layer.h"

namespace cotan::tuning {
namespace {

using Columns = std::vector<NumberColumn>;

/// The outputs of the call that the builder has just made.
std::vector<Graph::Output> returned(const Graph& graph) { return state_of(graph).frames.back().returned; }

Value returned_as(const Graph& graph, std::string_view name) {
  const std::vector<Graph::Output> outputs = returned(graph);
  const auto found = std::ranges::find(outputs, name, &Graph::Output::name);
  return found == outputs.end() ? Value() : graph.value(found->id);
}

Value mean_over_tokens(const Value& states, const std::vector<InputSpec>& inputs) {
  Graph& graph = states.graph();
  const auto mask = std::ranges::find(inputs, "attention_mask", &InputSpec::name);
  if (mask == inputs.end() || (mask->is_optional && !is_fed(graph, mask->name))) return mean(states, {1});
  const Value weights = unsqueeze(cast(graph.input(mask->name, mask->shape, mask->dtype), states.dtype()), {2});
  return sum(states * weights, {1}) / maximum(sum(weights, {1}), 1);
}

Value embedding_of(const Func& model, Graph& graph) {
  const std::vector<InputSpec> inputs = model.inputs();
  Value first = model.call(graph).at(0);
  if (const Value own = returned_as(graph, kEmbeddingOutput)) return own;
  const Value states = graph.find("last_hidden_state");
  const bool is_scores = bool(returned_as(graph, "logits"));
  if (first.rank() == 2 && !is_scores) return first;
  // A picture's class token is trained to stand for all of it, and a text's is not.
  const bool reads_tokens = std::ranges::any_of(inputs, [](const InputSpec& in) { return !is_float(in.dtype); });
  if (const Value pooled = returned_as(graph, "pooler_output"); pooled && !reads_tokens) return pooled;
  require(
      states || (first.rank() == 3 && !is_scores),
      "\"{}\" gives {}{}, which is neither an embedding nor the states of a sequence; for pairs, start from a model "
      "without a head",
      model.name(), is_scores ? "the scores " : "", first.type());
  return mean_over_tokens(states ? states : first, inputs);
}

/// A constant that broadcasts along the last axis of `x`.
Value statistic(const Value& x, const Columns& columns, double NumberColumn::* member) {
  std::vector<double> values;
  for (const NumberColumn& column : columns) values.push_back(column.*member);
  const Shape shape = columns.size() == 1 ? Shape{} : Shape{std::ssize(columns)};
  return x.graph().constant(Tensor(values, shape).cast(x.dtype()));
}

Value standardised(const Value& x, const Columns& columns) {
  return (x - statistic(x, columns, &NumberColumn::mean)) / statistic(x, columns, &NumberColumn::deviation);
}

Value in_own_units(const Value& x, const Columns& columns) {
  return x * statistic(x, columns, &NumberColumn::deviation) + statistic(x, columns, &NumberColumn::mean);
}

bool changes_nothing(const Columns& columns) {
  return std::ranges::all_of(columns, [](const NumberColumn& each) { return each.mean == 0 && each.deviation == 1; });
}

Func with_converted_output(const Func& model, const Columns& targets, Value (*convert)(const Value&, const Columns&)) {
  if (changes_nothing(targets)) return model;
  return {model.name(), [=](Graph& graph) {
            const Values values = model.call(graph);
            std::vector<Graph::Output> outputs = returned(graph);
            const size_t chosen = first_trainable_output(values);
            outputs[chosen].id = convert(values[chosen], targets).id();
            state_of(graph).frames.back().set_outputs(std::move(outputs));
            mark_size_free(graph);
          }};
}

}  // namespace

Func with_embedding(const Func& model) {
  return {model.name(), [model](Graph& graph) {
            const Value embedding = embedding_of(model, graph);
            graph.add_output(kEmbeddingOutput, embedding);
            mark_size_free(graph, {{embedding.id(), 1}});
          }};
}

Func with_standardised_output(const Func& model, const Columns& targets) {
  return with_converted_output(model, targets, standardised);
}

Func with_output_in_own_units(const Func& model, const Columns& targets) {
  return with_converted_output(model, targets, in_own_units);
}

Func with_input_in_own_units(const Func& model, const Columns& columns) {
  if (changes_nothing(columns)) return model;
  const std::vector<InputSpec> inputs = model.inputs();
  const auto input =
      std::ranges::find_if(inputs, [](const InputSpec& in) { return !in.is_optional && is_float(in.dtype); });
  require(input != inputs.end(), "\"{}\" has no input for its columns of numbers", model.name());
  return {model.name(), [model, columns, input = *input](Graph& graph) {
            model.call(graph, {{input.name, standardised(graph.input(input.name, input.shape, input.dtype), columns)}});
            state_of(graph).frames.back().set_outputs(returned(graph));
            mark_size_free(graph);
          }};
}

void put_in_own_units(std::map<std::string, Tensor>& tensors, const std::string& layer,
                      const std::vector<NumberColumn>& targets) {
  Tensor &weight = tensors.at(layer + ".weight"), &bias = tensors.at(layer + ".bias");
  std::vector<double> weights = weight.to_vector<double>(), biases = bias.to_vector<double>();
  for (size_t at = 0; at < weights.size(); ++at) weights[at] *= targets[at / weight.shape()[1]].deviation;
  for (size_t row = 0; row < biases.size(); ++row)
    biases[row] = biases[row] * targets[row].deviation + targets[row].mean;
  weight = Tensor(weights, weight.shape()).cast(DType::F32);
  bias = Tensor(biases, bias.shape()).cast(DType::F32);
}

}  // namespace cotan::tuning
