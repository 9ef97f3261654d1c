// Finds the sums of a wide and a thin product, and makes the thin one the start of the wide one's epilogue.
#include "backends/cpu/lowerings/thin_products.h"

#include <numeric>

#include "backends/cpu/calls.h"
#include "backends/cpu/kernels/product.h"
#include "compiler/hoisting.h"
#include "ops/rewrite.h"

namespace cotan::cpu {
namespace {

// A deeper product is bound by its multiply-adds, and not by writing its result.
constexpr int64_t kDeepest = 64;
// With fewer rows its result stays in cache anyway.
constexpr int64_t kFewestRows = 32;

/// C += A B, for a dense A [rows, depth] and a B [depth, columns] with any strides.
struct ThinProduct {
  const Microkernels* kernels;
  int64_t depth, columns, b_row_stride, b_column_stride;

  /// Of the copy of B, whose rows end in a vector of zeros.
  int64_t pitch() const { return odd_lines(columns + kernels->lanes); }
  size_t scratch_bytes() const { return depth * pitch() * sizeof(float); }

  void copy_b(const float* b, float* copy) const {
    for (int64_t k = 0; k < depth; ++k, b += b_row_stride, copy += pitch()) {
      for (int64_t column = 0; column < columns; ++column) copy[column] = b[column * b_column_stride];
      std::fill(copy + columns, copy + pitch(), 0.F);
    }
  }

  /// Also clamps as the epilogue says.
  void add_to(const ResultBlock& block, const float* a, const float* b_copy, float* c, const Epilogue& epilogue) const {
    constexpr int64_t kGroup = 16 * kStripRows;
    int64_t a_rows[kGroup], c_rows[kGroup], steps[kDeepest];
    std::iota(steps, steps + depth, 0);
    for (int64_t done = 0; done < block.rows; done += kGroup) {
      const int64_t rows = std::min(kGroup, block.rows - done), first = block.first_row + done;
      for (int64_t row = 0; row < rows; ++row)
        a_rows[row] = (first + row) * depth, c_rows[row] = (first + row) * columns;
      kernels->multiply({.rows = rows,
                         .columns = block.columns,
                         .depth = depth,
                         .a = a,
                         .a_rows = a_rows,
                         .a_depth = steps,
                         .b = b_copy + block.first_column,
                         .b_panel_stride = kernels->panel_columns,
                         .b_depth_stride = pitch(),
                         .c = c + block.first_column,
                         .c_rows = c_rows,
                         .addend = c + block.first_column,
                         .low = epilogue.low,
                         .high = epilogue.high});
    }
  }
};

/// The thin product's A and B follow the wide one's operands.
Routine lower_sum(const Lowering& wide_lowering, Site site) {
  const View b = site.operands.back();
  const size_t own = site.operands.size() - 2;
  site.operands.resize(own);
  site.dtypes.resize(own);
  const Routine wide = wide_lowering.lower(site);
  const ThinProduct thin{.kernels = &microkernels(active_isa()),
                         .depth = b.shape[0],
                         .columns = b.shape[1],
                         .b_row_stride = b.strides[0],
                         .b_column_stride = b.strides[1]};
  return {wide.name + " with update", thin.scratch_bytes() + wide.scratch_bytes, [=](const Invocation& run) {
            auto* const b_copy = static_cast<float*>(run.scratch);
            thin.copy_b(run.operand(own + 1), b_copy);
            const auto finish = [&](const ResultBlock& block, int worker) {
              thin.add_to(block, run.operand(own), b_copy, run.result(), run.epilogue);
              if (run.epilogue.on_block) run.epilogue.on_block(block, worker);
            };
            wide.run({run.operands,
                      run.results,
                      static_cast<char*>(run.scratch) + thin.scratch_bytes(),
                      {.bias = run.epilogue.bias, .residual = run.epilogue.residual, .on_block = finish}});
          }};
}

/// wide + thin + rest, where there may be no rest.
struct Sum {
  const Node *wide, *thin;
  std::optional<ValueId> rest;
};

class SumFinder {
 public:
  explicit SumFinder(const Graph& graph) : graph_(graph), uses_(count_uses(graph)), frozen_(frozen_nodes(graph)) {}

  /// A backward pass adds its products one by one, so one of the two may be in the sum before.
  std::optional<Sum> find(const Node& node) const {
    if (node.kind != OpKind::Add) return std::nullopt;
    for (const size_t side : {0, 1}) {
      const Node *one = sole_source(node.operands[side]), *other = sole_source(node.operands[1 - side]);
      if (are_wide_and_thin(one, other)) return Sum{.wide = one, .thin = other};
      if (!other || other->kind != OpKind::Add) continue;
      for (const size_t inner : {0, 1}) {
        const Node* const earlier = sole_source(other->operands[inner]);
        const ValueId rest = other->operands[1 - inner];
        if (are_wide_and_thin(one, earlier)) return Sum{.wide = one, .thin = earlier, .rest = rest};
        if (are_wide_and_thin(earlier, one)) return Sum{.wide = earlier, .thin = one, .rest = rest};
      }
    }
    return std::nullopt;
  }

 private:
  /// The node that computes a value at each run, but for reshapes. Null if anything else reads it.
  const Node* sole_source(ValueId id) const {
    for (; uses_[id] == 1 && !frozen_[id.node]; id = graph_.nodes()[id.node].operands[0]) {
      if (const Node& node = graph_.nodes()[id.node]; node.kind != OpKind::Reshape) return &node;
    }
    return nullptr;
  }

  bool is_wide(const Node& node) const {
    const auto& [shape, dtype] = node.results[0];
    return node.kind == OpKind::BackendOp && node.results.size() == 1 && dtype == DType::F32 && shape.rank() == 2 &&
           shape[0] >= kFewestRows && graph_.type(node.operands[0]).dtype == DType::F32 &&
           find_lowering(graph_, node)->takes_epilogue;
  }

  bool is_thin(const Node& node) const {
    return node.kind == OpKind::MatMul && graph_.type(node.operands[0]).shape[-1] <= kDeepest &&
           find_direct_lowering(graph_, node);
  }

  bool are_wide_and_thin(const Node* wide, const Node* thin) const {
    return wide && thin && is_thin(*thin) && is_wide(*wide) && thin->results[0] == wide->results[0];
  }

  const Graph& graph_;
  ValueMap<int> uses_;
  std::vector<bool> frozen_;
};

}  // namespace

Graph absorb_thin_products(Graph graph) {
  const SumFinder finder(graph);
  if (std::ranges::none_of(graph.nodes(), [&](const Node& node) { return finder.find(node).has_value(); }))
    return graph;

  Graph target(graph.name());
  Rewriter rewriter(graph, target);
  rewriter.copy_declarations();
  rewriter.run([&](const Application& op, size_t) -> Values {
    const std::optional<Sum> sum = finder.find(op.node);
    if (!sum) return {};
    Values operands;
    for (const Node* product : {sum->wide, sum->thin})
      for (const ValueId operand : product->operands) operands.push_back(rewriter[operand]);
    const Lowering& wide = *find_lowering(graph, *sum->wide);
    const Lowering lowering{
        .lower = [wide](const Site& site) { return lower_sum(wide, site); },
        .reads_strided = [](const Node& node, size_t operand,
                            const View&) { return operand + 1 == node.operands.size(); },
        .takes_epilogue = true,
        .flops = wide.flops + op_of(*sum->thin).flops(*sum->thin, operand_types(graph, *sum->thin))};
    const NameScope scope(target, sum->wide->name);
    const Value both =
        emit_step(sum->wide->attributes->text + " with update", lowering, operands, sum->wide->results)[0];
    return {sum->rest ? reshape_like(rewriter[*sum->rest], op[0]) + reshape_like(both, op[0])
                      : reshape_like(both, op[0])};
  });
  rewriter.finish();
  return remove_dead_nodes(std::move(target));
}

}  // namespace cotan::cpu
