// Both kinds of product go through the same two panels in workgroup memory: 16 lines of 64 own values, and 16 lines of
// 64 others or columns.
#include "backends/webgpu/calls/attention_tiles.h"

namespace cotan::webgpu {
namespace {

constexpr int kUnrolledLines = 8;  // of a panel's 16. More gain little, and take longer to compile

constexpr std::string_view kTiles = R"(
alias Tile = mat4x4<f32>;
const kHiddenBits = 0xff800000u;
fn hidden() -> vec4<f32> { return vec4(opaque(kHiddenBits)); }
fn spread(x: vec4<f32>) -> Tile { return Tile(x, x, x, x); }

// Two more than a line's 16 vectors, so that threads which write neighbouring lines meet in no bank.
const kPitch = 18;
const kRight = 16 * kPitch;
var<workgroup> panels: array<vec4<f32>, 2 * kRight>;
var<private> member: i32;
var<private> down: i32;
var<private> across: i32;
var<private> first_own: i32;
// Neighbours share their columns and the next ones their rows, which halves the cost of reading the panels.
fn take_seat(thread: i32) {
  member = thread;
  across = i32(u32(thread) / 2u % 16u);
  down = i32(u32(thread) % 2u + u32(thread) / 32u * 2u);
}

fn posted(line: i32) -> vec4<f32> { return panels[line * kPitch + down]; }
fn post(x: vec4<f32>) { panels[across * kPitch + down] = x; }
fn plus_line(sums: Tile, line: i32) -> Tile {
  let a = posted(line);
  let b = panels[kRight + line * kPitch + across];
  return Tile(fma(a, b.xxxx, sums[0]), fma(a, b.yyyy, sums[1]), fma(a, b.zzzz, sums[2]), fma(a, b.wwww, sums[3]));
}
fn times(a: vec4<f32>, b: vec4<f32>, own: i32, other: i32) -> vec4<f32> { return a * b; }
fn plus(a: vec4<f32>, b: vec4<f32>) -> vec4<f32> { return a + b; }

// Where the statistics of a query lie.
fn row_of(place: i32) -> i32 { return (batch * numbers.heads + head) * numbers.places + place; }

fn work(thread: i32, group: i32) {
  take_seat(thread);
  let own_head = group / numbers.tiles % numbers.own_heads;
  batch = group / numbers.tiles / numbers.own_heads;
  // Under a causal mask the last queries and the first keys have most to do, and so start first.
  first_own = 64 * select(numbers.tiles - 1 - group % numbers.tiles, group % numbers.tiles, kOwnsKeys);
  let end = min(first_own + 64 + numbers.farthest, numbers.others);
  let turns = numbers.heads / numbers.own_heads;
  for (var turn = 0; turn < turns; turn++) {
    head = own_head * turns + turn;
    for (var first = max(first_own + numbers.nearest, 0); first < end; first += 64) { meet(first); }
  }
  finish();
}
)";

// Gives each thread its rows' values, combined over all the others.
constexpr std::string_view kOverOthers = R"(
fn COMBINE_in_thread(x: Tile) -> vec4<f32> { return COMBINE(COMBINE(x[0], x[1]), COMBINE(x[2], x[3])); }
fn COMBINE_across(x: vec4<f32>) -> vec4<f32> {
  workgroupBarrier();
  post(x);
  workgroupBarrier();
  var whole = posted(0);
  for (var line = 1; line < 16; line++) { whole = COMBINE(whole, posted(line)); }
  return whole;
}
)";

constexpr std::string_view kRows = R"(
var<private> batch: i32;
var<private> head: i32;
fn NAME_four(row: i32, column: i32) -> vec4<f32> {
  let at = batch * numbers.NAME_batch_stride + HEAD * numbers.NAME_head_stride +
      min(row, numbers.NAME_rows - 1) * numbers.NAME_row_stride + column;
  var four = vec4<f32>();
  LOAD
  return four;
}
)";
constexpr std::string_view kLoadVector = "if (column < NAME_depth) { four = NAME_get_lanes(at); }";
constexpr std::string_view kLoadElements =
    "for (var lane = 0; lane < min(4, NAME_depth - column); lane++) { four[lane] = NAME_get(at + lane); }";

// 64 threads fetch for each side, a block of four by four each, and turn it over. Both sides put the depth
// in the same shuffled order.
constexpr std::string_view kProducts = R"(
fn NAME_block(first: i32, depth: i32) -> mat4x4<f32> {
  let row = member & 60;
  let column = depth + (member & 3) * 4;
  if (member >= 128) { return Tile(); }
  if (member < 64) {
    let own = first_own + row;
    return mat4x4(OWN_four(own, column), OWN_four(own + 1, column), OWN_four(own + 2, column), OWN_four(own + 3, column));
  }
  let other = first + row;
  return mat4x4(OTHER_four(other, column), OTHER_four(other + 1, column), OTHER_four(other + 2, column), OTHER_four(other + 3, column));
}
fn NAME(first: i32) -> Tile {
  let slot = (member >> 6u) * kRight + (member & 3) * kPitch + ((member & 63) >> 2u);
  var sums = Tile();
  var block = NAME_block(first, 0);
  for (var depth = 0; depth < OWN_depth; depth += 16) {
    let lines = transpose(block);
    workgroupBarrier();
    if (member < 128) {
      panels[slot] = lines[0];
      panels[slot + 4 * kPitch] = lines[1];
      panels[slot + 8 * kPitch] = lines[2];
      panels[slot + 12 * kPitch] = lines[3];
    }
    workgroupBarrier();
    if (depth + 16 < OWN_depth) { block = NAME_block(first, depth + 16); }
    sums = plus_panels(sums);
  }
  return sums;
}
)";

constexpr std::string_view kElementwise = R"(
fn NAME_all(a: Tile, b: Tile, first: i32) -> Tile {
  let own = first_own + 4 * down;
  let other = first + 4 * across;
  return Tile(NAME(a[0], b[0], own, other), NAME(a[1], b[1], own, other + 1),
              NAME(a[2], b[2], own, other + 2), NAME(a[3], b[3], own, other + 3));
}
)";

// A tile's weights go through the panel in four turns: each thread posts one of its others in each.
constexpr std::string_view kSums = R"(
fn NAME_fetch(first: i32, turn: i32, column: i32) -> vec4<f32> {
  return SUMMED_four(first + (member >> 4u) * 4 + turn, column + (member & 15) * 4);
}
fn add_to_NAME(weights: Tile, first: i32) {
  let slot = kRight + (member >> 4u) * kPitch + (member & 15);
  var waiting = weights;
  var fetched = NAME_fetch(first, 0, 0);
  for (var turn = 0; turn < 4; turn++) {
ADD_CHUNKS    waiting = Tile(waiting[1], waiting[2], waiting[3], waiting[0]);
  }
}
fn scale_NAME(factors: Tile) {
SCALE_CHUNKS}
fn store_NAME_block(sums: mat4x4<f32>, own: i32, column: i32) {
  var rows = transpose(sums);
  for (var row = 0; row < min(4, numbers.owns - own) && column < SUMMED_depth; row++) {
    let own_head = head / (numbers.heads / numbers.own_heads);
    let at = ((batch * numbers.owns + own + row) * numbers.own_heads + own_head) * SUMMED_depth + column;
    var four = rows[row];
    STORE
  }
}
fn store_NAME() {
STORE_CHUNKS}
)";
constexpr std::string_view kAddChunk = R"(    workgroupBarrier();
    if (# == 0) { post(waiting[0]); }
    panels[slot] = fetched;
    workgroupBarrier();
    if (64 * # + 64 < SUMMED_depth) {
      fetched = NAME_fetch(first, turn, 64 * # + 64);
    } else if (turn < 3) {
      fetched = NAME_fetch(first, turn + 1, 0);
    }
    NAME_sums# = plus_panels(NAME_sums#);
)";
constexpr std::string_view kScaleChunk = "  NAME_sums# = times_all(NAME_sums#, factors, 0);\n";
constexpr std::string_view kStoreChunk = "  store_NAME_block(NAME_sums#, first_own + 4 * down, 64 * # + 4 * across);\n";
constexpr std::string_view kStoreVector = "NAME_put_lanes(at, four);";
constexpr std::string_view kStoreElements =
    "for (var lane = 0; lane < min(4, SUMMED_depth - column); lane++) { NAME_put(at + lane, four[lane]); }";

// Of a mask or a bias.
constexpr std::string_view kPairs = R"(
fn NAME_for(own: i32, other: i32) -> vec4<$T> {
  let start = batch * numbers.NAME_batch_stride + head * numbers.NAME_head_stride +
      min(other, numbers.others - 1) * numbers.NAME_other_stride;
  let at = start + min(own + vec4(0, 1, 2, 3), vec4(numbers.owns - 1)) * numbers.NAME_own_stride;
  return vec4(NAME_get(at.x), NAME_get(at.y), NAME_get(at.z), NAME_get(at.w));
}
)";

constexpr std::string_view kScore = R"(
fn score(products: vec4<f32>, unused: vec4<f32>, own: i32, other: i32) -> vec4<f32> {
  let owns = own + vec4(0, 1, 2, 3);
  let ahead = other - owns;
  let is_near = (ahead >= vec4(numbers.nearest)) & (ahead <= vec4(numbers.farthest));
  let is_seen = is_near & (owns < vec4(numbers.owns)) & vec4(other < numbers.others) & mask_for(own, other);
  return select(hidden(), products * scale() + bias_for(own, other), is_seen);
}
fn mask_for(own: i32, other: i32) -> vec4<bool> { return vec4(true); }
fn bias_for(own: i32, other: i32) -> vec4<f32> { return vec4<f32>(); }
fn dropped(x: vec4<f32>, unused: vec4<f32>, own: i32, other: i32) -> vec4<f32> { return x; }
)";

// The bits are those of `RandomBits` over [B, H, queries, keys].
constexpr std::string_view kDropout = R"(
fn stirred(bits: vec4<u32>) -> vec4<u32> {
  var x = (bits ^ (bits >> vec4(16u))) * 0x7feb352du;
  x = (x ^ (x >> vec4(15u))) * 0x846ca68bu;
  return x ^ (x >> vec4(16u));
}
fn dropped(x: vec4<f32>, unused: vec4<f32>, own: i32, other: i32) -> vec4<f32> {
  let owns = vec4<u32>(own + vec4(0, 1, 2, 3));
  let others = vec4(u32(other));
  let position = (u32(row_of(0)) + select(owns, others, kOwnsKeys)) * u32(numbers.keys) + select(others, owns, kOwnsKeys);
  let bits = stirred(stirred(position + seed_get(0)) ^ vec4(seed_get(1)));
  return select(vec4<f32>(), x * KEPT_SCALE, bits >= vec4(THRESHOLDu));
}
)";

/// The loop starts at a number that the driver cannot see, so that it unrolls no further.
std::string print_plus_panels(const Abilities& abilities) {
  const int unrolled = abilities.is_emulated ? 1 : kUnrolledLines;
  return fmt::format(R"(fn plus_panels(start: Tile) -> Tile {{
  var sums = start;
  for (var line = numbers.zero; line < 16; line += {}) {{
{}  }}
  return sums;
}})",
                     unrolled, numbered("    sums = plus_line(sums, line + #);\n", unrolled));
}

}  // namespace

void define_rows(Shader& shader, const Site& site, const Rows& rows) {
  const auto& [shape, strides, offset] = site.view(rows.operand);
  const std::string& name = rows.name;
  shader.memory(name, site.operand(rows.operand), 4)
      .constant(name + "_depth", shape[3])
      .number(name + "_rows", shape[1]);
  shader.number(name + "_batch_stride", strides[0]).number(name + "_row_stride", strides[1]);
  shader.number(name + "_head_stride", strides[2]);
  const bool has_vectors = (shape[3] | offset | strides[0] | strides[1] | strides[2]) % 4 == 0;
  const int64_t sharing = site.view(0).shape[2] / shape[2];
  const std::string text = replaced(kRows, "LOAD", has_vectors ? kLoadVector : kLoadElements);
  shader.define(replaced(replaced(text, "HEAD", fmt::format("i32(u32(head) / {}u)", sharing)), "NAME", name));
}

AttentionTiles::AttentionTiles(Site& site, Owner owner) : site_(site), owner_(owner) {
  const Shape &q = site.view(0).shape, &k = site.view(1).shape;
  const Shape &own = owner == Owner::Keys ? k : q, &other = owner == Owner::Keys ? q : k;
  shader_.flag("kOwnsKeys", owner == Owner::Keys).number("places", q[1]).number("keys", k[1]).number("heads", q[2]);
  shader_.number("owns", own[1]).number("others", other[1]).number("own_heads", own[2]);
  shader_.number("tiles", divide_up(own[1], kSide));
  shader_.define(print_plus_panels(site.abilities()));
  for (const char* combine : {"max", "plus"}) shader_.define(replaced(kOverOthers, "COMBINE", combine));
  for (const char* name : {"times", "score", "dropped"}) define_elementwise(name);
  define_scores();
}

void AttentionTiles::define_pairs(std::string_view name, size_t operand) {
  const Strides& strides = site_.view(operand).strides;
  const std::string prefix(name);
  const int own_axis = owner_ == Owner::Keys ? 3 : 2, other_axis = owner_ == Owner::Keys ? 2 : 3;
  shader_.memory(prefix, site_.operand(operand));
  shader_.number(prefix + "_batch_stride", strides[0]).number(prefix + "_head_stride", strides[1]);
  shader_.number(prefix + "_own_stride", strides[own_axis]).number(prefix + "_other_stride", strides[other_axis]);
  shader_.define(for_type(replaced(kPairs, "NAME", name), site_.operand(operand).dtype));
}

void AttentionTiles::define_scores() {
  const AttentionAttributes& options = attributes<AttentionAttributes>(site_.node());
  // The bounds on a visible key's position less its query's.
  const int64_t places = site_.view(0).shape[1], keys = site_.view(1).shape[1];
  const int64_t nearest = options.left ? std::clamp(options.offset - *options.left, -places, keys) : -places;
  const int64_t farthest = options.right ? std::clamp(options.offset + *options.right, -places, keys) : keys;
  shader_.number("nearest", owner_ == Owner::Keys ? -farthest : nearest);
  shader_.number("farthest", owner_ == Owner::Keys ? -nearest : farthest);
  shader_.define(fmt::format("fn scale() -> f32 {{ return {}; }}", literal(DType::F32, options.scale)));
  if (options.has_mask) define_pairs("mask", options.mask_operand());
  if (options.has_bias) define_pairs("bias", options.bias_operand());
  if (options.dropout > 0) {
    const std::string kept_scale = literal(DType::F32, options.dropout < 1 ? 1 / (1 - options.dropout) : 0);
    shader_.memory("seed", site_.operand(options.key_operand()));
    shader_.define(replaced(replaced(kDropout, "KEPT_SCALE", kept_scale), "THRESHOLD",
                            std::to_string(dropout_threshold(options.dropout))));
  }
  shader_.define(kScore);  // its plain mask, bias and dropout yield to those above
}

void AttentionTiles::define_products(std::string_view name, const Rows& of_queries, const Rows& of_keys) {
  define_rows(shader_, site_, of_queries);
  define_rows(shader_, site_, of_keys);
  const Rows &own = owner_ == Owner::Keys ? of_keys : of_queries, &other = owner_ == Owner::Keys ? of_queries : of_keys;
  shader_.define(replaced(replaced(replaced(kProducts, "OWN", own.name), "OTHER", other.name), "NAME", name));
}

void AttentionTiles::define_elementwise(std::string_view name) { shader_.define(replaced(kElementwise, "NAME", name)); }

void AttentionTiles::define_sums(std::string_view name, const Rows& summed, size_t result) {
  define_rows(shader_, site_, summed);
  shader_.memory(std::string(name), site_.result(result), 4);
  const int64_t depth = site_.view(summed.operand).shape[3], chunks = chunks_in(depth);
  // Each chunk's sums are a variable of their own, since an array might not be kept in registers.
  std::string text = numbered("var<private> NAME_sums#: Tile;\n", chunks) + std::string(kSums);
  text = replaced(text, "ADD_CHUNKS", numbered(kAddChunk, chunks));
  text = replaced(text, "SCALE_CHUNKS", numbered(kScaleChunk, chunks));
  text = replaced(text, "STORE_CHUNKS", numbered(kStoreChunk, chunks));
  text = replaced(text, "STORE", depth % 4 == 0 ? kStoreVector : kStoreElements);
  shader_.define(replaced(replaced(text, "SUMMED", summed.name), "NAME", name));
}

void AttentionTiles::launch() && {
  const Shape& own = site_.view(owner_ == Owner::Keys ? 1 : 0).shape;
  std::move(*this).launch(own[0] * own[2] * divide_up(own[1], kSide));
}

void AttentionTiles::launch(int64_t groups) && { site_.launch(std::move(shader_.define(kTiles)), groups, kGroupSize); }

}  // namespace cotan::webgpu
