// Importers for Fourier transforms, their windows and the mel filter bank. A transform is a matmul with a table of
// waves, which suits the short frames that models use.
#include <cmath>
#include <numbers>

#include "formats/onnx/import/call.h"

namespace cotan::onnx {
namespace {

constexpr int64_t kMaxLength = int64_t{1} << 26;  // so that products of two cannot overflow
constexpr double kTurn = 2 * std::numbers::pi;

int64_t read_length(const Call& op, size_t input) {
  const int64_t length = op.known_int(input);
  op.check(length > 0, "\"{}\" is {}", op.node.inputs[input], length);
  if (length > kMaxLength)
    fail(ErrorKind::Unsupported, "\"{}\" is {}, past the limit, {}", op.node.inputs[input], length, kMaxLength);
  return length;
}

struct Transform {
  int64_t length;
  bool is_inverse, is_one_sided;
  /// A direct sum gathers more rounding error than the fast transforms that files were made with, so it is wider.
  DType summed_in = DType::F64;
};

/// Transforms [..., points, 1 or 2], whose last axis has the real and imaginary parts.
Value fourier(const Call& op, const Value& signal, const Transform& transform) {
  const int64_t n = transform.length, parts = signal.shape()[-1];
  op.check(n > 0 && (parts == 1 || parts == 2), "{} is not a real or complex signal", signal.shape());
  const bool gives_reals = transform.is_inverse && transform.is_one_sided;
  const int64_t from = std::min(signal.shape()[-2], gives_reals ? n / 2 + 1 : n);
  const Shape table = {from, parts, transform.is_one_sided && !gives_reals ? n / 2 + 1 : n, gives_reals ? 1 : 2};
  check_table(fmt::format("a transform of {} points", n), table.element_count());

  std::vector<double> waves;
  for (int64_t j = 0; j < from; ++j) {
    // A one-sided spectrum leaves out the mirror image of all but its first and middle frequency.
    const double scale = !transform.is_inverse ? 1.0 : (gives_reals && j > 0 && 2 * j != n ? 2.0 : 1.0) / n;
    for (int64_t part = 0; part < parts; ++part) {
      for (int64_t k = 0; k < table[2]; ++k) {
        const double turns = (transform.is_inverse ? 1.0 : -1.0) * (j * k % n) / n + part / 4.0;
        waves.push_back(scale * std::cos(kTurn * turns));
        if (!gives_reals) waves.push_back(std::fmod(turns, 0.5) == 0 ? 0 : scale * std::sin(kTurn * turns));
      }
    }
  }
  const Value rows = cast(flatten(slice(signal, -2, {0, from}), signal.rank() - 2), transform.summed_in);
  const Value y = matmul(rows, reshape(op.constant(waves, rows.dtype()), {from * parts, table[2] * table[3]}));
  return cast(reshape_to(y, signal.shape().with(-2, table[2]).with(-1, table[3])), signal.dtype());
}

Value discrete_fourier(const Call& op) {
  op.check_spelling("axis", 20, 2);
  const int64_t axis = op.check.axis(op.opset < 20     ? op.integer("axis", 1)
                                     : op.has_input(2) ? op.known_int(2)
                                                       : -2,
                                     op[0].rank());
  op.check(axis < op[0].rank() - 1, "the last axis holds the real and imaginary parts");
  Transform transform{op[0].shape()[axis], op.flag("inverse"), op.flag("onesided")};
  if (transform.is_inverse && transform.is_one_sided) transform.length = 2 * (transform.length - 1);
  if (op.has_input(1)) transform.length = read_length(op, 1);
  return move_axis(fourier(op, move_axis(op[0], axis, -2), transform), -2, axis);
}

/// A vocoder's frames. A sum of so few terms is as exact as a fast transform, and there are very many of them.
constexpr int64_t kShortFrame = 32;

/// What is added to a spectrum, [bins, 2]. It changes only imaginary parts that are 0, as at both ends of a real
/// signal's band. PyTorch exports a phase as atan(im / re), turned by pi or -pi as im > 0 or not, so there the result
/// hangs on rounding noise, or is 0 / 0. These signs give the phases just within the band, as ONNX Runtime's noise
/// mostly does.
Value off_the_cut(const Call& op, int64_t length, const Value& spectrum) {
  constexpr double kTiny = 0x1p-60;
  const int64_t bins = spectrum.shape()[-2];
  std::vector<double> offsets(2 * bins);
  for (int64_t bin = 0; bin < bins; ++bin) offsets[2 * bin + 1] = 2 * bin == length ? -kTiny : kTiny;
  return reshape(op.constant(offsets, spectrum.dtype()), {bins, 2});
}

Value short_time_fourier(const Call& op) {
  const Value signal = op[0].rank() == 2 ? unsqueeze(op[0], {2}) : op.of_rank(0, 3);
  const int64_t step = read_length(op, 1), total = signal.shape()[1];
  const int64_t length = op.has_input(3) ? read_length(op, 3) : op.has_input(2) ? op[2].shape()[0] : total;
  op.check(length <= total, "its frames, of {}, are longer than the signal {}", length, signal.shape());
  const Shape grid = {(total - length) / step + 1, length};
  Value frames = gather(signal, op.graph.iota(grid, 0) * step + op.graph.iota(grid, 1), 1);
  if (op.has_input(2)) frames = frames * unsqueeze(op.of_rank(2, 1), {1});
  Transform transform{length, false, op.flag("onesided", true)};
  if (length <= kShortFrame) transform.summed_in = accumulator_type(frames.dtype());
  const Value spectrum = fourier(op, frames, transform);
  return spectrum + off_the_cut(op, length, spectrum);
}

Value cosine_window(const Call& op, double a0, double a1, double a2) {
  const int64_t size = read_length(op, 0), period = op.flag("periodic", true) ? size : size - 1;
  check_table("its window", size);
  std::vector<double> values;
  for (int64_t i = 0; i < size; ++i) {
    values.push_back(a0 - a1 * std::cos(kTurn * i / period) + a2 * std::cos(2 * kTurn * i / period));
  }
  return op.constant(values, op.dtype("output_datatype", DType::F32));
}

Value hamming_window(const Call& op) {
  const bool is_old = op.opset < 29;
  return cosine_window(op, op.real("alpha", is_old ? 25.0 / 46 : 0.54), op.real("beta", is_old ? 21.0 / 46 : 0.46), 0);
}

/// Triangles whose corners are evenly spaced in mels, and then rounded down to bins of the spectrum.
Value mel_weights(const Call& op) {
  const int64_t filters = read_length(op, 0), length = read_length(op, 1), rate = read_length(op, 2),
                bins = length / 2 + 1;
  check_table("its matrix", bins * filters);
  const auto warped = [&](size_t input) { return std::log(1 + op.known(input).item<double>() / 700); };
  const double lowest = warped(3), step = (warped(4) - lowest) / (filters + 2);
  const auto corner = [&](int64_t i) { return std::floor((length + 1) * 700 * std::expm1(lowest + i * step) / rate); };
  std::vector<double> weights(bins * filters);
  for (int64_t filter = 0; filter < filters; ++filter) {
    const double left = corner(filter), peak = corner(filter + 1), right = corner(filter + 2);
    for (int64_t bin = 0; bin < bins; ++bin) {
      const double share = bin == peak ? 1 : bin < peak ? (bin - left) / (peak - left) : (right - bin) / (right - peak);
      weights[bin * filters + filter] = std::max(share, 0.0);
    }
  }
  return reshape(op.constant(weights, op.dtype("output_datatype", DType::F32)), {bins, filters});
}

constexpr Importer kImporters[] = {
    {"BlackmanWindow", [](const Call& op) { return cosine_window(op, 0.42, 0.5, 0.08); }, "size",
     "output_datatype periodic"},
    {"DFT", discrete_fourier, "x length axis", "axis inverse onesided"},
    {"HammingWindow", hamming_window, "size", "alpha beta output_datatype periodic"},
    {"HannWindow", [](const Call& op) { return cosine_window(op, 0.5, 0.5, 0); }, "size", "output_datatype periodic"},
    {"MelWeightMatrix", mel_weights, "filters length rate lowest highest", "output_datatype"},
    {"STFT", short_time_fourier, "x step window length", "onesided"},
};

}  // namespace

Importers signal_importers() { return kImporters; }

}  // namespace cotan::onnx
