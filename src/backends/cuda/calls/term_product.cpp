// Large products in true f32 on Hopper's tensor cores, by the terms of fragments.h. A convolution and its two adjoints
// are the same product, with one factor made of windows:
//
//   Conv                 windows of x [outputs, taps x C_in]       times   w
//   ConvBackwardInput    windows of dy [inputs, taps x C_out]      times   w, turned to [taps x C_out, C_in]
//   ConvBackwardWeight   dy transposed [C_out, outputs]            times   windows of x
#include "backends/cuda/calls/calls.h"
#include "backends/cuda/calls/fragments.h"
#include "backends/cuda/calls/term_product_kernel.h"
#include "backends/cuda/calls/warp_groups.h"
#include "backends/cuda/cublas.h"
#include "backends/cuda/epilogue.h"

namespace cotan::cuda {
namespace {

// Each gives the offset of a vector in a factor's line, or -1 for zeros.
constexpr std::string_view kInMatrix = "return line * line_stride + place;";
constexpr std::string_view kInWindowsOfInput = R"(
  const int input = input_at(line % u32(kOutputArea), place / kInputChannels);
  return input < 0 ? -1 : int((line / u32(kOutputArea) * u32(kInputArea) + input) * kInputChannels + place % kInputChannels);
)";
constexpr std::string_view kInWindowsOfOutput = R"(
  const int output = output_under(line % u32(kInputArea), place / kOutputChannels);
  return output < 0 ? -1 : int((line / u32(kInputArea) * u32(kOutputArea) + output) * kOutputChannels + place % kOutputChannels);
)";
constexpr std::string_view kInTurnedWeights =
    "return (line % kOutputChannels * u32(kTaps) + line / kOutputChannels) * kInputChannels + place;";

constexpr int kRows = 2 * kBoxSide, kVector = 4, kStages = 2, kThreads = 512;  // as in the kernel
constexpr int64_t kMostElements = 1 << 30;                                     // it counts in 32 bits
constexpr int kMostRoundsOfParts = 2;  // each block of those takes a tile of scratch memory

// Times are in a processor's cycles.
constexpr double kTileCycles = 8000;    // to start, and for the epilogue
constexpr double kPartCyclesEach = 10;  // to add up one part, for each column
constexpr double kLaunchCycles = 5000;  // of any other kernel
constexpr double kBytesPerCycle = 16;   // its share of the memory's bandwidth
// Multiply-adds in a cycle without the tensor cores, of 128 at most. cuDNN is far slower at a strided adjoint.
constexpr double kProductRate = 105, kConvolutionRate = 75, kStridedAdjointRate = 25;

struct Width {
  int columns;
  double step_cycles;
};
constexpr Width kWidths[] = {{.columns = 128, .step_cycles = 3900}, {.columns = 64, .step_cycles = 2600}};

struct Factor {
  Argument memory;
  int64_t count;  ///< Of rows, or on the right of columns.
  bool is_depth_dense;
  std::string_view locate = kInMatrix;
  int64_t line_stride = 0, batch_stride = 0;

  bool can_load(int64_t depth) const {
    return alignment_of(memory) >= kVectorBytes && memory.bytes <= kMostElements * sizeof(float) &&
           ((is_depth_dense ? depth : count) | line_stride | batch_stride) % kVector == 0;
  }
};

struct Product {
  Factor left, right;
  int64_t depth, batch = 1;
  double other_cycles = 0;  ///< Of all processors together, for the kernel that would do it otherwise.
  Definitions geometry;
};

/// How the tiles are shared out.
struct Division {
  Width width;
  int64_t whole_tiles, cut_tiles = 0, parts = 1;
  double cycles;
};

Division divide(const Product& product, const Width& width, int processors) {
  const int64_t tiles =
      product.batch * parts_of(product.left.count, kRows) * parts_of(product.right.count, width.columns);
  const int64_t steps = parts_of(product.depth, kBoxSide), left_over = tiles % processors;
  const auto cycles_of = [&](int64_t count, int64_t parts) {
    return static_cast<double>(parts_of(count * parts, processors)) *
           (static_cast<double>(parts_of(steps, parts)) * width.step_cycles + kTileCycles);
  };
  Division best{.width = width, .whole_tiles = tiles, .cycles = cycles_of(tiles, 1)};
  for (int64_t parts = 2; left_over > 0 && parts <= std::min(steps, kMostRoundsOfParts * processors / left_over);
       ++parts) {
    const double adding = static_cast<double>((parts + 2) * width.columns) * kPartCyclesEach;
    const double cycles = cycles_of(tiles - left_over, 1) + cycles_of(left_over, parts) + adding;
    if (cycles < best.cycles) best = {width, tiles - left_over, left_over, parts, cycles};
  }
  return best;
}

double cycles_otherwise(const Site& site, const Product& product) {
  const double results = static_cast<double>(site.node().results[0].byte_count());
  const double epilogue = outlasts_library(site) ? 2 * results / kBytesPerCycle : 0;
  return (product.other_cycles + epilogue) / site.setting.facts.processors + kLaunchCycles;
}

void launch(Site& site, const Product& product, const Division& division) {
  const int columns = division.width.columns;
  const PrintedEpilogue epilogue = print_epilogue(site, kVector);
  Definitions definitions = product.geometry;
  definitions.type("T", DType::F32).number("kColumns", columns).number("kLanes", epilogue.lanes);
  definitions.number("kLeftIsDepthDense", product.left.is_depth_dense);
  definitions.number("kRightIsDepthDense", product.right.is_depth_dense).number("kKeepsResult", site.step.keeps_result);
  definitions.line(kSplitting).line(define_warp_groups(DType::BF16, columns)).line(epilogue.text);

  Arguments arguments;
  for (const auto& [name, factor] : {std::pair{"left", product.left}, {"right", product.right}}) {
    definitions.line(
        fmt::format("INLINE int locate_{}(u32 line, u32 place, u32 line_stride) {{ {} }}", name, factor.locate));
    arguments.insert(arguments.end(), {factor.memory, factor.count, factor.line_stride, factor.batch_stride});
  }
  const int64_t part_blocks = division.cut_tiles * division.parts;
  arguments.insert(arguments.end(),
                   {site.step.keeps_result ? site.result() : Argument(), product.depth, division.whole_tiles,
                    division.parts, site.scratch(part_blocks * kRows * columns * sizeof(float)),
                    part_blocks > 0 ? site.counters(division.cut_tiles) : Argument()});
  arguments.insert(arguments.end(), epilogue.arguments.begin(), epilogue.arguments.end());
  const int shared_bytes =
      kStages * kTermsOfF32 * (kRows + columns) * kBoxSide * static_cast<int>(size_of(DType::BF16));
  site.launch(definitions.before(kTermProductKernel), {division.whole_tiles + part_blocks, kThreads, shared_bytes},
              std::move(arguments));
  site.call_name += " (by terms)";
}

bool multiply(Site& site, const Product& product) {
  if (!product.left.can_load(product.depth) || !product.right.can_load(product.depth)) return false;
  if (std::max(site.node().results[0].shape.element_count(), product.depth) > kMostElements) return false;
  const int processors = site.setting.facts.processors;
  const Division division = std::ranges::min(divide(product, kWidths[0], processors),
                                             divide(product, kWidths[1], processors), {}, &Division::cycles);
  if (division.cycles >= cycles_otherwise(site, product)) return false;
  launch(site, product, division);
  return true;
}

bool is_true_f32_on_hopper(const Site& site) {
  return site.dtype(0) == DType::F32 && !site.setting.allows_tf32 &&
         site.setting.facts.architecture == kHopperArchitecture;
}

}  // namespace

bool multiply_by_terms(Site& site) {
  if (!is_true_f32_on_hopper(site)) return false;
  const Matrices left = *as_matrices(site.view(0)), right = *as_matrices(site.view(1));
  const int64_t results = site.node().results[0].shape.element_count();
  return multiply(
      site,
      {.left = {site.operand(0), left.rows, !left.is_transposed, kInMatrix, left.line_stride, left.batch_stride},
       .right = {site.operand(1), right.columns, right.is_transposed, kInMatrix, right.line_stride, right.batch_stride},
       .depth = left.columns,
       .batch = results / left.rows / right.columns,
       .other_cycles = static_cast<double>(results) * static_cast<double>(left.columns) / kProductRate});
}

bool convolve_by_terms(Site& site) {
  const auto& [kind, window] = attributes<ConvolutionAttributes>(site.node());
  if (!is_true_f32_on_hopper(site) || window.groups > 1) return false;
  const auto [x, w, y] = sides_of(site, kind, site.result());
  const int64_t inputs = x.shape[-1], outputs = y.shape[-1], taps = w.shape.element_count() / inputs / outputs;
  if ((inputs | outputs) % kVector != 0) return false;
  const int64_t places = y.shape.element_count() / outputs;

  Product product{.geometry = define_window(window, x.shape, y.shape)};
  product.geometry.number("kInputChannels", inputs).number("kOutputChannels", outputs);
  double rate = kConvolutionRate;
  if (kind == OpKind::Conv) {
    product.depth = taps * inputs;
    product.left = {x.memory, places, true, kInWindowsOfInput};
    product.right = {w.memory, outputs, true, kInMatrix, product.depth};
  } else if (kind == OpKind::ConvBackwardInput) {
    product.depth = taps * outputs;
    product.left = {y.memory, x.shape.element_count() / inputs, true, kInWindowsOfOutput};
    product.right = {w.memory, inputs, false, kInTurnedWeights};
    if (std::ranges::max(window.stride) > 1) rate = kStridedAdjointRate;
  } else {
    product.depth = places;
    product.left = {y.memory, outputs, false, kInMatrix, outputs};
    product.right = {x.memory, taps * inputs, false, kInWindowsOfInput};
  }
  product.other_cycles = static_cast<double>(places) * static_cast<double>(w.shape.element_count()) / rate;
  return multiply(site, product);
}

}  // namespace cotan::cuda
