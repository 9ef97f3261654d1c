// Encodes matrices as bytes with a scale for each row, or in groups, in the layouts that ONNX's ops take.
#include "formats/onnx/quantize/storage.h"

#include <cmath>

#include "ir/fail.h"
#include "ops/encoding.h"

namespace cotan::onnx {
namespace {

constexpr float kLargestCode = 127;
constexpr float kLeastScale = 1e-12;  // for a row of zeros; its product with an activation's scale is still normal
// Positions and token types are added to every token, and weigh little. Vocabularies are larger than this.
constexpr int64_t kLargestSmallTable = 4096;

/// What a row's largest code must stand for.
///
/// Without VNNI, x86 multiplies an unsigned by a signed byte and adds each two neighbours in 16 bits, which saturate.
/// ONNX Runtime uses that instruction as it is. The usual cure is weights of 7 bits, but it is enough to keep each such
/// pair's sum within 128, which costs under half a bit. A convolution runs with its `channels` innermost.
float reach_of(std::span<const float> row, int64_t channels, bool is_multiplied) {
  const int64_t taps = std::ssize(row) / channels;
  float reach = 0, last = 0;
  for (int64_t tap = 0, position = 0; tap < taps; ++tap) {
    for (int64_t channel = 0; channel < channels; ++channel, ++position) {
      const float weight = row[channel * taps + tap];
      reach = std::max(reach, std::abs(weight));
      if (is_multiplied && position % 2 == 1) reach = std::max(reach, std::abs(last + weight));
      last = weight;
    }
  }
  return reach;
}

/// A language model's last layer, which is also its embedding. Its input has a few features that dwarf the others, so
/// it needs 8-bit weights, and activations that are rounded in groups.
bool is_tied(const Matrix& matrix) { return matrix.is_gathered && matrix.is_multiplied; }

}  // namespace

bool Storage::is_in_groups(const Layer& layer) const {
  return quantization_ != Quantization::Int8 || is_tied(*layer.matrix) || layer.is_sensitive;
}

std::string Storage::store(const std::string& name, const Tensor& value) {
  std::string claimed = out_.claim(name);
  out_.add_initializer(claimed, value);
  return claimed;
}

void Storage::require_scales(const Matrix& matrix, const std::vector<float>& least) {
  std::vector<float>& known = least_scales_[&matrix];
  known.resize(least.size());
  for (size_t row = 0; row < least.size(); ++row) known[row] = std::max(known[row], least[row]);
}

ByteWeights Storage::encode_bytes(const Layer& layer, bool is_unsigned) {
  const Matrix& matrix = *layer.matrix;
  const int64_t rows = matrix.rows(), depth = matrix.depth();
  const bool is_convolution = layer.kind == Layer::Kind::Convolution;
  const bool by_columns = layer.kind == Layer::Kind::Product;
  const Shape shape = by_columns ? Shape{depth, rows} : layer.shape;

  const Tensor weights = matrix.weights(), codes = Tensor::empty(shape, is_unsigned ? DType::U8 : DType::I8);
  auto* bytes = static_cast<uint8_t*>(codes.mutable_raw());
  std::vector<float> scales = least_scales_[&matrix];
  scales.resize(rows);
  for (int64_t row = 0; row < rows; ++row) {
    const std::span<const float> some = weights.data<float>().subspan(row * depth, depth);
    const float reach = reach_of(some, is_convolution ? shape[1] : depth, matrix.is_multiplied);
    const float scale = scales[row] = std::max({scales[row], reach / kLargestCode, kLeastScale});
    require(std::isfinite(scale), "\"{}\" needs a scale that is too large for f32", matrix.name);
    for (int64_t i = 0; i < depth; ++i)
      bytes[by_columns ? i * rows + row : row * depth + i] = std::lrint(some[i] / scale) + (is_unsigned ? 128 : 0);
  }
  return {store(matrix.name + "_quantized", codes), Tensor(scales, {rows})};
}

ByteWeights Storage::bytes(const Layer& layer) {
  if (!bytes_.contains(layer.matrix)) bytes_[layer.matrix] = encode_bytes(layer, false);
  return bytes_[layer.matrix];
}

ByteWeights Storage::unsigned_bytes(const Layer& layer) {
  if (!unsigned_bytes_.contains(layer.matrix)) unsigned_bytes_[layer.matrix] = encode_bytes(layer, true);
  return unsigned_bytes_[layer.matrix];
}

int Storage::bits_of(const Matrix& matrix) const {
  const bool is_small_table = !matrix.is_multiplied && matrix.rows() <= kLargestSmallTable;
  return quantization_ == Quantization::Q4_0 && !is_small_table && !is_tied(matrix) ? 4 : 8;
}

GroupWeights Storage::groups(const Layer& layer) {
  const Matrix& matrix = *layer.matrix;
  const int bits = bits_of(matrix);
  const Ints in_groups{matrix.rows(), (matrix.depth() + kGroupWeights - 1) / kGroupWeights, kGroupWeights * bits / 8};
  if (!groups_.contains(&matrix)) {
    const DType dtype = layer.dtype == DType::F16 ? DType::F16 : DType::F32;
    const GroupCoding coding{.bits = bits, .group = kGroupWeights, .zero = 1 << (bits - 1)};
    const std::vector<Tensor> stored = quantize(matrix.weights(), coding, {.scales = dtype});
    const Tensor codes = matrix.is_gathered ? stored[0] : stored[0].reshape(in_groups);
    groups_[&matrix] = {store(matrix.name + "_quantized", codes), store(matrix.name + "_scales", stored[1]), bits,
                        dtype};
  }
  GroupWeights weights = groups_[&matrix];
  if (layer.kind == Layer::Kind::Product && matrix.is_gathered)
    weights.codes = out_.add("Reshape", {weights.codes, out_.integers(in_groups)});
  return weights;
}

std::string Storage::format_of(const Layer& layer) const {
  if (!layer.matrix) return "";
  return is_in_groups(layer) ? fmt::format("q{}_0", bits_of(*layer.matrix)) : "int8";
}

}  // namespace cotan::onnx
