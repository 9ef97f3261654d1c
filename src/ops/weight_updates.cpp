// Builders tell the outermost graph which weights take updates, and look for those in what its `Func`s were given.
#include "ops/weight_updates.h"

#include "ir/ties.h"
#include "ops/building.h"
#include "ops/loops.h"

namespace cotan {
namespace {

/// An annotation.
struct Offers {
  std::map<std::string, UpdatableWeight> by_name;
};

/// The graph that this one will be put into once it is transformed, or null.
const Graph* caller_of(const Graph& graph) {
  const Ties* ties = find_annotation<Ties>(graph);
  return ties ? ties->caller : nullptr;
}

/// What the outermost `Func` that has a value of that name was given, or null.
const GivenValue* find_given(const Graph& graph, const std::string& name) {
  if (const Graph* caller = caller_of(graph)) {
    if (const GivenValue* given = find_given(*caller, name)) return given;
  }
  for (const Frame& frame : state_of(graph).frames) {
    if (!frame.values) continue;
    if (const auto found = frame.values->find(name); found != frame.values->end()) return &found->second;
  }
  return nullptr;
}

}  // namespace

void offer_update(Graph& graph, UpdatableWeight weight) {
  const Graph* outermost = &graph;
  while (const Graph* caller = caller_of(*outermost)) outermost = caller;
  const std::string name = weight.name;
  annotation<Offers>(*state_of(*outermost).owner).by_name.emplace(name, std::move(weight));
}

std::vector<UpdatableWeight> updatable_weights(const Graph& graph) {
  const Offers* offers = find_annotation<Offers>(graph);
  if (!offers) return {};
  std::set<ValueId> read_otherwise;
  for (const Node& node : graph.nodes()) {
    // What a body reads shows in the nodes that it was copied from, which are still here.
    if (node.kind != OpKind::QuantizedMatMul && !has_bodies(node))
      read_otherwise.insert(node.operands.begin(), node.operands.end());
  }
  std::vector<UpdatableWeight> weights;
  for (const auto& [name, weight] : offers->by_name) {
    // A file's importer has looked at all the readers itself, and spells some products in several ops.
    const Graph::Param* codes = find_param(graph, name);
    if (codes && !(std::holds_alternative<BlockFormat>(weight.coding) && read_otherwise.contains(codes->id)))
      weights.push_back(weight);
  }
  return weights;
}

int64_t given_rank(const Graph& graph, const UpdatableWeight& weight) {
  const GivenValue* a = find_given(graph, weight.name + kUpdateA);
  // Declaring the parameter reports one of another shape.
  return a ? std::max<int64_t>(a->tensor.element_count() / weight.shape[1], 1) : 0;
}

bool is_given_in_f32(const Graph& graph, const std::string& name) {
  const GivenValue* given = find_given(graph, name);
  return given && !given->is_flat && given->tensor.dtype() == DType::F32;
}

Value with_given_update(const Value& product, const Value& x, const UpdatableWeight& weight) {
  Graph& graph = x.graph();
  offer_update(graph, weight);
  const int64_t rank = given_rank(graph, weight);
  if (rank == 0) return product;
  ParamOptions named{.aliases = find_param(graph, weight.name)->aliases};
  named.aliases.push_back(weight.name);
  const auto factor = [&](const char* suffix, const Shape& shape) {
    return transpose(cast(graph.param(weight.name + suffix, Tensor::zeros(shape), named), x.dtype()));
  };
  const Value narrow = matmul(x, factor(kUpdateA, weight.shape.with(0, rank)));
  return product + matmul(narrow, factor(kUpdateB, weight.shape.with(1, rank)));
}

Value with_given_update(const Value& product, const Value& x, const Value& bytes, BlockFormat format) {
  if (bytes.node().kind != OpKind::Parameter || bytes.shape().element_count() == 0) return product;
  return with_given_update(product, x,
                           {.name = bytes.node().name, .shape = {bytes.shape()[0], x.shape()[-1]}, .coding = format});
}

}  // namespace cotan
