// Pictures, and a model's preprocessing of them.
#include <cotan/pictures.h>
#include <nanobind/stl/array.h>

#include "conversions.h"

namespace bindings {
namespace {

void bind_settings(nb::module_& module) {
  using PictureFilter = PictureSettings::Filter;
  using Channels = std::array<double, 3>;
  COTAN_ENUM(module, PictureFilter, "How a picture is resized, as in Pillow.", Nearest, Bilinear, Bicubic, Lanczos);
  const PictureSettings usual;
  nb::class_<PictureSettings>(module, "PictureSettings",
                              "What a model does to a picture: resize, cut out the middle, and normalise.")
      .def(
          "__init__",
          [](PictureSettings* self, int64_t height, int64_t width, std::optional<int64_t> shortest_edge,
             std::optional<std::array<int64_t, 2>> stretched, Like<PictureFilter> filter, double scale,
             const Channels& mean, const Channels& deviation) {
            new (self) PictureSettings{height, width, shortest_edge, stretched, *filter, scale, mean, deviation};
          },
          "height"_a = usual.height, "width"_a = usual.width, nb::kw_only(), "shortest_edge"_a = nb::none(),
          "stretched"_a = nb::none(), "filter"_a = usual.filter, "scale"_a = usual.scale, "mean"_a = usual.mean,
          "deviation"_a = usual.deviation,
          "A picture is stretched to `height` and `width`, or they are cut out of it once it has been resized to\n"
          "`shortest_edge` or to `stretched`. A channel then becomes `(level * scale - mean) / deviation`.")
      .def_static(
          "parse", [](const std::string& json) { return PictureSettings::parse(json); }, "json"_a,
          "Reads the text of a preprocessor_config.json, as Transformers does. A setting that cotan lacks raises.")
      .def("json", &PictureSettings::json, "What `parse` reads, and Transformers too.")
      .def_ro("height", &PictureSettings::height)
      .def_ro("width", &PictureSettings::width)
      .def_ro("shortest_edge", &PictureSettings::shortest_edge)
      .def_ro("stretched", &PictureSettings::stretched)
      .def_ro("filter", &PictureSettings::filter)
      .def_ro("scale", &PictureSettings::scale)
      .def_ro("mean", &PictureSettings::mean)
      .def_ro("deviation", &PictureSettings::deviation)
      .def("__eq__", [](const PictureSettings& self, nb::handle other) {
        return nb::isinstance<PictureSettings>(other) && self == nb::cast<const PictureSettings&>(other);
      });
}

}  // namespace

void bind_pictures(nb::module_& module) {
  bind_settings(module);
  module.def(
      "load_picture", [](Like<Path> path) { return without_gil(load_picture, *path); }, "path"_a,
      "A JPEG or PNG file as u8 [height, width, 3], in RGB, turned as its EXIF data says, and lying on white.");
  module.def(
      "prepare_picture",
      [](Like<Tensor> picture, const PictureSettings& settings, std::optional<uint64_t> seed) {
        return without_gil(prepare_picture, *picture, settings, seed);
      },
      "picture"_a, "settings"_a, "seed"_a = nb::none(),
      "A model's input, f32 [3, height, width]. With a seed it takes a random crop instead, and may flip that.");
}

}  // namespace bindings
