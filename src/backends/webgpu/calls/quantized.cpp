// Kernels that read block-quantized weights as they are stored: decoding them, and their product with a few rows.
#include "codegen/quantized.h"
#include "backends/webgpu/calls/calls.h"
#include "codegen/span_reader.h"

namespace cotan::webgpu {
namespace {

// What a `SpanReader` calls. The three memories are the same bytes.
constexpr std::string_view kStored = R"(
struct Span { codes: array<u32, kWords>, scales: array<f32, kGroups>, minimums: array<f32, kGroups>, zero: f32 }
fn word_at(at: u32, more: u32) -> u32 { return words_get(i32((at + more) / 4u)); }
fn pair_at(at: u32, more: u32) -> vec2<u32> { return pairs_get_lanes(i32((at + more) / 4u)); }
fn quad_at(at: u32, more: u32) -> vec4<u32> { return quads_get_lanes(i32((at + more) / 4u)); }
fn byte_at(at: u32, more: u32) -> u32 { return word_at(at, more) >> ((at + more) % 4u * 8u); }
fn short_at(at: u32, more: u32) -> u32 { return byte_at(at, more); }
fn half_at(at: u32, more: u32) -> f32 { return decode_f16(short_at(at, more)); }
fn scale_at(group: u32) -> f32 { return scales_get(i32(group)); }
fn zero_at(group: u32) -> f32 { return f32(zeros_get(i32(group))); }
fn shifted(low: u32, high: u32, bits: u32) -> u32 { return (low >> bits) | ((high << 1u) << (31u - bits)); }
fn byte_less(word: u32, byte: u32, number: f32) -> f32 { return f32(extractBits(word, 8u * byte, 8u)) - number; }
fn level_of(word: u32, byte: u32) -> f32 { return kLevels[extractBits(word, 8u * byte, 4u)]; }
)";

// A thread takes one span.
constexpr std::string_view kDecoding = R"(
fn work_on(item: i32) {
  let row = item / kSpans;
  let first = item % kSpans * kSpan;
  let span = read_span(u32(row), u32(item % kSpans));
  for (var start = 0; start < min(kSpan, kDepth - first); start += kLanes) {
    var weights: Lanes;
    for (var lane = 0; lane < kLanes; lane++) {
      weights[lane] = step_of(span, u32(start + lane)) * span.scales[0];
      if (kHasMinimum) { weights[lane] += span.minimums[0]; }
    }
    result_put_lanes(row * kDepth + first + start, weights);
  }
}
)";

// A group computes `kRows` x `kColumns` results. A thread has four columns, which are rows of W, as the lanes of its
// vectors. Neighbours read the same piece of x.
//
//   thread / kAcross         0        1       ...      0 again
//   thread % kAcross = 0   | span 0 | span 1 |  ...  | span kDeep | ...   four rows of W
//                      1   |        |        |       |            |       the next four
constexpr std::string_view kProduct = R"(
const kDeep = kThreads / kAcross;
const kColumns = 4 * kAcross;
struct Spans { a: Span, b: Span, c: Span, d: Span }
var<private> spans: Spans;
var<private> x_start: i32;
var<workgroup> parts: array<vec4<f32>, kThreads * kRows>;

fn steps_of(k: u32) -> vec4<f32> {
  return vec4(step_of(spans.a, k), step_of(spans.b, k), step_of(spans.c, k), step_of(spans.d, k));
}
fn scales_of(group: i32) -> vec4<f32> {
  return vec4(spans.a.scales[group], spans.b.scales[group], spans.c.scales[group], spans.d.scales[group]);
}
fn minimums_of(group: i32) -> vec4<f32> {
  return vec4(spans.a.minimums[group], spans.b.minimums[group], spans.c.minimums[group], spans.d.minimums[group]);
}
fn x_element(start: i32, at: i32) -> f32 { return select(0.0, x_get(start + min(at, kDepth - 1)), at < kDepth); }
fn x_elements(start: i32, at: i32) -> vec4<f32> {
  return vec4(x_element(start, at), x_element(start, at + 1), x_element(start, at + 2), x_element(start, at + 3));
}
fn x_vector(start: i32, at: i32) -> vec4<f32> { return x_get_lanes(start + at); }

fn work(thread: i32, group: i32) {
  let first_row = group % numbers.tiles_down * kRows;
  let first_column = group / numbers.tiles_down * kColumns;
  let own = vec4<u32>(min(vec4(0, 1, 2, 3) + first_column + thread % kAcross * 4, vec4(numbers.columns - 1)));
  for (var index = u32(thread / kAcross); index < u32(kSpans); index += u32(kDeep)) {
    spans = Spans(read_span(own.x, index), read_span(own.y, index), read_span(own.z, index), read_span(own.w, index));
    x_start = i32(index) * kSpan;
    multiply_spans(first_row);
  }
  post_sums(thread);
  workgroupBarrier();
  let row = thread / kAcross;
  if (row >= min(kRows, numbers.rows - first_row)) { return; }
  var sums = vec4<f32>();
  for (var deep = 0; deep < kDeep; deep++) { sums += parts[row * kThreads + deep * kAcross + thread % kAcross]; }
  let column = first_column + thread % kAcross * 4;
  for (var lane = 0; lane < min(4, numbers.columns - column); lane++) {
    deliver(0, (first_row + row) * numbers.columns + column + lane, Lanes(sums[lane]));
  }
}
)";

// For each row of x. Scales and minimums are applied to the sums of a group, and not to each weight.
constexpr std::string_view kRow = R"(
var<private> sums_ROW: vec4<f32>;
var<private> products_ROW: vec4<f32>;
var<private> total_ROW: f32;
fn add_four_ROW(first_row: i32, k: i32, steps: mat4x4<f32>) {
  let x = FOUR(min(first_row + ROW, numbers.rows - 1) * kDepth, x_start + k);
  products_ROW = fma(steps[0], x.xxxx, fma(steps[1], x.yyyy, fma(steps[2], x.zzzz, fma(steps[3], x.wwww, products_ROW))));
  if (kHasMinimum) { total_ROW += (x.x + x.y) + (x.z + x.w); }
}
fn end_group_ROW(group: i32) {
  sums_ROW = fma(products_ROW, scales_of(group), sums_ROW);
  if (kHasMinimum) { sums_ROW = fma(vec4(total_ROW), minimums_of(group), sums_ROW); }
  products_ROW = vec4<f32>();
  total_ROW = 0.0;
}
)";

constexpr int kDecodedSpan = 8;  // no group of a block is shorter
constexpr int kProductSpan = 32, kVectorLanes = 4;
constexpr int kMostRows = 4;  // the sums of a group then fill the 16 KiB that every adapter has
constexpr int kAcross = 4;    // more leave too few groups for a large card, and fewer read x too often

SpanReader define_matrix(Shader& shader, const Site& site, int most_span) {
  Types operands;
  for (size_t index = 0; index < site.node().operands.size(); ++index)
    operands.push_back({site.view(index).shape, site.operand(index).dtype});
  const Types stored = stored_types(site.node(), operands);
  const size_t first = operands.size() - stored.size();
  const auto& quantized = attributes<QuantizedAttributes>(site.node());
  SpanReader reader = print_span_reader(quantized, stored, most_span, "let");

  const Memory bytes = site.operand(first), words{bytes.region, DType::U32, bytes.offset / 4};
  shader.memory("words", words).memory("pairs", words, 2).memory("quads", words, 4);
  if (stored.size() > 1) shader.memory("scales", site.operand(first + 1));
  if (stored.size() > 2) shader.memory("zeros", site.operand(first + 2));

  std::string levels;
  for (const float level : reader.levels) levels += fmt::format("{:.8e}f, ", level);
  shader.constant("kDepth", quantized.depth).constant("kSpan", reader.weights).constant("kSpans", reader.spans);
  shader.constant("kWords", reader.words).constant("kGroups", reader.groups).flag("kHasMinimum", reader.has_minimum);
  shader.define(kStored).define(fmt::format(R"(
const kLevels = array({});
fn read_span(row: u32, index: u32) -> Span {{
  var span: Span;
{}  return span;
}}
fn step_of(span: Span, k: u32) -> f32 {{ return {}; }}
)",
                                            levels, reader.read, reader.step));
  return reader;
}

/// Each row's sums are variables of their own, and the span is spelled out, since a driver might not keep an array in
/// registers. Mesa compiles a loop much sooner.
std::string print_rows(const SpanReader& reader, int rows, bool has_vectors, bool unrolls) {
  std::string each_row, additions, ends, posts, body;
  for (int row = 0; row < rows; ++row) {
    each_row += replaced(replaced(kRow, "FOUR", has_vectors ? "x_vector" : "x_elements"), "ROW", std::to_string(row));
    additions += fmt::format("  add_four_{}(first_row, k, steps);\n", row);
    ends += fmt::format("  end_group_{}(group);\n", row);
    posts += fmt::format("  parts[{0} * kThreads + thread] = sums_{0};\n", row);
  }
  const int group_size = reader.weights / reader.groups;
  for (int group = 0; group < reader.groups; ++group) {
    const int first = group * group_size, end = first + group_size;
    if (!unrolls) body += fmt::format("  for (var k = {}; k < {}; k += 4) {{ add_four(first_row, k); }}\n", first, end);
    for (int k = first; unrolls && k < end; k += 4) body += fmt::format("  add_four(first_row, {});\n", k);
    body += fmt::format("  end_group({});\n", group);
  }
  return fmt::format(R"({}
fn add_four(first_row: i32, k: i32) {{
  let steps = mat4x4(steps_of(u32(k)), steps_of(u32(k + 1)), steps_of(u32(k + 2)), steps_of(u32(k + 3)));
{}}}
fn end_group(group: i32) {{
{}}}
fn post_sums(thread: i32) {{
{}}}
fn multiply_spans(first_row: i32) {{
{}}}
)",
                     each_row, additions, ends, posts, body);
}

}  // namespace

void lower_decoding(Site& site) {
  const auto& [shape, dtype] = site.node().results[0];
  Shader shader;
  const SpanReader reader = define_matrix(shader, site, kDecodedSpan);
  const int lanes = reader.weights % kVectorLanes == 0 && shape[1] % kVectorLanes == 0 ? kVectorLanes : 1;
  shader.memory("result", site.result(), lanes).constant("kLanes", lanes);
  shader.define(fmt::format("alias Lanes = {};", lanes_type(dtype, lanes))).define(kDecoding);
  site.launch_each(std::move(shader), shape[0] * reader.spans);
}

void lower_quantized_matmul(Site& site) {
  const Shape& shape = site.node().results[0].shape;
  const int64_t tiles_down = divide_up(shape[0], kMostRows);
  const auto rows = static_cast<int>(divide_up(shape[0], tiles_down));
  Shader shader;
  const SpanReader reader = define_matrix(shader, site, kProductSpan);
  shader.memory("x", site.operand(0), kVectorLanes).number("rows", shape[0]).number("columns", shape[1]);
  shader.number("tiles_down", tiles_down).constant("kRows", rows);
  shader.constant("kThreads", kGroupSize).constant("kAcross", kAcross);
  const bool has_vectors = site.view(0).shape[1] % reader.weights == 0;
  shader.define(kProduct).define(print_rows(reader, rows, has_vectors, !site.abilities().is_emulated));
  site.start_delivery(shader, 1, 1);
  site.launch(std::move(shader), tiles_down * divide_up(shape[1], kVectorLanes * kAcross), kGroupSize);
  site.finish_delivery();
}

}  // namespace cotan::webgpu
