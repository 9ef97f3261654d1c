// Attention over a cache, and sampling, as calls of their kernels.
#include "backends/cpu/kernels/cached_attention.h"
#include "backends/cpu/kernels/sampling.h"
#include "backends/cpu/lowerings/families.h"
#include "ops/cached_attention.h"
#include "ops/sampling.h"

namespace cotan::cpu {
namespace {

bool reads_heads_strided(const Node&, size_t operand, const View& view) {
  return (operand == kQueries || operand == kKeys || operand == kValues) && view.strides[3] == 1;
}

CachedAttentionShape cached_attention_of(const Site& site) {
  const auto& options = attributes<CachedAttentionAttributes>(site.node);
  const Shape &cache = site.operands[kCache].shape, &q = site.operands[kQueries].shape;
  const auto strides_of = [&](size_t operand) {
    const View& view = site.operands[operand];
    return SequenceStrides{view.strides[0], view.strides[1], view.strides[2]};
  };
  return {.rows = q[0],
          .places = q[1],
          .heads = q[2],
          .key_heads = cache[2],
          .depth = q[3],
          .capacity = cache[3],
          .cache_type = site.dtypes[kCache],
          .q = strides_of(kQueries),
          .k = strides_of(kKeys),
          .v = strides_of(kValues),
          .rotated_pairs = site.operands.size() > kSines ? site.operands[kCosines].shape[2] : 0,
          .interleaved = options.interleaved,
          .scale = static_cast<float>(options.scale),
          .cap = static_cast<float>(options.cap),
          .window = std::min(options.window.value_or(cache[3]), cache[3]),
          .bias_pitch = has_cache_bias(site.node) ? site.operands[kCacheBias].shape[3] : 0};
}

Routine lower_cached_attention(const Site& site) {
  const CachedAttention plan(cached_attention_of(site), site.threads);
  return {name_of(site), plan.scratch_bytes(),
          [plan, rotates = site.operands.size() > kSines, has_bias = has_cache_bias(site.node)](const Invocation& run) {
            plan.run({.cache = run.operands[kCache],
                      .q = run.operand(kQueries),
                      .k = run.operand(kKeys),
                      .v = run.operand(kValues),
                      .starts = run.operand<int32_t>(kStarts),
                      .counts = run.operand<int32_t>(kCounts),
                      .cos = rotates ? run.operand(kCosines) : nullptr,
                      .sin = rotates ? run.operand(kSines) : nullptr,
                      .new_cache = run.results[0],
                      .y = run.result(1),
                      .bias = has_bias ? run.operand(kCacheBias) : nullptr},
                     run.scratch);
          }};
}

Routine lower_sample(const Site& site) {
  const int64_t rows = site.operands[0].shape[0], vocabulary = site.operands[0].shape[1];
  const int threads =
      useful_threads(static_cast<int>(std::min<int64_t>(site.threads, rows)), static_cast<double>(rows * vocabulary));
  const size_t bytes = sampling_scratch_bytes(vocabulary);
  return {name_of(site), threads * bytes, [=, isa = active_isa()](const Invocation& run) {
            parallel_for(threads, rows, [&](int64_t row, int worker) {
              const float* settings = run.operand(1) + row * kSampleSettings;
              run.result<int32_t>()[row] = sample_row(isa, run.operand(0) + row * vocabulary, vocabulary,
                                                      {.temperature = settings[kTemperature],
                                                       .top_k = settings[kTopK],
                                                       .top_p = settings[kTopP],
                                                       .min_p = settings[kMinP],
                                                       .draw = settings[kDraw]},
                                                      static_cast<char*>(run.scratch) + worker * bytes);
            });
          }};
}

}  // namespace

std::vector<Lowering> generation_lowerings() {
  return {
      {.kind = OpKind::CachedAttention,
       .lower = lower_cached_attention,
       .reads_strided = reads_heads_strided,
       .overwritable_operands = 1 << kCache,
       .narrow_operands = 1 << kCache},
      {.kind = OpKind::Sample, .lower = lower_sample},
  };
}

}  // namespace cotan::cpu
