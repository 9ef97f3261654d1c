// Resizing a part of a picture, with the antialiasing of Pillow and torchvision.
#pragma once

#include "cotan/pictures.h"

namespace cotan::data {

/// The pixels of a result along one axis, in units of the picture's: pixel i covers `start + i * step` and the next
/// `step`. A negative step mirrors.
struct Sampling {
  double start, step;
  int64_t count;
};

/// From u8 [any, any, 3] to u8 [rows.count, columns.count, 3].
Tensor resample(const Tensor& picture, const Sampling& rows, const Sampling& columns, PictureSettings::Filter filter);

}  // namespace cotan::data
