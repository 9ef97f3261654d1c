// Follows a packing step's operands back to parameters, with the view that each has of the operand.
#include "compiler/unpacking.h"

#include <cstring>

#include "ir/elements.h"

namespace cotan {
namespace {

constexpr int kLongestWay = 16;  // in nodes; real ones have three or four
constexpr int64_t kTile = 16;    // the cache lines of so many columns stay in L1, even at a stride of a power of two

class Search {
 public:
  Search(const Graph& graph, size_t least_bytes) : graph_(graph), least_bytes_(least_bytes) {}

  std::vector<Unpacking> from(const Node& step) && {
    enter(step, 0);
    return std::move(found_);
  }

 private:
  void enter(const Node& node, int length) {
    const auto* step = find_attributes<StepAttributes>(node);
    if (!step || !step->unpack) return;
    const Types types = operand_types(graph_, node);
    for (size_t operand = 0; operand < types.size(); ++operand) {
      stages_.push_back({step->unpack, types, operand, {}});
      follow(node.operands[operand], dense_view(types[operand].shape), length + 1);
      stages_.pop_back();
    }
  }

  /// `view` is where the value lies in the operand of the last stage.
  void follow(ValueId value, const View& view, int length) {
    if (length > kLongestWay || graph_.type(value).byte_count() < least_bytes_) return;
    const Node& node = graph_.nodes()[value.node];
    stages_.back().view = view;
    if (node.kind == OpKind::Parameter) return found_.push_back({node.name, stages_});
    if (node.kind == OpKind::BackendOp && node.results.size() == 1) return enter(node, length);
    int64_t position = 0;
    for (const ValueId operand : node.operands) {
      const Shape& shape = graph_.type(operand).shape;
      if (const std::optional<View> part = operand_view(node, view, shape, position))
        follow(operand, *part, length + 1);
    }
  }

  /// Where an operand of that shape lies, given where the result does. `position` moves along a concat's axis.
  static std::optional<View> operand_view(const Node& node, const View& result, const Shape& shape, int64_t& position) {
    Ints start(shape.rank(), 0);
    switch (node.kind) {
      case OpKind::Reshape: return reshaped(result, shape);
      case OpKind::Transpose: {
        View view{shape, {}, result.offset};
        const Ints& order = attributes<TransposeAttributes>(node).order;
        for (size_t axis = 0; axis < order.size(); ++axis) view.strides[order[axis]] = result.strides[axis];
        return view;
      }
      case OpKind::Concat: {
        const int64_t axis = attributes<AxisAttributes>(node).axis;
        start[axis] = position;
        position += shape[axis];
        [[fallthrough]];
      }
      case OpKind::Broadcast: return sliced(result, shape, start, Ints(shape.rank(), 1));
      default: return std::nullopt;
    }
  }

  const Graph& graph_;
  size_t least_bytes_;
  std::vector<Unpacking::Stage> stages_;
  std::vector<Unpacking> found_;
};

/// Copies a view's elements in their order, a strip of columns at a time.
template <class Element>
void copy_view(const void* buffer, const View& view, void* dense) {
  const int rank = view.shape.rank(), outer_rank = std::max(rank - 2, 0);
  const int64_t columns = view.shape[-1], column_stride = view.strides[rank - 1];
  const int64_t rows = rank > 1 ? view.shape[-2] : 1, row_stride = rank > 1 ? view.strides[rank - 2] : 0;
  const int64_t strip = column_stride == 1 ? columns : kTile;
  const Ints outer_sizes(view.shape.begin(), view.shape.begin() + outer_rank);
  const Ints outer_strides(view.strides.begin(), view.strides.begin() + outer_rank);
  auto* to = static_cast<Element*>(dense);
  for (const int64_t offset : strided_offsets(outer_sizes, outer_strides, view.offset)) {
    const Element* from = static_cast<const Element*>(buffer) + offset;
    for (int64_t first = 0; first < columns; first += strip) {
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t column = first; column < std::min(first + strip, columns); ++column)
          std::memcpy(to + row * columns + column, from + row * row_stride + column * column_stride, sizeof(Element));
      }
    }
    to += rows * columns;
  }
}

void undo(const Unpacking::Stage& stage, const Tensors& results, void* data) {
  const TensorType& type = stage.operands[stage.operand];
  const bool is_whole = stage.view.is_contiguous() && stage.view.shape.element_count() == type.shape.element_count();
  Tensors temporaries;
  std::vector<void*> operands;
  for (const auto& [shape, dtype] : stage.operands) {
    const bool is_direct = is_whole && operands.size() == stage.operand;
    operands.push_back(is_direct ? data : temporaries.emplace_back(Tensor::empty(shape, dtype)).mutable_raw());
  }
  std::vector<const void*> packed;
  for (const Tensor& result : results) packed.push_back(result.raw());
  stage.unpack(packed.data(), operands.data());
  if (is_whole) return;
  const size_t width = size_of(type.dtype);
  const auto copy = width == 1   ? copy_view<uint8_t>
                    : width == 2 ? copy_view<uint16_t>
                    : width == 4 ? copy_view<uint32_t>
                                 : copy_view<uint64_t>;
  copy(operands[stage.operand], coalesced(stage.view), data);
}

}  // namespace

std::string describe(const StepAttributes& step) { return step.identity; }

void Unpacking::run(Tensors results, void* data) const {
  for (const Stage& stage : std::span(stages).first(stages.size() - 1)) {
    const Tensor earlier = Tensor::empty(stage.view.shape, stage.operands[stage.operand].dtype);
    undo(stage, results, earlier.mutable_raw());
    results = {earlier};
  }
  undo(stages.back(), results, data);
}

std::vector<Unpacking> find_unpackings(const Graph& graph, const Node& step, size_t least_bytes) {
  return Search(graph, least_bytes).from(step);
}

}  // namespace cotan
