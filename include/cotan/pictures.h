// JPEG and PNG files, as a model's input.
#pragma once

#include <array>
#include <filesystem>
#include <optional>

#include "cotan/tensor.h"

namespace COTAN_PUBLIC cotan {

/// u8 [height, width, 3], in RGB, turned as its EXIF data says. What is transparent lies on white.
Tensor load_picture(const std::filesystem::path& path);

/// What a model does to a picture before it looks at it: resize, cut out the middle, and normalise.
struct PictureSettings {
  /// Reads the text of a preprocessor_config.json, as Transformers does. A setting that cotan lacks throws.
  static PictureSettings parse(std::string_view json);
  /// What `parse` reads, and Transformers too.
  std::string json() const;

  enum class Filter { Nearest, Bilinear, Bicubic, Lanczos };

  int64_t height = 224, width = 224;     ///< Of the result. Unless one of the next two is set, it is stretched to this.
  std::optional<int64_t> shortest_edge;  ///< Resizes to this, keeping the shape, and then cuts.
  std::optional<std::array<int64_t, 2>> stretched;  ///< Stretches to this height and width, and then cuts.
  Filter filter = Filter::Bilinear;
  double scale = 1.0 / 255;  ///< A channel becomes (level * scale - mean) / deviation.
  std::array<double, 3> mean{0, 0, 0}, deviation{1, 1, 1};

  bool operator==(const PictureSettings&) const = default;
};

/// f32 [3, height, width], from u8 [any, any, 3]. With a seed it takes a random crop instead, and may flip that.
Tensor prepare_picture(const Tensor& picture, const PictureSettings& settings, std::optional<uint64_t> seed = {});

}  // namespace cotan
