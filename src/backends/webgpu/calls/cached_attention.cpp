// Attention over a cache, which mostly has few queries and many keys.
//
// Its rows are the queries of all the heads that share one head of keys. A team of threads has four rows, as the lanes
// of its vectors, and meets as many keys at a time as it has threads:
//
//   scores   thread t takes key t, along the whole depth
//   sums     thread t takes four columns of the values, t % kColumns, for every `kSlices`th key
//
// Groups share out long runs of keys, and a second kernel merges what they found.
#include "ops/cached_attention.h"
#include "backends/webgpu/calls/calls.h"

namespace cotan::webgpu {
namespace {

// It calls `extent_of`, `query_at`, `capped`, `four_keys` and `four_values`.
constexpr std::string_view kAttention = R"(
const kMet = 256 / kTeams;
const kQuads = (kDepth + 3) / 4;
const kColumns = (kValueDepth + 3) / 4;
const kSlices = kMet / kColumns;
var<workgroup> queries: array<vec4<f32>, kTeams * kQuads * 4>;
var<workgroup> exchange: array<vec4<f32>, 256>;
var<workgroup> maxima: array<vec4<f32>, 32>;
var<workgroup> shared_extent: vec3<i32>;

struct Rows { batch: i32, key_head: i32, places: vec4<i32>, heads: vec4<i32> }
fn rows_from(unit: i32, first: i32) -> Rows {
  let key_head = unit % numbers.key_heads;
  let rows = first + vec4(0, 1, 2, 3);
  return Rows(unit / numbers.key_heads, key_head, rows / numbers.sharing, key_head * numbers.sharing + rows % numbers.sharing);
}

fn stage_queries(rows: Rows, team: i32, member: i32) {
  let places = min(rows.places, vec4(numbers.places - 1));
  for (var at = member; at < 4 * kQuads; at += kMet) {
    var four = vec4<f32>();
    for (var lane = 0; lane < 4 && at < kDepth; lane++) { four[lane] = query_at(rows.batch, places[lane], rows.heads[lane], at); }
    queries[team * kQuads * 4 + at] = four;
  }
}

// The extent has the live queries, the live keys, and how far ahead of its place a query's own key is.
fn scores_of(rows: Rows, team: i32, key: i32, end: i32, extent: vec3<i32>) -> vec4<f32> {
  if (key >= end) { return vec4(hidden()); }
  var scores = vec4<f32>();
  for (var quad = 0; quad < kQuads; quad++) {
    let first = (team * kQuads + quad) * 4;
    scores += mat4x4(queries[first], queries[first + 1], queries[first + 2], queries[first + 3]) *
              four_keys(rows.batch, rows.key_head, key, 4 * quad);
  }
  for (var lane = 0; lane < 4; lane++) {
    let place = rows.places[lane];
    let ahead = key - place - extent.z;
    if (place < extent.x && ahead >= numbers.nearest && ahead <= numbers.farthest) {
      scores[lane] = capped(scores[lane] * scale());
    } else {
      scores[lane] = hidden();
    }
  }
  return scores;
}

fn largest_in_team(thread: i32, own: vec4<f32>) -> vec4<f32> {
  exchange[thread] = own;
  workgroupBarrier();
  if (thread < 32) {
    var eighth = exchange[8 * thread];
    for (var other = 1; other < 8; other++) { eighth = max(eighth, exchange[8 * thread + other]); }
    maxima[thread] = eighth;
  }
  workgroupBarrier();
  var largest = own;
  for (var other = 0; other < kMet / 8; other++) { largest = max(largest, maxima[thread / kMet * (kMet / 8) + other]); }
  return largest;
}

// Only the threads of the first slice get the sum.
fn sum_of_slices(thread: i32, own: vec4<f32>) -> vec4<f32> {
  workgroupBarrier();
  exchange[thread] = own;
  workgroupBarrier();
  var sum = own;
  for (var slice = 1; slice < kSlices && thread % kMet < kColumns; slice++) { sum += exchange[thread + slice * kColumns]; }
  return sum;
}

fn post(rows: Rows, split: i32, at: i32, four: vec4<f32>) {
  for (var lane = 0; lane < 4; lane++) {
    let row = (rows.batch * numbers.places + rows.places[lane]) * numbers.key_heads * numbers.sharing + rows.heads[lane];
    if (rows.places[lane] < numbers.places) { partials_put(partial_of(row, split) + at, four[lane]); }
  }
}

fn work(thread: i32, group: i32) {
  let split = group % numbers.splits;
  let first_row = group / numbers.splits % numbers.tiles * 4 * kTeams;
  let team = thread / kMet;
  let member = thread % kMet;
  let rows = rows_from(group / numbers.splits / numbers.tiles, first_row + 4 * team);
  stage_queries(rows, team, member);
  if (thread == 0) { shared_extent = extent_of(rows.batch); }
  let extent = workgroupUniformLoad(&shared_extent);
  let first_place = first_row / numbers.sharing;
  let last_place = min((first_row + 4 * kTeams - 1) / numbers.sharing, extent.x - 1);
  let begin = max(first_place + extent.z + numbers.nearest, 0) + split * numbers.share;
  let reach = select(0, min(last_place + extent.z + numbers.farthest + 1, extent.y), first_place <= last_place);
  let end = min(begin + numbers.share, reach);

  var largest = vec4(hidden());
  var total = vec4<f32>();
  var sums = mat4x4<f32>();
  for (var first = begin; first < end; first += kMet) {
    let scores = scores_of(rows, team, first + member, end, extent);
    let before = largest;
    largest = max(largest, largest_in_team(thread, scores));
    let shift = select(largest, vec4<f32>(), bitcast<vec4<u32>>(largest) == vec4(kHiddenBits));
    let rescale = exp(before - shift);
    total *= rescale;
    sums = mat4x4(sums[0] * rescale, sums[1] * rescale, sums[2] * rescale, sums[3] * rescale);
    exchange[thread] = exp(scores - shift);
    workgroupBarrier();
    for (var key = member / kColumns; key < min(kMet, end - first) && member < kSlices * kColumns; key += kSlices) {
      let weights = exchange[team * kMet + key];
      let values = four_values(rows.batch, rows.key_head, first + key, member % kColumns * 4);
      total += weights;
      sums += mat4x4(weights * values.x, weights * values.y, weights * values.z, weights * values.w);
    }
    workgroupBarrier();
  }

  for (var column = 0; column < 4; column++) {
    let sum = sum_of_slices(thread, sums[column]);
    if (4 * member + column < kValueDepth) { post(rows, split, 4 * member + column, sum); }
  }
  total = sum_of_slices(thread, total);
  if (member == 0) {
    post(rows, split, kValueDepth, largest);
    post(rows, split, kValueDepth + 1, total);
  }
}
)";

// A partial has a row's sums, its largest score, and its total weight.
constexpr std::string_view kPartials = R"(
const kHiddenBits = 0xff800000u;
fn hidden() -> f32 { return opaque(kHiddenBits); }
fn partial_of(row: i32, split: i32) -> i32 { return (row * numbers.splits + split) * (kValueDepth + 2); }
)";

constexpr std::string_view kMerging = R"(
fn work_on(item: i32) {
  let row = item / kValueDepth;
  var shift = hidden();
  for (var split = 0; split < numbers.splits; split++) { shift = max(shift, partials_get(partial_of(row, split) + kValueDepth)); }
  let is_empty = bitcast<u32>(shift) == kHiddenBits;
  if (is_empty) { shift = 0.0; }
  var sum = 0.0;
  var total = select(0.0, 1.0, is_empty);
  for (var split = 0; split < numbers.splits; split++) {
    let partial = partial_of(row, split);
    let weight = exp(partials_get(partial + kValueDepth) - shift);
    sum += weight * partials_get(partial + item % kValueDepth);
    total += weight * partials_get(partial + kValueDepth + 1);
  }
  y_put(item, round_$D(sum / total));
}
)";

// For keys and for values. What lies past the depth is zero.
constexpr std::string_view kSide = R"(
fn SIDE_line(batch: i32, head: i32, key: i32) -> i32 {
  return batch * numbers.SIDE_batch_stride + key * numbers.SIDE_key_stride + head * numbers.SIDE_head_stride;
}
fn four_SIDE(batch: i32, head: i32, key: i32, at: i32) -> vec4<f32> {
  let first = SIDE_line(batch, head, key) + at;
  FOUR
}
)";
constexpr std::string_view kOneVector = "return SIDE_get_lanes(first);";
constexpr std::string_view kFourElements = R"(var four = vec4<f32>();
  for (var lane = 0; lane < min(4, SIDE_depth - at); lane++) { four[lane] = SIDE_get(first + lane); }
  return four;)";

// Starts and counts may be any numbers.
constexpr std::string_view kCached = R"(
fn extent_of(batch: i32) -> vec3<i32> {
  let start = clamp(starts_get(batch), -numbers.places, numbers.keys);
  let live = clamp(counts_get(batch), 0, min(numbers.places, numbers.keys - start));
  return vec3(live, start + live, start);
}
fn query_at(batch: i32, place: i32, head: i32, at: i32) -> f32 {
  let token = batch * numbers.places + place;
  return rotated(token, (token * numbers.key_heads * numbers.sharing + head) * kDepth, at);
}
)";

constexpr std::string_view kRotation = R"(
fn rotated(token: i32, line: i32, at: i32) -> f32 {
  if (at >= 2 * kPairs) { return x_get(line + at); }
  let is_second = select(at >= kPairs, at % 2 == 1, kInterleaved);
  let partner = select(at + select(kPairs, -kPairs, is_second), at ^ 1, kInterleaved);
  let angle = token * kPairs + select(min(at, partner), at / 2, kInterleaved);
  let turned = x_get(line + partner) * sines_get(angle);
  return round_$D(x_get(line + at) * cosines_get(angle) + select(-turned, turned, is_second));
}
)";
constexpr std::string_view kNoRotation =
    "fn rotated(token: i32, line: i32, at: i32) -> f32 { return x_get(line + at); }";

constexpr std::string_view kWriting = R"(
fn work_on(item: i32) {
  let at = item % kDepth;
  let token = item / kDepth / numbers.key_heads;
  let batch = token / numbers.places;
  let extent = extent_of(batch);
  let slot = extent.z + token % numbers.places;
  if (slot < 0 || slot >= extent.y) { return; }
  let place = ((2 * batch * numbers.key_heads + item / kDepth % numbers.key_heads) * numbers.keys + slot) * kDepth + at;
  cache_put(place, round_$D(rotated(token, item - at, at)));
  cache_put(place + numbers.key_heads * numbers.keys * kDepth, round_$D(v_get(item)));
}
)";

constexpr int64_t kTeamRows = 4, kMostTeams = 4;
constexpr int64_t kMostStagedDepth = 512;  // of all teams together, which takes half of the 16 KiB that any adapter has
constexpr int64_t kGroupsPerProcessor = 16, kMostSplits = 32;
constexpr int64_t kTurnsPerKey = 4;  // of a thread's loops, at the most

/// Keys or values, as [B, S, H, D].
struct Side {
  Memory memory;
  View view;
};

struct Attention {
  Shape q;
  Side keys, values;
  double scale;
  int64_t nearest, farthest;  ///< The bounds on a visible key's position less that of the query's own.
  Memory y;

  int64_t rows() const { return q[0] * q[1] * q[2]; }
  int64_t value_depth() const { return values.view.shape[3]; }
  TensorType partials(int64_t splits) const { return {{rows(), splits, value_depth() + 2}}; }
};

/// What all the kernels of a node know.
Shader sized_shader(const Attention& attention) {
  const Shape &q = attention.q, &k = attention.keys.view.shape;
  Shader shader;
  shader.number("places", q[1]).number("keys", k[1]).number("key_heads", k[2]);
  shader.number("sharing", q[2] / k[2]).constant("kDepth", q[3]).constant("kValueDepth", attention.value_depth());
  return shader;
}

void define_side(Shader& shader, const std::string& name, const Side& side) {
  const auto& [shape, strides, offset] = side.view;
  shader.memory(name, side.memory, 4).constant(name + "_depth", shape[3]).number(name + "_batch_stride", strides[0]);
  shader.number(name + "_key_stride", strides[1]).number(name + "_head_stride", strides[2]);
  shader.define(replaced(replaced(kSide, "FOUR", shape[3] % 4 == 0 ? kOneVector : kFourElements), "SIDE", name));
}

/// How the work is shared out. A group has one tile of rows, and one split of `share` keys.
struct Layout {
  int64_t teams = kMostTeams, tiles, splits, share;

  Layout(const Attention& attention, const Abilities& abilities) {
    const Shape &q = attention.q, &k = attention.keys.view.shape;
    const int64_t rows = q[1] * (q[2] / k[2]);
    while (teams > 1 && (teams * q[3] > kMostStagedDepth || teams / 2 * kTeamRows >= rows)) teams /= 2;
    tiles = divide_up(rows, teams * kTeamRows);

    const int64_t met = kGroupSize / teams;
    const int64_t reach = std::clamp<int64_t>(attention.farthest - attention.nearest + teams * kTeamRows, 1, k[1]);
    const auto bindable = static_cast<int64_t>(abilities.binding_bytes / attention.partials(1).byte_count());
    const int64_t filling = kGroupsPerProcessor * abilities.processors / (q[0] * k[2] * tiles);
    const int64_t wanted = std::clamp<int64_t>(std::min(filling, bindable), 1, kMostSplits);
    share = std::min(divide_up(reach, wanted * met), abilities.most_turns() / kTurnsPerKey / met) * met;
    splits = divide_up(reach, share);
  }
};

/// `tiles` has the queries, and `capped`.
void attend(Site& site, const Attention& attention, Shader tiles) {
  Shader merging = sized_shader(attention);
  const Layout layout(attention, site.abilities());
  const Memory partials = site.scratch(attention.partials(layout.splits));
  for (Shader* shader : {&tiles, &merging})
    shader->memory("partials", partials).number("splits", layout.splits).define(kPartials);
  define_side(tiles, "keys", attention.keys);
  define_side(tiles, "values", attention.values);
  tiles.constant("kTeams", layout.teams).number("tiles", layout.tiles).number("share", layout.share);
  tiles.number("nearest", attention.nearest).number("farthest", attention.farthest).define(kAttention);
  tiles.define(fmt::format("fn scale() -> f32 {{ return {}; }}", literal(DType::F32, attention.scale)));
  site.launch(std::move(tiles), attention.q[0] * attention.keys.view.shape[2] * layout.tiles * layout.splits,
              kGroupSize);
  merging.memory("y", attention.y).define(for_type(kMerging, attention.y.dtype));
  site.launch_each(std::move(merging), attention.rows() * attention.value_depth());
}

/// With `rotated`, for this operand of a `CachedAttention`.
Shader rotating_shader(const Site& site, const Attention& attention, size_t operand) {
  Shader shader = sized_shader(attention);
  shader.memory("x", site.operand(operand))
      .memory("starts", site.operand(kStarts))
      .memory("counts", site.operand(kCounts));
  if (site.node().operands.size() <= kCosines) return shader.define(kCached).define(kNoRotation);
  shader.memory("cosines", site.operand(kCosines)).memory("sines", site.operand(kSines));
  shader.constant("kPairs", site.view(kCosines).shape[2]);
  shader.flag("kInterleaved", attributes<CachedAttentionAttributes>(site.node()).interleaved);
  return shader.define(kCached).define(for_type(kRotation, site.operand(operand).dtype));
}

}  // namespace

void lower_cached_attention(Site& site) {
  const CachedAttentionAttributes& options = attributes<CachedAttentionAttributes>(site.node());
  const Memory cache = site.result();
  site.keep_operand(kCache);
  const Shape &q = site.view(kQueries).shape, &shape = site.view(kCache).shape;
  const int64_t capacity = shape[3], line = capacity * q[3];
  const View lines{{q[0], capacity, shape[2], q[3]}, {2 * shape[2] * line, q[3], line, 1}};
  const Attention attention{.q = q,
                            .keys = {cache, lines},
                            .values = {{cache.region, cache.dtype, shape[2] * line}, lines},
                            .scale = options.scale,
                            .nearest = 1 - std::min(options.window.value_or(capacity), capacity),
                            .farthest = 0,
                            .y = site.result(1)};
  Shader writing = rotating_shader(site, attention, kKeys);
  writing.memory("v", site.operand(kValues)).memory("cache", cache).define(for_type(kWriting, cache.dtype));
  site.launch_each(std::move(writing), site.view(kKeys).shape.element_count());

  Shader tiles = rotating_shader(site, attention, kQueries);
  const std::string capped =
      options.cap > 0 ? fmt::format("{0} * tanh_f32(score / {0})", literal(DType::F32, options.cap)) : "score";
  tiles.define(fmt::format("fn capped(score: f32) -> f32 {{ return {}; }}", capped));
  attend(site, attention, std::move(tiles));
}

}  // namespace cotan::webgpu
