// Walks an IndexMap without dividing at each step.
#include "backends/cpu/kernels/index_map.h"

#include <algorithm>

namespace cotan::cpu {

void IndexMap::fill(int64_t first, int64_t count, int64_t* offsets) const {
  if (count == 0) return;
  const int inner = std::max(rank_ - 1, 0);
  std::array<int64_t, std::tuple_size_v<decltype(axes_)>> position;
  int64_t offset = (*this)[first];
  for (int axis = inner; axis > 0; --axis) {
    position[axis] = first % axes_[axis].size;
    first /= axes_[axis].size;
  }
  position[0] = first;
  const int64_t stride = axes_[inner].stride;
  while (count > 0) {
    const int64_t run = inner == 0 ? count : std::min(count, axes_[inner].size - position[inner]);
    for (int64_t step = 0; step < run; ++step, offset += stride) *offsets++ = offset;
    count -= run;
    position[inner] += run;
    for (int axis = inner; axis > 0 && position[axis] == axes_[axis].size; --axis) {
      position[axis] = 0;
      ++position[axis - 1];
      offset += axes_[axis - 1].stride - axes_[axis].size * axes_[axis].stride;
    }
  }
}

}  // namespace cotan::cpu
