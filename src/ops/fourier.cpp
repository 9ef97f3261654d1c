// Fourier transforms: the op's rules, and the builders that give it NumPy's arguments.
#include "cotan/fourier.h"

#include <cmath>

#include "ir/bare.h"
#include "ops/family.h"
#include "ops/fourier.h"
#include "ops/frames.h"

namespace cotan {
namespace {

constexpr int64_t kLongest = int64_t{1} << 39;  // more than any memory holds; sums and paddings then cannot overflow

Types infer_fourier(const Node& node, const Types& operands, const Check& check) {
  check_count(operands, 1, check);
  const auto& transform = attributes<FourierAttributes>(node);
  const auto& [shape, dtype] = operands[0];
  check(dtype == DType::F32 || dtype == DType::F64, "needs f32 or f64, but was given {}", operands[0]);
  const bool fits = transform.reads_reals() ? shape.rank() >= 1 && shape[-1] == transform.length
                                            : shape.rank() >= 2 && shape[-2] == transform.bins() && shape[-1] == 2;
  check(transform.length > 0 && fits, "{} does not suit a transform of {} points", shape, transform.length);
  return {{transform.result_shape(shape), dtype}};
}

/// The other direction. A bin of a real signal's spectrum that stands for its mirror image too counts twice there.
Value transpose_fourier(const Application& op, const Value& cotangent, size_t /*operand*/) {
  FourierAttributes back = op.attributes<FourierAttributes>();
  back.is_inverse = !back.is_inverse;
  if (!back.is_real) return fourier(cotangent, back);
  const Value counts = 2 - cast(is_own_mirror(op.graph, back), cotangent.dtype());
  return back.gives_reals() ? fourier(cotangent * (1 / counts), back) : fourier(cotangent, back) * counts;
}

Values decompose_fourier(const Application& op) {
  return {decomposed_fourier(op[0], op.attributes<FourierAttributes>())};
}

/// The customary count, which is that of radix 2.
double fourier_flops(const Node& node, const Types& operands) {
  const auto& transform = attributes<FourierAttributes>(node);
  const double points = 1.0 * transform.rows(operands[0].shape) * transform.length;
  return (transform.is_real ? 2.5 : 5) * points * std::log2(transform.length);
}

double scale_of(FourierNorm norm, bool is_inverse, int64_t length) {
  if (norm == FourierNorm::Ortho) return 1 / std::sqrt(length);
  return is_inverse == (norm == FourierNorm::Backward) ? 1.0 / length : 1.0;
}

/// `transform` has only its direction and whether it is real.
Value build(std::string_view name, const Value& x, const FourierOptions& options, FourierAttributes transform) {
  const Check check(name, x);
  check.is_float(x.type());
  const bool is_complex = !transform.reads_reals();
  check(!is_complex || (x.rank() >= 2 && x.shape()[-1] == 2),
        "needs complex numbers, which are a last axis of 2, but was given {}. Stack real numbers with zeros{}",
        x.shape(), transform.is_inverse ? "" : ", or use rfft");
  const int rank = x.rank() - is_complex;
  check(options.axis >= -rank && options.axis < rank, "axis {} is out of range for {}{}", options.axis, x.shape(),
        is_complex ? ", whose last axis holds the complex numbers and is not counted" : "");
  const int64_t axis = check.axis(options.axis, rank), size = x.shape()[axis];

  transform.length = options.n.value_or(transform.gives_reals() ? 2 * (size - 1) : size);
  check(options.n || transform.length > 0, "axis {} of {} is too short for a signal, unless n is given", axis,
        x.shape());
  check(transform.length > 0 && transform.length <= kLongest, "the length is {}, and must be from 1 to {}",
        transform.length, kLongest);
  transform.scale = scale_of(options.norm, transform.is_inverse, transform.length);

  Value fitted = widen(x);
  if (options.n) {
    Ints after(x.rank());
    after[axis] = (transform.gives_reals() ? transform.bins() : transform.length) - size;
    fitted = pad(fitted, Ints(x.rank()), after);
  }
  return cast(move_axis(fourier(move_axis(fitted, axis, rank - 1), transform), rank - 1, axis), x.dtype());
}

}  // namespace

Shape FourierAttributes::result_shape(const Shape& x) const {
  Ints sizes(x.begin(), x.end() - (reads_reals() ? 1 : 2));
  sizes.push_back(gives_reals() ? length : bins());
  if (!gives_reals()) sizes.push_back(2);
  return sizes;
}

std::string describe(const FourierAttributes& transform) {
  return fmt::format("{}{}fft n={} scale={}", transform.is_inverse ? "i" : "", transform.is_real ? "r" : "",
                     transform.length, transform.scale);
}

Ops fourier_ops() {
  return {{.kind = OpKind::Fourier,
           .name = "fourier",
           .infer = infer_fourier,
           .jvp = linear_jvp,
           .transpose = transpose_fourier,
           .decompose = decompose_fourier,
           .batch = batch_leading,
           .flops = fourier_flops}};
}

Value fourier(const Value& x, const FourierAttributes& transform) {
  return emit(OpKind::Fourier, {x}, make_attributes(transform));
}

Value is_own_mirror(Graph& graph, const FourierAttributes& transform) {
  const Value bin = graph.iota({transform.bins(), 2}, 0);
  return equal(bin, 0) | equal(2 * bin, transform.length);
}

Value fft(const Value& x, const FourierOptions& options) { return build("fft", x, options, {}); }
Value ifft(const Value& x, const FourierOptions& options) { return build("ifft", x, options, {.is_inverse = true}); }
Value rfft(const Value& x, const FourierOptions& options) { return build("rfft", x, options, {.is_real = true}); }
Value irfft(const Value& x, const FourierOptions& options) {
  return build("irfft", x, options, {.is_real = true, .is_inverse = true});
}

Value stft(const Value& x, int64_t frame_length, int64_t frame_step, const StftOptions& options) {
  const Check check("stft", x);
  check.is_float(x.type());
  const int64_t axis = check.axis(options.axis, x.rank());
  check(frame_length > 0 && frame_step > 0, "frame_length and frame_step must be positive, but are {} and {}",
        frame_length, frame_step);
  check(frame_length <= x.shape()[axis], "its frames, of {}, are longer than axis {} of {}", frame_length, axis,
        x.shape());
  Value frames = frames_of(widen(x), axis, frame_length, frame_step);
  if (options.window) {
    const Value window = meet(options.window, x.dtype(), "stft");
    check.has_type(window.type(), {{frame_length}, x.dtype()}, "the window");
    frames = frames * along_axis(widen(window), axis + 1, frames.rank());
  }
  return cast(rfft(frames, {.axis = axis + 1, .norm = options.norm}), x.dtype());
}

}  // namespace cotan
