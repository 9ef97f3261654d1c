// Reads and writes preprocessor_config.json.
#include "data/picture_settings.h"

#include <cfloat>
#include <cmath>
#include <locale>
#include <sstream>
#include <utility>

#include "text/checks.h"
#include "text/json.h"

namespace cotan {
namespace {

using text::check_file;
using text::check_supported;
using text::Json;
using Filter = PictureSettings::Filter;
using Channels = std::array<double, 3>;
using Sides = std::array<int64_t, 2>;

constexpr int64_t kLongestSide = 8192;

/// By Pillow's numbers, which "resample" holds.
constexpr Filter kFilters[] = {Filter::Nearest, Filter::Lanczos, Filter::Bilinear, Filter::Bicubic};

struct Statistics {
  Channels mean, deviation;
};
constexpr Statistics kHalves{{0.5, 0.5, 0.5}, {0.5, 0.5, 0.5}};
constexpr Statistics kImageNet{{0.485, 0.456, 0.406}, {0.229, 0.224, 0.225}};
constexpr Statistics kClip{{0.48145466, 0.4578275, 0.40821073}, {0.26862954, 0.26130258, 0.27577711}};

/// One of Transformers' image processors, with what it takes for the settings that a file leaves out.
struct Processor {
  std::string_view name;
  int64_t size = 224;
  bool keeps_shape = false;  ///< Whether a size that is one number is the shortest edge, and not a square.
  bool crops = false;
  bool has_crop_share = false;  ///< Whether it resizes as ConvNeXt does.
  Filter filter = Filter::Bilinear;
  const Statistics* statistics = &kHalves;
};
constexpr Processor kProcessors[] = {
    {.name = "Beit", .filter = Filter::Bicubic},
    {.name = "Bit", .keeps_shape = true, .crops = true, .filter = Filter::Bicubic, .statistics = &kClip},
    {.name = "CLIP", .keeps_shape = true, .crops = true, .filter = Filter::Bicubic, .statistics = &kClip},
    {.name = "ConvNext", .size = 384, .keeps_shape = true, .has_crop_share = true, .filter = Filter::Bicubic},
    {.name = "DeiT", .size = 256, .crops = true, .filter = Filter::Bicubic},
    {.name = "DINOv3ViT", .statistics = &kImageNet},
    {.name = "MobileNetV1", .size = 256, .keeps_shape = true, .crops = true},
    {.name = "MobileNetV2", .size = 256, .keeps_shape = true, .crops = true},
    {.name = "Siglip", .filter = Filter::Bicubic},
    {.name = "ViT"},
};
/// For a file that names none, as ViT's first ones do. It must state whatever the processors disagree on.
constexpr Processor kUnnamed{.statistics = nullptr};

// clang-format off
constexpr std::string_view kReadKeys[] = {
    "crop_pct", "crop_size", "default_to_square", "do_center_crop", "do_normalize", "do_rescale", "do_resize",
    "feature_extractor_type", "image_mean", "image_processor_type", "image_std", "resample", "rescale_factor", "size"};
/// These say how to hand over the result, or are for a segmentation's labels. All pictures are RGB here.
constexpr std::string_view kHarmlessKeys[] = {
    "data_format", "device", "disable_grouping", "do_convert_rgb", "do_reduce_labels", "input_data_format",
    "processor_class", "reduce_labels", "return_tensors", "transformers_version"};
// clang-format on

void require_known_keys(const Json& file) {
  for (const Json& setting : file.members()) {
    const std::string_view key = setting.key();
    const bool is_off = setting.is_null() || (setting.kind() == Json::Kind::Boolean && !setting.boolean());
    check_supported(std::ranges::count(kReadKeys, key) + std::ranges::count(kHarmlessKeys, key) > 0 ||
                        key.starts_with('_') || setting.is_null() || (is_off && key.starts_with("do_")),
                    "cotan does not know the setting \"{}\" for pictures", key);
  }
}

const Processor& processor_of(const Json& file) {
  const std::string_view type = file["image_processor_type"].string_or(file["feature_extractor_type"].string_or(""));
  if (type.empty()) return kUnnamed;
  std::string known;
  for (const Processor& processor : kProcessors) {
    for (const char* ending : {"ImageProcessor", "ImageProcessorFast", "ImageProcessorPil", "FeatureExtractor"})
      if (type == std::string(processor.name) + ending) return processor;
    known += fmt::format("{}{}", known.empty() ? "" : ", ", processor.name);
  }
  fail(ErrorKind::Unsupported, "cotan does not have the image processor \"{}\"; it has those of {}", type, known);
}

/// To the nearest double, so that what `json` writes reads back the same.
double real_of(const Json& number) {
  double value = number.real();
  std::istringstream literal{std::string(number.literal())};
  literal.imbue(std::locale::classic());
  literal >> value;
  return value;
}

/// A switch that is written as null is off.
bool is_on(const Json& file, std::string_view key, bool fallback) {
  return file.find(key) ? file[key].boolean_or(false) : fallback;
}

/// One number stands for all three.
Channels channels_of(const Json& value) {
  if (value.kind() != Json::Kind::Array) return {real_of(value), real_of(value), real_of(value)};
  check_supported(value.items().size() == 3, "\"{}\" has {} channels, and cotan reads pictures as RGB", value.key(),
                  value.items().size());
  Channels channels{};
  auto* next = channels.data();
  for (const Json& item : value.items()) *next++ = real_of(item);
  return channels;
}

/// From one number, two, or a height and a width.
Sides sides_of(const Json& size) {
  if (size.kind() == Json::Kind::Array) return {size.pair().first.integer(), size.pair().second.integer()};
  if (size.kind() != Json::Kind::Object) return {size.integer(), size.integer()};
  for (const Json& side : size.members()) {
    check_supported(side.is_null() || side.key() == "height" || side.key() == "width",
                    "cotan does not support \"{}\" in \"{}\"", side.key(), size.key());
  }
  return {size.at("height").integer(), size.at("width").integer()};
}

/// Sets one of `shortest_edge` and `stretched`.
void read_size(const Json& file, const Processor& processor, PictureSettings& settings) {
  check_supported(is_on(file, "do_resize", true), "\"do_resize\" is off, but pictures in a batch must have one size");
  const Json& size = processor.name.empty() ? file.at("size") : file["size"];
  if (size.is_null() || size.kind() == Json::Kind::Number) {
    const int64_t side = size.is_null() ? processor.size : size.integer();
    if (file["default_to_square"].boolean_or(!processor.keeps_shape)) {
      settings.stretched = {side, side};
    } else {
      settings.shortest_edge = side;
    }
  } else if (size.kind() == Json::Kind::Object && !size["shortest_edge"].is_null()) {
    for (const Json& side : size.members())
      check_supported(side.is_null() || side.key() == "shortest_edge", "cotan does not support \"{}\" in \"size\"",
                      side.key());
    settings.shortest_edge = size["shortest_edge"].integer();
  } else {
    settings.stretched = sides_of(size);
  }
}

/// ConvNeXt's shortest edge is that of the result: a share of a larger square, or for large sizes the whole picture.
void read_crop_share(const Json& file, PictureSettings& settings) {
  constexpr int64_t kLeastUncropped = 384;
  check_file(settings.shortest_edge.has_value(), "\"size\" must have a \"shortest_edge\" for ConvNeXt");
  check_supported(!is_on(file, "do_center_crop", false), "cotan does not support \"do_center_crop\" for ConvNeXt");
  const double share = file["crop_pct"].is_null() ? 0.875 : real_of(file["crop_pct"]);
  const int64_t side = settings.height = settings.width = *std::exchange(settings.shortest_edge, {});
  if (side < 1 || side >= kLeastUncropped) return;
  check_file(share <= 1 && share * kLongestSide >= side, "\"crop_pct\" is {}, which is no share of a picture", share);
  settings.shortest_edge = static_cast<int64_t>(side / share);
}

void read_crop(const Json& file, const Processor& processor, PictureSettings& settings) {
  const bool crops = is_on(file, "do_center_crop", processor.crops);
  if (processor.name.empty()) {
    const bool is_clear =
        file.find("do_center_crop") ? !crops || file["size"].kind() != Json::Kind::Number : file["crop_size"].is_null();
    check_file(is_clear && file["crop_pct"].is_null(),
               "\"image_processor_type\" is missing, and the crop depends on it");
  }
  check_supported(crops || settings.stretched,
                  "\"do_center_crop\" is off and \"size\" keeps the shape, but pictures in a batch must have one size");
  Sides result = settings.stretched.value_or(Sides());
  if (crops) result = processor.crops && file["crop_size"].is_null() ? Sides{224, 224} : sides_of(file.at("crop_size"));
  settings.height = result[0], settings.width = result[1];
  if (settings.stretched == result) settings.stretched.reset();
}

void read_levels(const Json& file, const Processor& processor, PictureSettings& settings) {
  if (!file["rescale_factor"].is_null()) settings.scale = real_of(file["rescale_factor"]);
  if (!is_on(file, "do_rescale", true)) settings.scale = 1;
  if (!is_on(file, "do_normalize", true)) return;
  const Statistics* usual = processor.statistics;
  settings.mean = usual && file["image_mean"].is_null() ? usual->mean : channels_of(file.at("image_mean"));
  settings.deviation = usual && file["image_std"].is_null() ? usual->deviation : channels_of(file.at("image_std"));
}

Filter read_filter(const Json& file, const Processor& processor) {
  if (file["resample"].is_null()) return processor.filter;
  const int64_t number = file["resample"].integer();
  check_supported(number >= 0 && number < std::ssize(kFilters),
                  "\"resample\" is {}, and cotan has 0 (nearest), 1 (Lanczos), 2 (bilinear) and 3 (bicubic)", number);
  return kFilters[number];
}

}  // namespace

void data::check_settings(const PictureSettings& settings, ErrorKind kind) {
  const Sides result{settings.height, settings.width};
  const std::optional<int64_t> edge = settings.shortest_edge;
  if (edge && settings.stretched) fail(kind, "a picture cannot be both stretched and resized to a shortest edge");
  const Sides resized = edge ? Sides{*edge, *edge} : settings.stretched.value_or(result);
  for (const int64_t side : {result[0], result[1], resized[0], resized[1]})
    if (side < 1 || side > kLongestSide)
      fail(kind, "a picture's size must be from 1 to {}, but is {}", kLongestSide, side);
  if (result[0] > resized[0] || result[1] > resized[1]) {
    fail(kind, "a crop of {} x {} does not fit in a picture that is resized to {} x {}", result[1], result[0],
         resized[1], resized[0]);
  }
  for (int channel = 0; channel < 3; ++channel) {
    const double mean = settings.mean[channel], deviation = settings.deviation[channel];
    const double largest = (255 * settings.scale + std::abs(mean)) / deviation;
    if (settings.scale > 0 && deviation > 0 && std::isfinite(deviation) && largest <= FLT_MAX) continue;
    fail(kind, "a picture cannot be normalised with a scale of {}, a mean of {} and a deviation of {}", settings.scale,
         mean, deviation);
  }
}

PictureSettings PictureSettings::parse(std::string_view json) {
  const text::JsonDocument document(json);
  const Json& file = document.root();
  const Processor& processor = processor_of(file);
  require_known_keys(file);
  PictureSettings settings{.filter = read_filter(file, processor)};
  read_size(file, processor, settings);
  processor.has_crop_share ? read_crop_share(file, settings) : read_crop(file, processor, settings);
  read_levels(file, processor, settings);
  data::check_settings(settings, ErrorKind::BadFile);
  return settings;
}

/// BiT's processor has each of the steps, and no rule of its own.
std::string PictureSettings::json() const {
  data::check_settings(*this, ErrorKind::InvalidArgument);
  const auto sides = [](const Sides& both) {
    return fmt::format(R"({{"height": {}, "width": {}}})", both[0], both[1]);
  };
  const auto channels = [](const Channels& all) { return fmt::format("[{}, {}, {}]", all[0], all[1], all[2]); };
  const std::string size = shortest_edge ? fmt::format(R"({{"shortest_edge": {}}})", *shortest_edge)
                                         : sides(stretched.value_or(Sides{height, width}));
  return fmt::format(R"({{
  "image_processor_type": "BitImageProcessor",
  "size": {},
  "resample": {},
  "do_center_crop": true,
  "crop_size": {},
  "rescale_factor": {},
  "image_mean": {},
  "image_std": {}
}}
)",
                     size, std::ranges::find(kFilters, filter) - kFilters, sides({height, width}), scale,
                     channels(mean), channels(deviation));
}

}  // namespace cotan
