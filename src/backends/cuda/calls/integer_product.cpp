// A block computes a square tile of sums, four bytes of depth with each instruction.
//
// The codes are multiplied as they are, and the zeros come in at the end, through the sums of each line's codes:
//
//   sum (a - a_zero)(b - b_zero) = sum a b - b_zero sum a - a_zero (sum b - depth b_zero)
//
// A convolution is the same product for each group, with a row of windows for each output place.
#include "backends/cuda/calls/integer_product.h"

#include <numeric>

#include "backends/cuda/calls/calls.h"
#include "backends/cuda/epilogue.h"
#include "codegen/quantized.h"
#include "ops/building.h"
#include "ops/rewrite.h"

namespace cotan::cuda {
namespace {

// A thread has 4 x 4 sums. In a small tile that leaves threads over, so layers of them share out the depth.
constexpr std::string_view kKernel = R"(
template <class Code> struct Factor {
  const Code *codes, *zeros;
  i64 count, zero_stride;

  INLINE u32 zero_of(int batch, int line) const { return zeros[(batch * count + line) * zero_stride]; }
};
struct Problem { Factor<Left> left; Factor<Right> right; i32* result; i64 batch_stride, row_stride; };

constexpr int kAcross = kSide / 4, kLayers = 256 / (kAcross * kAcross);
constexpr int kVectors = 256 / kSide, kStep = 16 * kVectors;  // of a line in one step, so a thread loads one

#define DOT(types) asm("dp4a." types " %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b))
template <class A, class B> INLINE void add_dot(u32& sum, u32 a, u32 b) {
  if constexpr (is_signed<A>) { if constexpr (is_signed<B>) DOT("s32.s32"); else DOT("s32.u32"); }
  else { if constexpr (is_signed<B>) DOT("u32.s32"); else DOT("u32.u32"); }
}
template <class A, class B> INLINE void add_dot(u32& sum, uint4 a, uint4 b) {
  add_dot<A, B>(sum, a.x, b.x), add_dot<A, B>(sum, a.y, b.y), add_dot<A, B>(sum, a.z, b.z), add_dot<A, B>(sum, a.w, b.w);
}

// Sixteen codes of a line, in aligned pieces. `locate` gives a piece's offset, or -1 if it is padding.
template <int Piece, class Locate> INLINE uint4 fetch(const void* codes, int start, u8 padding, Locate locate) {
  using Part = typename Words<Piece>::type;
  union { uint4 vector; Part parts[16 / Piece]; } fetched = {};
#pragma unroll
  for (int part = 0; part < 16 / Piece; ++part) {
    if (start + part * Piece >= kDepth) continue;
    const int offset = locate(start + part * Piece);
    Packed<u8, Piece> piece;
    for (u8& lane : piece.lanes) lane = padding;
    if (offset >= 0) piece.words = *reinterpret_cast<const Part*>(static_cast<const u8*>(codes) + offset);
    fetched.parts[part] = piece.words;
  }
  return fetched.vector;
}

KERNEL(256)(const __grid_constant__ Problem p, const __grid_constant__ Parameters parameters) {
  __shared__ uint4 tiles[2][kSide][kVectors + 1];  // the padding spreads lines over banks
  __shared__ u32 totals[kSide][kSide + 1], line_totals[2][kSide];
  const int rows = p.left.count, columns = p.right.count;
  const u32 across = (columns + kSide - 1) / kSide, down = (rows + kSide - 1) / kSide;
  const int first_column = blockIdx.x % across * kSide, first_row = blockIdx.x / across % down * kSide;
  const int batch = blockIdx.x / across / down, line = threadIdx.x / kVectors, vector = threadIdx.x % kVectors;
  for (int at = threadIdx.x; kLayers > 1 && at < kSide * kSide; at += 256) totals[at / kSide][at % kSide] = 0;
  await_earlier();

  const int own_row = min(first_row + line, rows - 1), own_column = min(first_column + line, columns - 1);
  const u8 padding = p.left.zeros[0];
  uint4 left, right;
  const auto fetch_both = [&](int start) {
    left = fetch<kLeftPiece>(p.left.codes, start, padding, [&](u32 at) { return left_at(batch, own_row, rows, at); });
    right = fetch<kRightPiece>(p.right.codes, start, 0, [&](u32 at) { return (batch * columns + own_column) * kDepth + at; });
  };
  const int x = threadIdx.x % kAcross, y = threadIdx.x / kAcross % kAcross, layer = threadIdx.x / kAcross / kAcross;
  const uint4 ones = {0x01010101, 0x01010101, 0x01010101, 0x01010101};
  u32 sums[4][4] = {}, line_sums[2] = {};
  fetch_both(16 * vector);
#pragma unroll 1
  for (int start = 0; start < kDepth; start += kStep) {
    __syncthreads();
    add_dot<Left, u8>(line_sums[0], tiles[0][line][vector] = left, ones);
    add_dot<Right, u8>(line_sums[1], tiles[1][line][vector] = right, ones);
    __syncthreads();
    fetch_both(start + kStep + 16 * vector);
#pragma unroll
    for (int turn = 0; turn < kVectors / kLayers; ++turn) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int deep = turn * kLayers + layer;
        add_dot<Left, Right>(sums[i / 4][i % 4], tiles[0][i / 4 * kAcross + y][deep], tiles[1][i % 4 * kAcross + x][deep]);
      }
    }
  }

#pragma unroll
  for (int side = 0; side < 2; ++side) {
    combine_members<kVectors>(line_sums[side], [](u32 a, u32 b) { return a + b; });
    line_totals[side][line] = line_sums[side];
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    u32& total = totals[i / 4 * kAcross + y][i % 4 * kAcross + x];
    if (kLayers > 1) atomicAdd(&total, sums[i / 4][i % 4]); else total = sums[i / 4][i % 4];
  }
  __syncthreads();
#pragma unroll 1
  for (int at = threadIdx.x * kLanes; at < kSide * kSide; at += 256 * kLanes) {
    const int row = at / kSide, column = at % kSide;
    if (first_row + row >= rows || first_column + column >= columns) continue;
    const u32 left_zero = p.left.zero_of(batch, first_row + row);
    i32 product[kLanes];
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const u32 right_zero = p.right.zero_of(batch, first_column + column + i);
      product[i] = totals[row][column + i] - right_zero * line_totals[0][row] -
                   left_zero * (line_totals[1][column + i] - kDepth * right_zero);
    }
    const int position = batch * p.batch_stride + (first_row + row) * p.row_stride + first_column + column;
    if (kKeepsResult) store_lanes(product, p.result + position);
    work(parameters, product, position / kLanes);
  }
}
)";

constexpr std::string_view kMatrixRows = R"(
INLINE int left_at(int batch, int row, int rows, u32 at) { return (batch * rows + row) * kDepth + at; }
)";

constexpr std::string_view kWindowRows = R"(
INLINE int left_at(int group, u32 row, int, u32 at) {
  const int input = input_at(row % u32(kOutputArea), at / kFanIn);
  return input < 0 ? -1 : (row / u32(kOutputArea) * u32(kInputArea) + input) * kChannels + group * kFanIn + at % kFanIn;
}
)";

constexpr int64_t kLargestOffset = 1 << 30;
constexpr int kSides[] = {64, 32, 16};
constexpr int kMostLanes = 4;

struct Product {
  int64_t batches, rows, columns, depth;
  int64_t left_run;  ///< So many codes of a row lie side by side.
  int64_t batch_stride, row_stride;
  Definitions left_rows;

  int64_t tiles(int side) const { return batches * ((rows + side - 1) / side) * ((columns + side - 1) / side); }
};

Product product_of(const Site& site) {
  const Shape &left = site.view(0).shape, &right = site.view(1).shape, &result = site.node().results[0].shape;
  const auto& window = attributes<IntegerProductAttributes>(site.node()).window;
  if (!window) {
    const int64_t area = result[-2] * result[-1];
    return {.batches = result.element_count() / area,
            .rows = result[-2],
            .columns = result[-1],
            .depth = left[-1],
            .left_run = left[-1],
            .batch_stride = area,
            .row_stride = result[-1],
            .left_rows = Definitions().line(kMatrixRows)};
  }
  Definitions windows = define_window(*window, left, result);
  return {.batches = window->groups,
          .rows = result.element_count() / result[-1],
          .columns = result[-1] / window->groups,
          .depth = right.element_count() / right[0],
          .left_run = right[-1],
          .batch_stride = result[-1] / window->groups,
          .row_stride = result[-1],
          .left_rows = windows.number("kChannels", left[-1]).number("kFanIn", right[-1]).line(kWindowRows)};
}

/// The largest that the result fills, and that leaves no processor without a tile.
int choose_side(const Product& product, int processors) {
  for (const int side : kSides)
    if (2 * std::min(product.rows, product.columns) > side && product.tiles(side) >= processors) return side;
  return std::ranges::min(kSides);
}

}  // namespace

std::string describe(const IntegerProductAttributes& product) {
  return product.window ? "integer_conv " + describe(*product.window) : "integer_matmul";
}

bool can_multiply_integers(const Node& node, const Types& operands) {
  const auto fits = [](const TensorType& type) { return type.shape.element_count() <= kLargestOffset; };
  return fits(node.results[0]) && std::ranges::all_of(operands, fits);
}

Graph fit_integers(const Graph& graph) {
  WeightCopies filters(1), matrices(-2);
  return widen_integer_products(rewrite(graph, [&](const Application& op, size_t) -> Values {
    if (!is_integer_product(op.node.kind)) return {};
    const auto* window = find_attributes<WindowAttributes>(op.node);
    if (window && window->groups > 1 && is_exact_in_f32(op)) return {};
    const auto zeros = [&](size_t factor, int64_t depth_axis) {
      const Value& given = op[2 + factor];
      if (window || given.shape().element_count() == 1) return given.id();
      return broadcast_to(given, op[factor].shape().with(depth_axis, 1)).id();
    };
    const IntegerProductAttributes product{window ? std::optional(*window) : std::nullopt};
    return append(op.graph,
                  {.kind = OpKind::BackendOp,
                   .operands = {op[0].id(), (window ? filters : matrices).of(op[1]).id(), zeros(0, -1), zeros(1, -2)},
                   .results = {op.type()},
                   .attributes = make_attributes(product)});
  }));
}

void lower_integer_product(Site& site) {
  const Product product = product_of(site);
  const int side = choose_side(product, site.setting.facts.processors);
  const PrintedEpilogue epilogue = print_epilogue(site, static_cast<int>(std::gcd(product.columns, kMostLanes)));
  Definitions definitions;
  definitions.type("T", DType::I32).type("Left", site.dtype(0)).type("Right", site.dtype(1));
  definitions.number("kSide", side).number("kDepth", product.depth).number("kLanes", epilogue.lanes);
  definitions.number("kLeftPiece", std::gcd(product.left_run, kVectorBytes));
  definitions.number("kRightPiece", std::gcd(product.depth, kVectorBytes));
  definitions.number("kKeepsResult", site.step.keeps_result).line(epilogue.text);

  Arguments arguments;
  for (size_t factor = 0; factor < 2; ++factor) {
    const int64_t zero_stride = site.view(2 + factor).shape.element_count() > 1;
    arguments.insert(arguments.end(), {site.operand(factor), site.operand(2 + factor),
                                       factor == 0 ? product.rows : product.columns, zero_stride});
  }
  arguments.insert(arguments.end(),
                   {site.step.keeps_result ? site.result() : Argument(), product.batch_stride, product.row_stride});
  arguments.insert(arguments.end(), epilogue.arguments.begin(), epilogue.arguments.end());
  site.call_name = attributes<IntegerProductAttributes>(site.node()).window ? "integer_conv" : "integer_matmul";
  site.launch(definitions.before(product.left_rows.before(kKernel)), {product.tiles(side), kBlockThreads}, arguments);
}

}  // namespace cotan::cuda
