// A group computes one tile of the result. It takes the depth in steps: its threads copy a panel of each factor to
// workgroup memory, and each then adds to its own sums, which stay in registers, while the next panels are on their
// way.
//
// Panels are fetched in blocks of four by four, so that a thread can turn one over if its factor runs along the depth.
// They hold f32 for 16-bit factors too: an element is widened once for a group, and not by each thread that reads it.
#include "backends/webgpu/calls/product.h"

#include <cmath>

#include "backends/webgpu/calls/calls.h"

namespace cotan::webgpu {
namespace {

struct Tile {
  int rows, columns, depth;
  int rows_each, columns_each;  ///< For a thread: multiples of four.
  double speed;                 ///< As a share of the most that a busy processor can do.

  int threads_down() const { return rows / rows_each; }
  int threads_across() const { return columns / columns_each; }
  int threads() const { return threads_down() * threads_across(); }
  int blocks() const { return (rows + columns) * depth / 16; }
  size_t shared_bytes(DType dtype) const { return size_t{16} * blocks() * std::max<size_t>(size_of(dtype), 4); }
};

constexpr Tile kTiles[] = {
    {128, 128, 16, 8, 8, 0.70}, {128, 64, 16, 8, 8, 0.66}, {64, 64, 16, 8, 4, 0.55},
    {32, 32, 16, 4, 4, 0.35},   {128, 16, 16, 4, 4, 0.30}, {16, 128, 16, 4, 4, 0.30},
};

constexpr std::string_view kShared = R"(
alias Four = vec4<$T>;
struct Block { a: Fetched, b: Fetched, c: Fetched, d: Fetched }
struct Lines { a: Four, b: Four, c: Four, d: Four }
fn turned(m: Lines) -> Lines {
  return Lines(Four(m.a.x, m.b.x, m.c.x, m.d.x), Four(m.a.y, m.b.y, m.c.y, m.d.y),
               Four(m.a.z, m.b.z, m.c.z, m.d.z), Four(m.a.w, m.b.w, m.c.w, m.d.w));
}
const kQuadsDeep = kStep / 4;
var<workgroup> panels: array<Four, kStep * (left_quads + right_quads)>;

struct Origin { batch: i32, row: i32, column: i32 }
fn fetch(origin: Origin, depth: i32, block: i32) -> Block {
  var fetched: Block;
  if (block < left_blocks) {
    fetched = left_fetch(origin.batch, origin.row, depth, block);
  } else if (block < left_blocks + right_blocks) {
    fetched = right_fetch(origin.batch, origin.column, depth, block - left_blocks);
  }
  return fetched;
}
fn stash(block: i32, fetched: Block) {
  if (block < left_blocks) {
    left_stash(block, fetched);
  } else if (block < left_blocks + right_blocks) {
    right_stash(block - left_blocks, fetched);
  }
}

fn finish(origin: Origin, split: i32, down: i32, across: i32, sum: i32, value: Four) {
  let row = origin.row + (down + sum / kQuadsEach / 4 * left_threads) * 4 + sum / kQuadsEach % 4;
  let column = origin.column + (across + sum % kQuadsEach * right_threads) * 4;
  if (row < numbers.left_count && column < numbers.right_count) {
    let start = start_of_row(origin.batch, row);
    if (start >= 0) { deliver_four(split, start + column, column, value); }
  }
}
fn start_of_row(batch: i32, row: i32) -> i32 { return batch * numbers.batch_stride + row * numbers.row_stride; }

fn work(thread: i32, group: i32) {
  let tile = group % numbers.tiles;
  let split = group / numbers.tiles / numbers.batches;
  let origin = Origin(group / numbers.tiles % numbers.batches, tile / numbers.tiles_across * left_quads * 4,
                      tile % numbers.tiles_across * right_quads * 4);
  // Neighbours share their columns and the next ones their rows, which halves the cost of reading the panels.
  let across = i32(u32(thread) / 2u % u32(right_threads));
  let down = i32(u32(thread) % 2u + u32(thread) / u32(2 * right_threads) * 2u);
  let start = split * numbers.share;
  let end = min(start + numbers.share, numbers.depth);
  fetch_all(origin, start, thread);
  for (var depth = start; depth < end; depth += kStep) {
    stash_all(thread);
    workgroupBarrier();
    if (depth + kStep < end) { fetch_all(origin, depth + kStep, thread); }
    multiply_panels(down, across);
    workgroupBarrier();
  }
  finish_all(origin, split, down, across);
}
)";

// Vectors of 16-bit floats are fetched as they are stored. To decode them at once would be to wait for them.
constexpr std::string_view kFetchWords = R"(
alias Fetched = vec2<u32>;
fn opened(words: Fetched) -> Four {
  return Four(decode_$D(words.x), decode_$D(words.x >> 16u), decode_$D(words.y), decode_$D(words.y >> 16u));
}
fn left_load(at: i32) -> Fetched { return left_get_lanes(at >> 1u); }
fn right_load(at: i32) -> Fetched { return right_get_lanes(at >> 1u); }
)";
constexpr std::string_view kFetchValues = R"(
alias Fetched = Four;
fn opened(values: Fetched) -> Four { return values; }
fn left_load(at: i32) -> Fetched { return left_get_lanes(at); }
fn right_load(at: i32) -> Fetched { return right_get_lanes(at); }
)";

// For each factor. What lies beyond its last row or column repeats that, and is never delivered.
constexpr std::string_view kFactor = R"(
const SIDE_blocks = SIDE_quads * kQuadsDeep;
fn SIDE_place(block: i32) -> vec2<i32> {
  let number = u32(block);
  if (SIDE_is_deep) { return vec2<i32>(vec2(number / u32(kQuadsDeep), number % u32(kQuadsDeep))); }
  return vec2<i32>(vec2(number % u32(SIDE_quads), number / u32(SIDE_quads)));
}
fn SIDE_has(at: i32, depth: i32) -> bool { return (kHasWholeSteps || depth < numbers.depth) && (!SIDE_pads || at >= 0); }
fn SIDE_element(batch: i32, outer: i32, depth: i32) -> $T {
  let at = SIDE_at(batch, min(outer, numbers.SIDE_count - 1), depth);
  var value: $T;
  if (SIDE_has(at, depth)) { value = SIDE_get(at); }
  return value;
}
fn SIDE_elements(batch: i32, outer: i32, depth: i32) -> Four {
  let x = i32(!SIDE_is_deep);
  let y = i32(SIDE_is_deep);
  return Four(SIDE_element(batch, outer, depth), SIDE_element(batch, outer + x, depth + y),
              SIDE_element(batch, outer + 2 * x, depth + 2 * y), SIDE_element(batch, outer + 3 * x, depth + 3 * y));
}
fn SIDE_vector(batch: i32, outer: i32, depth: i32) -> Fetched {
  let at = SIDE_at(batch, min(outer, numbers.SIDE_count - select(4, 1, SIDE_is_deep)), depth);
  var values: Fetched;
  if (SIDE_has(at, depth)) { values = SIDE_load(at); }
  return values;
}
fn SIDE_fetch(batch: i32, first: i32, start: i32, block: i32) -> Block {
  let outer = first + SIDE_place(block).x * 4;
  let depth = start + SIDE_place(block).y * 4;
  let x = i32(SIDE_is_deep);
  let y = i32(!SIDE_is_deep);
  return Block(FOUR(batch, outer, depth), FOUR(batch, outer + x, depth + y),
               FOUR(batch, outer + 2 * x, depth + 2 * y), FOUR(batch, outer + 3 * x, depth + 3 * y));
}
// Each four lines of a panel have their own order, so that threads which write a column meet in no bank.
fn SIDE_slot(line: i32, quad: i32) -> i32 {
  let shuffle = select(0, line / 4 * max(8 / kQuadsDeep, 1) % SIDE_threads, SIDE_is_deep);
  return SIDE_start + line * SIDE_quads + (quad ^ shuffle);
}
fn SIDE_stash(block: i32, fetched: Block) {
  let first = SIDE_slot(SIDE_place(block).y * 4, SIDE_place(block).x);
  var lines = Lines(opened(fetched.a), opened(fetched.b), opened(fetched.c), opened(fetched.d));
  if (SIDE_is_deep) { lines = turned(lines); }
  panels[first] = lines.a;
  panels[first + SIDE_quads] = lines.b;
  panels[first + 2 * SIDE_quads] = lines.c;
  panels[first + 3 * SIDE_quads] = lines.d;
}
)";

constexpr std::string_view kDeliverVector = R"(
fn deliver_four(split: i32, position: i32, column: i32, value: Four) { deliver(split, position, value); }
)";

constexpr std::string_view kDeliverElements = R"(
fn deliver_four(split: i32, position: i32, column: i32, value: Four) {
  for (var lane = 0; lane < min(4, numbers.right_count - column); lane++) {
    deliver(split, position + lane, Lanes(value[lane]));
  }
}
)";

struct Choice {
  Tile tile;
  int64_t splits;
};

/// In clock cycles, roughly.
double estimate_time(const Product& product, const Choice& choice, int processors) {
  constexpr double kLanesPerProcessor = 128, kThreadsForHalfSpeed = 96, kMostThreads = 512;
  constexpr double kDepthOfSetup = 48;  // starting a tile and delivering it take as long as this much more depth
  constexpr double kLaunch = 6000, kPartialsPerCycle = 2;
  const auto& [tile, splits] = choice;
  const int64_t groups =
      product.batches * divide_up(product.rows, tile.rows) * divide_up(product.columns, tile.columns) * splits;
  const auto turns = static_cast<double>(divide_up(groups, processors));
  const double threads = std::min(turns * tile.threads(), kMostThreads);
  const double rate = kLanesPerProcessor * tile.speed * threads / (threads + kThreadsForHalfSpeed);
  const double depth = static_cast<double>(divide_up(product.depth, splits * tile.depth) * tile.depth) + kDepthOfSetup;
  const auto partials = static_cast<double>(splits * product.batches * product.rows * product.columns);
  return turns * tile.rows * tile.columns * depth / rate +
         (splits > 1 ? kLaunch + partials / kPartialsPerCycle / processors : 0);
}

Choice choose(const Product& product, DType dtype, const Abilities& abilities) {
  constexpr int64_t kMostSplits = 128;  // one thread adds up each position's
  const int64_t fewest = divide_up(product.depth, abilities.most_turns());
  const size_t result_bytes =
      product.batches * product.rows * product.columns * std::max<size_t>(size_of(dtype), sizeof(float));
  Choice best{};
  double shortest = HUGE_VAL;
  for (const Tile& tile : kTiles) {
    if (tile.shared_bytes(dtype) > abilities.shared_bytes) continue;
    for (int64_t splits = fewest; splits == fewest || splits <= kMostSplits; splits += divide_up(splits, 3)) {
      if (splits > fewest && abilities.binding_problem(splits * result_bytes)) break;
      const double time = estimate_time(product, {tile, splits}, abilities.processors);
      if (time < shortest) best = {tile, splits}, shortest = time;
    }
  }
  return best;
}

void define_factor(Shader& shader, const std::string& side, const Factor& factor, int64_t count, int size,
                   int threads) {
  shader.number(side + "_count", count);
  shader.constant(side + "_quads", size / 4).constant(side + "_threads", threads);
  shader.flag(side + "_is_deep", factor.runs_along_depth).flag(side + "_pads", factor.has_padding);
  shader.define(fmt::format("fn {}_at(batch: i32, outer: i32, depth: i32) -> i32 {{ {} }}", side, factor.offset));
  const std::string text = replaced(kFactor, "FOUR", factor.has_vectors ? "SIDE_vector" : "SIDE_elements");
  shader.define(for_type(replaced(text, "SIDE", side), factor.memory.dtype));
}

void define_fetching(Shader& shader, const Product& product) {
  const DType dtype = product.left.memory.dtype;
  const bool fetches_words = is_float(dtype) && size_of(dtype) == 2 && product.right.memory.dtype == dtype &&
                             product.left.has_vectors && product.right.has_vectors;
  for (const auto& [side, memory] : {std::pair{"left", product.left.memory}, {"right", product.right.memory}})
    fetches_words ? shader.memory(side, {memory.region, DType::U32, memory.offset / 2}, 2)
                  : shader.memory(side, memory, 4);
  shader.define(for_type(fetches_words ? kFetchWords : kFetchValues, dtype));
}

/// Each block and each four sums are a variable of their own, since an array might not be kept in registers.
std::string print_registers(const Tile& tile, DType dtype, bool unrolls) {
  std::string variables, fetches, stashes, line, sums;
  for (int turn = 0; turn * tile.threads() < tile.blocks(); ++turn) {
    variables += fmt::format("var<private> block{}: Block;\n", turn);
    fetches += fmt::format("  block{} = fetch(origin, depth, thread + {});\n", turn, turn * tile.threads());
    stashes += fmt::format("  stash(thread + {}, block{});\n", turn * tile.threads(), turn);
  }
  const int quads = tile.columns_each / 4, count = tile.rows_each * quads;
  for (int quad = 0; quad < tile.rows_each / 4; ++quad)
    line += fmt::format("  let a{0} = panels[left_slot(line, down) + {0} * left_threads];\n", quad);
  for (int quad = 0; quad < quads; ++quad)
    line += fmt::format("  let b{0} = panels[right_slot(line, across) + {0} * right_threads];\n", quad);
  for (int sum = 0; sum < count; ++sum) {
    variables += fmt::format("var<private> sum{}: Four;\n", sum);
    sums += fmt::format("sum{}, ", sum);
    line += fmt::format(fmt::runtime(is_float(dtype) ? "  sum{0} = fma(Four(a{1}[{2}]), b{3}, sum{0});\n"
                                                     : "  sum{0} += a{1}[{2}] * b{3};\n"),
                        sum, sum / quads / 4, sum / quads % 4, sum % quads);
  }
  const std::string lines = unrolls
                                ? numbered("  multiply_line(#, down, across);\n", tile.depth)
                                : "  for (var line = 0; line < kStep; line++) { multiply_line(line, down, across); }\n";
  const std::string ends = fmt::format(
      "  var sums = array({});\n"
      "  for (var sum = 0; sum < {}; sum++) {{ finish(origin, split, down, across, sum, sums[sum]); }}\n",
      sums, count);
  return fmt::format(R"({}
fn fetch_all(origin: Origin, depth: i32, thread: i32) {{
{}}}
fn stash_all(thread: i32) {{
{}}}
fn multiply_line(line: i32, down: i32, across: i32) {{
{}}}
fn multiply_panels(down: i32, across: i32) {{
{}}}
fn finish_all(origin: Origin, split: i32, down: i32, across: i32) {{
{}}}
)",
                     variables, fetches, stashes, line, lines, ends);
}

/// `outer` and `depth` are the view's axes for those.
Factor matrix_factor(const Site& site, size_t operand, int outer, int depth) {
  const View& view = site.view(operand);
  const int rank = view.shape.rank();
  const bool is_deep = view.shape[outer] == 1 ||
                       (view.shape[depth] > 1 && std::abs(view.strides[depth]) <= std::abs(view.strides[outer]));
  const int inner = is_deep ? depth : outer;
  bool has_vectors = view.strides[inner] == 1 && view.shape[inner] % 4 == 0 && view.offset % 4 == 0;
  for (int axis = 0; axis < rank; ++axis) has_vectors &= axis == inner || view.strides[axis] % 4 == 0;
  const View batches{view.shape.with(rank - 2, 1).with(rank - 1, 1), [&] {
                       Strides strides = view.strides;
                       strides[outer] = strides[depth] = 0;
                       return strides;
                     }()};
  return {site.operand(operand),
          fmt::format("return {} + outer * {} + depth * {};", offset_in(batches, "batch"), view.strides[outer],
                      view.strides[depth]),
          is_deep, has_vectors};
}

}  // namespace

void multiply(Site& site, const Product& product, Shader shader) {
  const DType dtype = product.left.memory.dtype;
  const auto [tile, wanted_splits] = choose(product, dtype, site.abilities());
  const int64_t share = divide_up(product.depth, wanted_splits * tile.depth) * tile.depth;
  const int64_t splits = divide_up(product.depth, share);
  const int64_t across = divide_up(product.columns, tile.columns), tiles = across * divide_up(product.rows, tile.rows);

  define_fetching(shader, product);
  define_factor(shader, "left", product.left, product.rows, tile.rows, tile.threads_down());
  define_factor(shader, "right", product.right, product.columns, tile.columns, tile.threads_across());
  shader.constant("left_start", 0).constant("right_start", tile.depth * tile.rows / 4);
  shader.constant("kStep", tile.depth).constant("kQuadsEach", tile.columns_each / 4);
  shader.flag("kHasWholeSteps", product.depth % tile.depth == 0);
  shader.number("batches", product.batches).number("tiles", tiles).number("tiles_across", across);
  shader.number("depth", product.depth).number("share", share);
  shader.number("batch_stride", product.batch_stride).number("row_stride", product.row_stride);
  shader.define(for_type(kShared, dtype)).define(print_registers(tile, dtype, !site.abilities().is_emulated));

  const int lanes = site.lanes_for(product.columns);
  site.start_delivery(shader.define(lanes > 1 ? kDeliverVector : kDeliverElements), lanes, splits);
  site.launch(std::move(shader), tiles * product.batches * splits, tile.threads());
  site.finish_delivery();
}

void lower_matmul(Site& site) {
  const Shape& shape = site.node().results[0].shape;
  const int last = shape.rank() - 1;
  const int64_t rows = shape[-2], columns = shape[-1];
  multiply(site, {.batches = shape.element_count() / rows / columns,
                  .rows = rows,
                  .columns = columns,
                  .depth = site.view(0).shape[-1],
                  .left = matrix_factor(site, 0, last - 1, last),
                  .right = matrix_factor(site, 1, last, last - 1),
                  .batch_stride = rows * columns,
                  .row_stride = columns});
}

}  // namespace cotan::webgpu
