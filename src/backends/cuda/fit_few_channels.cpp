// Convolutions with only a few channels on one side, as a picture has. Those fill neither a load nor the tensor cores'
// tiles, so the windows of that side are spelled out as a matrix, and the rest is a plain product:
//
//   y = unfold(x)^T w        dw = unfold(x) dy        dx = fold(w dy^T)
//
// With a stride of 1, a convolution to a few channels is the adjoint of one from them, whose window is mirrored.
#include <map>

#include "backends/cuda/calls/unfolding.h"
#include "backends/cuda/rewrites.h"
#include "codegen/rewrites.h"
#include "ops/building.h"
#include "ops/rewrite.h"
#include "ops/window.h"

namespace cotan::cuda {
namespace {

constexpr int64_t kMostFewChannels = 4, kLeastManyChannels = 16;
// The matrix may be so many times as large as the other side, or else have so few rows. Otherwise its bytes cost more
// than the library's idle lanes.
constexpr int64_t kMostGrowth = 3, kFewRows = 32;
constexpr int64_t kLongestLine = 32;  // of a window, which a thread holds
constexpr int64_t kMostPlaces = 1 << 30;
constexpr int64_t kAlignedElements = 8;

int64_t padded(int64_t count) { return parts_of(count, kAlignedElements) * kAlignedElements; }
int64_t count_places(const Shape& image) { return image.element_count() / image[-1]; }
Value as_rows(const Value& image) { return reshape(image, {-1, image.shape()[-1]}); }

/// A convolution from the side with few channels to that with many.
struct Form {
  WindowAttributes window;
  Shape few, many;
  bool is_mirrored = false;

  int64_t rows() const { return few[-1] * Shape(window.window).element_count(); }

  bool gains() const {
    const int64_t taps = rows() / few[-1];
    const bool overlaps = taps > Shape(window.stride).element_count();
    return few[-1] <= kMostFewChannels && many[-1] >= kLeastManyChannels && taps > 1 &&
           window.window.back() <= kLongestLine && std::max(count_places(few), count_places(many)) <= kMostPlaces &&
           (!overlaps || rows() <= std::max(kFewRows, kMostGrowth * many[-1]));
  }

  /// Turns the op's weights into this form's, and back.
  Value turned(const Value& weights) const {
    if (!is_mirrored) return weights;
    const Ints axes = all_axes(weights.rank());
    return move_axis(reverse(weights, {axes.begin() + 2, axes.end()}), 1, 0);
  }
};

std::optional<Form> find_form(const Application& op) {
  WindowAttributes window = op.attributes<WindowAttributes>();
  const OpKind kind = op.node.kind;
  const Shape& x = kind == OpKind::ConvBackwardInput ? op.type().shape : op[0].shape();
  const Shape& y = kind == OpKind::Conv ? op.type().shape : op[kind == OpKind::ConvBackwardWeight].shape();
  if (window.groups > 1 || op.type().dtype == DType::F64 || x.element_count() == 0 || y.element_count() == 0) return {};
  if (Form form{window, x, y}; form.gains()) return form;
  if (std::ranges::max(window.stride) > 1) return {};
  for (int axis = 0; axis < window.spatial_rank(); ++axis)
    for (Ints* padding : {&window.before, &window.after}) (*padding)[axis] = reach(window, axis) - 1 - (*padding)[axis];
  const Form form{window, y, x, true};
  return form.gains() ? std::optional(form) : std::nullopt;
}

class FewChannels {
 public:
  Value fit(const Application& op, const Form& form) {
    if (op.node.kind == OpKind::ConvBackwardWeight) {
      const Value sums = matmul(unfolded(op, op[form.is_mirrored], form), as_rows(op[!form.is_mirrored]));
      Ints sizes = form.window.window;
      sizes.insert(sizes.begin(), form.few[-1]);
      sizes.push_back(form.many[-1]);
      return form.turned(move_axis(reshape(slice(sums, 0, {.stop = form.rows()}), sizes), -1, 0));
    }
    const Value by_rows = as_rows(weights_.of(form.turned(op[1])));
    const Value weights = pad(by_rows, {0, 0}, {padded(form.rows()) - form.rows(), 0});
    if ((op.node.kind == OpKind::Conv) != form.is_mirrored)
      return reshape_to(matmul(transpose(unfolded(op, op[0], form)), weights), form.many);
    return call_kernel(matmul(weights, transpose(as_rows(op[0]))), form.few, {true, form.window, form.many});
  }

 private:
  static Value call_kernel(const Value& operand, const Shape& result, const UnfoldingAttributes& unfolding) {
    return append(operand.graph(), {.kind = OpKind::BackendOp,
                                    .operands = {operand.id()},
                                    .results = {{result, operand.dtype()}},
                                    .attributes = make_attributes(unfolding)})[0];
  }

  /// The backward pass makes a large one again, so that it is not held all the while.
  Value unfolded(const Application& op, const Value& image, const Form& form) {
    const UnfoldingAttributes unfolding{false, form.window, form.many};
    Value& kept = matrices_[{image.id(), describe(unfolding)}];
    const int64_t places = count_places(form.many);
    const Value matrix = kept ? kept : call_kernel(image, {padded(form.rows()), padded(places)}, unfolding);
    if (op.node.kind != OpKind::Conv || form.rows() <= std::max(kFewRows, form.many[-1])) kept = matrix;
    return slice(matrix, 1, {.stop = places});
  }

  WeightCopies weights_{0};
  std::map<std::pair<ValueId, std::string>, Value> matrices_;
};

bool is_convolution(const Node& node) {
  return node.kind == OpKind::Conv || node.kind == OpKind::ConvBackwardInput || node.kind == OpKind::ConvBackwardWeight;
}

}  // namespace

Graph fit_few_channels(Graph graph) {
  if (std::ranges::none_of(graph.nodes(), is_convolution)) return graph;
  FewChannels fitter;
  return rewrite(graph, [&](const Application& op, size_t) -> Values {
    const std::optional<Form> form = is_convolution(op.node) ? find_form(op) : std::nullopt;
    return form ? Values{fitter.fit(op, *form)} : Values();
  });
}

}  // namespace cotan::cuda
