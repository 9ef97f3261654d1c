// Convolution and its adjoints: by cuDNN, or else by direct kernels that take any geometry.
#include "backends/cuda/calls/calls.h"
#include "backends/cuda/cudnn.h"
#include "backends/cuda/epilogue.h"

namespace cotan::cuda {
namespace {

// A group has `kFanIn` channels of x and `kFanOut` of y.
constexpr std::string_view kForward = R"(
KERNEL(256)(const T* x, const T* w, T* y, i64 samples) {
  const i64 at = thread_in_grid(), channel = at % kOutputChannels, place = at / kOutputChannels;
  if (place >= samples * kOutputArea) return;
  x += place / kOutputArea * kInputArea * kInputChannels + channel / kFanOut * kFanIn;
  Held<T> sum = 0;
  for_each_input(place % kOutputArea, [&](i64 tap, i64 input) {
    for (i64 i = 0; i < kFanIn; ++i)
      sum = fma(held(x[input * kInputChannels + i]), held(w[(channel * kTaps + tap) * kFanIn + i]), sum);
  });
  put(y[at], sum);
}
)";

constexpr std::string_view kBackwardInput = R"(
KERNEL(256)(T* x, const T* w, const T* y, i64 samples) {
  const i64 at = thread_in_grid(), channel = at % kInputChannels, place = at / kInputChannels;
  if (place >= samples * kInputArea) return;
  y += place / kInputArea * kOutputArea * kOutputChannels + channel / kFanIn * kFanOut;
  w += channel / kFanIn * kFanOut * kTaps * kFanIn + channel % kFanIn;
  Held<T> sum = 0;
  for_each_output(place % kInputArea, [&](i64 tap, i64 output) {
    for (i64 i = 0; i < kFanOut; ++i)
      sum = fma(held(y[output * kOutputChannels + i]), held(w[(i * kTaps + tap) * kFanIn]), sum);
  });
  put(x[at], sum);
}
)";

// A block for each weight.
constexpr std::string_view kBackwardWeight = R"(
KERNEL(256)(const T* x, T* w, const T* y, i64 samples) {
  const i64 at = blockIdx.x, channel = at / kFanIn / kTaps, own_tap = at / kFanIn % kTaps;
  x += channel / kFanOut * kFanIn + at % kFanIn;
  Held<T> sum = 0;
  for (i64 place = threadIdx.x; place < samples * kOutputArea; place += blockDim.x) {
    i64 own_input = -1;
    for_each_input(place % kOutputArea, [&](i64 tap, i64 input) { if (tap == own_tap) own_input = input; });
    if (own_input < 0) continue;
    const T value = x[(place / kOutputArea * kInputArea + own_input) * kInputChannels];
    sum = fma(held(value), held(y[place * kOutputChannels + channel]), sum);
  }
  combine_members<256>(sum, [](auto a, auto b) { return a + b; });
  if (threadIdx.x == 0) put(w[at], sum);
}
)";

void convolve_directly(Site& site, const ConvolutionAttributes& convolution) {
  const auto& [kind, window] = convolution;
  const auto [x, w, y] = sides_of(site, kind, site.result());
  Definitions definitions = define_window(window, x.shape, y.shape);
  definitions.type("T", site.dtype(0)).number("kInputChannels", x.shape[-1]).number("kOutputChannels", y.shape[-1]);
  definitions.number("kFanIn", w.shape[-1]).number("kFanOut", w.shape[0] / window.groups);
  const int64_t count = site.node().results[0].shape.element_count();
  const Arguments arguments{x.memory, w.memory, y.memory, x.shape[0]};
  if (kind == OpKind::ConvBackwardWeight)
    return site.launch(definitions.before(kBackwardWeight), {count, kBlockThreads}, arguments);
  site.launch(definitions.before(kind == OpKind::Conv ? kForward : kBackwardInput), launch_for(count), arguments);
}

/// cuDNN names the channels second wherever they lie, and needs two spatial axes or more.
View as_cudnn_image(const Shape& shape) {
  Ints sizes = shape.to_vector();
  if (shape.rank() == 3) sizes.insert(sizes.begin() + 1, 1);
  View view = packed_view(sizes);
  std::rotate(view.strides.begin() + 1, view.strides.begin() + std::ssize(sizes) - 1,
              view.strides.begin() + std::ssize(sizes));
  std::rotate(sizes.begin() + 1, sizes.end() - 1, sizes.end());
  view.shape = sizes;
  return view;
}

WindowAttributes as_cudnn_window(WindowAttributes window) {
  if (window.spatial_rank() > 1) return window;
  for (Ints* list : {&window.window, &window.stride, &window.dilation}) list->insert(list->begin(), 1);
  for (Ints* list : {&window.before, &window.after}) list->insert(list->begin(), 0);
  return window;
}

bool convolve_by_cudnn(Site& site, const ConvolutionAttributes& convolution, const Epilogue& epilogue) {
  using enum CudnnGraph::Pointwise;
  const auto& [kind, window] = convolution;
  const DType dtype = site.dtype(0);
  const bool is_fused = epilogue.bias || epilogue.residual || epilogue.has_relu;
  if (!CudnnGraph::is_usable(site) || std::min(std::ranges::min(window.before), std::ranges::min(window.after)) < 0)
    return false;
  // The fused kernels that it has ready are for a plain forward convolution with a bias.
  if (is_fused && (kind != OpKind::Conv || !epilogue.bias || window.groups > 1 || dtype == DType::F64)) return false;

  CudnnGraph graph(site);
  const auto [x, w, y] = sides_of(site, kind, epilogue.result);
  const auto image = [&](const Side& side) { return graph.in_memory(side.memory, dtype, as_cudnn_image(side.shape)); };
  const CudnnGraph::Tensor input = image(x), weights = image(w), output = image(y);
  CudnnGraph::Tensor sum = is_fused ? graph.temporary(output.view) : output;
  graph.convolve(kind, as_cudnn_window(window), input, weights, sum);
  if (epilogue.residual) sum = graph.pointwise(Add, {sum, image({*epilogue.residual, y.shape})});
  if (epilogue.bias) {
    const CudnnGraph::Tensor bias =
        image({*epilogue.bias, Shape(Ints(y.shape.rank(), 1)).with(y.shape.rank() - 1, y.shape[-1])});
    sum = graph.pointwise(Add, {sum, bias}, epilogue.has_relu ? std::nullopt : std::optional(output));
  }
  if (epilogue.has_relu) graph.pointwise(Relu, {sum}, output);
  return graph.lower(2.0 * y.shape.element_count() * w.shape.with(0, 1).element_count(), false);
}

}  // namespace

Sides sides_of(const Site& site, OpKind kind, const Argument& result_memory) {
  const Side first{site.operand(0), site.view(0).shape}, second{site.operand(1), site.view(1).shape};
  const Side result{result_memory, site.node().results[0].shape};
  if (kind == OpKind::Conv) return {first, second, result};
  return kind == OpKind::ConvBackwardInput ? Sides{result, second, first} : Sides{first, result, second};
}

void lower_convolution(Site& site) {
  const auto& convolution = attributes<ConvolutionAttributes>(site.node());
  site.call_name = to_string(convolution.kind);
  if (convolve_by_terms(site) || convolve_if_small(site)) return;
  lower_with_epilogue(
      site, [&](const Epilogue& epilogue) { return convolve_by_cudnn(site, convolution, epilogue); },
      [&] { convolve_directly(site, convolution); });
}

}  // namespace cotan::cuda
