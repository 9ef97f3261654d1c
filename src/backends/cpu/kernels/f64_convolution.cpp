// Each tap of a convolution is a matrix product over a run of pixels, read where they lie, so nothing is gathered and
// padding is never met. The groups are that product's batch.
//
//     pass              A                    B                      C, which is added to
//     forward           x [pixels, inputs]   w [inputs, outputs]    y [pixels, outputs]
//     input gradient    dy [pixels, outputs] w [outputs, inputs]    dx [pixels, inputs]
//     weight gradient   x [inputs, pixels]   dy [pixels, outputs]   dw [inputs, outputs]
//
// Scratch memory starts with the weights, or with sums of their gradient, as those matrices: by tap, and then by group.
#include "backends/cpu/kernels/f64_convolution.h"

namespace cotan::cpu {
namespace {

constexpr double kCyclesPerRun = 100;                         // to find it, and to start its product
constexpr double kCyclesToClear = 0.5, kCyclesToReorder = 3;  // for each element

void clear(double* data, int64_t count, int threads) {
  parallel_ranges(threads, count, kCyclesToClear,
                  [&](int64_t begin, int64_t end, int) { std::fill(data + begin, data + end, 0.0); });
}

}  // namespace

F64Convolution::F64Convolution(const ConvolutionShape& shape, Pass pass, bool channels_last, int threads)
    : shape_(shape),
      pass_(pass),
      kernels_(&f64_microkernels(active_isa())),
      runs_(shape.window, pass == Pass::InputGradient ? WindowRuns::Side::Input : WindowRuns::Side::Output,
            (shape.in_channels + shape.out_channels) * int64_t{sizeof(double)}),
      x_pixel_(channels_last ? shape.in_channels : 1),
      y_pixel_(channels_last ? shape.out_channels : 1),
      product_(longest_product(channels_last)),
      blocking_(product_),
      piece_cycles_((blocking_.cycles() + kCyclesPerRun) * kernel_taps(shape.window)),
      workers_(useful_threads(threads, piece_cycles_ * shape.batch * runs_.pieces())) {
  if (pass != Pass::WeightGradient) return;
  // Sums of their own spare the threads reading the images once for each part of the taps, but only small ones pay.
  if (weight_doubles() * int64_t{sizeof(double)} > cache_sizes().l2_bytes)
    tap_parts_ = std::min<int64_t>(workers_, kernel_taps(shape.window));
  pixel_parts_ = std::min(workers_ / tap_parts_, shape.batch * runs_.pieces());
}

StridedProduct F64Convolution::longest_product(bool channels_last) const {
  const int64_t groups = shape_.groups, pixels = runs_.longest_run();
  const int64_t inputs = shape_.in_channels / groups, outputs = shape_.out_channels / groups;
  const int64_t x_channel = channels_last ? 1 : input_pixels(shape_.window);
  const int64_t y_channel = channels_last ? 1 : output_pixels(shape_.window);
  const MatrixPlaces x{.matrix = inputs * x_channel, .row = runs_.x_step() * x_pixel_, .column = x_channel};
  const MatrixPlaces y{.matrix = outputs * y_channel, .row = runs_.y_step() * y_pixel_, .column = y_channel};
  const MatrixPlaces w{.matrix = inputs * outputs, .row = pass_ == Pass::InputGradient ? inputs : outputs, .column = 1};
  if (pass_ == Pass::Forward) return {groups, pixels, outputs, inputs, x, w, y};
  if (pass_ == Pass::InputGradient) return {groups, pixels, inputs, outputs, y, w, x};
  return {groups, inputs, outputs, pixels, x.transposed(), y, w};
}

StridedProduct F64Convolution::product_at(int64_t image, const WindowRun& run) const {
  const int64_t x = image * input_pixels(shape_.window) * shape_.in_channels + run.x * x_pixel_;
  const int64_t y = image * output_pixels(shape_.window) * shape_.out_channels + run.y * y_pixel_;
  const int64_t w = run.tap * tap_weights();
  StridedProduct p = product_;
  switch (pass_) {
    case Pass::Forward: p.rows = run.count, p.a.first = x, p.b.first = w, p.c.first = y; break;
    case Pass::InputGradient: p.rows = run.count, p.a.first = y, p.b.first = w, p.c.first = x; break;
    case Pass::WeightGradient: p.depth = run.count, p.a.first = x, p.b.first = y, p.c.first = w; break;
  }
  return p;
}

int64_t F64Convolution::weight_doubles() const {
  return round_up(kernel_taps(shape_.window) * tap_weights(), kCacheLineBytes / sizeof(double));
}

size_t F64Convolution::scratch_bytes() const {
  return (pixel_parts_ * weight_doubles() + workers_ * blocking_.scratch_doubles()) * sizeof(double);
}

/// Calls `visit(given, by_tap)` with the two places of each weight.
template <class Visit>
void F64Convolution::for_each_weight(const Visit& visit) const {
  const int64_t inputs = shape_.in_channels / shape_.groups, outputs = shape_.out_channels / shape_.groups;
  const int64_t taps = kernel_taps(shape_.window), tap_stride = tap_weights();
  const MatrixPlaces w = pass_ == Pass::WeightGradient ? product_.c
                         : pass_ == Pass::Forward      ? product_.b
                                                       : product_.b.transposed();
  const double cycles = kCyclesToReorder * inputs * taps * pixel_parts_;
  parallel_ranges(workers_, shape_.out_channels, cycles, [&](int64_t begin, int64_t end, int) {
    for (int64_t channel = begin; channel < end; ++channel) {
      const int64_t first = w.at(channel / outputs, 0, channel % outputs);
      for (int64_t input = 0; input < inputs; ++input)
        for (int64_t tap = 0; tap < taps; ++tap)
          visit((channel * inputs + input) * taps + tap, first + tap * tap_stride + input * w.row);
    }
  });
}

/// Pieces are numbered through all images.
void F64Convolution::multiply_pieces(Interval pieces, Interval taps, const F64Operands& operands,
                                     double* scratch) const {
  // As in a stencil or a filter of one channel, whose taps each add a multiple of one line to another.
  const bool scales_lines = product_.columns == 1 && product_.depth == 1 && product_.a.row == 1 && product_.c.row == 1;
  for (int64_t piece = pieces.begin; piece < pieces.end; ++piece) {
    const int64_t image = piece / runs_.pieces();
    runs_.for_each(piece % runs_.pieces(), [&](const WindowRun& run) {
      if (run.tap < taps.begin || run.tap >= taps.end) return;
      const StridedProduct p = product_at(image, run);
      if (!scales_lines) return blocking_.run(p, operands, scratch);
      for (int64_t group = 0; group < p.matrices; ++group)
        kernels_->add_scaled(operands.b[p.b.at(group, 0, 0)], operands.a + p.a.at(group, 0, 0), p.rows,
                             operands.c + p.c.at(group, 0, 0));
    });
  }
}

void F64Convolution::run_on_images(const double* source, const double* weights, double* result, double* scratch) const {
  double *const by_tap = scratch, *const copies = scratch + weight_doubles();
  for_each_weight([&](int64_t given, int64_t reordered) { by_tap[reordered] = weights[given]; });
  const int64_t image = pass_ == Pass::Forward ? output_pixels(shape_.window) * shape_.out_channels
                                               : input_pixels(shape_.window) * shape_.in_channels;
  clear(result, shape_.batch * image, workers_);
  parallel_ranges(workers_, shape_.batch * runs_.pieces(), piece_cycles_, [&](int64_t begin, int64_t end, int worker) {
    multiply_pieces({begin, end}, {0, kernel_taps(shape_.window)},
                    {.a = source, .b = by_tap, .c = result, .adds = true},
                    copies + worker * blocking_.scratch_doubles());
  });
}

void F64Convolution::run_on_weights(const double* x, const double* dy, double* dw, double* scratch) const {
  const int64_t size = weight_doubles();
  double *const sums = scratch, *const copies = scratch + pixel_parts_ * size;
  clear(sums, pixel_parts_ * size, workers_);
  parallel_for(workers_, pixel_parts_ * tap_parts_, [&](int64_t task, int worker) {
    const int64_t part = task / tap_parts_;
    multiply_pieces(part_of({0, shape_.batch * runs_.pieces()}, pixel_parts_, part),
                    part_of({0, kernel_taps(shape_.window)}, tap_parts_, task % tap_parts_),
                    {.a = x, .b = dy, .c = sums + part * size, .adds = true},
                    copies + worker * blocking_.scratch_doubles());
  });
  for_each_weight([&](int64_t given, int64_t reordered) {
    double total = 0;
    for (int64_t part = 0; part < pixel_parts_; ++part) total += sums[part * size + reordered];
    dw[given] = total;
  });
}

void F64Convolution::run(const double* first, const double* second, double* result, void* scratch) const {
  if (pass_ == Pass::WeightGradient) return run_on_weights(first, second, result, static_cast<double*>(scratch));
  run_on_images(first, second, result, static_cast<double*>(scratch));
}

}  // namespace cotan::cpu
