// Rows for Fourier transforms. The lengths reach each step of the decomposition, and each of the CPU's methods.
#include "conformance/rows.h"
#include "cotan/fourier.h"

namespace cotan::conformance {

Cases fourier_rows() {
  using enum FourierNorm;
  // The transforms are linear, so a sine gives them second derivatives.
  const auto row = [](std::string name, const Shape& shape, decltype(&fft) transform, const FourierOptions& options) {
    return Case{std::move(name), {normal(shape)}, [=](X v) { return transform(sin(v[0]), options); }};
  };
  const auto frames = [](int64_t step) {
    return [=](X v) { return stft(sin(v[0]), v[1].shape()[0], step, {.window = v[1], .norm = Ortho}); };
  };
  return composed({
      row("fft", {3, 8, 2}, fft, {}),
      row("fft_prime", {101, 2}, fft, {.norm = Ortho}),
      row("ifft_padded", {67, 2, 2}, ifft, {.n = 75, .axis = 0}),
      row("rfft", {2, 128}, rfft, {.norm = Ortho}),
      row("rfft_odd", {11, 9}, rfft, {.n = 7, .norm = Forward}),
      row("irfft", {3, 9, 2}, irfft, {}),
      row("irfft_odd", {2, 39, 2}, irfft, {.n = 77}),
      {"stft_short_steps", {normal({2, 43}), normal({20})}, frames(5)},
      {"stft_long_steps", {normal({150}), normal({70})}, frames(33)},
  });
}

}  // namespace cotan::conformance
