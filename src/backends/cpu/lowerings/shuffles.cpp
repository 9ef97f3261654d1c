// Recognises a shuffle of channels in its usual spelling: a reshape into groups, a transpose, and a reshape back.
#include "backends/cpu/kernels/joined_rows.h"
#include "backends/cpu/lowerings/layer_graph.h"
#include "backends/cpu/lowerings/layer_rewrites.h"
#include "ops/rewrite.h"
#include "transforms/raise_matchers.h"

namespace cotan::cpu {
namespace {

// With more groups it is a transpose like any other.
constexpr int64_t kMostGroups = 8;
constexpr double kCyclesPerElement = 0.3;

struct Shuffle {
  Value image;
  int64_t groups;
};

/// The shuffle that a reshape of `swapped` completes, if any.
std::optional<Shuffle> find_shuffle(const Node& reshape, const Value& swapped) {
  const auto& [shape, dtype] = reshape.results[0];
  if (dtype != DType::F32 || shape.rank() != 4 || shape.element_count() == 0) return std::nullopt;
  const auto* transpose = find_attributes<TransposeAttributes>(swapped.node());
  if (!transpose || (transpose->order != Ints{0, 2, 1, 3, 4} && transpose->order != Ints{0, 2, 1, 3}))
    return std::nullopt;
  const Value grouped = operand(swapped);
  const int64_t groups = grouped.shape()[1];
  if (grouped.node().kind != OpKind::Reshape || operand(grouped).shape() != shape) return std::nullopt;
  if (grouped.shape()[0] != shape[0] || groups * grouped.shape()[2] != shape[1] || groups > kMostGroups)
    return std::nullopt;
  return Shuffle{operand(grouped), groups};
}

/// Each group of the channels, channels last: the parts of a concat if those are the groups, and otherwise slices.
Values groups_of(const Shuffle& shuffle) {
  const auto& [image, count] = shuffle;
  const int64_t width = image.shape()[1] / count;
  Values groups;
  if (image.node().kind == OpKind::Concat) groups = values_of(image.node().operands, image.graph());
  const auto is_group = [&](const Value& part) { return part.shape() == image.shape().with(1, width); };
  if (std::ssize(groups) != count || !std::ranges::all_of(groups, is_group)) {
    groups.clear();
    for (int64_t group = 0; group < count; ++group)
      groups.push_back(slice(image, 1, {group * width, (group + 1) * width}));
  }
  for (Value& group : groups) group = transpose(group, {0, 2, 3, 1});
  return groups;
}

Routine lower_interleaving(const Site& site) {
  std::vector<int64_t> pitches;
  for (const View& group : site.operands) pitches.push_back(*pitch_of(group));
  const int64_t width = site.operands[0].shape[-1], rows = site.operands[0].shape.element_count() / width;
  return {"interleave", 0, [=, isa = active_isa(), threads = site.threads](const Invocation& run) {
            RowPart parts[kMostGroups];
            for (size_t group = 0; group < pitches.size(); ++group)
              parts[group] = {run.operand(group), width, pitches[group]};
            const double cycles = kCyclesPerElement * static_cast<double>(width * std::ssize(pitches));
            parallel_ranges(threads, rows, cycles, [&](int64_t begin, int64_t end, int) {
              interleave_rows(isa, {parts, pitches.size()}, begin, end - begin, run.result());
            });
          }};
}

}  // namespace

Graph interleave_shuffles(Graph graph) {
  const auto is_shuffle = [&](const Node& node) {
    return node.kind == OpKind::Reshape && find_shuffle(node, graph.value(node.operands[0]));
  };
  if (!LayerGraph::has_convolutions(graph) || std::ranges::none_of(graph.nodes(), is_shuffle)) return graph;
  return rewrite(graph, [](const Application& op, size_t) -> Values {
    const std::optional<Shuffle> shuffle =
        op.node.kind == OpKind::Reshape ? find_shuffle(op.node, op[0]) : std::nullopt;
    if (!shuffle) return {};
    const Values groups = groups_of(*shuffle);
    const Lowering lowering{.lower = lower_interleaving, .reads_strided = [](const Node&, size_t, const View& view) {
                              return pitch_of(view).has_value();
                            }};
    const TensorType type{groups[0].shape().with(3, op.type().shape[1]), DType::F32};
    return {transpose(emit_step("interleave", lowering, groups, {type})[0], {0, 3, 1, 2})};
  });
}

}  // namespace cotan::cpu
