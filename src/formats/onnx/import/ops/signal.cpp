// Importers for Fourier transforms, their windows and the mel filter bank.
#include <cmath>
#include <numbers>

#include "cotan/fourier.h"
#include "formats/onnx/import/call.h"
#include "ops/frames.h"

namespace cotan::onnx {
namespace {

constexpr int64_t kMaxLength = int64_t{1} << 26;  // so that products of two cannot overflow
constexpr double kTurn = 2 * std::numbers::pi;

int64_t read_positive(const Call& op, size_t input) {
  const int64_t number = op.known_int(input);
  op.check(number > 0, "\"{}\" is {}", op.node.inputs[input], number);
  return number;
}

/// For the sizes of tables.
int64_t read_length(const Call& op, size_t input) {
  const int64_t length = read_positive(op, input);
  if (length > kMaxLength)
    fail(ErrorKind::Unsupported, "\"{}\" is {}, past the limit, {}", op.node.inputs[input], length, kMaxLength);
  return length;
}

/// Transforms the signal along `axis`. Its last axis has the real part, and perhaps the imaginary one.
Value transform(const Call& op, const Value& signal, const FourierOptions& along, bool is_inverse, bool is_one_sided) {
  const int64_t parts = signal.shape()[-1];
  op.check(parts == 1 || parts == 2, "{} is not a real or complex signal", signal.shape());
  if (parts == 1 && is_one_sided && !is_inverse) return rfft(squeeze(signal, {-1}), along);
  const Value pairs = parts == 2 ? signal : concat({signal, full_like(signal, 0)}, -1);
  if (is_inverse) return is_one_sided ? unsqueeze(irfft(pairs, along), {-1}) : ifft(pairs, along);
  const Value spectrum = fft(pairs, along);
  return is_one_sided ? slice(spectrum, along.axis, {0, spectrum.shape()[along.axis] / 2 + 1}) : spectrum;
}

Value discrete_fourier(const Call& op) {
  op.check_spelling("axis", 20, 2);
  const int64_t axis = op.check.axis(op.opset < 20     ? op.integer("axis", 1)
                                     : op.has_input(2) ? op.known_int(2)
                                                       : -2,
                                     op[0].rank());
  op.check(axis < op[0].rank() - 1, "the last axis holds the real and imaginary parts");
  FourierOptions along{.axis = axis};
  if (op.has_input(1)) along.n = read_positive(op, 1);
  return transform(op, op[0], along, op.flag("inverse"), op.flag("onesided"));
}

/// What is added to a spectrum, [bins, 2]. It changes only imaginary parts that are 0, as at both ends of a real
/// signal's band. PyTorch exports a phase as atan(im / re), turned by pi or -pi as im > 0 or not, so there the result
/// hangs on rounding noise, or is 0 / 0. These signs give the phases just within the band, as ONNX Runtime's noise
/// mostly does.
Value off_the_cut(const Call& op, int64_t length, const Value& spectrum) {
  constexpr double kTiny = 0x1p-60;
  const int64_t bins = spectrum.shape()[-2];
  const Value bin = op.graph.iota({bins, 2}, 0), part = op.graph.iota({bins, 2}, 1, spectrum.dtype());
  return where(equal(2 * bin, length), part * -kTiny, part * kTiny);
}

Value short_time_fourier(const Call& op) {
  const Value signal = op[0].rank() == 2 ? unsqueeze(op[0], {2}) : op.of_rank(0, 3);
  const int64_t step = read_positive(op, 1), total = signal.shape()[1];
  const int64_t length = op.has_input(3) ? read_positive(op, 3) : op.has_input(2) ? op.of_rank(2, 1).shape()[0] : total;
  op.check(length > 0, "its frames are empty");
  op.check(length <= total, "its frames, of {}, are longer than the signal {}", length, signal.shape());
  Value frames = frames_of(signal, 1, length, step);
  if (op.has_input(2)) frames = frames * unsqueeze(op.of_rank(2, 1), {1});
  const Value spectrum = transform(op, frames, {.axis = 2}, false, op.flag("onesided", true));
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
