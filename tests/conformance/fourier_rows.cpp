// Rows for Fourier transforms. The lengths reach each step of the decomposition.
#include "conformance/rows.h"
#include "cotan/fourier.h"

namespace cotan::conformance {

Cases fourier_rows() {
  using enum FourierNorm;
  // The transforms are linear, so a sine gives them second derivatives.
  const auto row = [](std::string name, const Shape& shape, decltype(&fft) transform, const FourierOptions& options) {
    return Case{std::move(name), {normal(shape)}, [=](X v) { return transform(sin(v[0]), options); }};
  };
  return composed({
      row("fft", {3, 8, 2}, fft, {}),
      row("fft_prime", {101, 2}, fft, {.norm = Ortho}),
      row("ifft_padded", {67, 2, 2}, ifft, {.n = 75, .axis = 0}),
      row("rfft", {3, 19}, rfft, {.n = 16, .norm = Forward}),
      row("irfft", {3, 9, 2}, irfft, {}),
      row("irfft_odd", {2, 38, 2}, irfft, {.n = 75}),
      {"stft",
       {normal({2, 43}), normal({16})},
       [](X v) { return stft(sin(v[0]), 16, 5, {.window = v[1], .norm = Ortho}); }},
  });
}

}  // namespace cotan::conformance
