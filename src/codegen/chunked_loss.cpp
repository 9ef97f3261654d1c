// A chunk takes a product for its logits, one kernel that turns them into their cotangent where they lie, and a product
// for each gradient. Barriers make the chunks take turns, and so share their memory.
#include "codegen/chunked_loss.h"

#include <utility>

#include "codegen/quantized.h"
#include "ops/building.h"
#include "ops/linear_cross_entropy.h"
#include "ops/rewrite.h"

namespace cotan {
namespace {

using Settings = LinearCrossEntropyAttributes;

constexpr ReduceOptions kKeep{.keep_dims = true};
constexpr int64_t kWholeTiles = 256;        // rows
constexpr int64_t kSmallBytes = 128 << 20;  // fewer logits than these are not worth reading the weights twice for

Value after(const Value& x, Values awaited) {
  awaited.insert(awaited.begin(), x);
  return emit(OpKind::Barrier, awaited);
}

/// As many rows in each chunk as in the others, and whole tiles of them where there is room for one.
int64_t rows_per_chunk(int64_t rows, int64_t row_bytes, int64_t most_bytes) {
  const int64_t allowed = std::min(std::max(rows * row_bytes / 2, kSmallBytes), most_bytes) / row_bytes;
  if (allowed >= rows) return rows;
  const int64_t unit = allowed >= kWholeTiles ? kWholeTiles : 1, units = (rows + unit - 1) / unit;
  const int64_t most_units = std::max<int64_t>(allowed / unit, 1), chunks = (units + most_units - 1) / most_units;
  return (units + chunks - 1) / chunks * unit;
}

/// The output layer's matrix [C, K].
struct Head {
  Value floats;  ///< Null if the products read it as it is stored.
  QuantizedMatrix stored;

  Value forward(const Value& x) const { return floats ? matmul(x, transpose(floats)) : quantized_matmul(x, stored); }
  Value backward(const Value& cotangent) const {
    if (floats) return matmul(cotangent, floats);
    Values operands = stored.stored;
    operands.insert(operands.begin(), cotangent);
    return emit(OpKind::QuantizedMatMulBackward, operands, make_attributes(stored.attributes));
  }
};

/// Some rows. What has one value for each is a column.
class Chunk {
 public:
  Chunk(const Application& op, const Value& product, const Value& labels)
      : op_(op),
        settings_(op.attributes<Settings>()),
        count_(product.shape()[1]),
        is_ignored_(equal(unsqueeze(labels, {1}), settings_.ignore_index)),
        labels_(where(is_ignored_, 0, unsqueeze(labels, {1}))),
        classes_(op.graph.iota(product.shape(), 1, DType::I32)) {
    const Value bias = settings_.has_bias ? broadcast_to(op[Settings::kBiasOperand], product.shape()) : Value();
    picked_ = logits_of(at_label(product), bias ? at_label(bias) : Value());
    logits_ = logits_of(after(product, {picked_}), bias);  // so that its kernel is the last to read the product
    shift_ = reduce_max(logits_, {1}, kKeep);
    shifted_ = logits_ - shift_;
    log_sum_ = log(sum(exp(shifted_), {1}, kKeep));
  }

  Value losses() const {
    Value aim = picked_ - shift_;
    if (const double smoothing = settings_.smoothing; smoothing > 0)
      aim = aim * (1 - smoothing) + sum(shifted_, {1}, kKeep) * (smoothing / static_cast<double>(count_));
    return flatten(where(is_ignored_, 0, log_sum_ - aim));
  }

  Value best() const {
    const Value is_largest = equal(logits_, shift_) | not_equal(logits_, logits_);
    const Value first = reduce_min(where(is_largest, classes_, count_), {1}, kKeep);
    return flatten(where(is_ignored_, 0, cast(first, DType::I64)));
  }

  /// Of the product, in its type.
  Value cotangent(const Value& dy) const {
    Value errors = exp(shifted_ - log_sum_);
    errors = where(equal(classes_, cast(labels_, DType::I32)), errors - (1 - settings_.smoothing), errors);
    if (settings_.smoothing > 0) errors = errors - settings_.smoothing / static_cast<double>(count_);
    if (settings_.cap > 0) {
      const Value squashed = logits_ * (1 / settings_.cap);
      errors = errors * (1 - squashed * squashed);
    }
    return cast(where(is_ignored_, 0, errors * scaled(unsqueeze(dy, {1}))), op_[0].dtype());
  }

 private:
  Value scaled(const Value& x) const { return settings_.scale == 1 ? x : x * settings_.scale; }

  Value logits_of(const Value& product, const Value& bias) const {
    const Value wide = widen(product), z = scaled(bias ? wide + cast(bias, wide.dtype()) : wide);
    return settings_.cap > 0 ? tanh(z * (1 / settings_.cap)) * settings_.cap : z;
  }

  /// This is also what reports a label out of range, under the op's name.
  Value at_label(const Value& rows) const {
    return append(op_.graph, {.kind = OpKind::Gather,
                              .operands = {rows.id(), labels_.id()},
                              .results = {{labels_.shape(), rows.dtype()}},
                              .name = op_.node.name.empty() ? to_string(op_.node.kind) : op_.node.name.text(),
                              .attributes = make_attributes(IndexAttributes{.axis = 1, .wraps = false})})[0];
  }

  const Application& op_;
  const Settings& settings_;
  int64_t count_;
  Value is_ignored_, labels_, classes_;
  Value picked_, logits_, shift_, shifted_, log_sum_;
};

class ChunkedLoss {
 public:
  ChunkedLoss(const Application& op, std::vector<bool> is_read, int64_t most_bytes, ChunkKernel kernel)
      : op_(op),
        settings_(op.attributes<Settings>()),
        kernel_(kernel),
        is_read_(std::move(is_read)),
        results_(is_read_.size()) {
    const auto weights = op.operands.begin() + static_cast<ptrdiff_t>(settings_.weights_operand());
    const int64_t row_bytes = weights->shape()[0] * static_cast<int64_t>(size_of(op[0].dtype()));
    rows_ = rows_per_chunk(op[0].shape()[0], row_bytes, most_bytes);
    if (!settings_.quantized) {
      head_.floats = *weights;
      return;
    }
    head_.stored = stored_matrix(op);
    const bool is_decoded_once = rows_ < op[0].shape()[0] && row_bytes * head_.stored.depth() <= most_bytes;
    if (is_decoded_once) head_.floats = decode(head_.stored, op[0].dtype());
  }

  Values run() && {
    Values previous;
    for (int64_t first = 0; first < op_[0].shape()[0]; first += rows_) {
      const Range range{first, first + rows_};
      const Value x = slice(op_[0], 0, range);
      const Value product = head_.forward(previous.empty() ? x : after(x, previous));
      const Values made = op_of(op_.node).is_backward ? gradients(x, product, range) : scores(product, range);
      previous.clear();
      for (size_t index = 0; index < made.size(); ++index) {
        const bool is_by_row = index < Settings::kBiasResult;
        if (is_by_row || results_[index].empty()) {
          results_[index].push_back(made[index]);
        } else {
          results_[index][0] = widen(made[index]) + widen(results_[index][0]);
        }
        if (is_read_[index]) previous.push_back(results_[index].back());
      }
    }
    Values results;
    for (const Values& parts : results_)
      results.push_back(cast(parts.size() == 1 ? parts[0] : concat(parts, 0), op_.node.results[results.size()].dtype));
    return results;
  }

 private:
  // The results of each op for one chunk.

  Values scores(const Value& product, const Range& range) const {
    const Chunk chunk(op_, product, slice(op_[1], 0, range));
    return {chunk.losses(), chunk.best()};
  }

  Values gradients(const Value& x, const Value& product, const Range& range) const {
    const Value labels = slice(op_[1], 0, range), dy = slice(op_.operands.back(), 0, range);
    Values made = kernel_ ? kernel_(op_, labels, product, dy) : Values();
    if (made.empty()) {
      const Chunk chunk(op_, product, labels);
      made = {chunk.cotangent(dy), chunk.losses()};
    }
    const Value cotangent = std::exchange(made[0], head_.backward(made[0]));
    // In the kernel that takes whole rows, a sum for each class would not fit the registers.
    if (settings_.has_bias) made.push_back(sum(widen(after(cotangent, {made[0]})), {0}));
    if (!settings_.quantized) made.push_back(matmul(transpose(cotangent), x));
    return made;
  }

  const Application& op_;
  const Settings& settings_;
  ChunkKernel kernel_;
  std::vector<bool> is_read_;
  std::vector<Values> results_;  // each one's parts
  int64_t rows_ = 0;
  Head head_;
};

}  // namespace

bool is_linear_cross_entropy(OpKind kind) {
  return kind == OpKind::LinearCrossEntropy || kind == OpKind::LinearCrossEntropyBackward;
}

bool can_chunk(const Graph& graph, const Node& node) {
  const auto& settings = attributes<Settings>(node);
  const Types operands = operand_types(graph, node);
  const Types weights(operands.begin() + static_cast<ptrdiff_t>(settings.weights_operand()),
                      operands.end() - op_of(node).is_backward);
  return operands[0].shape.element_count() > 0 && weights[0].shape[0] <= INT32_MAX &&
         (!settings.quantized || can_read_spans(weights));
}

Graph chunk_losses(Graph graph, int64_t most_bytes, ChunkKernel kernel) {
  if (std::ranges::none_of(graph.nodes(), is_linear_cross_entropy, &Node::kind)) return graph;
  const ValueMap<int> uses = count_uses(graph);
  return remove_dead_nodes(rewrite(graph, [&](const Application& op, size_t index) -> Values {
    if (!is_linear_cross_entropy(op.node.kind)) return {};
    std::vector<bool> is_read;
    for (uint32_t result = 0; result < op.node.results.size(); ++result)
      is_read.push_back(uses[{static_cast<uint32_t>(index), result}] > 0);
    return ChunkedLoss(op, std::move(is_read), most_bytes, kernel).run();
  }));
}

}  // namespace cotan
