// Fits the projections' kernel to a node: the layout of a block, and each block's share of the matrices.
#include "backends/cuda/calls/projection.h"

#include "backends/cuda/calls/fragments.h"
#include "backends/cuda/calls/projection_kernel.h"
#include "backends/cuda/calls/stored_matrix.h"
#include "backends/cuda/epilogue.h"

namespace cotan::cuda {
namespace {

// Later cards, such as the RTX 5090, make a bulk copy through a routine of the driver's, which is slow and large.
constexpr int kFirstCopyEngineArchitecture = 90, kLastCopyEngineArchitecture = 109;
constexpr int kRoundedBits = 16;
constexpr int kLongestSpan = 32;          // so many registers of a thread hold x
constexpr int kShortestExactSpan = 8;     // a vector of 16-bit weights
constexpr int kShortestRoundedSpan = 16;  // a shorter one may not fill its words
constexpr int kMostRows = 8, kMostEach = 4;
constexpr int kUsualWarps = 8, kMostWarps = 32;  // twice the usual were slower on an H200
constexpr int kRegisters = 64 << 10;             // of a processor
constexpr int kFewestRegistersBesideX = 32, kUsualRegistersBesideX = 48;
constexpr int kBlockBytes = 65 << 10;       // two blocks fit in the share of L1 that all kernels ask for
constexpr int kUsualStageBytes = 20 << 10;  // so that a ring has three stages
constexpr int kMostParts = 1024;            // sums of one warp, for each row of x, which a block keeps until its end

/// The source of `gate(x)`, or nothing.
std::string_view gate_formula(Activation kind) {
  switch (kind) {
    case Activation::Silu: return "x * op_sigmoid(x)";
    case Activation::GeluTanh: return "x * op_sigmoid(1.5957691216f * fmaf(0.044715f * x * x, x, x))";
    case Activation::Gelu: return "0.5f * x * erfcf(-0.7071067812f * x)";
    default: return "";
  }
}

/// How a block is laid out.
struct Ring {
  int rows;  ///< Of x, rounded up to a power of two.
  int span, team_warps, teams;
  int each = kMostEach;
  std::array<int64_t, kStoredArguments> row_bytes{};
  int64_t rounded_bytes = 0;  ///< Of shared memory, for x.

  int threads() const { return 32 * team_warps * teams; }
  int stage_rows() const { return teams * each; }
  int64_t stage_bytes() const {
    int64_t vectors = 1;  // the barrier
    for (const int64_t bytes : row_bytes) vectors += (stage_rows() * bytes + 2 * (kVectorBytes - 1)) / kVectorBytes;
    return vectors * kVectorBytes;
  }
  int64_t parts_in_turn() const { return stage_rows() * team_warps; }
  int64_t most_turns() const { return kMostParts * std::min(rows, 4) / rows / parts_in_turn(); }
  /// The shared memory that is not the ring's.
  int64_t other_bytes(int64_t turns) const {
    return rounded_bytes + ((1 + turns) * parts_in_turn() + kMostWarps) * rows * int64_t{sizeof(float)};
  }
  int64_t stages(const CardFacts& card, int64_t turns) const {
    const int64_t room = std::min(kBlockBytes, card.shared_bytes) - other_bytes(turns);
    return std::min(std::max<int64_t>(room / stage_bytes(), 2), turns);
  }
};

std::optional<Ring> choose_ring(const CardFacts& card, const TensorType& x, const Types& stored,
                                const std::optional<QuantizedAttributes>& quantized) {
  if (x.shape[0] > (quantized ? 1 : kMostRows) || x.dtype == DType::F64) return std::nullopt;
  Ring ring{.rows = static_cast<int>(std::bit_ceil<uint64_t>(x.shape[0]))};
  ring.span = std::max(kLongestSpan / ring.rows, kShortestExactSpan);
  for (size_t index = 0; index < stored.size(); ++index) {
    // Only whole vectors are copied, which would read past an operand that ends within one.
    if (stored[index].byte_count() % kVectorBytes != 0) return std::nullopt;
    ring.row_bytes[index] = static_cast<int64_t>(stored[index].byte_count()) / stored[index].shape[0];
  }
  if (quantized) {
    const SpanReader reader = print_span_reader(*quantized, stored, kLongestSpan, "");
    ring.span = reader.weights;
    if (quantized->activation_bits > kRoundedBits || !reader.levels.empty() || ring.span < kShortestRoundedSpan)
      return std::nullopt;
  } else if (ring.row_bytes[0] % kVectorBytes != 0) {
    return std::nullopt;
  }

  const int64_t team_warps = parts_of(x.shape[1], 32 * ring.span);
  if (team_warps > kMostWarps) return std::nullopt;
  ring.team_warps = static_cast<int>(team_warps);
  ring.teams = std::max(kUsualWarps / ring.team_warps, 1);
  if (ring.threads() * (ring.rows * ring.span + kFewestRegistersBesideX) > kRegisters) return std::nullopt;
  if (quantized) ring.rounded_bytes = 32 * team_warps * (ring.span * kRoundedBits / 8 + kVectorBytes);
  const int fewest_each = quantized ? 2 : 1;  // codes start on a word in every other row
  while (ring.each > fewest_each && ring.stage_bytes() > kUsualStageBytes) ring.each /= 2;
  if (2 * ring.stage_bytes() + ring.other_bytes(ring.most_turns()) > card.shared_bytes) return std::nullopt;
  return ring;
}

/// Every block takes so many rows of each matrix.
struct Shares {
  Ints block_rows, first_turns;
  int64_t blocks = 0, turns = 0;
};

/// Even numbers of rows, which give every processor as many blocks, and as few as can be.
Shares share_out(const Ints& heights, const Ring& ring, int processors) {
  for (int64_t blocks = processors;; blocks += processors) {
    Shares shares{.blocks = blocks};
    for (const int64_t height : heights) {
      const int64_t rows = shares.block_rows.emplace_back(2 * parts_of(height, 2 * blocks));
      shares.first_turns.push_back(shares.turns);
      shares.turns += parts_of(rows, ring.stage_rows());
    }
    if (shares.turns <= ring.most_turns()) return shares;
  }
}

class ProjectionLowering {
 public:
  explicit ProjectionLowering(Site& site)
      : site_(site),
        card_(site.setting.facts),
        options_(attributes<ProjectionAttributes>(site.node())),
        first_stored_(options_.eps ? 2 : 1),
        stored_each_((site.step.operands.size() - first_stored_) / options_.matrices) {
    for (size_t index = 0; index < stored_each_; ++index) stored_.push_back(site.type(first_stored_ + index));
    for (int64_t matrix = 0; matrix < options_.matrices; ++matrix)
      heights_.push_back(site.view(first_stored_ + matrix * stored_each_).shape[0]);
    ring_ = *choose_ring(card_, site.type(0), stored_, options_.quantized);
    shares_ = share_out(heights_, ring_, card_.processors);
  }

  void run() && {
    const PrintedEpilogue epilogue = print_epilogue(site_, 1);
    Definitions definitions = define_weights();
    define_layout(definitions);
    definitions.number("kNormalizes", options_.eps.has_value()).real("eps", options_.eps.value_or(0));
    definitions.type("Gamma", site_.dtype(first_stored_ - 1)).number("kGates", options_.gate.has_value());
    definitions.line(
        fmt::format("INLINE f32 gate(f32 x) {{ return {}; }}", options_.gate ? gate_formula(*options_.gate) : "x"));
    definitions.number("kLanes", 1).number("kKeepsResult", site_.step.keeps_result).line(epilogue.text);
    definitions.line(kFragments).line(options_.quantized ? kRoundedFactor : kExactFactor);

    Arguments arguments = problem();
    arguments.insert(arguments.end(), epilogue.arguments.begin(), epilogue.arguments.end());
    const int64_t shared_bytes = ring_.stages(card_, shares_.turns) * ring_.stage_bytes() + ring_.rounded_bytes;
    site_.launch(definitions.before(kProjection), {shares_.blocks, ring_.threads(), static_cast<int>(shared_bytes)},
                 std::move(arguments));
  }

 private:
  bool has_copy_engine() const {
    return card_.architecture >= kFirstCopyEngineArchitecture && card_.architecture <= kLastCopyEngineArchitecture;
  }

  Definitions define_weights() const {
    Definitions definitions;
    if (options_.quantized) {
      StoredMatrix matrix = stored_matrix(*options_.quantized, stored_, site_.dtype(0), kLongestSpan);
      definitions = std::move(matrix.definitions);
      definitions.number("kInterleaved", matrix.reader.interleaved).number("kBias", matrix.reader.bias);
    } else {
      definitions.type("T", site_.dtype(0)).type("Weight", stored_[0].dtype).number("kDepth", stored_[0].shape[1]);
      definitions.number("kSpan", ring_.span).number("kRowBytes", ring_.row_bytes[0]).number("kRowGroups", 0);
      definitions.type("Scale", DType::U8).type("Zero", DType::U8);
    }
    bool is_steady = true;
    for (size_t index = 1; index < site_.step.operands.size(); ++index)
      is_steady = is_steady && site_.is_steady(site_.step.operands[index].buffer);
    return definitions.number("kHasZeros", ring_.row_bytes[2] > 0).number("kIsSteady", is_steady);
  }

  void define_layout(Definitions& definitions) const {
    const int64_t stages = ring_.stages(card_, shares_.turns);
    const int registers = ring_.rows * ring_.span + kUsualRegistersBesideX;
    definitions.number("kRows", ring_.rows).number("kMatrices", options_.matrices).number("kTurns", shares_.turns);
    definitions.number("kThreads", ring_.threads()).number("kTeamThreads", 32 * ring_.team_warps);
    definitions.number("kResidents", std::max(kRegisters / registers / ring_.threads(), 1));
    definitions.number("kTeams", ring_.teams).number("kEach", ring_.each);
    definitions.number("kStages", stages).number("kStageBytes", ring_.stage_bytes());
    definitions.number("kHasCopyEngine", has_copy_engine());
    definitions.number("kCopiesAside", !has_copy_engine() && card_.architecture >= kTensorCoreArchitecture);
  }

  /// The kernel's `Problem`.
  Arguments problem() const {
    Arguments arguments;
    int64_t first_column = 0;
    for (size_t matrix = 0; matrix < heights_.size(); ++matrix) {
      for (size_t index = 0; index < ring_.row_bytes.size(); ++index)
        arguments.push_back(index < stored_each_ ? site_.operand(first_stored_ + matrix * stored_each_ + index) : 0);
      arguments.insert(arguments.end(),
                       {heights_[matrix], shares_.block_rows[matrix], shares_.first_turns[matrix], first_column});
      first_column += heights_[matrix];
    }
    const Shape& shape = site_.node().results[0].shape;
    arguments.insert(arguments.end(), {site_.operand(0), options_.eps ? site_.operand(1) : 0,
                                       site_.step.keeps_result ? site_.result() : 0, shape[0], shape[1]});
    return arguments;
  }

  Site& site_;
  const CardFacts& card_;
  const ProjectionAttributes& options_;
  size_t first_stored_, stored_each_;  // among the operands
  Types stored_;                       // of the first matrix
  Ints heights_;
  Ring ring_{};
  Shares shares_;
};

}  // namespace

std::string describe(const ProjectionAttributes& projection) {
  std::string text = fmt::format("projection matrices={}", projection.matrices);
  if (projection.quantized) text += " " + describe(*projection.quantized);
  if (projection.eps) text += fmt::format(" eps={}", *projection.eps);
  if (projection.gate) text += " gate=" + describe(ActivationAttributes{*projection.gate});
  return text;
}

bool can_project(const CardFacts& card, const TensorType& x, const Types& stored,
                 const std::optional<QuantizedAttributes>& quantized) {
  // The kernel counts the results in 32 bits.
  const bool is_countable = stored[0].shape[0] < INT32_MAX / 2 / kMostRows / int64_t{kMostProjectedMatrices};
  return is_countable && choose_ring(card, x, stored, quantized);
}

bool can_gate(Activation kind) { return !gate_formula(kind).empty(); }

void lower_projection(Site& site) {
  const ProjectionAttributes& options = attributes<ProjectionAttributes>(site.node());
  site.call_name = fmt::format("{}{}{}", options.eps ? "rms_norm+" : "", options.gate ? "gated_" : "",
                               options.quantized ? OpKind::QuantizedMatMul : OpKind::MatMul);
  ProjectionLowering(site).run();
}

}  // namespace cotan::cuda
