// JPEG and PNG files, as a model's input.
#pragma once

#include <array>
#include <filesystem>
#include <optional>

#include "cotan/tensor.h"

namespace COTAN_PUBLIC cotan {

/// u8 [height, width, 3], in RGB, turned as its EXIF data says.
Tensor load_picture(const std::filesystem::path& path);

/// What a model does to a picture before it looks at it: resize, cut out the middle, and normalise.
struct PictureSettings {
  /// Reads the text of a preprocessor_config.json, as Transformers does. A setting that cotan lacks throws.
  static PictureSettings parse(std::string_view json);
  /// What `parse` reads.
  std::string json() const;

  enum class Filter { Nearest, Bilinear, Bicubic, Lanczos };

  int64_t height = 224, width = 224;     ///< Of the result.
  std::optional<int64_t> shortest_edge;  ///< Resizes to this first, and then cuts. Otherwise it stretches.
  Filter filter = Filter::Bilinear;
  double scale = 1.0 / 255;
  std::array<double, 3> mean{0, 0, 0}, deviation{1, 1, 1};
};

/// f32 [3, height, width]. With a seed it takes a random crop instead, and may flip that.
Tensor prepare_picture(const Tensor& picture, const PictureSettings& settings, std::optional<uint64_t> seed = {});

}  // namespace cotan
