// Tries each way of cutting a recurrent pass among the card's processors, and estimates the cycles of a step.
#include "backends/cuda/calls/fragments.h"
#include "backends/cuda/calls/recurrent.h"

namespace cotan::cuda {
namespace {

constexpr int64_t kWarps = RecurrentPlan::kWarps, kThreads = RecurrentPlan::kThreads;
constexpr int64_t kStripSums = 16, kChunkVectors = 4;
constexpr int64_t kMostUnits = 256, kMostTiles = 8;
constexpr int64_t kMostCells = 4;      // of one thread in a tile; each has its step's operands in registers
constexpr int64_t kMostVectors = 128;  // of one thread, whose product is unrolled
constexpr int64_t kMostWindow = 8;     // 32 KB on their way cover the latency of L2
// Of a thread's 255 registers, what addresses and the cells' arithmetic leave, and what a cell takes of that.
constexpr int64_t kFreeRegisters = 204, kCellRegisters = 14, kMostSumRegisters = 64;

// In cycles, from an H100's rates. Some of the work overlaps, so a step there takes a microsecond for about 2,700.
constexpr double kExchangeCycles = 1000;  // a store to L2, and the load that finds it
constexpr double kLoadCycles = 400, kCellCycles = 250;
constexpr double kL2BytesPerCycle = 32, kSharedBytesPerCycle = 128;  // for one processor
constexpr double kTensorProductsPerCycle = 1300, kPlainProductsPerCycle = 128;
constexpr double kLibraryStepCycles = 17000;  // the two kernels of a step without a plan, however little they do
constexpr double kLibraryCellBytes = 64;      // of sums, state and record, which go through memory there

class Planner {
 public:
  Planner(const RecurrentPass& pass, const CardFacts& card)
      : sizes_(pass.sizes),
        card_(card),
        has_tensor_cores_(size_of(pass.dtype) == 2 && card.architecture >= kTensorCoreArchitecture),
        lanes_(has_tensor_cores_ ? 8 : 4),
        sums_(pass.is_backward ? 1 : gate_count(pass.cell)),
        passed_(pass.is_backward ? gate_count(pass.cell) : 1) {}

  std::optional<RecurrentPlan> best() const {
    std::optional<RecurrentPlan> best;
    double fewest = library_cycles();
    for (int64_t units = lanes_; units < std::min(sizes_.width, kMostUnits) + lanes_; units += lanes_) {
      for (int64_t splits = 1; splits <= kWarps; splits *= 2) {
        const std::optional<RecurrentPlan> plan = cut(units, splits);
        if (plan && cycles(*plan) < fewest) best = plan, fewest = cycles(*plan);
      }
    }
    return best;
  }

 private:
  std::optional<RecurrentPlan> cut(int64_t units, int64_t splits) const {
    RecurrentPlan plan{.has_tensor_cores = has_tensor_cores_, .units = units, .splits = splits};
    plan.team = parts_of(sizes_.width, units);
    const int64_t most_groups = card_.processors / (plan.team * sizes_.directions);
    if (most_groups == 0) return std::nullopt;
    const int64_t launches = parts_of(sizes_.rows, most_groups * kMostTiles * RecurrentPlan::kTileRows);
    const int64_t launch_rows = parts_of(sizes_.rows, launches), group_rows = parts_of(launch_rows, most_groups);
    plan.tiles = parts_of(group_rows, RecurrentPlan::kTileRows);
    plan.rows = parts_of(group_rows, plan.tiles);
    plan.groups = parts_of(launch_rows, plan.tiles * plan.rows);
    plan.strips = parts_of(sums_ * units, kStripSums * (kWarps / splits));
    plan.chunks = parts_of(depth(plan), kChunkVectors * lanes_ * splits);
    plan.window = std::min(plan.chunks, kMostWindow);
    if (cells(plan) > kMostCells || plan.vectors() > kMostVectors || !place_weights(plan)) return std::nullopt;
    return plan;
  }

  /// In what registers and shared memory have left.
  bool place_weights(RecurrentPlan& plan) const {
    const int64_t sum_registers = plan.strips * (has_tensor_cores_ ? 4 : 2 * plan.rows);
    const int64_t registers = kFreeRegisters - sum_registers - 4 * plan.window - kCellRegisters * cells(plan);
    const int64_t staged = has_tensor_cores_ ? 0 : plan.window * kThreads;
    const int64_t exchanged = plan.team == 1 ? plan.tiles * plan.tile_vectors() : 0;
    const int64_t floats = partial_floats(plan) + 2 * plan.tiles * cells(plan) * kThreads;
    plan.shared_bytes = (staged + exchanged) * kVectorBytes + floats * 4;
    if (sum_registers > kMostSumRegisters || plan.shared_bytes > card_.shared_bytes) return false;
    plan.held = std::min(plan.vectors(), registers / 4);
    const int64_t room = (card_.shared_bytes - plan.shared_bytes) / (kThreads * kVectorBytes);
    plan.near = std::min(plan.vectors() - plan.held, room);
    plan.shared_bytes += plan.near * kThreads * kVectorBytes;
    return true;
  }

  int64_t depth(const RecurrentPlan& plan) const { return plan.team * plan.units * passed_; }
  static int64_t cells(const RecurrentPlan& plan) { return parts_of(plan.rows * plan.units, kThreads); }
  static int64_t partial_floats(const RecurrentPlan& plan) {
    return plan.splits * plan.rows * (kWarps / plan.splits * plan.strips * kStripSums + 4);
  }

  double products_per_cycle() const { return has_tensor_cores_ ? kTensorProductsPerCycle : kPlainProductsPerCycle; }

  double cycles(const RecurrentPlan& plan) const {
    const int64_t products = plan.vectors() * kThreads * lanes_ * (has_tensor_cores_ ? 8 : plan.rows);
    const int64_t gathered = kWarps / plan.splits * plan.rows * depth(plan) / lanes_;
    const int64_t far_vectors = (plan.vectors() - plan.held - plan.near) * kThreads + (plan.team > 1 ? gathered : 0);
    // Without tensor cores a warp reads each row of a chunk from shared memory, which takes as long as 16 vectors.
    const int64_t broadcast = has_tensor_cores_ ? 0 : kWarps * plan.chunks * plan.rows * 16;
    const int64_t near_vectors = plan.near * kThreads + broadcast + 2 * partial_floats(plan) / 4;
    const double tile = static_cast<double>(products) / products_per_cycle() +
                        static_cast<double>(far_vectors * kVectorBytes) / kL2BytesPerCycle +
                        static_cast<double>(near_vectors * kVectorBytes) / kSharedBytesPerCycle +
                        static_cast<double>(cells(plan)) * kCellCycles + kLoadCycles;
    // The more members, the later the last of them.
    const double waiting = plan.team > 1 ? kExchangeCycles + 4 * static_cast<double>(plan.team) : 0;
    const int64_t launches = parts_of(sizes_.rows, plan.groups * plan.tiles * plan.rows);
    return static_cast<double>(launches) * (static_cast<double>(plan.tiles) * tile + waiting);
  }

  double library_cycles() const {
    const auto rows = static_cast<double>(sizes_.rows), width = static_cast<double>(sizes_.width);
    const double weights = width * width * static_cast<double>(sums_ * passed_);
    const double bytes = weights * kVectorBytes / static_cast<double>(lanes_) + rows * width * kLibraryCellBytes;
    const double work = bytes / kL2BytesPerCycle + rows * weights / products_per_cycle();
    return kLibraryStepCycles + static_cast<double>(sizes_.directions) * work / card_.processors;
  }

  RecurrentSizes sizes_;
  const CardFacts& card_;
  bool has_tensor_cores_;
  int64_t lanes_;          // of a vector
  int64_t sums_, passed_;  // for each unit
};

}  // namespace

std::optional<RecurrentPlan> plan_recurrent(const RecurrentPass& pass, const CardFacts& card) {
  return Planner(pass, card).best();
}

}  // namespace cotan::cuda
