// Encoding float weights in GGUF's blocks and in ONNX's groups: searching each group's line, rounding it to what the
// format can store, and only then choosing the codes.
#include "ops/encoding.h"

#include <array>
#include <atomic>
#include <cmath>
#include <cstring>
#include <future>

#include "ir/elements.h"
#include "ir/stowage.h"
#include "ops/scale_search.h"
#include "platform/system.h"

namespace cotan {
namespace {

constexpr int64_t kPieceWeights = 1 << 14;  // their f32 copy stays in L2, and a thread is worth starting for them

/// Calls `encode(unit, weights)` for each stretch of `length` weights, as finite f32, on all cores.
template <class Encode>
void for_each_unit(const Tensor& weights, int64_t length, const Check& check, const Encode& encode) {
  if (weights.element_count() == 0) return;
  const Tensor host = Stowage::lease(weights.to(Device::Cpu));
  const auto* data = static_cast<const std::byte*>(host.raw());
  const int64_t units = host.element_count() / length, step = std::max<int64_t>(kPieceWeights / length, 1);
  std::atomic<int64_t> next = 0;
  const auto encode_pieces = [&] {
    std::vector<float> piece;
    for (int64_t first; (first = next.fetch_add(step)) < units;) {
      piece.resize(std::min(step, units - first) * length);
      convert(data + first * length * size_of(host.dtype()), host.dtype(), piece.data(), DType::F32, piece.size());
      for (const float weight : piece) check(std::isfinite(weight), "weights must be finite, but one is {}", weight);
      for (size_t at = 0; at < piece.size(); at += length) encode(first++, WeightGroup(piece).subspan(at, length));
    }
  };
  std::vector<std::future<void>> helpers(std::max<int64_t>(std::min<int64_t>(permitted_cores(), units / step) - 1, 0));
  for (std::future<void>& helper : helpers) helper = std::async(encode_pieces);
  encode_pieces();
  for (std::future<void>& helper : helpers) helper.get();
}

void check_floats(const Tensor& weights, const Check& check) {
  check(bool(weights), "was given a null tensor");
  check.is_float(weights.type());
}

void store(float value, DType dtype, void* place) { convert(&value, DType::F32, place, dtype, 1); }

float rounded_to(DType dtype, float value) {
  alignas(double) std::array<std::byte, sizeof(double)> stored{};
  store(value, dtype, stored.data());
  convert(stored.data(), dtype, &value, DType::F32, 1);
  return value;
}

/// A scale as it will be stored. The smallest f16 numbers lie far apart, and to round a scale down to one would clip.
float rounded_scale(DType dtype, float scale) {
  constexpr float kSmallestHalf = 0x1p-24, kSmallestNormalHalf = 0x1p-14, kHarmlessLoss = 0.002;
  const float rounded = rounded_to(dtype, scale);
  const bool clips = dtype == DType::F16 && std::abs(scale) < kSmallestNormalHalf &&
                     std::abs(rounded) < std::abs(scale) * (1 - kHarmlessLoss);
  return clips ? rounded + std::copysign(kSmallestHalf, scale) : rounded;
}

void check_storable(Line line, WeightGroup weights, DType dtype, const Check& check) {
  if (std::isfinite(line.scale) && std::isfinite(line.minimum)) return;
  const auto [least, most] = std::ranges::minmax(weights);
  check(false, "weights from {} to {} need a scale or a minimum that is too large for {}", least, most, dtype);
}

/// The levels of one list of codes, and the way back from a level to its code.
struct Alphabet {
  Alphabet(int bits, bool is_signed, int zero_code, Codebook book = Codebook::None)
      : codebook(levels_of(book)), zero(zero_code), mask((1 << bits) - 1) {
    const float lowest = (is_signed ? -(1 << (bits - 1)) : 0) - zero;
    levels = codebook.empty() ? Levels{lowest, lowest + mask} : Levels::of(codebook);
  }
  Alphabet(const Field& field, Codebook book = Codebook::None)
      : Alphabet(field.bits(), field.is_signed, field.zero, book) {}

  uint8_t code_of(float level) const {
    if (codebook.empty()) return (static_cast<int>(level) + zero) & mask;
    return std::ranges::find(codebook, level) - codebook.begin();
  }
  void encode(WeightGroup weights, Line line, uint8_t* codes) const {
    std::array<float, kLargestBlock> nearest;
    for (size_t at = 0; at < weights.size(); at += nearest.size()) {
      const WeightGroup some = weights.subspan(at, std::min(nearest.size(), weights.size() - at));
      nearest_levels(some, levels, line, nearest.data());
      for (size_t i = 0; i < some.size(); ++i) codes[at + i] = code_of(nearest[i]);
    }
  }

  Levels levels;
  std::span<const float> codebook;
  int zero, mask;
};

class BlockEncoder {
 public:
  BlockEncoder(const BlockLayout& layout, const Check& check)
      : layout_(layout), check_(check), codes_(layout.codes, layout.codebook) {
    if (layout.codes.is_signed) codes_.levels.lowest = -codes_.levels.highest;  // kernels may negate a code
  }

  /// Into bytes that are clear.
  void encode(WeightGroup weights, uint8_t* block) const {
    Lines lines;
    for (int group = 0; group < layout_.groups(); ++group) lines[group] = search(group_of(weights, group));
    const Line stored = layout_.group_scales ? units_for(lines) : rounded(lines[0]);
    check_storable(stored, weights, DType::F16, check_);
    store_half(stored.scale, block + layout_.scale_at);
    if (layout_.has_minimum())
      store_half(layout_.group_minimums ? -stored.minimum : stored.minimum, block + layout_.minimum_at);
    layout_.group_scales ? store_multiples(weights, stored, lines, block) : lines.fill(stored);

    std::array<uint8_t, kLargestBlock> codes;
    for (int group = 0; group < layout_.groups(); ++group)
      codes_.encode(group_of(weights, group), lines[group], &codes[group * layout_.group]);
    write_field(layout_.codes, codes.data(), layout_.weights, block);
  }

 private:
  static constexpr int kMostGroups = kLargestBlock / 16;
  using Lines = std::array<Line, kMostGroups>;

  static void store_half(float value, uint8_t* place) {
    uint16_t bits = 0;
    store(value, DType::F16, &bits);
    std::memcpy(place, &bits, sizeof bits);
  }
  static Line rounded(Line line) {
    return {rounded_scale(DType::F16, line.scale), rounded_to(DType::F16, line.minimum)};
  }

  WeightGroup group_of(WeightGroup weights, int group) const {
    return weights.subspan(group * layout_.group, layout_.group);
  }

  Line search(WeightGroup weights) const {
    if (!layout_.has_minimum()) return search_scale(weights, codes_.levels);
    return search_line(weights, codes_.levels, layout_.group_minimums ? Reach::DownToZero : Reach::Weights);
  }

  /// The block's scale and minimum, of which each group's are small multiples. The largest gets the longest multiple.
  Line units_for(const Lines& lines) const {
    Line largest;
    for (const Line& line : std::span(lines).first(layout_.groups())) {
      if (std::abs(line.scale) > std::abs(largest.scale)) largest.scale = line.scale;
      largest.minimum = std::min(largest.minimum, line.minimum);
    }
    const Levels& scales = scales_.levels;
    const float minimum = layout_.group_minimums ? largest.minimum / minimums_.levels.highest : 0;
    return {rounded_scale(DType::F16, largest.scale / (scales.lowest < 0 ? scales.lowest : scales.highest)),
            rounded_scale(DType::F16, minimum)};
  }

  /// Moves each line to multiples of the units. A neighbour of the nearest multiples often suits the weights better.
  void store_multiples(WeightGroup weights, Line units, Lines& lines, uint8_t* block) const {
    const auto around = [](float value, float unit, const Levels& levels) {
      float nearest = 0;
      nearest_levels({&value, 1}, levels, {unit}, &nearest);
      return std::pair<int, int>(std::max(nearest - 1, levels.lowest), std::min(nearest + 1, levels.highest));
    };
    std::array<uint8_t, kMostGroups> scales{}, minimums{};
    for (int group = 0; group < layout_.groups(); ++group) {
      const auto [first_scale, last_scale] = around(lines[group].scale, units.scale, scales_.levels);
      const auto [first_minimum, last_minimum] = around(lines[group].minimum, units.minimum, minimums_.levels);
      double least_error = INFINITY;
      for (int scale = first_scale; scale <= last_scale; ++scale) {
        for (int minimum = first_minimum; minimum <= last_minimum; ++minimum) {
          const Line line{units.scale * scale, units.minimum * minimum};
          const double error = squared_error(group_of(weights, group), codes_.levels, line);
          if (error >= least_error) continue;
          least_error = error;
          lines[group] = line;
          scales[group] = scales_.code_of(scale);
          minimums[group] = minimums_.code_of(minimum);
        }
      }
    }
    write_field(layout_.group_scales, scales.data(), layout_.groups(), block);
    write_field(layout_.group_minimums, minimums.data(), layout_.groups(), block);
  }

  const BlockLayout& layout_;
  const Check& check_;
  Alphabet codes_, scales_{layout_.group_scales}, minimums_{layout_.group_minimums};
};

class GroupEncoder {
 public:
  struct Choice {
    float scale, zero;
  };

  GroupEncoder(const GroupCoding& coding, const GroupTypes& types, const Check& check)
      : has_own_zeros_(!coding.zero),
        types_(types),
        check_(check),
        codes_(coding.bits, coding.is_signed, coding.zero.value_or(0), coding.codebook) {}

  /// Fills all of `codes`, which may be longer than the weights.
  Choice encode(WeightGroup weights, std::span<uint8_t> codes) const {
    const Choice choice = has_own_zeros_ ? choose_with_zero(weights)
                                         : Choice{stored_scale(search_scale(weights, codes_.levels).scale), 0};
    const Line line = line_of(choice);
    check_storable(line, weights, types_.scales, check_);
    codes_.encode(weights, line, codes.data());
    const float nothing = 0;
    for (uint8_t& code : codes.subspan(weights.size())) codes_.encode({&nothing, 1}, line, &code);
    return choice;
  }

 private:
  static Line line_of(Choice choice) { return {choice.scale, -choice.zero * choice.scale}; }
  float stored_scale(float scale) const { return rounded_scale(types_.scales, scale); }

  Choice choose_with_zero(WeightGroup weights) const {
    const Levels& levels = codes_.levels;
    const Line line = search_line(weights, levels, Reach::Zero);
    const float zero = line.scale > 0 ? -line.minimum / line.scale : 0;
    if (is_float(types_.zeros)) return {stored_scale(line.scale), rounded_to(types_.zeros, zero)};

    const auto with_zero = [&](float whole) {
      whole = std::clamp(whole, levels.lowest, levels.highest);
      const Levels shifted{levels.lowest - whole, levels.highest - whole};
      return Choice{stored_scale(improve_scale(weights, shifted, line.scale)), whole};
    };
    const Choice below = with_zero(std::floor(zero)), above = with_zero(std::ceil(zero));
    const auto error = [&](Choice choice) { return squared_error(weights, levels, line_of(choice)); };
    return error(below) <= error(above) ? below : above;
  }

  bool has_own_zeros_;
  GroupTypes types_;
  const Check& check_;
  Alphabet codes_;
};

void pack_codes(std::span<const uint8_t> codes, const GroupCoding& coding, uint8_t* bytes) {
  const int per_byte = 8 / coding.bits;
  for (size_t at = 0; at < codes.size(); at += per_byte, ++bytes) {
    for (int i = 0; i < per_byte; ++i)
      *bytes |= codes[at + i] << (coding.highest_first ? per_byte - 1 - i : i) * coding.bits;
  }
}

}  // namespace

Tensor quantize(const Tensor& weights, BlockFormat format) {
  const Check check("quantize", "");
  check_floats(weights, check);
  const BlockLayout& layout = layout_of(format);
  const Shape& shape = weights.shape();
  check(shape.rank() > 0 && shape[-1] % layout.weights == 0,
        "{} needs rows of whole blocks of {} weights, but was given {}", layout.name, layout.weights, shape);

  Tensor bytes = Tensor::zeros(shape.with(-1, shape[-1] / layout.weights * layout.bytes), DType::U8);
  uint8_t* blocks = bytes.mutable_data<uint8_t>().data();
  const BlockEncoder encoder(layout, check);
  for_each_unit(weights, layout.weights, check,
                [&](int64_t block, WeightGroup some) { encoder.encode(some, blocks + block * layout.bytes); });
  return bytes;
}

std::vector<Tensor> quantize(const Tensor& weights, const GroupCoding& coding, const GroupTypes& types) {
  const Check check("quantize", "");
  check_floats(weights, check);
  check(weights.shape().rank() == 2, "needs a matrix, but was given {}", weights.shape());
  check(coding.codebook == Codebook::None || coding.zero == 0, "cannot encode with a codebook and a zero point");
  const int64_t depth = weights.shape()[1], groups = (depth + coding.group - 1) / coding.group;
  const int64_t row_bytes = groups * coding.group * coding.bits / 8;

  const Tensor bytes = Tensor::zeros(weights.shape().with(1, row_bytes), DType::U8);
  const Tensor scales = Tensor::empty(weights.shape().with(1, groups)), zeros = Tensor::empty(scales.shape());
  const GroupEncoder encoder(coding, types, check);
  for_each_unit(weights, depth, check, [&](int64_t row, WeightGroup all) {
    std::vector<uint8_t> codes(groups * coding.group);
    for (int64_t group = 0, at = 0; group < groups; ++group, at += coding.group) {
      const auto [scale, zero] = encoder.encode(all.subspan(at, std::min(coding.group, depth - at)),
                                                std::span(codes).subspan(at, coding.group));
      scales.mutable_data<float>()[row * groups + group] = scale;
      zeros.mutable_data<float>()[row * groups + group] = zero;
    }
    pack_codes(codes, coding, bytes.mutable_data<uint8_t>().data() + row * row_bytes);
  });
  std::vector<Tensor> stored{bytes, scales.cast(types.scales)};
  if (!coding.zero) stored.push_back(zeros.cast(types.zeros));
  return stored;
}

}  // namespace cotan
