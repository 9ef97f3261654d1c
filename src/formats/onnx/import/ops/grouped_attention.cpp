// The importer for ONNX Runtime's GroupQueryAttention, which also rotates, norms, and keeps the cache.
#include "formats/onnx/import/ops/attention.h"
#include "ir/graph_state.h"
#include "ops/open_sizes.h"
#include "ops/quantized.h"
#include "transforms/decoder/annotations.h"
#include "transforms/passes.h"

namespace cotan::onnx {
namespace {

enum Input : size_t {
  kQuery,
  kKey,
  kValue,
  kPastKey,
  kPastValue,
  kLastPositions,
  kTotal,
  kCos,
  kSin,
  kPositions,
  kBias,
  kSinks,
  kKeyScale,
  kValueScale,
  kQueryNorm,
  kKeyNorm,
  kCounts
};

/// Where the tokens of one step of grouped-query attention lie in the cache.
struct Step {
  bool is_prompt;   ///< Nothing is cached yet, and samples are padded on the right.
  Value ends;       ///< [B, 1]: how many keys each sample has after the step.
  Value positions;  ///< [B, S].
  int64_t capacity;
  bool is_dense = false;  ///< Constants show that every sample fills the cache, so the step only appends.
};

Value by_sample(const Call& op, Input input) { return reshape(cast(op[input], DType::I64), {-1, 1}); }

/// [B, 1]: how many keys each sample had before the step.
Value starts_of(const Call& op) {
  const Value ends = by_sample(op, kLastPositions) + 1;
  return op.has_input(kCounts) ? ends - by_sample(op, kCounts) : ends - op.of_rank(kQuery, 3).shape()[1];
}

bool fills_cache(const Call& op, const Step& step, int64_t total) {
  const int64_t length = op[kQuery].shape()[1], past = op.has_input(kPastKey) ? op[kPastKey].shape()[2] : 0;
  const bool brings_keys = length > 0 && (!op.has_input(kKey) || op.of_rank(kKey, 3).shape()[1] == length);
  const Tensor ends = brings_keys && past + length == total && !sizes_are_open() ? constant_value(step.ends) : Tensor();
  return ends && std::ranges::count(ends.data<int64_t>(), total) == ends.element_count();
}

Step read_step(const Call& op) {
  const int64_t length = op.of_rank(kQuery, 3).shape()[1], total = op.known_int(kTotal);
  Step step{.is_prompt = total == length && !op.has_input(kCounts), .ends = by_sample(op, kLastPositions) + 1};
  step.positions = (step.is_prompt ? full_like(step.ends, 0) : starts_of(op)) + op.graph.iota({1, length}, 1);
  step.capacity = std::max(total, op.has_input(kPastKey) ? op.of_rank(kPastKey, 4).shape()[2] : 0);
  step.is_dense = !op.has_input(kCounts) && fills_cache(op, step, total);
  return step;
}

Value normed(const Call& op, const Value& x, size_t gain, const char* epsilon) {
  if (!op.has_input(gain)) return x;
  return rms_norm(x, op.of_rank(gain, 1), {.eps = op.real(epsilon, op.real("qk_norm_epsilon", 1e-6))});
}

Value rotate(const Call& op, const Step& step, const Value& x) {
  if (!op.flag("do_rotary") || x.shape()[2] == 0) return x;
  Value rows = op.has_input(kPositions) ? op.of_rank(kPositions, 2) : step.positions;
  // Of a prompt's stated positions only the very first counts.
  if (op.has_input(kPositions) && step.is_prompt) rows = slice(flatten(rows), 0, {0, 1}) + step.positions;
  return rotate_heads(op, x, gather(op.of_rank(kCos, 2), rows), gather(op.of_rank(kSin, 2), rows),
                      op.flag("rotary_interleaved"));
}

/// Puts each sample's new keys or values after its own past ones. What lies beyond may be anything, and is cleared.
Value append(const Call& op, const Step& step, size_t past, const Value& added) {
  if (step.is_dense) return step.is_prompt ? added : concat({op[past], added}, 2);
  const bool reads_past = op.has_input(past) && (!step.is_prompt || added.shape()[2] == 0);
  Value cache = reads_past ? op[past] : slice(added, 2, {0, 0});
  cache = where(op.graph.iota({cache.shape()[2], 1}) < unsqueeze(step.ends, {2, 3}), cache, 0);
  cache = pad(cache, Ints(4), {0, 0, step.capacity - cache.shape()[2], 0});
  if (added.shape()[2] == 0) return cache;
  const Value places = unsqueeze(step.positions, {1, 3});
  const Value real = op.has_input(kCounts) ? where(places < unsqueeze(step.ends, {2, 3}), added, 0) : added;
  return scatter_along(cache, places, real, 2);
}

/// How a cache holds its keys or its values: as they are, as 8-bit multiples of a scale, or as 4-bit ones. Those lie
/// two to a byte, the first in the low half, with 8 added.
class Coding {
 public:
  Coding(const Call& op, Input past, Input scale, const char* kind) {
    if (op.choice(kind, {"NONE", "PER_TENSOR", "PER_CHANNEL"}) == 0) return;
    const int64_t bits = op.integer("kv_cache_bit_width", 8);
    is_packed_ = bits == 4;
    if (op.element_type(past) != (is_packed_ ? ElementType::Uint8 : ElementType::Int8) || (!is_packed_ && bits != 8))
      op.refuse(fmt::format("a cache of {} bits in {} is not supported", bits, type_name(op.element_type(past))));
    const bool is_single = op[scale].shape().element_count() == 1;
    scale_ = reshape(op[scale], {1, is_single ? 1 : op.integer("kv_num_heads"), 1, -1});
  }

  Value encode(const Value& x) const {
    if (!scale_) return x;
    const Value steps = round(widen(x) / scale_);
    if (!is_packed_) return cast(clip(steps, -128, 127), DType::I8);
    const Value halves = clip(steps, -8, 7) + 8;
    return cast(slice(halves, 3, {.start = 0, .step = 2}) + slice(halves, 3, {.start = 1, .step = 2}) * 16, DType::U8);
  }
  Value decode(const Value& codes, DType dtype) const {
    if (!scale_) return codes;
    return cast(cast(is_packed_ ? unpack_bits(codes, 4) - 8 : codes, DType::F32) * scale_, dtype);
  }

 private:
  Value scale_;
  bool is_packed_ = false;
};

AttentionOptions read_options(const Call& op, const Step& step, bool is_fused) {
  AttentionOptions options{.scale = stated_scale(op), .bias = op.optional(kBias)};
  // The bias covers the keys in use, and the cache may be longer.
  if (options.bias) options.bias = pad(op.of_rank(kBias, 4), Ints(4), {0, 0, 0, step.capacity - op[kBias].shape()[3]});
  const bool is_causal = op.flag("causal", true);
  const int64_t window = op.integer("local_window_size", -1);
  op.check(is_causal || window < 0, "a local window needs causal attention");
  if (step.is_dense && is_fused && window != 0) {  // no mask is needed
    options.causal = is_causal;
    if (window > 0) options.window = window;
    return options;
  }
  // A prompt's padding sees what its last token sees.
  const Value queries = unsqueeze(minimum(step.positions, step.ends - 1), {1, 3});
  const Value keys = op.graph.iota({1, 1, 1, step.capacity}, 3);
  options.mask = is_causal ? keys <= queries : keys < unsqueeze(step.ends, {2, 3});
  if (window >= 0) options.mask = options.mask & (queries - keys < window);
  return options;
}

/// The fourth output: the scores before or after the softmax, with 0 for the keys that a query does not see.
Value shown_scores(const Call& op, const AttentionSteps& steps, const Value& mask) {
  const int64_t stage = op.integer("qk_output", 0);
  op.check(stage == 1 || stage == 2, "it gives its scores, but qk_output is {}", stage);
  const Value scores = stage == 1 ? where(mask, steps.biased, 0) : steps.probabilities;
  return cast(slice(scores, 3, {0, op.known_int(kTotal)}), op[kQuery].dtype());
}

Values attend_to_whole_cache(const Call& op) {
  const int64_t heads = op.integer("num_heads"), shared = op.integer("kv_num_heads");
  op.check(heads > 0 && shared > 0 && std::max(heads, shared) <= INT32_MAX, "it has {} and {} heads", heads, shared);
  const Values parts = op.has_input(kKey)
                           ? Values{split_heads(op, op[kQuery], heads), split_heads(op, op[kKey], shared),
                                    split_heads(op, op[kValue], shared)}
                           : split(split_heads(op, op[kQuery], heads + 2 * shared), {heads, shared, shared}, 1);
  const Step step = read_step(op);
  const Value q = rotate(op, step, normed(op, parts[0], kQueryNorm, "q_norm_epsilon"));
  const Value new_keys = rotate(op, step, normed(op, parts[1], kKeyNorm, "k_norm_epsilon"));
  const Coding keys(op, kPastKey, kKeyScale, "k_quant_type"), values(op, kPastValue, kValueScale, "v_quant_type");
  const Values presents = {append(op, step, kPastKey, keys.encode(new_keys)),
                           append(op, step, kPastValue, values.encode(parts[2]))};
  const Value k = keys.decode(presents[0], q.dtype()), v = values.decode(presents[1], q.dtype());

  ScoreOptions scoring{op.real("softcap", 0), op.has_input(kSinks) ? op.of_rank(kSinks, 1) : Value()};
  if (!scoring.sinks && op.integer("smooth_softmax", -1) == 1) scoring.sinks = op.graph.full({heads}, 0);
  const bool is_fused = scoring.softcap <= 0 && !scoring.sinks && !op.wants_output(3);
  const AttentionOptions options = read_options(op, step, is_fused);
  if (is_fused) return {merge_heads(attention(q, k, v, AttentionLayout::BHSD, options)), presents[0], presents[1]};
  const AttentionSteps steps = attend_in_steps(widen(q), widen(k), widen(v), options, scoring);
  return {merge_heads(cast(steps.y, v.dtype())), presents[0], presents[1],
          op.wants_output(3) ? shown_scores(op, steps, options.mask) : Value()};
}

/// With `sliding_window_cache`, a past is a buffer that holds the latest positions from its start, and that drops all
/// but a window's worth whenever it is full. One that is too short for that is taken for a past that grows.
Values attend(const Call& op) {
  const int64_t window = op.integer("local_window_size", -1);
  const int64_t capacity = op.has_input(kPastKey) ? op.of_rank(kPastKey, 4).shape()[2] : 0;
  if (!op.flag("sliding_window_cache") || find_annotation<decoder::KeepsWholePasts>(op.graph))
    return attend_to_whole_cache(op);
  const int64_t total = op.known_int(kTotal), length = op.of_rank(kQuery, 3).shape()[1];
  op.check(window > 0 && (capacity >= window || capacity + length == total),
           "a buffer of {} places cannot hold its window of {}", capacity, window);
  if (capacity < window) return attend_to_whole_cache(op);

  const int64_t dropped_at_once = capacity - window + 1;
  const auto first_held = [&](const Value& ends) {
    return (maximum(ends - capacity, 0) + (dropped_at_once - 1)) / dropped_at_once * dropped_at_once;
  };
  const auto shifted = [&](const Value& from, const Value& shift, int64_t count) {
    const Value places = op.graph.iota({1, 1, count, 1}, 2) + shift;
    return gather_along(from, minimum(maximum(places, 0), from.shape()[2] - 1), 2);
  };
  const Value old_first = first_held(unsqueeze(starts_of(op), {2, 3}));
  const Value new_first = first_held(unsqueeze(by_sample(op, kLastPositions), {2, 3}) + 1);
  const int64_t places = op.has_input(kCounts) ? total + length : std::max<int64_t>(total - length, 0);
  Items inputs = op.items();
  for (const size_t past : {kPastKey, kPastValue}) inputs[past] = shifted(op[past], -old_first, places);
  Values results = attend_to_whole_cache(op.with_inputs(inputs));
  for (const size_t present : {1, 2}) results[present] = shifted(results[present], new_first, capacity);
  return results;
}

constexpr Importer kImporters[] = {
    {"GroupQueryAttention", attend,
     "q k v past_key past_value last_positions total cos sin positions attention_bias sinks k_scale v_scale q_norm "
     "k_norm counts",
     "causal do_rotary k_norm_epsilon k_quant_type kv_cache_bit_width kv_num_heads local_window_size num_heads "
     "q_norm_epsilon qk_norm_epsilon qk_output rotary_interleaved scale sliding_window_cache smooth_softmax softcap "
     "v_quant_type",
     kMicrosoftDomain},
};

}  // namespace

Importers grouped_attention_importers() { return kImporters; }

}  // namespace cotan::onnx
