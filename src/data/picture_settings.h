// The rules that a model's settings for pictures keep, whether they were read or written by hand.
#pragma once

#include "cotan/pictures.h"

namespace cotan::data {

void check_settings(const PictureSettings& settings, ErrorKind kind);

}  // namespace cotan::data
