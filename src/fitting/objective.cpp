// A model as a function of one vector, which holds all that is fitted, compiled with its derivatives.
#include "fitting/objective.h"

#include "cotan/noise.h"
#include "ir/host_memory.h"
#include "ir/stopping.h"
#include "ops/bodies.h"
#include "ops/family.h"
#include "ops/guard.h"
#include "ops/linear_algebra.h"
#include "ops/matrices.h"
#include "runtime/func_state.h"
#include "transforms/batching.h"
#include "transforms/differentiate.h"
#include "transforms/differentiated.h"
#include "transforms/passes.h"

namespace cotan::fitting {
namespace {

/// Whether a policy may compute it in narrower floats. Transforms and linear algebra count their operations too.
bool is_product(const Node& node) {
  return op_of(node).flops && !has_bodies(node) && node.kind != OpKind::Fourier && !is_linear_algebra(node.kind);
}

/// Of the floats in which a session multiplies matrices of f32.
double epsilon_of_products(const Session& session) {
  switch (session.policy()) {
    case PrecisionPolicy::AutoMixedBf16: return epsilon_of(DType::BF16);
    case PrecisionPolicy::AutoMixed: return epsilon_of(DType::F16);
    case PrecisionPolicy::Tf32: return epsilon_of(session.device().kind == DeviceKind::Cuda ? DType::F16 : DType::F32);
    default: return 0;
  }
}

Graph differentiable_graph(const Func& func, const Feeds& feeds) {
  const auto builder = [whole = func.with_supplied_inputs()](Graph& graph) {
    annotation<Differentiated>(graph);
    whole.call(graph);
    Frame& frame = state_of(graph).frames.back();
    frame.set_outputs(frame.returned);
  };
  return Func(func.name(), builder).graph(feeds);
}

Names trainable_params(const Graph& graph) {
  Names names;
  for (const Graph::Param& param : graph.params()) {
    if (param.trainable && is_float(graph.type(param.id).dtype)) names.emplace_back(param.name);
  }
  return names;
}

/// The residuals and the Jacobian's transpose, from a forward pass for each of its columns, all in one batch.
Graph with_forward_jacobian(const Graph& graph, const std::string& vector) {
  const Graph pushed = jvp(graph, {vector});
  const ValueId direction = pushed.inputs().back().id;
  const auto& [shape, dtype] = pushed.type(direction);
  Graph batched(graph.name());
  Rewriter rewriter(pushed, batched);
  rewriter[direction] = one_hot(batched.iota(shape, 0, DType::I32), shape[0], dtype);
  rewriter.declare_sources();
  rewriter.run(batching_rule(pushed, shape[0]));
  const Values outputs = rewriter.outputs();
  batched.set_outputs({outputs[0], with_batch(outputs[1], outputs[1].rank() > 1, shape[0])});
  return batched;
}

/// The same, from a backward pass for each of its rows.
Graph with_reverse_jacobian(const Graph& graph, const std::string& vector) {
  Graph pulled = jacobian(graph, {vector});
  pulled.set_outputs({pulled.value(pulled.outputs()[0].id), transpose(pulled.value(pulled.outputs()[1].id))});
  return pulled;
}

Graph with_jacobian(const Graph& graph, const std::string& vector) {
  constexpr double kCopies = 4;  // of the Jacobian, or of a square of its columns, that a step holds
  const double rows = graph.type(graph.outputs()[0].id).shape[0], columns = graph.find(vector).shape()[0];
  const auto bytes = static_cast<size_t>(std::min(kCopies * (rows + columns) * columns * sizeof(double), 0x1p62));
  if (!has_room_for(bytes))
    fail_for_memory(fmt::format("levenberg_marquardt, unlike lbfgs, for {} unknowns", columns), bytes);
  return rows >= columns ? with_forward_jacobian(graph, vector) : with_reverse_jacobian(graph, vector);
}

}  // namespace

Objective::Objective(std::string_view method, Output output, const Func& func, const Feeds& feeds,
                     const MinimizeOptions& options)
    : method_(method), output_(output), func_(func), is_widened_(options.session.policy() == PrecisionPolicy::F64) {
  Graph model = differentiable_graph(func, feeds);
  // Differentiating folds constants, which should be wide by then. A guard holds to what it saw, in its type.
  if (is_widened_ && !has_guards(model)) model = apply_policy(model, PrecisionPolicy::F64);
  find_unknowns(model, feeds, options.wrt.empty() ? trainable_params(model) : options.wrt);
  const Value result = differentiated_output(model, {options.output});
  const int64_t count = result.shape().element_count();
  require(count > 0, "{}: the output is {}, which is empty", method, result.type());
  require(output == Output::Residuals || count == 1,
          "{}: the loss must be one number, but is {}; sum it, or give residuals to levenberg_marquardt", method,
          result.type());

  epsilon_ = epsilon_of(is_widened_ ? DType::F64 : result.dtype());
  for (const Unknown& unknown : unknowns_) {
    epsilon_ = std::max(epsilon_, epsilon_of(unknown.type.dtype));
    if (unknown.type.dtype == DType::F64) vector_type_ = DType::F64;
  }

  vector_name_ = fresh_name(model, "unknowns");
  const Graph graph = of_one_vector(model, result);
  if (result.dtype() == DType::F32 && any_node_within(remove_dead_nodes(graph), is_product))
    epsilon_ = std::max(epsilon_, epsilon_of_products(options.session));
  compiled_ = options.session.compile(output == Output::Loss ? grad_with_loss(graph, {vector_name_})
                                                             : with_jacobian(graph, vector_name_));
  keep_feeds(graph, feeds, options.session.device());
}

void Objective::find_unknowns(const Graph& model, const Feeds& feeds, const Names& wrt) {
  std::set<std::string> seen;
  for (const Value& source : differentiable_sources(model, wrt)) {
    const std::string& name = source.node().name;
    require(seen.insert(name).second, "{}: \"{}\" is listed twice", method_, name);
    const TensorType type{source.shape(), is_widened_ ? DType::F64 : source.dtype()};
    const Graph::Param* param = find_param(model, name);
    const auto feed = std::ranges::find(feeds, name, &Feed::name);
    Tensor first = param ? param->value : Tensor();
    if (!param && feed != feeds.end()) first = conform(feed->value, type, "input", name, is_widened_);
    require(bool(first), "{}: \"{}\" has no value to start from", method_, name);

    const Vector elements = first.to_vector<double>();
    const int64_t begin = std::ssize(start_);
    start_.insert(start_.end(), elements.begin(), elements.end());
    unknowns_.push_back({name, type, param != nullptr, begin, std::ssize(start_)});
  }
  require(!start_.empty(), "{}: \"{}\" has nothing to fit; give it trainable parameters, or name inputs in wrt",
          method_, func_.name());
}

Graph Objective::of_one_vector(const Graph& model, const Value& output) const {
  Graph graph(model.name());
  Rewriter rewriter(model, graph);
  const Value vector = graph.input(vector_name_, {std::ssize(start_)}, vector_type_);
  for (const Unknown& unknown : unknowns_) {
    const Value source = find_source(model, unknown.name);
    rewriter[source.id()] = cast(reshape_like(slice(vector, 0, {unknown.begin, unknown.end}), source), source.dtype());
  }
  rewriter.declare_sources();
  rewriter.run();
  graph.set_outputs({flatten(rewriter[output.id()])});
  return graph;
}

/// The data is converted and moved once. Noise is drawn from one seed, or no two losses could be compared.
void Objective::keep_feeds(const Graph& graph, const Feeds& feeds, Device device) {
  for (const auto& [name, value] : feeds) {
    const Graph::Input* input = find_input(graph, name);
    if (!input) continue;
    TensorType type = graph.type(input->id);
    if (is_widened_ && is_float(type.dtype)) type.dtype = DType::F64;
    feeds_.push_back({name, conform(value, type, "input", name, is_widened_).to(device)});
  }
  if (const Graph::Input* seed = find_input(graph, kSeedInput);
      seed && !std::ranges::count(feeds, kSeedInput, &Feed::name))
    feeds_.push_back({kSeedInput, Tensor::zeros(graph.type(seed->id).shape, DType::I64)});
  feeds_.push_back({vector_name_, Tensor()});
}

Point Objective::at(const Vector& x) {
  heed_stop();
  const Tensor rounded = Tensor(x, {std::ssize(x)}).cast(vector_type_);
  feeds_.back().value = rounded;
  const Results results = compiled_->run(feeds_);
  ++evaluations_;

  Point point{.x = rounded.to_vector<double>()};
  if (output_ == Output::Loss) {
    point.loss = results[0].item<double>();
    point.gradient = results[1].to_vector<double>();
    return point;
  }
  point.residuals = results[0].to_vector<double>();
  point.jacobian = results[1].to_vector<double>();
  point.loss = dot(point.residuals, point.residuals) / 2;
  for (size_t k = 0; k < x.size(); ++k) point.gradient.push_back(dot(point.residuals, point.column(k)));
  return point;
}

Vector Objective::first_sizes() const {
  Vector sizes;
  for (const Unknown& unknown : unknowns_) {
    const std::span<const double> first(start_.begin() + unknown.begin, start_.begin() + unknown.end);
    const double length = norm(first);
    sizes.insert(sizes.end(), first.size(), length > 0 ? length / std::sqrt(first.size()) : 1);
  }
  return sizes;
}

std::map<std::string, Tensor> Objective::values_at(const Vector& x) const {
  std::map<std::string, Tensor> values;
  for (const auto& [name, type, is_param, begin, end] : unknowns_)
    values[name] = Tensor(Vector(x.begin() + begin, x.begin() + end), type.shape).cast(type.dtype);
  return values;
}

Func Objective::model_at(const Vector& x) const {
  const std::map<std::string, Tensor> values = values_at(x);
  Feeds params;
  for (const Unknown& unknown : unknowns_) {
    if (!unknown.is_param) continue;
    params.push_back({unknown.name, values.at(unknown.name)});
    params.back().value.is_flat = is_widened_;  // so that each session rounds it to its own type
  }
  return Func::State::with_values(func_, std::move(params));
}

}  // namespace cotan::fitting
