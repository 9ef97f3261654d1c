// Attention and its backward op, in memory that is linear in the length.
//
// The backward op computes the scores again in each of its kernels: one owns queries and finds dq, one owns keys and
// finds dk and dv, and one finds the bias's gradient. So no two groups add to one result, and runs repeat bit for bit.
#include "backends/webgpu/calls/attention_tiles.h"
#include "backends/webgpu/calls/calls.h"

namespace cotan::webgpu {
namespace {

// The sums are kept relative to the largest score so far.
constexpr std::string_view kForward = R"(
var<private> has_met: bool;
var<private> largest: vec4<f32>;
var<private> total: vec4<f32>;
fn largest_so_far() -> vec4<f32> { return select(hidden(), largest, has_met); }
fn is_empty(x: vec4<f32>) -> vec4<bool> { return bitcast<vec4<u32>>(x) == vec4(kHiddenBits); }
fn shift_for(x: vec4<f32>) -> vec4<f32> { return select(x, vec4<f32>(), is_empty(x)); }
fn weight(scores: vec4<f32>, shift: vec4<f32>, own: i32, other: i32) -> vec4<f32> { return exp(scores - shift); }
fn meet(first: i32) {
  let products = q_times_k(first);
  let scores = score_all(products, products, first);
  let before = largest_so_far();
  largest = max(before, max_across(max_in_thread(scores)));
  has_met = true;
  let shift = shift_for(largest);
  let rescale = exp(before - shift);
  let weights = weight_all(scores, spread(shift), first);
  total = total * rescale + plus_in_thread(weights);
  scale_y(spread(rescale));
  add_to_y(dropped_all(weights, weights, first), first);
}
fn finish() {
  var shift = shift_for(largest_so_far());
  var whole = plus_across(total) + vec4<f32>(is_empty(largest_so_far()));
  scale_y(spread(1.0 / whole));
  store_y();
  let place = first_own + 4 * down + across;
  if (across < 4 && place < numbers.places) { keep_statistics(row_of(place), shift[across], log(whole[across])); }
}
)";

// The facts of a query: its shift, its log_sum, and y . dy.
constexpr std::string_view kFindFacts = R"(
fn work_on(item: i32) {
  let place = item % numbers.places;
  head = item / numbers.places % numbers.heads;
  batch = item / numbers.places / numbers.heads;
  var along = 0.0;
  for (var column = 0; column < y_depth; column += 4) { along += dot(y_four(place, column), dy_four(place, column)); }
  facts_put_lanes(4 * item, vec4(shift_get(item), log_sum_get(item), along, 0.0));
}
)";

constexpr std::string_view kBackward = R"(
fn facts_at(place: i32) -> vec4<f32> { return facts_get_lanes(4 * row_of(min(place, numbers.places - 1))); }
fn facts_for(own: i32, other: i32) -> mat4x4<f32> {
  if (kOwnsKeys) {
    let same = facts_at(other);
    return mat4x4(same.xxxx, same.yyyy, same.zzzz, same.wwww);
  }
  return transpose(mat4x4(facts_at(own), facts_at(own + 1), facts_at(own + 2), facts_at(own + 3)));
}
fn probability(products: vec4<f32>, unused: vec4<f32>, own: i32, other: i32) -> vec4<f32> {
  let known = facts_for(own, other);
  return exp((score(products, products, own, other) - known[0]) - known[1]);
}
fn slope(probabilities: vec4<f32>, products: vec4<f32>, own: i32, other: i32) -> vec4<f32> {
  return probabilities * (dropped(products, products, own, other) - facts_for(own, other)[2]);
}
fn probabilities_at(first: i32) -> Tile {
  let products = q_times_k(first);
  return probability_all(products, products, first);
}
// The cotangents of the scores.
fn slopes_at(probabilities: Tile, first: i32) -> Tile { return slope_all(probabilities, dy_times_v(first), first); }
fn scales() -> Tile { return spread(vec4(scale())); }
)";

// A group owns keys of one of the bias's matrices, and adds up all the tiles that were given the same bias.
constexpr std::string_view kBiasGradient = R"(
// The positions on an axis of the scores that one position of the bias serves.
fn served(position: i32, own_size: i32, size: i32) -> vec2<i32> {
  return select(vec2(position, position + 1), vec2(0, size), own_size == 1);
}
fn store_dbias(sums: mat4x4<f32>, matrix: i32, own: i32, other: i32) {
  var values = sums;
  for (var pair = 0; pair < 16; pair++) {
    let key = own + pair % 4;
    let place = other + pair / 4;
    if (key < numbers.keys && place < numbers.bias_places) {
      dbias_put((matrix * numbers.bias_places + place) * numbers.keys + key, values[pair / 4][pair % 4]);
    }
  }
}
fn work(thread: i32, group: i32) {
  take_seat(thread);
  first_own = group % numbers.tiles * 64;
  let bias_tiles = (numbers.bias_places + 63) / 64;
  let tile = group / numbers.tiles % bias_tiles;
  let matrix = group / numbers.tiles / bias_tiles;
  let batches = served(matrix / numbers.bias_heads, numbers.bias_batches, numbers.batches);
  let heads = served(matrix % numbers.bias_heads, numbers.bias_heads, numbers.heads);
  let places = 64 * served(tile, numbers.bias_places, (numbers.places + 63) / 64);
  let end = min(places.y, first_own + 64 + numbers.farthest);
  var sums = Tile();
  for (var sample = batches.x; sample < batches.y; sample++) {
    for (var turn = heads.x; turn < heads.y; turn++) {
      batch = sample;
      head = turn;
      for (var first = max(places.x, (first_own + numbers.nearest) & -64); first < end; first += 64) {
        sums = sums + slopes_at(probabilities_at(first), first);
      }
    }
  }
  if (numbers.bias_places == 1) { sums = spread(plus_across(plus_in_thread(sums))); }
  store_dbias(sums, matrix, first_own + 4 * down, 64 * tile + 4 * across);
}
)";

enum Gradient : size_t { kDq, kDk, kDv, kDbias };

// Beside two tiles of scores, the sums of so many chunks fit the registers.
constexpr int64_t kMostChunksTogether = 2;

/// Of the forward kernel with its statistics, or of a backward one with one result.
uint32_t bindings_for(const AttentionAttributes& options, const Abilities& abilities) {
  constexpr uint32_t kBeyondForwardOperands = 3;
  return options.forward_operand_count() + kBeyondForwardOperands + abilities.is_emulated;  // the fault
}

class Backward {
 public:
  explicit Backward(Site& site)
      : site_(site),
        options_(attributes<AttentionAttributes>(site.node())),
        y_operand_(options_.forward_operand_count()),
        dy_{"dy", y_operand_ + 3},
        facts_(site.scratch({{site.view(y_operand_ + 1).shape.element_count(), 4}})) {}

  void find_facts() const {
    const Shape& q = site_.view(0).shape;
    Shader shader;
    define_rows(shader, site_, {"y", y_operand_});
    define_rows(shader, site_, dy_);
    shader.memory("shift", site_.operand(y_operand_ + 1)).memory("log_sum", site_.operand(y_operand_ + 2));
    shader.memory("facts", facts_, 4).number("places", q[1]).number("heads", q[2]).define(kFindFacts);
    site_.launch_each(std::move(shader), q[0] * q[1] * q[2]);
  }

  void find_dq() const {
    AttentionTiles tiles = start(Owner::Queries);
    tiles.define_sums("dq", {"k", 1}, kDq);
    tiles.shader().define("fn meet(first: i32) { add_to_dq(slopes_at(probabilities_at(first), first), first); }");
    tiles.shader().define("fn finish() { scale_dq(scales()); store_dq(); }");
    std::move(tiles).launch();
  }

  void find_dk_and_dv() const {
    const bool has_dk = site_.has_result(kDk), has_dv = site_.has_result(kDv);
    const int64_t chunks =
        AttentionTiles::chunks_in(site_.view(1).shape[3]) + AttentionTiles::chunks_in(site_.view(2).shape[3]);
    const bool fit_together =
        chunks <= kMostChunksTogether && bindings_for(options_, site_.abilities()) < site_.abilities().bindings;
    if (has_dk && has_dv && fit_together) return find_for_keys(true, true);
    if (has_dk) find_for_keys(true, false);
    if (has_dv) find_for_keys(false, true);
  }

  void find_dbias() const {
    const Shape& bias = site_.view(options_.bias_operand()).shape;
    if (bias[3] == 1) {  // what is added to all the scores of a query changes nothing
      Shader shader;
      shader.memory("dbias", site_.result(kDbias)).define("fn work_on(item: i32) { dbias_put(item, 0.0); }");
      return site_.launch_each(std::move(shader), bias.element_count());
    }
    AttentionTiles tiles = start(Owner::Keys);
    tiles.shader().memory("dbias", site_.result(kDbias)).number("batches", site_.view(0).shape[0]);
    tiles.shader().number("bias_batches", bias[0]).number("bias_heads", bias[1]).number("bias_places", bias[2]);
    tiles.shader().define(kBiasGradient);
    constexpr int64_t kSide = AttentionTiles::kSide;
    std::move(tiles).launch(bias[0] * bias[1] * divide_up(bias[2], kSide) * divide_up(bias[3], kSide));
  }

 private:
  AttentionTiles start(Owner owner) const {
    AttentionTiles tiles(site_, owner);
    tiles.define_products("q_times_k", {"q", 0}, {"k", 1});
    tiles.define_products("dy_times_v", dy_, {"v", 2});
    tiles.define_elementwise("probability");
    tiles.define_elementwise("slope");
    tiles.shader().memory("facts", facts_, 4).define(kBackward);
    return tiles;
  }

  void find_for_keys(bool finds_dk, bool finds_dv) const {
    AttentionTiles tiles = start(Owner::Keys);
    std::string meeting = "let probabilities = probabilities_at(first);", finish;
    if (finds_dv) {
      tiles.define_sums("dv", dy_, kDv);
      meeting += " add_to_dv(dropped_all(probabilities, probabilities, first), first);";
      finish += " store_dv();";
    }
    if (finds_dk) {
      tiles.define_sums("dk", {"q", 0}, kDk);
      meeting += " add_to_dk(slopes_at(probabilities, first), first);";
      finish += " scale_dk(scales()); store_dk();";
    }
    tiles.shader().define(fmt::format("fn meet(first: i32) {{ {} }}\nfn finish() {{{} }}", meeting, finish));
    std::move(tiles).launch();
  }

  Site& site_;
  const AttentionAttributes& options_;
  size_t y_operand_;
  Rows dy_;
  Memory facts_;
};

}  // namespace

bool can_attend(const Node& node, const Types& operands, const Abilities& abilities) {
  const Shape& q = operands[0].shape;
  const TensorType facts{q.with(3, 4)};
  return std::max(q[3], operands[2].shape[3]) <= kMostAttentionDepth &&
         !abilities.binding_problem(facts.byte_count()) &&
         bindings_for(attributes<AttentionAttributes>(node), abilities) <= abilities.bindings;
}

void lower_attention(Site& site) {
  AttentionTiles tiles(site, Owner::Queries);
  tiles.define_products("q_times_k", {"q", 0}, {"k", 1});
  tiles.define_elementwise("weight");
  tiles.define_sums("y", {"v", 2}, 0);
  std::string statistics;
  for (const auto& [name, result] : {std::pair{"shift", 1}, {"log_sum", 2}}) {
    if (!site.has_result(result)) continue;
    tiles.shader().memory(name, site.result(result));
    statistics += fmt::format("{0}_put(at, {0}); ", name);
  }
  tiles.shader().define(fmt::format("fn keep_statistics(at: i32, shift: f32, log_sum: f32) {{ {}}}", statistics));
  tiles.shader().define(kForward);
  std::move(tiles).launch();
}

void lower_attention_backward(Site& site) {
  const Backward backward(site);
  backward.find_facts();
  if (site.has_result(kDq)) backward.find_dq();
  backward.find_dk_and_dv();
  if (site.has_result(kDbias)) backward.find_dbias();
}

}  // namespace cotan::webgpu
