// Quantizes W + update as W was, and measures how far the result is from that sum. An update that is small beside the
// steps between codes is rounded away, which is the usual case with four bits, and with eight after a short training.
#include "runtime/requantize.h"

#include <array>
#include <cmath>

#include "ir/stowage.h"
#include "ops/encoding.h"

namespace cotan {
namespace {

/// One row in so many is encoded first. Their error alone shows most merges to be hopeless.
constexpr int64_t kRowsForEachTried = 16;

struct Encoded {
  Tensors stored;
  double squared_error = 0;
};

double squared_norm(const Tensor& x) {
  double sum = 0;
  for (const double element : x.data<float>()) sum += element * element;
  return sum;
}

// Blocks and groups get new scales.

Tensor decoded(const Tensors& stored, const QuantizedAttributes& attributes, const Session& host) {
  return compute(stored, host, [&](const Values& operands) { return decode({operands, attributes}, DType::F32); });
}

/// For the leading rows of the `stored` operands of ops/quantized.h.
Encoded encode_rows(Tensors stored, const Coding& coding, const Tensor& update, int64_t rows, const Session& host) {
  for (Tensor& each : stored) each = each.rows(0, rows);
  const QuantizedAttributes attributes{coding, update.shape()[1]};
  const Tensor wanted = decoded(stored, attributes, host).clone();
  const std::span<float> sums = wanted.mutable_data<float>();
  std::ranges::transform(sums, update.data<float>(), sums.begin(), std::plus());

  Encoded encoded;
  if (const auto* format = std::get_if<BlockFormat>(&coding)) {
    encoded.stored = {quantize(wanted, *format)};
  } else {
    const GroupTypes types{.scales = stored[1].dtype(), .zeros = stored.size() > 2 ? stored[2].dtype() : DType::U8};
    encoded.stored = quantize(wanted, std::get<GroupCoding>(coding), types);
  }
  const Tensor got = decoded(encoded.stored, attributes, host);
  std::ranges::transform(sums, got.data<float>(), sums.begin(), std::minus());
  encoded.squared_error = squared_norm(wanted);
  return encoded;
}

/// Calls `visit(number, byte, bit)` for each zero point of a matrix `per_group`, whose rows are packed into whole
/// bytes.
template <class Visit>
void for_each_packed(const Shape& per_group, int bits, const Visit& visit) {
  const int64_t count = per_group[1], row_bytes = (count * bits + 7) / 8;
  for (int64_t row = 0; row < per_group[0]; ++row) {
    for (int64_t i = 0; i < count; ++i) visit(row * count + i, row * row_bytes + i * bits / 8, i * bits % 8);
  }
}

/// The file's codes, scales and zeros as the operands of ops/quantized.h.
Tensors as_operands(Tensors parts, int64_t rows, int bits) {
  for (Tensor& part : parts) part = part.reshape({rows, part.element_count() / rows});
  if (parts.size() < 3 || parts[2].dtype() != DType::U8) return parts;
  const std::span<const uint8_t> bytes = parts[2].data<uint8_t>();
  std::vector<uint8_t> zeros(parts[1].element_count());
  for_each_packed(parts[1].shape(), bits, [&](int64_t number, int64_t byte, int64_t bit) {
    zeros[number] = bytes[byte] >> bit & ((1 << bits) - 1);
  });
  parts[2] = Tensor(zeros, parts[1].shape());
  return parts;
}

/// The reverse, in the shapes of `parts`.
Tensors as_parts(Tensors operands, const Tensors& parts, int bits) {
  if (operands.size() > 2 && operands[2].dtype() == DType::U8) {
    const std::span<const uint8_t> zeros = operands[2].data<uint8_t>();
    std::vector<uint8_t> bytes(parts[2].element_count());
    for_each_packed(operands[2].shape(), bits,
                    [&](int64_t number, int64_t byte, int64_t bit) { bytes[byte] |= zeros[number] << bit; });
    operands[2] = Tensor(bytes, parts[2].shape());
  }
  for (size_t i = 0; i < parts.size(); ++i) operands[i] = operands[i].reshape(parts[i].shape());
  return operands;
}

Encoded encode_again(const Tensors& parts, const Coding& coding, const Tensor& update, double allowed,
                     const Session& host) {
  const auto* groups = std::get_if<GroupCoding>(&coding);
  const int64_t rows = update.shape()[0];
  const int bits = groups ? groups->bits : 8;
  const Tensors stored = as_operands(parts, rows, bits);
  Encoded encoded = encode_rows(stored, coding, update, (rows + kRowsForEachTried - 1) / kRowsForEachTried, host);
  if (encoded.squared_error > allowed) return encoded;
  encoded = encode_rows(stored, coding, update, rows, host);
  encoded.stored = as_parts(std::move(encoded.stored), parts, bits);
  return encoded;
}

// Bytes keep their zero points, and their range, which a quantizer may have narrowed for some processors' kernels.

/// The least factor by which a scale must grow, so that these codes fall between `lowest` and `highest`.
float stretch_for(std::span<const float> codes, float zero, float lowest, float highest) {
  const auto [least, most] = std::ranges::minmax(codes);
  const auto beyond = [&](float code, float bound) { return bound == zero ? 1 : (code - zero) / (bound - zero); };
  return std::max({1.F, beyond(least, lowest), beyond(most, highest)});
}

/// `parts` has the codes and the scales, and the zero points if the scales may grow. Gives those that may change.
Encoded move_codes(const Tensors& parts, const ByteCoding& coding, const Tensor& update) {
  const int64_t outputs = update.shape()[0], inputs = update.shape()[1];
  const auto is_for_each_output = [&](const Tensor& part) { return part.element_count() == outputs; };
  if (parts[1].element_count() != 1 && !is_for_each_output(parts[1])) return {.squared_error = HUGE_VAL};
  const bool may_stretch = parts.size() > 2 && is_for_each_output(parts[1]) && is_for_each_output(parts[2]);
  std::vector<float> codes = parts[0].to_vector<float>(), scales = parts[1].to_vector<float>(), wanted(inputs);
  const std::vector<float> zeros = may_stretch ? parts[2].to_vector<float>() : std::vector<float>(outputs);
  const auto [lowest, highest] = std::ranges::minmax(codes);
  const std::span<const float> moves = update.data<float>();
  Encoded encoded;
  for (int64_t output = 0; output < outputs; ++output) {
    const auto code = [&](int64_t input) -> float& {
      return codes[coding.is_transposed ? input * outputs + output : output * inputs + input];
    };
    float& scale = scales[scales.size() == 1 ? 0 : output];
    if (scale == 0) return {.squared_error = HUGE_VAL};
    for (int64_t input = 0; input < inputs; ++input)
      wanted[input] = code(input) + moves[output * inputs + input] / scale;
    const float zero = zeros[output], stretch = may_stretch ? stretch_for(wanted, zero, lowest, highest) : 1;
    scale *= stretch;
    for (int64_t input = 0; input < inputs; ++input) {
      const float exact = (wanted[input] - zero) / stretch + zero;
      code(input) = std::clamp(std::nearbyint(exact), lowest, highest);
      encoded.squared_error += std::pow((code(input) - exact) * scale, 2);
    }
  }
  encoded.stored = {Tensor(codes, parts[0].shape()).cast(parts[0].dtype())};
  if (may_stretch) encoded.stored.push_back(Tensor(scales, parts[1].shape()).cast(parts[1].dtype()));
  return encoded;
}

Tensors parts_of(const UpdatableWeight& weight, const std::map<std::string, Tensor>& params) {
  Tensors parts;
  for (const std::string& name : {weight.name, weight.scales, weight.zeros}) {
    if (!name.empty()) parts.push_back(Stowage::lease(params.at(name)).to(Device::Cpu));
  }
  return parts;
}

}  // namespace

Tensor compute(const Tensors& operands, const Session& host, const std::function<Value(const Values&)>& build) {
  Graph graph("merge");
  Values inputs;
  Feeds feeds;
  for (const Tensor& operand : operands) {
    feeds.push_back({std::to_string(feeds.size()), operand});
    inputs.push_back(graph.input(feeds.back().name, operand.shape(), operand.dtype()));
  }
  graph.set_outputs({build(inputs)});
  return host.compile(graph).run(feeds)[0];
}

std::optional<Feeds> requantize(const UpdatableWeight& weight, const std::map<std::string, Tensor>& params,
                                const Tensor& update, const Session& host) {
  const double allowed = kMostLost * kMostLost * squared_norm(update);
  if (std::holds_alternative<std::monostate>(weight.coding) || !std::isfinite(allowed)) return std::nullopt;
  const auto* bytes = std::get_if<ByteCoding>(&weight.coding);
  const auto* format = std::get_if<BlockFormat>(&weight.coding);
  const std::array names{weight.name, weight.scales, weight.zeros};
  Tensors parts = parts_of(weight, params);
  if (bytes && bytes->constant_scales) parts.push_back(bytes->constant_scales);
  const Encoded encoded = bytes ? move_codes(parts, *bytes, update)
                                : encode_again(parts, format ? Coding(*format) : std::get<GroupCoding>(weight.coding),
                                               update, allowed, host);
  if (!(encoded.squared_error <= allowed)) return std::nullopt;
  Feeds merged;
  for (size_t i = 0; i < encoded.stored.size(); ++i) merged.push_back({names[i], encoded.stored[i]});
  return merged;
}

Tensor decode_rows(const UpdatableWeight& weight, const std::map<std::string, Tensor>& params, int64_t rows,
                   const Session& host) {
  const Tensors parts = parts_of(weight, params);
  if (const auto* format = std::get_if<BlockFormat>(&weight.coding)) return dequantize(parts[0].rows(0, rows), *format);
  const auto& groups = std::get<GroupCoding>(weight.coding);
  Tensors stored = as_operands(parts, weight.shape[0], groups.bits);
  for (Tensor& each : stored) each = each.rows(0, rows);
  return decoded(stored, {groups, weight.shape[1]}, host);
}

}  // namespace cotan
