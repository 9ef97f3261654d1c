// Gathers products of a few rows into projections: those that share x, with the norm before them, and with the gate or
// the biases after them.
#include <map>
#include <set>

#include "backends/cuda/calls/projection.h"
#include "backends/cuda/rewrites.h"
#include "codegen/quantized.h"
#include "compiler/hoisting.h"
#include "compiler/widened.h"
#include "ops/building.h"
#include "ops/rewrite.h"

namespace cotan::cuda {
namespace {

constexpr int64_t kFewestWeights = 1 << 18;  // of x's own type; fewer are left to the kernels for small products

/// Products that one kernel can do, as their places in the graph.
using Siblings = std::vector<uint32_t>;

class ProjectionFitter {
 public:
  ProjectionFitter(const Graph& source, const CardFacts& card, bool skips_casts)
      : source_(source),
        card_(card),
        skips_casts_(skips_casts),
        frozen_(frozen_nodes(source)),
        uses_(count_uses(source)),
        last_readers_(source, -1),
        target_(source.name()),
        rewriter_(source, target_) {}

  /// Nothing if the graph has no such product.
  std::optional<Graph> run() && {
    const std::map<uint32_t, Siblings> by_first = find_siblings();
    if (by_first.empty()) return std::nullopt;
    rewriter_.copy_declarations();
    rewriter_.run([&](const Application& /*op*/, size_t index) {
      const auto found = by_first.find(index);
      return found == by_first.end() ? Values() : Values{project(found->second)};
    });
    rewriter_.finish();
    return remove_dead_nodes(std::move(target_));
  }

 private:
  const Node& at(size_t index) const { return source_.nodes()[index]; }

  /// The matrix [N, K] of a `MatMul`, if it is frozen, and lies in memory row by row.
  std::optional<TensorType> dense_matrix(const Node& product) const {
    if (product.results[0].shape.rank() != 2 || !is_float(product.results[0].dtype)) return std::nullopt;
    ValueId stored = product.operands[1];
    if (!frozen_[stored.node] || frozen_[product.operands[0].node]) return std::nullopt;
    const Shape& shape = source_.type(stored).shape;
    const bool is_narrow = is_widened(source_, stored);
    if (!is_narrow && shape.element_count() < kFewestWeights) return std::nullopt;
    std::vector<const Node*> views;
    for (; op_of(at(stored.node)).op_class == OpClass::View; stored = at(stored.node).operands[0])
      views.push_back(&at(stored.node));
    std::optional<View> view = dense_view(source_.type(stored).shape);
    for (; view && !views.empty(); views.pop_back()) view = view_through(*views.back(), *view);
    if (!view || !is_aligned_part({{shape[1], shape[0]}, {view->strides[1], view->strides[0]}, view->offset}))
      return std::nullopt;
    return TensorType{{shape[1], shape[0]}, source_.type(is_narrow ? at(stored.node).operands[0] : stored).dtype};
  }

  /// A text that is equal for matrices that are stored alike. Nothing if the node can be no projection.
  std::optional<std::string> storage_of(const Node& node) const {
    if (node.kind != OpKind::MatMul && node.kind != OpKind::QuantizedMatMul) return std::nullopt;
    const Types operands = operand_types(source_, node);
    if (operands[0].shape.element_count() == 0 || node.results[0].shape.element_count() == 0) return std::nullopt;
    Types stored = stored_types(node, operands);
    if (node.kind == OpKind::MatMul) {
      const std::optional<TensorType> matrix = dense_matrix(node);
      if (!matrix) return std::nullopt;
      stored = {*matrix};
    }
    if (!can_project(card_, operands[0], stored, quantized_of(node))) return std::nullopt;
    std::string text = node.attributes ? node.attributes->text : "";
    for (const TensorType& type : stored) text += fmt::format(" {}", type.dtype);
    return text;
  }

  static std::optional<QuantizedAttributes> quantized_of(const Node& product) {
    const auto* quantized = find_attributes<QuantizedAttributes>(product);
    return quantized ? std::optional(*quantized) : std::nullopt;
  }

  std::map<uint32_t, Siblings> find_siblings() {
    const std::vector<bool> live = live_nodes(source_);
    std::map<uint32_t, Siblings> by_first;
    std::map<std::pair<ValueId, std::string>, uint32_t> open;  // by x and storage
    for (uint32_t index = 0; index < live.size(); ++index) {
      if (!live[index]) continue;
      const std::vector<ValueId>& operands = at(index).operands;
      for (const ValueId operand : operands) last_readers_[operand] = static_cast<int>(index);
      const std::optional<std::string> storage = storage_of(at(index));
      if (!storage) continue;
      uint32_t first = index;
      if (std::all_of(operands.begin() + 1, operands.end(), [&](ValueId id) { return frozen_[id.node]; })) {
        uint32_t& earlier = open.try_emplace({operands[0], *storage}, index).first->second;
        if (by_first[earlier].size() == kMostProjectedMatrices) earlier = index;
        first = earlier;
      }
      by_first[first].push_back(index);
    }
    return by_first;
  }

  /// Whether a node only changes the form of its operand.
  bool passes_on(const Node& node) const {
    if (node.kind != OpKind::Cast || !skips_casts_) return node.kind == OpKind::Reshape;
    return accumulator_type(node.results[0].dtype) == DType::F32 &&
           accumulator_type(source_.type(node.operands[0]).dtype) == DType::F32;
  }

  ValueId origin_of(ValueId id) const {
    while (passes_on(at(id.node))) id = at(id.node).operands[0];
    return id;
  }

  std::optional<uint32_t> sole_reader(uint32_t index) const {
    if (uses_[{index, 0}] != 1 || last_readers_[{index, 0}] < 0) return std::nullopt;
    return last_readers_[{index, 0}];
  }

  /// The node that alone reads another, perhaps in another form, if it is of this kind.
  std::optional<uint32_t> sole_reader(uint32_t index, OpKind kind) const {
    std::optional<uint32_t> reader = sole_reader(index);
    while (reader && passes_on(at(*reader))) reader = sole_reader(*reader);
    return reader && at(*reader).kind == kind ? reader : std::nullopt;
  }

  /// Sets the new value of a node, and of the other forms that it then takes.
  void replace(uint32_t replaced, const Value& value) {
    for (std::optional<uint32_t> index = replaced; index && (index == replaced || passes_on(at(*index)));
         index = sole_reader(*index)) {
      const auto& [shape, dtype] = at(*index).results[0];
      rewriter_[{*index, 0}] = cast(reshape_to(value, shape), dtype);
    }
  }

  /// The new value for a frozen one, which the sweep may not have reached.
  Value ahead(ValueId wanted) {
    std::set<uint32_t> missing;
    for (std::vector<ValueId> pending{wanted}; !pending.empty();) {
      const ValueId id = pending.back();
      pending.pop_back();
      if (rewriter_[id] || !missing.insert(id.node).second) continue;
      pending.insert(pending.end(), at(id.node).operands.begin(), at(id.node).operands.end());
    }
    for (const uint32_t index : missing) {
      Application op{target_, at(index)};
      for (const ValueId operand : op.node.operands) op.operands.push_back(rewriter_[operand]);
      uint32_t result = 0;
      for (Value& copy : copy_node(op)) rewriter_[{index, result++}] = std::move(copy);
    }
    return rewriter_[wanted];
  }

  struct Gate {
    Activation kind;
    uint32_t product;  ///< The `Mul`.
  };
  /// Puts the sibling that gates first.
  std::optional<Gate> find_gate(Siblings& siblings) const {
    for (int turn = 0; siblings.size() == 2 && turn < 2; ++turn, std::swap(siblings[0], siblings[1])) {
      const std::optional<uint32_t> activation = sole_reader(siblings[0], OpKind::Activation);
      const std::optional<uint32_t> product = sole_reader(siblings[1], OpKind::Mul);
      if (!activation || !product || sole_reader(*activation, OpKind::Mul) != product) continue;
      if (const Activation kind = attributes<ActivationAttributes>(at(*activation)).kind; can_gate(kind))
        return Gate{kind, *product};
    }
    return std::nullopt;
  }

  /// Gives each sibling its columns.
  void share_out(const Value& joined, const Siblings& siblings) {
    int64_t first = 0;
    for (const uint32_t index : siblings) {
      const int64_t columns = at(index).results[0].shape.element_count() / joined.shape()[0];
      replace(index, slice(joined, 1, {first, first + columns}));
      first += columns;
    }
  }

  /// If a frozen value is added to each sibling, one sum does it for all, and so can be the epilogue.
  void add_biases(const Value& joined, const Siblings& siblings) {
    Siblings sums;
    std::vector<ValueId> biases;
    for (const uint32_t index : siblings) {
      const std::optional<uint32_t> sum = sole_reader(index, OpKind::Add);
      if (!sum) return;
      const std::vector<ValueId>& terms = at(*sum).operands;
      biases.push_back(terms[origin_of(terms[0]).node == index]);
      if (!frozen_[biases.back().node]) return;
      sums.push_back(*sum);
    }
    Values parts;
    for (const ValueId bias : biases)
      parts.push_back(cast(reshape(ahead(bias), {joined.shape()[0], -1}), joined.dtype()));
    share_out(joined + concat(parts, 1), sums);
  }

  /// x, or else the operands of the norm that gives it.
  Values take_norm(ValueId x, ProjectionAttributes& options) {
    const Shape& shape = source_.type(x).shape;
    const Node& norm = at(origin_of(x).node);
    if (norm.kind != OpKind::RmsNorm || norm.operands.size() != 2 || norm.results[0].shape[-1] != shape[1] ||
        source_.type(norm.operands[1]).dtype == DType::F64)
      return {reshape_to(rewriter_[origin_of(x)], shape)};
    options.eps = attributes<NormAttributes>(norm).eps;
    return {reshape_to(rewriter_[norm.operands[0]], shape), rewriter_[norm.operands[1]]};
  }

  /// Sets the new values of all that the projection replaces, and gives that of the earliest sibling.
  Value project(Siblings siblings) {
    const uint32_t earliest = siblings[0];
    ProjectionAttributes options{.matrices = std::ssize(siblings), .quantized = quantized_of(at(earliest))};
    Values operands = take_norm(at(earliest).operands[0], options);
    const std::optional<Gate> gate = find_gate(siblings);
    if (gate) options.gate = gate->kind;

    int64_t columns = 0;
    for (const uint32_t index : siblings) {
      for (const ValueId stored : std::span(at(index).operands).subspan(1))
        operands.push_back(options.quantized ? ahead(stored) : transpose(before_widening(ahead(stored))));
      columns += at(index).results[0].shape[1];
    }
    const TensorType type{{operands[0].shape()[0], gate ? columns / 2 : columns}, operands[0].dtype()};
    const Value result = append(target_, {.kind = OpKind::BackendOp,
                                          .operands = ids_of(operands, target_),
                                          .results = {type},
                                          .attributes = make_attributes(options)})[0];
    if (gate) {
      // The siblings' readers are dead after this.
      for (const uint32_t index : {siblings[0], siblings[1], gate->product}) replace(index, result);
    } else {
      share_out(result, siblings);
      if (siblings.size() > 1) add_biases(result, siblings);
    }
    return rewriter_[{earliest, 0}];
  }

  const Graph& source_;
  const CardFacts& card_;
  bool skips_casts_;
  std::vector<bool> frozen_;
  ValueMap<int> uses_, last_readers_;
  Graph target_;
  Rewriter rewriter_;
};

}  // namespace

Graph fit_projections(Graph graph, const CardFacts& card, bool is_mixed) {
  std::optional<Graph> fitted = ProjectionFitter(graph, card, is_mixed).run();
  return fitted ? std::move(*fitted) : std::move(graph);
}

}  // namespace cotan::cuda
