// Chooses the tiles of a sum of products, weighs it against a library, and gives its kernel maps of the factors.
#include "backends/cuda/calls/product_sum.h"

#include <cstring>

#include "backends/cuda/calls/fragments.h"
#include "backends/cuda/calls/product_sum_kernel.h"
#include "backends/cuda/calls/warp_groups.h"
#include "backends/cuda/cublas.h"
#include "backends/cuda/epilogue.h"

namespace cotan::cuda {
namespace {

constexpr int kSide = kBoxSide, kRows = 128, kMultipliers = 256, kLoaders = 32;  // as in the kernel
constexpr int kElementBytes = 2, kVector = kVectorBytes / kElementBytes;
constexpr int kBarrierBytes = 128;
constexpr int kMostSlotBytes = 64, kMostSlots = 6;  // of an inbox; the stages leave room for two of the largest
constexpr int64_t kMostElements = 1 << 30;          // the epilogue counts positions in 32 bits
constexpr int64_t kLeastDepth = 512;  // of a product alone; a shallower one is over before the last tile's epilogue is

// Times are in a processor's cycles.
constexpr double kProductsPerCycle = 2048;
constexpr double kBytesPerCycle = 12;   // its share of the memory's bandwidth
constexpr double kLaunchCycles = 5000;  // for a kernel to fill the card and to drain from it
constexpr double kLibraryPace = 1.05;   // it too leaves some processors idle
// For each instruction of a warp in the epilogue: beside the tensor cores, which slow all others, and after them.
constexpr double kSlowedCycles = 1.33, kFreeCycles = 0.25, kWarpThreads = 32;
// The instructions of an epilogue for one vector: in any case, the like of waiting for memory, and for a function.
constexpr int kSweepInstructions = 40, kWaitInstructions = 200, kFunctionInstructions = 16 * kVector;
constexpr OpKind kFunctions[] = {
    OpKind::Activation, OpKind::ActivationBackward, OpKind::Tanh, OpKind::Erf, OpKind::Exp, OpKind::Log, OpKind::Div};

struct Width {
  int columns, stages;
  int finishers;  ///< As many threads as the sums leave registers for.
  double pace;    ///< The time for each result. A narrow tile loads more for it.
};
constexpr Width kWidths[] = {{.columns = 256, .stages = 3, .finishers = 96, .pace = 1},
                             {.columns = 128, .stages = 5, .finishers = 224, .pace = 1.07}};

int64_t count_pairs(const Shape& result, const Width& width) {
  return parts_of(result[0], int64_t{2} * kRows) * parts_of(result[1], width.columns);
}

double total_depth(const ProductSum& sum) {
  int64_t total = 0;
  for (const int64_t depth : sum.depths) total += depth < kSide ? depth : parts_of(depth, kSide) * kSide;
  return static_cast<double>(total);
}

/// A tile's epilogue runs beside the next tile's products.
double cycles_of(const CardFacts& card, const ProductSum& sum, const Width& width) {
  const auto turns = static_cast<double>(parts_of(count_pairs(sum.result.shape, width), card.processors / 2));
  const double results = kRows * width.columns;
  const double multiplying = results * total_depth(sum) / kProductsPerCycle;
  const double instructions = results / kVector / kWarpThreads * (kSweepInstructions + sum.epilogue_instructions);
  return width.pace * (multiplying + (turns - 1) * std::max(multiplying, instructions * kSlowedCycles)) +
         instructions * kFreeCycles;
}

Width choose_width(const CardFacts& card, const ProductSum& sum) {
  return std::ranges::min(kWidths, {}, [&](const Width& width) { return cycles_of(card, sum, width); });
}

std::string define_terms(const std::vector<Matrices>& factors) {
  std::string terms;
  for (size_t left = 0; left < factors.size(); left += 2) {
    terms += fmt::format("{{{}, {}, {}}},", factors[left].columns, !factors[left].is_transposed,
                         factors[left + 1].is_transposed);
  }
  return fmt::format(
      "struct Term {{ int depth; bool left_is_depth_dense, right_is_depth_dense; }};\n"
      "constexpr Term term_at(int index) {{ constexpr Term all[] = {{{}}}; return all[index]; }}",
      terms);
}

/// The loads of an epilogue that the kernel copies ahead: those in step with the result, or with its columns.
struct Streams {
  std::string visits;
  int slot_bytes = 0;
  bool are_all_loads = true;

  explicit Streams(const std::optional<Kernel>& epilogue) {
    if (!epilogue) return;
    const Strides& dense = epilogue->accesses[epilogue->instructions[0].access].strides;
    Strides along_columns = dense;
    std::fill_n(along_columns.begin(), epilogue->first_column_axis, 0);
    for (const Instruction& load : std::span(epilogue->instructions).subspan(1)) {
      if (load.opcode != Opcode::Load && load.opcode != Opcode::Gather) continue;
      const Access& access = epilogue->accesses[load.access];
      const int bytes = kVector * static_cast<int>(size_of(access.dtype));
      if (load.opcode == Opcode::Load && (access.strides == dense || access.strides == along_columns) &&
          access.offset % kVector == 0 && bytes >= kVectorBytes && slot_bytes + bytes <= kMostSlotBytes) {
        visits += fmt::format(" visit(parameters.memory{}, {}, {});", load.access, access.strides == dense, slot_bytes);
        slot_bytes += bytes;
      } else {
        are_all_loads = false;
      }
    }
  }

  std::string definition() const {
    return fmt::format(
        "template <class Visit> INLINE void for_each_stream(Parameters& parameters, Visit visit) {{{} }}", visits);
  }
};

int count_instructions(const Kernel& epilogue) {
  int count = Streams(epilogue).are_all_loads ? 0 : kWaitInstructions;
  for (const Instruction& instruction : epilogue.instructions) {
    const bool is_free =
        instruction.opcode == Opcode::Constant || (instruction.op == OpKind::Cast && instruction.dtype == DType::F32);
    if (!is_free) count += std::ranges::count(kFunctions, instruction.op) > 0 ? kFunctionInstructions : kVector;
  }
  return count;
}

TileMap map_boxes(const Matrices& matrix, void* data) {
  constexpr int kSixteenBits = 1, kSwizzleOf128Bytes = 3, kFetchOf128Bytes = 2;
  const auto rows = static_cast<uint64_t>(matrix.rows), columns = static_cast<uint64_t>(matrix.columns);
  const uint64_t sizes[] = {matrix.is_transposed ? rows : columns, matrix.is_transposed ? columns : rows};
  const uint64_t line_bytes = matrix.line_stride * kElementBytes;
  constexpr uint32_t kBox[] = {kSide, kSide}, kSteps[] = {1, 1};
  TileMap map;
  check(driver().map_tiles(&map, kSixteenBits, 2, data, sizes, &line_bytes, kBox, kSteps, /*interleaving=*/0,
                           kSwizzleOf128Bytes, kFetchOf128Bytes, /*filling=*/0),
        "map a matrix");
  return map;
}

/// The kernel's `Problem`, in which a map stands for each of the first arguments.
std::vector<std::byte> pack_problem(const std::vector<Matrices>& factors, std::span<void* const> arguments) {
  const std::span<const std::byte> rest = std::as_bytes(arguments.subspan(factors.size()));
  std::vector<std::byte> bytes(aligned(factors.size() * sizeof(TileMap) + rest.size()));
  for (size_t index = 0; index < factors.size(); ++index) {
    const TileMap map = map_boxes(factors[index], arguments[index]);
    std::memcpy(&bytes[index * sizeof map], &map, sizeof map);
  }
  std::ranges::copy(rest, &bytes[factors.size() * sizeof(TileMap)]);
  return bytes;
}

ProductSum sum_of(const Site& site) {
  ProductSum sum{site.node().results[0]};
  for (size_t left = 0; left < site.step.operands.size(); left += 2) sum.depths.push_back(site.view(left).shape[-1]);
  if (site.step.kernel) sum.epilogue_instructions = count_instructions(*site.step.kernel);
  return sum;
}

}  // namespace

std::string describe(const ProductSumAttributes& /*sum*/) { return "sum_of_products"; }

bool gains_from_summing(const CardFacts& card, const ProductSum& sum, int further_passes) {
  const auto& [shape, dtype] = sum.result;
  const auto is_whole_vectors = [](int64_t size) { return size > 0 && size % kVector == 0 && size <= kMostElements; };
  if (card.architecture != kHopperArchitecture || !is_float(dtype) || size_of(dtype) != kElementBytes) return false;
  if (shape.rank() != 2 || !is_whole_vectors(shape.element_count()) || !is_whole_vectors(shape[1])) return false;
  if (sum.depths.size() > kMostSummedProducts || !std::ranges::all_of(sum.depths, is_whole_vectors)) return false;

  const double results = static_cast<double>(shape.element_count()) / card.processors;
  const auto further_products = static_cast<double>(sum.depths.size() - 1);
  const double library = kLibraryPace * results * total_depth(sum) / kProductsPerCycle +
                         (2 * further_products + further_passes) * results * kElementBytes / kBytesPerCycle +
                         (further_products + (further_passes > 0)) * kLaunchCycles;
  return cycles_of(card, sum, choose_width(card, sum)) < library;
}

bool can_load_tiles(const View& view) {
  const std::optional<Matrices> matrix = as_matrices(view);
  return matrix && (view.offset | matrix->line_stride) % kVector == 0;
}

void lower_product_sum(Site& site) {
  const CardFacts& card = site.setting.facts;
  const ProductSum sum = sum_of(site);
  const auto& [shape, dtype] = sum.result;
  const Width width = choose_width(card, sum);
  const Streams streams(site.step.kernel);
  const int fixed_bytes =
      (width.stages * (kRows + width.columns) * kSide + kRows * width.columns) * kElementBytes + kBarrierBytes;
  const int sweep_bytes = width.finishers * std::max(streams.slot_bytes, kVectorBytes);
  const int slots = std::min((card.shared_bytes - fixed_bytes) / sweep_bytes, kMostSlots);

  std::vector<Matrices> factors;
  Arguments arguments;
  for (size_t index = 0; index < site.step.operands.size(); ++index) {
    factors.push_back(*as_matrices(site.view(index)));
    arguments.push_back(site.operand(index));
  }
  arguments.insert(arguments.end(), {site.step.keeps_result ? site.result() : Argument(), shape[0], shape[1]});
  const PrintedEpilogue epilogue = print_epilogue(site, kVector);
  arguments.insert(arguments.end(), epilogue.arguments.begin(), epilogue.arguments.end());

  Definitions definitions;
  definitions.type("T", dtype)
      .number("kColumns", width.columns)
      .number("kStages", width.stages)
      .number("kFinishers", width.finishers);
  definitions.number("kTerms", std::ssize(sum.depths));
  definitions.number("kSlots", slots)
      .number("kSlotBytes", streams.slot_bytes)
      .number("kInboxBytes", int64_t{slots} * sweep_bytes);
  definitions.number("kLanes", epilogue.lanes).number("kKeepsResult", site.step.keeps_result);
  definitions.line(define_terms(factors)).line(define_warp_groups(dtype, width.columns));
  definitions.line(kFragments).line(epilogue.text).line(streams.definition());
  const int64_t pairs = std::min<int64_t>(count_pairs(shape, width), card.processors / 2);
  site.launch(definitions.before(kProductSumKernel),
              {.blocks = 2 * pairs,
               .threads = kMultipliers + width.finishers + kLoaders,
               .shared_bytes = fixed_bytes + slots * sweep_bytes,
               .takes_one_struct = true},
              std::move(arguments));
  site.operations.back().pack = [factors](std::span<void* const> resolved) { return pack_problem(factors, resolved); };
  site.call_name = factors.size() > 2 ? describe(ProductSumAttributes()) : to_string(OpKind::MatMul);
}

bool multiply_with_epilogue(Site& site) {
  if (site.view(0).shape[-1] < kLeastDepth || !outlasts_library(site)) return false;
  if (!can_load_tiles(site.view(0)) || !can_load_tiles(site.view(1))) return false;
  // The result is written only to be read again, unless it is kept.
  if (!gains_from_summing(site.setting.facts, sum_of(site), site.step.keeps_result ? 1 : 2)) return false;
  lower_product_sum(site);
  return true;
}

}  // namespace cotan::cuda
