// Where in memory each index along one side of a matrix lies, when that side is several strided axes flattened.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

namespace cotan::cpu {

class IndexMap {
 public:
  struct Axis {
    int64_t size, stride;
  };

  /// Outermost first. With no axes there is one index, at offset 0.
  IndexMap(std::initializer_list<Axis> axes = {}) {
    for (const Axis& axis : axes) append(axis);
  }

  /// Adds an innermost axis, merged with the one before it where possible.
  void append(Axis axis) {
    size_ *= axis.size;
    if (axis.size == 1) return;
    if (rank_ > 0 && axes_[rank_ - 1].stride == axis.size * axis.stride) axis.size *= axes_[--rank_].size;
    axes_.at(rank_++) = axis;
  }

  int64_t size() const { return size_; }
  /// Whether index i is at i * inner_stride().
  bool is_uniform() const { return rank_ <= 1; }
  int64_t outer_stride() const { return axes_[0].stride; }
  int64_t inner_stride() const { return rank_ == 0 ? 0 : axes_[rank_ - 1].stride; }

  int64_t operator[](int64_t index) const {
    int64_t offset = 0;
    for (int axis = rank_ - 1; axis > 0; --axis) {
      offset += index % axes_[axis].size * axes_[axis].stride;
      index /= axes_[axis].size;
    }
    return offset + index * axes_[0].stride;
  }

  /// Writes the offsets of `count` consecutive indices.
  void fill(int64_t first, int64_t count, int64_t* offsets) const;

 private:
  std::array<Axis, 8> axes_{};
  int rank_ = 0;
  int64_t size_ = 1;
};

}  // namespace cotan::cpu
