// Attention and its gradients as calls of their kernels.
#include "backends/cpu/kernels/attention.h"

#include "backends/cpu/lowerings/families.h"

namespace cotan::cpu {
namespace {

SequenceStrides sequence_strides(const View& view) { return {view.strides[0], view.strides[1], view.strides[2]}; }
ScoreStrides score_strides(const View& view) {
  return {view.strides[0], view.strides[1], view.strides[2], view.strides[3]};
}

bool attention_reads_strided(const Node& node, size_t operand, const View& view) {
  const auto& options = attributes<AttentionAttributes>(node);
  const bool is_sequence = operand < 3 || operand == options.forward_operand_count() + 3;
  return is_sequence ? view.strides[3] == 1 : operand < options.key_operand();
}

AttentionShape attention_of(const Site& site) {
  const auto& options = attributes<AttentionAttributes>(site.node);
  const View &q = site.operands[0], &k = site.operands[1], &v = site.operands[2];
  // A window wider than this hides nothing, and bounding it keeps sums of positions from overflowing.
  const auto bounded = [widest = q.shape[1] + k.shape[1] + std::abs(options.offset)](std::optional<int64_t> reach) {
    return reach < widest ? reach : std::nullopt;
  };
  return {.batch = q.shape[0],
          .heads = q.shape[2],
          .key_heads = k.shape[2],
          .queries = q.shape[1],
          .keys = k.shape[1],
          .depth = q.shape[3],
          .value_depth = v.shape[3],
          .q = sequence_strides(q),
          .k = sequence_strides(k),
          .v = sequence_strides(v),
          .dy = sequence_strides(site.operands.back()),
          .mask = options.has_mask ? score_strides(site.operands[options.mask_operand()]) : ScoreStrides{},
          .bias = options.has_bias ? score_strides(site.operands[options.bias_operand()]) : ScoreStrides{},
          .scale = static_cast<float>(options.scale),
          .offset = options.offset,
          .left = bounded(options.left),
          .right = bounded(options.right),
          .dropout_threshold = dropout_threshold(options.dropout),
          .dropout_scale = options.dropout < 1 ? static_cast<float>(1 / (1 - options.dropout)) : 0};
}

AttentionOperands attention_operands(const AttentionAttributes& options, const Invocation& run) {
  return {run.operand(0),
          run.operand(1),
          run.operand(2),
          options.has_mask ? run.operand<bool>(options.mask_operand()) : nullptr,
          options.has_bias ? run.operand(options.bias_operand()) : nullptr,
          options.dropout > 0 ? run.operand<uint32_t>(options.key_operand()) : nullptr};
}

Routine lower_attention(const Site& site) {
  const Attention plan(attention_of(site), site.threads);
  return {name_of(site), plan.scratch_bytes(),
          [plan, options = attributes<AttentionAttributes>(site.node)](const Invocation& run) {
            plan.run(attention_operands(options, run), run.result(0), run.result(1), run.result(2), run.scratch);
          }};
}

Routine lower_attention_backward(const Site& site) {
  const auto& options = attributes<AttentionAttributes>(site.node);
  const AttentionShape shape = attention_of(site);
  // Whether anything reads dbias is known only at run time, and without it more heads can run at once.
  const AttentionBackward plain(shape, std::nullopt, site.threads);
  const AttentionBackward with_dbias =
      options.has_bias ? AttentionBackward(shape, score_strides(dense_view(site.node.results[3].shape)), site.threads)
                       : plain;
  return {name_of(site), std::max(plain.scratch_bytes(), with_dbias.scratch_bytes()), [=](const Invocation& run) {
            const size_t y = options.forward_operand_count();
            float* dbias = options.has_bias ? run.result(3) : nullptr;
            (dbias ? with_dbias : plain)
                .run(attention_operands(options, run), run.operand(y), run.operand(y + 1), run.operand(y + 2),
                     run.operand(y + 3), {run.result(0), run.result(1), run.result(2), dbias}, run.scratch);
          }};
}

}  // namespace

std::vector<Lowering> attention_lowerings() {
  return {
      {.kind = OpKind::Attention,
       .lower = lower_attention,
       .accepts = takes_floats,
       .reads_strided = attention_reads_strided,
       .optional_results = 0b110},
      {.kind = OpKind::AttentionBackward,
       .lower = lower_attention_backward,
       .accepts = takes_floats,
       .reads_strided = attention_reads_strided,
       .optional_results = 0b1000},
  };
}

}  // namespace cotan::cpu
