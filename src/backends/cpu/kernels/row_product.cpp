// Multiplies a panel of each stream side by side. Their sums are enough to keep the multiply-adds going.
#include "backends/cpu/kernels/row_product.h"

#include <algorithm>

#include "backends/cpu/kernels/dispatch.h"
#include "backends/cpu/kernels/microkernel.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/row_product.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/halves-inl.h"
#include "backends/cpu/kernels/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

using namespace tiles;

template <DType Type>
using Element = std::conditional_t<Type == DType::F32, float, uint16_t>;

template <DType Type>
HWY_INLINE Floats load_weights(const Element<Type>* from) {
  if constexpr (Type == DType::F32) {
    return load(from);
  } else {
    return load_halves<Type>(from);
  }
}

void finish_panel(const RowProduct::Operands& operands, int64_t panel, const float* sums) {
  const Epilogue& epilogue = operands.epilogue;
  const int64_t first = panel * kPanelColumns;
  for_each_vector(std::min(kPanelColumns, operands.columns - first), [&](int64_t at, auto lanes) COTAN_INLINE {
    Floats sum = load(sums + at);
    if (epilogue.bias) sum += load(epilogue.bias + first + at, lanes);
    if (epilogue.residual) sum += load(epilogue.residual + first + at, lanes);
    store(at_most(at_least(sum, splat(epilogue.low)), splat(epilogue.high)), operands.c + first + at, lanes);
  });
}

template <DType Type>
void multiply_row(const RowProduct::Operands& operands, std::span<const int64_t> panels) {
  constexpr int64_t kLineElements = kCacheLineBytes / sizeof(Element<Type>);
  constexpr int64_t kSteps = ceil_div(kLineElements, kPanelColumns);  // of depth, which together read whole lines
  const float* const a = operands.a;
  const int64_t depth = operands.depth;
  const Element<Type>* b[kStreams];  // a stream without a panel repeats the last
  COTAN_UNROLL
  for (size_t stream = 0; stream < kStreams; ++stream) {
    const int64_t panel = panels[std::min(stream, panels.size() - 1)];
    b[stream] = static_cast<const Element<Type>*>(operands.packed) + panel * depth * kPanelColumns;
  }
  Tile<kStreams, kPanelVectors> tile;
  tile.for_each([](Floats& sum, int, int) COTAN_INLINE { sum = zeros(); });
  const auto add_step = [&](int64_t k) COTAN_INLINE {
    const Floats value = splat(a[k]);
    tile.for_each([&](Floats& sum, int stream, int column) COTAN_INLINE {
      accumulate(sum, value, load_weights<Type>(b[stream] + k * kPanelColumns + column));
    });
  };

  int64_t k = 0;
  for (; k + kSteps <= depth; k += kSteps) {
    COTAN_UNROLL
    for (const Element<Type>* panel : b) {
      COTAN_UNROLL
      for (int64_t at = 0; at < kPanelColumns; at += kLineElements)
        prefetch_along<8 * sizeof(*panel)>(panel + k * kPanelColumns + at);
    }
    COTAN_UNROLL
    for (int64_t step = 0; step < kSteps; ++step) add_step(k + step);
  }
  for (; k < depth; ++k) add_step(k);

  float sums[kStreams][kPanelColumns];
  tile.for_each([&](Floats& sum, int stream, int column) COTAN_INLINE { store(sum, sums[stream] + column); });
  for (size_t stream = 0; stream < panels.size(); ++stream) finish_panel(operands, panels[stream], sums[stream]);
}

RowProduct::Kernel row_kernel(DType b_type) {
  switch (b_type) {
    case DType::F16: return multiply_row<DType::F16>;
    case DType::BF16: return multiply_row<DType::BF16>;
    default: return multiply_row<DType::F32>;
  }
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

bool RowProduct::suits(int64_t depth, int64_t columns, int threads) {
  return depth > 0 && ceil_div(columns, microkernels(active_isa()).panel_columns) >= kStreams * threads;
}

RowProduct::RowProduct(int64_t depth, int64_t columns, DType b_type, int threads)
    : depth_(depth),
      columns_(columns),
      panel_columns_(microkernels(active_isa()).panel_columns),
      kernel_(COTAN_DISPATCH(active_isa(), row_kernel)(b_type)),
      streams_(ceil_div(columns, panel_columns_), 1, depth * panel_columns_ * size_of(b_type), threads) {}

void RowProduct::run(const float* a, const void* packed, float* c, const Epilogue& epilogue) const {
  const Operands operands{a, packed, c, epilogue, depth_, columns_};
  const auto on_finished = [&](int64_t first_panel, int64_t end_panel, int worker) {
    const int64_t first = first_panel * panel_columns_;
    epilogue.on_block({0, 1, first, std::min(columns_, end_panel * panel_columns_) - first}, worker);
  };
  streams_.run([&](std::span<const int64_t> panels) { kernel_(operands, panels); },
               epilogue.on_block ? on_finished : Streams::OnFinished());
}

}  // namespace cotan::cpu
#endif
