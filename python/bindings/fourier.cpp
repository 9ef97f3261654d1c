// The transforms of cotan/fourier.h.
#include <cotan/fourier.h>

#include "operands.h"

namespace bindings {
namespace {

using Norm = const std::optional<Like<FourierNorm>>&;
using Transform = Value (*)(const Value&, const FourierOptions&);

FourierNorm norm_of(Norm norm) { return norm ? **norm : FourierNorm::Backward; }

void bind_transform(nb::module_& module, const char* name, Transform transform, const char* doc) {
  module.def(
      name,
      [transform](const Value& x, std::optional<int64_t> n, int64_t axis, Norm norm) {
        return transform(x, {.n = n, .axis = axis, .norm = norm_of(norm)});
      },
      "x"_a, "n"_a = nb::none(), "axis"_a = -1, "norm"_a = nb::none(), doc);
}

}  // namespace

void bind_fourier(nb::module_& module) {
  COTAN_ENUM(module, FourierNorm, "Which direction of a Fourier transform is divided by n. `Ortho` shares it.",
             Backward, Ortho, Forward);
  bind_transform(
      module, "fft", fft,
      "NumPy's `fft`. A complex number is a last axis of 2, which `axis` does not count: in [B, N, 2], both\n"
      "-1 and 1 name the axis of N. That axis is cut, or padded with zeros, to `n`.");
  bind_transform(module, "ifft", ifft, "The inverse of `fft`.");
  bind_transform(module, "rfft", rfft, "Like `fft`, for real numbers: [..., n] becomes [..., n // 2 + 1, 2].");
  bind_transform(module, "irfft", irfft,
                 "The inverse of `rfft`. Unless told, `n` is 2 * (bins - 1). The imaginary part of bin 0 is ignored,\n"
                 "and for an even `n` that of bin n / 2.");
  module.def(
      "stft",
      [](const Value& x, int64_t frame_length, int64_t frame_step, const std::optional<AnyOperand>& window,
         int64_t axis, Norm norm) {
        const Value weights = window ? to_values({{nb::cast(x)}, *window})[1] : Value();
        return stft(x, frame_length, frame_step, {.window = weights, .axis = axis, .norm = norm_of(norm)});
      },
      "x"_a, "frame_length"_a, "frame_step"_a, "window"_a = nb::none(), "axis"_a = -1, "norm"_a = nb::none(),
      "The `rfft` of each whole frame of a real signal, times `window`. The signal is not padded: [..., samples]\n"
      "becomes [..., 1 + (samples - frame_length) // frame_step, frame_length // 2 + 1, 2].");
}

}  // namespace bindings
