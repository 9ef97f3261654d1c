// The importer for LinearAttention. For each token, a head's state S [keys, values] changes so:
//
//   S = exp(decay) S       u = beta (v - S^T k), or else v       S = S + k u^T       output = S^T q
//
// That passes over all of S several times for little arithmetic. So tokens go in chunks, which touch S in three matrix
// products, and otherwise only meet each other.
#include <cmath>

#include "cotan/loops.h"
#include "formats/onnx/import/call.h"
#include "ops/family.h"

namespace cotan::onnx {
namespace {

/// The work among a chunk's tokens grows with its length, and the passes over the state shrink.
constexpr int64_t kChunk = 32;
/// With a decay for each element of a key, that work is no matrix product, and takes several times as long.
constexpr int64_t kChunkForDecayedKeys = 8;

/// Each is [states, heads that read a state, tokens, width]. Only the queries have several such heads, and only they,
/// the keys and the values are always there. A state is [states, 1, keys, values].
struct Tokens {
  Value queries, keys, values, decays, rates;

  std::array<Value*, 5> parts() { return {&queries, &keys, &values, &decays, &rates}; }
  int64_t count() const { return keys.shape()[2]; }
};

struct Advance {
  Value state, outputs;
};

Advance take_token(const Value& before, const Tokens& token) {
  const auto read = [](const Value& state, const Value& row) {
    return sum(state * transpose(row), {2}, {.keep_dims = true});
  };
  const Value decayed = token.decays ? before * transpose(exp(token.decays)) : before;
  const Value update = token.rates ? token.rates * (token.values - read(decayed, token.keys)) : token.values;
  const Value state = decayed + transpose(token.keys) * update;
  return {state, read(state, token.queries)};
}

/// The inverse of I + L, for L below the diagonal. Each round joins the inverses of neighbouring blocks. A series in
/// the powers of L would take as many products, but its terms are huge where keys repeat.
Value invert_unit_lower(const Value& lower) {
  const int64_t size = lower.shape()[-1];
  const Value rows = lower.graph().iota({size, size}, 0, DType::I32), columns = transpose(rows);
  const auto between_blocks_of = [&](int64_t block) {
    return where((rows > columns) & equal((rows ^ columns) / block, 1), lower, 0);
  };
  Value inverse = cast(equal(rows, columns), lower.dtype()) - between_blocks_of(1);
  for (int64_t block = 2; block < size; block *= 2)
    inverse = inverse - matmul(matmul(inverse, between_blocks_of(block)), inverse);
  return inverse;
}

/// How the tokens of a chunk see each other and the state before it.
class Chunk {
 public:
  explicit Chunk(const Tokens& tokens) : tokens_(tokens) {
    const Value readers = tokens.keys.graph().iota({tokens.count(), tokens.count()}, 0, DType::I32);
    is_visible_ = readers >= transpose(readers);
    if (!tokens.decays) return;
    // Differences of running sums would lose a small decay that follows a large one.
    const Value is_later = unsqueeze(readers > transpose(readers), {2});
    between_ = exp(cumsum(where(is_later, unsqueeze(tokens.decays, {3}), 0), 2));
    since_start_ = exp(cumsum(tokens.decays, 2));
  }

  /// What each row reads in the state.
  Value read(const Value& rows, const Value& state) const {
    return matmul(between_ ? rows * since_start_ : rows, state);
  }

  /// The weight that each row gives to the update of each token up to its own.
  Value weights(const Value& rows) const {
    if (between_ && between_.shape()[4] > 1)
      return where(is_visible_, sum(unsqueeze(rows, {3}) * (unsqueeze(tokens_.keys, {2}) * between_), {4}), 0);
    const Value products = matmul(rows, transpose(tokens_.keys));
    return where(is_visible_, between_ ? products * squeeze(between_, {4}) : products, 0);
  }

  Value next_state(const Value& state, const Value& updates) const {
    if (!between_) return state + matmul(transpose(tokens_.keys), updates);
    const Value until_end = squeeze(slice(between_, 2, {-1}), {2});
    return state * transpose(slice(since_start_, 2, {-1})) + matmul(transpose(tokens_.keys * until_end), updates);
  }

 private:
  const Tokens& tokens_;
  Value is_visible_;
  Value between_;      ///< [states, 1, reader, writer, width]: what is left of a token's update at a later token.
  Value since_start_;  ///< What is left of the state at each token.
};

Advance take_chunk(const Value& state, const Tokens& tokens) {
  if (tokens.count() == 1) return take_token(state, tokens);
  const Chunk chunk(tokens);
  Value updates = tokens.values;
  if (tokens.rates) {  // each update also corrects the earlier ones, which makes a triangular system
    const Value inverse = invert_unit_lower(tokens.rates * chunk.weights(tokens.keys));
    updates = matmul(inverse, tokens.rates * (updates - chunk.read(tokens.keys, state)));
  }
  return {chunk.next_state(state, updates),
          chunk.read(tokens.queries, state) + matmul(chunk.weights(tokens.queries), updates)};
}

/// Gives the last state, the outputs, and if `keeps_states` those after each token, [tokens, states, 1, keys, values].
Values take_all(const Value& first, Tokens all, bool keeps_states) {
  const int64_t count = all.count();
  const int64_t longest = all.decays && all.decays.shape()[3] > 1 ? kChunkForDecayedKeys : kChunk;
  const int64_t length = keeps_states ? 1 : std::min(count, longest), chunks = (count + length - 1) / length;
  if (chunks == 1) {
    const auto [state, outputs] = take_chunk(first, all);
    return {state, outputs, unsqueeze(state, {0})};
  }
  Values chunked;
  for (const Value* part : all.parts()) {
    if (!*part) continue;
    const Value filled = pad(*part, Ints(4), {0, 0, chunks * length - count, 0});  // tokens of zeros change nothing
    chunked.push_back(move_axis(split_axis(filled, 2, chunks, length), 2, 0));
  }
  const ScanStep<Value, Values> step = [&](const Value& before, const Values& slices) {
    Tokens tokens = all;
    auto slice = slices.begin();
    for (Value* part : tokens.parts()) *part = *part ? *slice++ : Value();
    const auto [state, outputs] = take_chunk(before, tokens);
    return std::pair(state, keeps_states ? Values{outputs, state} : Values{outputs});
  };
  const auto [last, ys] = scan(step, first, chunked);
  return {last, slice(merge_axes(move_axis(ys[0], 0, 2), 2), 2, {0, count}), ys.back()};
}

enum Input : size_t { kQuery, kKey, kValue, kPast, kDecay, kRate };

struct Sizes {
  int64_t batch, tokens;
  int64_t key_heads, query_heads, state_heads, output_heads;
  int64_t key_width, value_width;
};

Sizes sizes_of(const Call& op) {
  const Shape &queries = op.of_rank(kQuery, 3).shape(), &values = op.of_rank(kValue, 3).shape();
  const int64_t query_heads = op.integer("q_num_heads"), key_heads = op.integer("kv_num_heads");
  const int64_t value_heads = op.integer("v_num_heads", 0), state_heads = value_heads == 0 ? key_heads : value_heads;
  op.check(
      key_heads > 0 && query_heads > 0 && value_heads >= 0 &&
          (value_heads == 0 ? query_heads % key_heads == 0 : query_heads == key_heads && value_heads % key_heads == 0),
      "{} query heads, {} key heads and {} value heads do not go together", query_heads, key_heads, state_heads);
  op.check(queries[2] >= query_heads && values[2] >= state_heads, "{} and {} do not split into {} and {} heads",
           queries, values, query_heads, state_heads);
  return {.batch = queries[0],
          .tokens = queries[1],
          .key_heads = key_heads,
          .query_heads = query_heads,
          .state_heads = state_heads,
          .output_heads = std::max(query_heads, state_heads),
          .key_width = queries[2] / query_heads,
          .value_width = values[2] / state_heads};
}

/// An input [batch, tokens, heads * width], in the layout of `Tokens`. Fewer heads than states are repeated.
Value by_state(const Call& op, size_t input, const Sizes& sizes, int64_t heads, int64_t width) {
  const Shape expected{sizes.batch, sizes.tokens, heads * width};
  op.check(op[input].shape() == expected, "\"{}\" must be {}, but is {}", op.node.inputs[input], expected,
           op[input].shape());
  op.check.is_float(op[input].type());
  const Value apart = transpose(split_axis(widen(op[input]), 2, heads, width), {0, 2, 1, 3});
  const int64_t copies = std::max<int64_t>(sizes.state_heads / heads, 1);
  const Value repeated = broadcast_to(unsqueeze(apart, {2}), {sizes.batch, heads, copies, sizes.tokens, width});
  return reshape_to(repeated,
                    {sizes.batch * sizes.state_heads, heads * copies / sizes.state_heads, sizes.tokens, width});
}

Tokens tokens_of(const Call& op, const Sizes& sizes) {
  const std::string rule = op.text("update_rule", "gated_delta");
  op.choice("update_rule", {"gated_delta", "gated", "delta", "linear"});
  op.check(op.has_input(kDecay) == rule.starts_with("gated"), "the rule \"{}\" {} decay", rule,
           op.has_input(kDecay) ? "takes no" : "needs a");
  op.check(op.has_input(kRate) == rule.ends_with("delta"), "the rule \"{}\" {} beta", rule,
           op.has_input(kRate) ? "takes no" : "needs a");
  const double scale = op.real("scale", 0) == 0 ? 1 / std::sqrt(sizes.key_width) : op.real("scale");
  Tokens tokens{.queries = by_state(op, kQuery, sizes, sizes.query_heads, sizes.key_width) * scale,
                .keys = by_state(op, kKey, sizes, sizes.key_heads, sizes.key_width),
                .values = by_state(op, kValue, sizes, sizes.state_heads, sizes.value_width)};
  if (op.has_input(kDecay)) {
    const int64_t width = op.of_rank(kDecay, 3).shape()[2] == sizes.state_heads ? 1 : sizes.key_width;
    tokens.decays = by_state(op, kDecay, sizes, sizes.state_heads, width);
  }
  if (op.has_input(kRate))
    tokens.rates = by_state(op, kRate, sizes, op.of_rank(kRate, 3).shape()[2] == 1 ? 1 : sizes.state_heads, 1);
  return tokens;
}

Values linear_attention(const Call& op) {
  const Sizes sizes = sizes_of(op);
  const Tokens tokens = tokens_of(op, sizes);
  const Shape state{sizes.batch, sizes.state_heads, sizes.key_width, sizes.value_width};
  const Shape output{sizes.batch, sizes.tokens, sizes.output_heads * sizes.value_width};
  const Shape history{sizes.tokens, state[0], state[1], state[2], state[3]};
  const DType dtype = op[kQuery].dtype();
  const Value past = op.has_input(kPast) ? op[kPast] : op.graph.full(state, 0, dtype);
  op.check(past.shape() == state, "its past state must be {}, but is {}", state, past.shape());
  const auto by_batch = [&](const Value& states) { return cast(move_axis(states, 0, 1), past.dtype()); };
  if (sizes.tokens == 0) return {op.graph.full(output, 0, dtype), past, by_batch(op.graph.full(history, 0))};

  const Value first = unsqueeze(merge_axes(cast(past, tokens.keys.dtype()), 0), {1});
  const Values results = take_all(first, tokens, op.wants_output(2));
  const Value heads = reshape_to(results[1], {sizes.batch, sizes.output_heads, sizes.tokens, sizes.value_width});
  return {cast(flatten(transpose(heads, {0, 2, 1, 3}), 2), dtype), cast(reshape_to(results[0], state), past.dtype()),
          op.wants_output(2) ? by_batch(reshape_to(results[2], history)) : Value()};
}

// `chunk_size` is a hint, which cannot change a result.
constexpr Importer kImporters[] = {
    {"LinearAttention", linear_attention, "query key value past decay beta",
     "chunk_size kv_num_heads q_num_heads scale update_rule v_num_heads"},
};

}  // namespace

Importers linear_attention_importers() { return kImporters; }

}  // namespace cotan::onnx
