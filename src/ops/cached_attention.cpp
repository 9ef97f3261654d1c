// Attention over a cache of keys and values.
#include "ops/cached_attention.h"

#include <cmath>

#include "ops/family.h"

namespace cotan {
namespace {

Types infer_cached_attention(const Node& node, const Types& operands, const Check& check) {
  const CachedAttentionAttributes& options = attributes<CachedAttentionAttributes>(node);
  if (operands.size() != kCosines && !has_cache_bias(node)) check_count(operands, kSines + 1, check);
  const TensorType &cache = operands[kCache], &q = operands[kQueries];
  check.is_float(cache);
  check.is_float(q);
  check(q.shape.rank() == 4, "q must be [B,S,H,D], but is {}", q.shape);
  const int64_t rows = q.shape[0], places = q.shape[1], heads = q.shape[2], depth = q.shape[3];
  check(cache.shape.rank() == 5 && cache.shape[0] == rows && cache.shape[1] == 2 && cache.shape[4] == depth,
        "the cache must be [{},2,heads,capacity,{}], but is {}", rows, depth, cache.shape);
  check(cache.shape[3] + 2 * places <= INT32_MAX, "a capacity of {} is too large", cache.shape[3]);
  const int64_t key_heads = cache.shape[2];
  check(key_heads > 0 && heads % key_heads == 0, "{} query heads do not divide among {} key heads", heads, key_heads);
  check.has_type(operands[kKeys], {q.shape.with(2, key_heads), q.dtype}, "k");
  check.has_type(operands[kValues], operands[kKeys], "v");
  check.has_type(operands[kStarts], {{rows}, DType::I32}, "starts");
  check.has_type(operands[kCounts], {{rows}, DType::I32}, "counts");
  if (has_cache_bias(node)) {
    const TensorType& bias = operands[kCacheBias];
    check(bias.shape.rank() == 4 && bias.shape[3] >= cache.shape[3], "the bias, {}, does not cover the cache", bias);
    check.has_type(bias, {q.shape.with(3, bias.shape[3]), q.dtype}, "the bias");
    check(options.cap == 0, "it has both a bias and a cap");
  } else if (operands.size() > kCosines) {
    const TensorType& cos = operands[kCosines];
    check.is_float(cos);
    check(cos.shape.rank() == 3 && cos.shape[0] == rows && cos.shape[1] == places && 2 * cos.shape[2] <= depth,
          "cos must be [{},{},at most {}], but is {}", rows, places, depth / 2, cos.shape);
    check.has_type(operands[kSines], cos, "sin");
  }
  check(options.window.value_or(1) > 0, "the window must be positive");
  check(options.cap >= 0, "the cap must not be negative");
  return {cache, q};
}

Values decompose_cached_attention(const Application& op) {
  const CachedAttentionAttributes& options = op.attributes<CachedAttentionAttributes>();
  const int64_t rows = op[kQueries].shape()[0], places = op[kQueries].shape()[1], capacity = op[kCache].shape()[3];
  if (places == 0) return {op[kCache], op[kQueries]};
  const auto rotated = [&](const Value& x) {
    return op.operands.size() > kSines ? rotate_heads(x, op[kCosines], op[kSines], options.interleaved) : x;
  };
  // Bounding these changes nothing, but that their sums cannot overflow.
  const auto by_row = [&](const Value& x, int64_t low, int64_t high) {
    return reshape(minimum(maximum(x, low), high), {rows, 1, 1, 1});
  };
  const Value start = by_row(op[kStarts], -places, capacity), end = start + by_row(op[kCounts], 0, places);
  const Value slot = op.graph.iota({1, 1, 1, capacity}, 3, DType::I32);
  const Value token = op.graph.iota({1, 1, places, 1}, 2, DType::I32);
  const auto by_slot = [&](const Value& x) { return reshape(x, {rows, 1, 1, capacity, 1}); };

  // Each slot looks for its token, since a scatter could not leave the padding out.
  const Value fresh = transpose(stack({rotated(op[kKeys]), op[kValues]}, 1), {0, 1, 3, 2, 4});
  const Value source = by_slot(minimum(maximum(slot - start, 0), places - 1));
  const Value cache = where(by_slot((slot >= start) & (slot < end)),
                            cast(gather_along(fresh, source, 3), op[kCache].dtype()), op[kCache]);

  const Value position = start + token;
  Value visible = (slot <= position) & (position < minimum(end, capacity));
  if (options.window) visible = visible & (position - slot < std::min<int64_t>(*options.window, INT32_MAX));
  const Value live = transpose(where(by_slot(slot < end), cast(cache, op[kQueries].dtype()), 0), {1, 0, 3, 2, 4});
  const Values halves = split(live, {1, 1});
  const Value bias =
      has_cache_bias(op.node) ? transpose(slice(op[kCacheBias], 3, {0, capacity}), {0, 2, 1, 3}) : Value();
  return {cache, capped_attention(rotated(op[kQueries]), squeeze(halves[0], {0}), squeeze(halves[1], {0}),
                                  {.scale = options.scale, .mask = visible, .bias = bias}, options.cap)};
}

Values batch_cached_attention(const Application& op, const Mapped& mapped, int64_t size) {
  return batch_into_samples(op, mapped, size, op.operands.size());
}

/// Of a cache that is half full.
double cached_attention_flops(const Node& /*node*/, const Types& operands) {
  return 2.0 * operands[kQueries].shape.element_count() * operands[kCache].shape[3];
}

}  // namespace

std::string describe(const CachedAttentionAttributes& attention) {
  std::string text = fmt::format("scale={}", attention.scale);
  if (attention.window) text += fmt::format(" window={}", *attention.window);
  if (attention.cap > 0) text += fmt::format(" cap={}", attention.cap);
  return attention.interleaved ? text + " interleaved" : text;
}

Ops cached_attention_ops() {
  return {{.kind = OpKind::CachedAttention,
           .name = "cached_attention",
           .infer = infer_cached_attention,
           .decompose = decompose_cached_attention,
           .batch = batch_cached_attention,
           .flops = cached_attention_flops}};
}

CachedAttentionResults cached_attention(const CachedAttentionOperands& operands,
                                        const CachedAttentionAttributes& options) {
  Values all{operands.cache, operands.q, operands.k, operands.v, operands.starts, operands.counts};
  if (operands.cos) all.insert(all.end(), {operands.cos, operands.sin});
  if (operands.bias) all.push_back(operands.bias);
  const Values results = emit_all(OpKind::CachedAttention, all, make_attributes(options));
  return {results[0], results[1]};
}

Value rotate_heads(const Value& x, const Value& cos, const Value& sin, bool interleaved) {
  const int64_t turned = 2 * cos.shape()[-1];
  const auto rotate = [&](const Value& part) {
    return rotary_embedding(part, unsqueeze(cos, {2}), unsqueeze(sin, {2}), {.interleaved = interleaved});
  };
  if (turned == x.shape()[-1]) return rotate(x);
  return concat({rotate(slice(x, -1, {0, turned})), slice(x, -1, {turned, {}})}, -1);
}

Value capped_attention(const Value& q, const Value& k, const Value& v, AttentionOptions options, double cap) {
  if (cap == 0) return attention(q, k, v, AttentionLayout::BSHD, options);
  // The scores come as a bias, beside products that are scaled to nothing.
  const int64_t key_heads = k.shape()[2];
  const Value grouped = split_axis(transpose(widen(q), {0, 2, 1, 3}), 1, key_heads, q.shape()[2] / key_heads);
  const Value products = merge_axes(matmul(grouped, unsqueeze(transpose(widen(k), {0, 2, 3, 1}), {2})), 1);
  const Value nothing = full_like(slice(q, -1, {0, 1}), 0);
  options.bias = tanh(products * (*options.scale / cap)) * cap;
  return attention(nothing, full_like(slice(k, -1, {0, 1}), 0), v, AttentionLayout::BSHD, options);
}

}  // namespace cotan
