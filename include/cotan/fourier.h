// Discrete Fourier transforms of any length, in n log n time, with NumPy's conventions.
//
// A complex number is a last axis of 2: the real part, and then the imaginary one. `axis` never counts that axis, so it
// is what NumPy would be given for the complex array. In [B, N, 2], both -1 and 1 name the axis of N.
#pragma once

#include "cotan/graph.h"

namespace COTAN_PUBLIC cotan {

/// Which direction is divided by n. With `Ortho`, both are divided by its root.
enum class FourierNorm { Backward, Ortho, Forward };

struct FourierOptions {
  /// The length of the signal. The operand is cut, or padded with zeros, to fit it.
  std::optional<int64_t> n;
  int64_t axis = -1;
  FourierNorm norm = FourierNorm::Backward;
};

/// Complex to complex.
Value fft(const Value& x, const FourierOptions& options = {});
Value ifft(const Value& x, const FourierOptions& options = {});
/// The first n / 2 + 1 bins of a real signal's spectrum: [..., n] becomes [..., n / 2 + 1, 2].
Value rfft(const Value& x, const FourierOptions& options = {});
/// The real signal that has these bins. Unless told, n is 2 * (bins - 1). The imaginary part of bin 0 is ignored, and
/// for an even n that of bin n / 2.
Value irfft(const Value& x, const FourierOptions& options = {});

struct StftOptions {
  Value window;  ///< [frame_length], of the signal's type. Each frame is multiplied by it. Null is ones.
  int64_t axis = -1;
  FourierNorm norm = FourierNorm::Backward;
};

/// The `rfft` of each whole frame of a real signal, which is not padded: [..., samples] becomes
/// [..., 1 + (samples - frame_length) / frame_step, frame_length / 2 + 1, 2].
Value stft(const Value& x, int64_t frame_length, int64_t frame_step, const StftOptions& options = {});

}  // namespace cotan
