// Makes the input of a 1x1 convolution a few rows at a time, so that it never reaches memory.
//
// In a densely connected block each layer reads the concat of all the layers before it, through a norm of its own. Here
// none of those concats is made: each layer reads the parts.
#include <map>

#include "backends/cpu/calls.h"
#include "backends/cpu/kernels/joined_rows.h"
#include "backends/cpu/kernels/product.h"
#include "backends/cpu/lowerings/layer_graph.h"
#include "backends/cpu/lowerings/layer_rewrites.h"
#include "compiler/per_channel.h"
#include "compiler/widened.h"
#include "ops/rewrite.h"

namespace cotan::cpu {
namespace {

constexpr int kChannelAxis = 3;
// A step's other operands are a centre, a scale, a shift and the filters.
constexpr size_t kMostParts = kMaxCallTensors - 4;
constexpr double kCyclesPerElement = 0.3;

/// nonlinearity((concat(parts) - centre) * scale + shift), of which all but the parts may be missing.
struct Input {
  std::vector<ValueId> parts;
  std::optional<ValueId> centre, scale, shift, nonlinearity;
  bool scales_by_image = false;

  bool has_norm() const { return centre || scale || shift; }
};

class InputFinder {
 public:
  InputFinder(const Graph& graph, int threads) : graph_(graph), layers_(graph), threads_(threads) {}

  /// By the node that each replaces: a convolution that reads it or, failing that, its own last one.
  std::map<uint32_t, Input> find() const {
    std::map<uint32_t, Input> found;
    for (uint32_t index = 0; index < graph_.nodes().size(); ++index) {
      const ValueId value{index, 0};
      if (const auto layer = layers_.layer_at(value); layer && is_pointwise(*layer)) {
        const ValueId x = layers_.node(value).operands[0];
        if (layers_.uses(x) > 1) continue;
        const Input input = input_at(x);
        if (!is_worth_making(input, graph_.type(x))) continue;
        found.erase(x.node);
        found.emplace(index, input);
      } else if (is_image(value) && nonlinearity_of(layers_.node(value))) {
        const Input input = input_at(value);
        if (input.has_norm() && input.parts.size() > 1) found.emplace(index, input);
      }
    }
    return found;
  }

 private:
  bool is_image(ValueId value) const {
    const auto& [shape, dtype] = graph_.type(value);
    return layers_.uses(value) > 0 && !layers_.is_frozen(value) && dtype == DType::F32 && shape.rank() == 4 &&
           shape.element_count() > 0;
  }

  /// Goes back from a value through what nothing else reads.
  Input input_at(const ValueId end) const {
    Input input;
    ValueId value = end;
    const auto is_private = [&] { return value == end || layers_.uses(value) == 1; };
    const auto take = [&](OpKind kind, std::optional<ValueId>& numbers) {
      if (const auto found = is_private() ? layers_.with_channels(value, kind) : std::nullopt)
        numbers = found->numbers, value = found->image;
    };
    if (nonlinearity_of(layers_.node(value))) input.nonlinearity = value, value = layers_.node(value).operands[0];
    take(OpKind::Add, input.shift);
    take(OpKind::Mul, input.scale);
    if (const Node& node = layers_.node(value); !input.scale && node.kind == OpKind::Mul && is_private()) {
      const size_t side = is_same_for_all_pixels(node.operands[0]) ? 0 : 1;
      input.scales_by_image = is_same_for_all_pixels(node.operands[side]);
      if (input.scales_by_image) input.scale = node.operands[side], value = node.operands[1 - side];
    }
    take(OpKind::Sub, input.centre);
    input.parts = parts_of(value);
    return input;
  }

  bool is_same_for_all_pixels(ValueId value) const {
    const std::optional<View> view = view_of_source(graph_.value(value));
    return view && view->strides[1] == 0 && view->strides[2] == 0;
  }

  /// Also through concats of concats, as far as a step has room for their parts.
  std::vector<ValueId> parts_of(ValueId value) const {
    std::vector<ValueId> parts{value};
    for (size_t index = 0; index < parts.size();) {
      const Node& node = layers_.node(parts[index]);
      const auto has_elements = [&](ValueId part) { return graph_.type(part).shape.element_count() > 0; };
      if (node.kind != OpKind::Concat || attributes<AxisAttributes>(node).axis != kChannelAxis ||
          parts.size() - 1 + node.operands.size() > kMostParts || !std::ranges::all_of(node.operands, has_elements)) {
        ++index;
        continue;
      }
      parts.insert(parts.erase(parts.begin() + index), node.operands.begin(), node.operands.end());
    }
    return parts;
  }

  /// A plain concat costs nothing where layers write straight into it, and a pass that scales an image costs less than
  /// this way does, unless the image is too large for L2.
  bool is_worth_making(const Input& input, const TensorType& type) const {
    if (input.parts.size() > 1) return input.has_norm();
    return input.scales_by_image && static_cast<int64_t>(type.byte_count()) >= threads_ * cache_sizes().l2_bytes;
  }

  const Graph& graph_;
  LayerGraph layers_;
  int threads_;
};

/// Makes blocks of an input, at run time. The step's operands are the parts, and then the numbers that there are.
class InputRows {
 public:
  InputRows(const Input& input, const Nonlinearity& nonlinearity, const Site& site) : nonlinearity_(nonlinearity) {
    size_t place = 0;
    for (; place < input.parts.size(); ++place) {
      const View& part = site.operands[place];
      parts_.push_back({.columns = part.shape[kChannelAxis], .pitch = *pitch_of(part)});
      columns_ += parts_.back().columns;
    }
    if (input.centre) centre_ = place++;
    if (input.scale) scale_ = place++;
    if (input.shift) shift_ = place;
    const Shape& shape = site.operands[0].shape;
    rows_ = shape[0] * shape[1] * shape[2];
    rows_per_scale_ = input.scales_by_image ? shape[1] * shape[2] : rows_;
    if (input.scale) scale_pitch_ = *pitch_of(site.operands[scale_]);
  }

  int64_t rows() const { return rows_; }
  int64_t columns() const { return columns_; }

  void make(const Invocation& run, const ResultBlock& block, float* to, int64_t pitch) const {
    RowPart parts[kMostParts];
    for (size_t index = 0; index < parts_.size(); ++index)
      parts[index] = {run.operand(index), parts_[index].columns, parts_[index].pitch};
    const auto numbers = [&](size_t place) { return place > 0 ? run.operand(place) : nullptr; };
    const int64_t end = block.first_row + block.rows;
    for (int64_t row = block.first_row, count = 0; row < end; row += count, to += count * pitch) {
      const int64_t image = row / rows_per_scale_;
      count = std::min(end, (image + 1) * rows_per_scale_) - row;
      const ColumnMap map{.centre = numbers(centre_),
                          .scale = numbers(scale_) + image * scale_pitch_,
                          .shift = numbers(shift_),
                          .nonlinearity = nonlinearity_};
      join_rows(isa_, {parts, parts_.size()}, map, {row, count, block.first_column, block.columns}, to, pitch);
    }
  }

 private:
  Isa isa_ = active_isa();
  Nonlinearity nonlinearity_;
  std::vector<RowPart> parts_;                 // without their data
  size_t centre_ = 0, scale_ = 0, shift_ = 0;  // among the operands, or 0 for none
  int64_t rows_, columns_ = 0, rows_per_scale_, scale_pitch_ = 0;
};

Routine lower_alone(const InputRows& input, int threads) {
  return {"join", 0, [input, threads](const Invocation& run) {
            const int64_t columns = input.columns();
            const double cycles = kCyclesPerElement * static_cast<double>(columns);
            parallel_ranges(threads, input.rows(), cycles, [&](int64_t begin, int64_t end, int) {
              input.make(run, {begin, end - begin, 0, columns}, run.result() + begin * columns, columns);
            });
          }};
}

/// The filters are the last operand.
Routine lower_with_layer(const InputRows& input, const Site& site) {
  const int64_t depth = input.columns(), columns = result_shape(site.node)[kChannelAxis];
  const Product product({.a_rows = {{input.rows(), depth}},
                         .a_depth = {{depth, 1}},
                         .b_depth = {{depth, 1}},
                         .columns = columns,
                         .b_column_stride = depth,
                         .c_rows = {{input.rows(), site.result_pitch > 0 ? site.result_pitch : columns}},
                         .b_is_packed = true,
                         .b_type = site.dtypes.back(),
                         .a_is_made = true},
                        site.threads);
  return {"conv (1x1) of joined input", product.scratch_floats() * sizeof(float),
          [input, product, filters = site.operands.size() - 1](const Invocation& run) {
            const auto make = [&](const ResultBlock& block, float* to, int64_t pitch) {
              input.make(run, block, to, pitch);
            };
            product.run(RowSource{make}, run.operands[filters], run.result(), run.epilogue,
                        static_cast<float*>(run.scratch));
          }};
}

Values operands_of(const Input& input, Rewriter& rewriter) {
  Values operands;
  for (const ValueId part : input.parts) operands.push_back(rewriter[part]);
  const auto add_numbers = [&](const std::optional<ValueId>& numbers) {
    if (numbers) operands.push_back(channel_vector(rewriter[*numbers], kChannelAxis));
  };
  add_numbers(input.centre);
  if (input.scales_by_image)
    operands.push_back(slice(slice(rewriter[*input.scale], 1, {0, 1}), 2, {0, 1}));
  else
    add_numbers(input.scale);
  add_numbers(input.shift);
  return operands;
}

Values emit_input(const Graph& graph, const Input& input, const Application& op, Rewriter& rewriter, int threads) {
  Values operands = operands_of(input, rewriter);
  std::string identity = fmt::format("join {} {} {} {}", input.centre.has_value(), input.scale.has_value(),
                                     input.shift.has_value(), input.scales_by_image);
  Nonlinearity nonlinearity;
  if (input.nonlinearity) {
    const Node& node = graph.nodes()[input.nonlinearity->node];
    nonlinearity = *nonlinearity_of(node);
    identity += node.attributes ? " " + node.attributes->text : " relu";
  }
  const bool has_layer = op.node.kind == OpKind::Conv;
  const auto lower = [=](const Site& site) {
    const InputRows rows(input, nonlinearity, site);
    return has_layer ? lower_with_layer(rows, site) : lower_alone(rows, site.threads);
  };
  Lowering lowering{.lower = lower,
                    .reads_strided = [](const Node&, size_t, const View& view) { return pitch_of(view).has_value(); },
                    .takes_epilogue = has_layer,
                    .writes_pitched = has_layer};
  if (has_layer) {
    const Value weights = before_widening(op[1]);
    const ConvolutionShape shape = convolution_of(op.node, op[0].shape(), op.type().shape);
    const Convolution plan(shape, ConvolutionPass::Forward, true, threads, weights.dtype());
    operands.push_back(emit_packed_filters(op.node, plan, weights));
    identity += " for conv";
    lowering.flops = op_of(op.node).flops(op.node, {op[0].type(), op[1].type()});
  }
  return emit_step(identity, std::move(lowering), operands, op.node.results);
}

}  // namespace

Graph join_inputs(Graph graph, int threads) {
  if (!LayerGraph::has_convolutions(graph)) return graph;
  const std::map<uint32_t, Input> inputs = InputFinder(graph, threads).find();
  if (inputs.empty()) return graph;

  Graph target(graph.name());
  Rewriter rewriter(graph, target);
  rewriter.copy_declarations();
  rewriter.run([&](const Application& op, size_t index) -> Values {
    const auto found = inputs.find(index);
    return found == inputs.end() ? Values() : emit_input(graph, found->second, op, rewriter, threads);
  });
  rewriter.finish();
  return target;
}

}  // namespace cotan::cpu
