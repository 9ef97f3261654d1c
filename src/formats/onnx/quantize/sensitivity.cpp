// Measures how far each value's rounding reaches the output, and spends a budget of error on the most work.
#include "formats/onnx/quantize/sensitivity.h"

#include <cmath>

#include "cotan/ops.h"
#include "transforms/differentiate.h"

namespace cotan::onnx {
namespace {

constexpr double kErrorBudget = 0.03;  // of the output's norm: about what 8-bit weights cost a transformer anyway
constexpr BatchLimits kProbes{.batch_rows = 1, .most_rows = 8};  // a backward pass holds all of a row's activations
constexpr const char* kSigns = "cotan.signs";

bool cuts_patches(const Layer& layer) {
  const Attribute* strides = layer.node->find("strides");
  return layer.kind == Layer::Kind::Convolution && strides && layer.shape.rank() > 2 && layer.shape[2] > 1 &&
         std::equal(strides->ints.begin(), strides->ints.end(), layer.shape.begin() + 2, layer.shape.end());
}

Value squared_norm(const Value& x) {
  const Value wide = cast(x, DType::F32);
  return sum(wide * wide);
}

Tensor random_signs(const TensorType& type, uint64_t seed) {
  const Tensor signs = Tensor::normal(type.shape, seed).clone();
  for (float& sign : signs.mutable_data<float>()) sign = std::copysign(1.0F, sign);
  return signs.cast(type.dtype);
}

/// Gives the squared norm of the output, and then of each value's gradient.
Func make_probe(const Func& model, const std::string& output, const std::set<std::string>& values) {
  Strings names(values.begin(), values.end());
  if (!values.contains(output)) names.push_back(output);
  const size_t place = std::ranges::find(names, output) - names.begin(), count = values.size();
  return {model.name(), [cut = model.with_outputs(names), place, count](Graph& graph) {
            Values found = cut.call(graph);
            const Value result = found[place], signs = graph.input(kSigns, result.shape(), result.dtype());
            found.resize(count);
            Values norms{squared_norm(result)};
            for (const Value& gradient : append_gradients(result, signs, found))
              norms.push_back(squared_norm(gradient));
            return norms;
          }};
}

/// For each value, the squared relative error of the first float output, for each unit of variance in its elements.
/// None if the model has no such output, or no derivative.
std::map<std::string, double> measure_gains(const Func& model, const std::set<std::string>& values,
                                            const Batches& batches) try {
  const std::vector<Tensor> outputs = model.run_on(batches.session, batches.feeds[0]);
  const auto output = std::ranges::find_if(outputs, is_float, &Tensor::dtype);
  if (output == outputs.end()) return {};
  const Func probe = make_probe(model, model.outputs()[output - outputs.begin()], values);
  std::vector<double> sums(values.size() + 1);
  uint64_t seed = 0;
  for (Feeds feeds : batches.feeds) {
    feeds.push_back({kSigns, random_signs(output->type(), ++seed)});
    const std::vector<Tensor> norms = probe.run_on(batches.session, feeds);
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += norms[i].item<double>();
  }
  std::map<std::string, double> gains;
  for (size_t i = 1; const std::string& value : values) gains[value] = sums[i++] / sums[0];
  return gains;
} catch (const Error& error) {
  if (error.kind() != ErrorKind::Unsupported) throw;
  return {};
}

}  // namespace

Sensitivity::Sensitivity(const Layers& layers, const Calibrated& plan) {
  bool has_products = false;
  for (const Layer& layer : layers.all()) {
    const Strings rounded = plan.rounded_for(layer);
    if (rounded.empty() || (layer.kind != Layer::Kind::Product && !cuts_patches(layer))) continue;
    groups_[rounded].push_back(&layer);
    has_products |= layer.kind == Layer::Kind::Product;
  }
  if (!has_products) groups_.clear();
}

std::set<std::string> Sensitivity::values() const {
  std::set<std::string> all;
  for (const auto& [rounded, layers] : groups_) all.insert(rounded.begin(), rounded.end());
  return all;
}

std::vector<const Layer*> Sensitivity::layers_to_spare(const Func& model, const Feeds& data, const Session& session,
                                                       const Ranges& ranges) const {
  if (groups_.empty()) return {};
  const std::map<std::string, double> gains =
      measure_gains(model, values(), make_batches(model, data, session, kProbes));
  struct Choice {
    const std::vector<const Layer*>* layers;
    double squared_error = 0, weights = 0;
  };
  std::vector<Choice> choices;
  for (const auto& [rounded, layers] : groups_) {
    Choice& choice = choices.emplace_back(Choice{&layers});
    for (const std::string& value : rounded)
      choice.squared_error += gains.empty() ? INFINITY : gains.at(value) * std::pow(ranges.at(value).step(), 2) / 12;
    if (std::isnan(choice.squared_error)) choice.squared_error = INFINITY;  // what is not known is spared
    for (const Layer* layer : layers) choice.weights += layer->shape.element_count();
  }
  std::ranges::stable_sort(choices, {}, [](const Choice& choice) { return choice.squared_error / choice.weights; });

  std::vector<const Layer*> spared;
  double left = kErrorBudget * kErrorBudget;
  for (const Choice& choice : choices) {
    if (choice.squared_error <= left) {
      left -= choice.squared_error;
    } else {
      spared.insert(spared.end(), choice.layers->begin(), choice.layers->end());
    }
  }
  return spared;
}

}  // namespace cotan::onnx
