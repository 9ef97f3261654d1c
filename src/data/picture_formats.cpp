// Tells a picture's format by its contents, and turns what was decoded upright.
#include "data/picture_formats.h"

#include <libexif/exif-data.h>

#include <cstring>

#include "cotan/pictures.h"
#include "text/checks.h"

namespace cotan {
namespace data {
namespace {

using namespace std::string_view_literals;

constexpr int64_t kLongestSide = 65'535;           // JPEG's own limit
constexpr int64_t kMostPixels = int64_t{1} << 28;  // phones take 200 million
constexpr uint64_t kLargestFile = uint64_t{1} << 30;

struct Signature {
  std::string_view format, bytes;
  size_t offset = 0;
};
constexpr Signature kSignatures[] = {{"JPEG", "\xFF\xD8\xFF"}, {"PNG", "\x89PNG"},      {"GIF", "GIF8"},
                                     {"WebP", "WEBP", 8},      {"BMP", "BM"},           {"TIFF", "II*\0"sv},
                                     {"TIFF", "MM\0*"sv},      {"AVIF", "ftypavi", 4},  {"HEIF", "ftyphe", 4},
                                     {"HEIF", "ftypmif", 4},   {"JPEG XL", "\xFF\x0A"}, {"JPEG XL", "JXL ", 4}};

/// How to walk the stored picture, so as to meet its pixels in the upright one's order.
struct Turn {
  bool swaps_axes = false, from_bottom = false, from_right = false;
};
constexpr Turn kTurns[] = {
    {},
    {.from_right = true},
    {.from_bottom = true, .from_right = true},
    {.from_bottom = true},
    {.swaps_axes = true},
    {.swaps_axes = true, .from_bottom = true},
    {.swaps_axes = true, .from_bottom = true, .from_right = true},
    {.swaps_axes = true, .from_right = true},
};

Tensor upright(const StoredPicture& stored) {
  if (stored.orientation == 1) return stored.pixels;
  const Turn turn = kTurns[stored.orientation - 1];
  int64_t height = stored.pixels.shape()[0], width = stored.pixels.shape()[1];
  const uint8_t* corner = stored.pixels.data<uint8_t>().data() + (turn.from_bottom ? (height - 1) * width * 3 : 0) +
                          (turn.from_right ? (width - 1) * 3 : 0);
  int64_t down = turn.from_bottom ? -3 * width : 3 * width, across = turn.from_right ? -3 : 3;
  if (turn.swaps_axes) std::swap(height, width), std::swap(down, across);

  Tensor result = Tensor::empty({height, width, 3}, DType::U8);
  uint8_t* to = result.mutable_data<uint8_t>().data();
  constexpr int64_t kStrip = 64;  // columns at a time, so that the stored rows that they come from stay in cache
  for (int64_t first = 0; first < width; first += kStrip) {
    const int64_t end = std::min(first + kStrip, width);
    for (int64_t y = 0; y < height; ++y)
      for (int64_t x = first; x < end; ++x) std::memcpy(to + (y * width + x) * 3, corner + y * down + x * across, 3);
  }
  return result;
}

StoredPicture decode(Bytes file, Detail detail) {
  const std::string_view format = picture_format(file);
  if (format == "JPEG") return decode_jpeg(file, detail);
  if (format == "PNG") return decode_png(file);
  text::check_supported(format.empty(), "it is a picture in {}, and cotan reads only JPEG and PNG", format);
  const std::string instead = identify_file(file);
  fail(ErrorKind::BadFile, "it is no JPEG or PNG picture{}{}", instead.empty() ? "" : ", but ", instead);
}

}  // namespace

std::string_view picture_format(Bytes head) {
  for (const auto& [format, bytes, offset] : kSignatures)
    if (head.size() >= offset && text_of(head).substr(offset).starts_with(bytes)) return format;
  return {};
}

Tensor decode_picture(Bytes file) { return upright(decode(file, Detail::Whole)); }
void check_picture(Bytes file) { decode(file, Detail::Least); }

FileContents read_picture_file(const std::string& path) {
  const uint64_t bytes = stamp_of(path).value_or(FileStamp()).size;
  text::check_supported(bytes <= kLargestFile, "{}: its {} bytes are past the limit of {} for a picture", path, bytes,
                        kLargestFile);
  return read_file(path);
}

void check_picture_size(int64_t height, int64_t width) {
  text::check_supported(std::max(height, width) <= kLongestSide && height * width <= kMostPixels,
                        "its {} x {} pixels are past the limit of {} a side and {} in all", width, height, kLongestSide,
                        kMostPixels);
}

int exif_orientation(std::string_view tiff) {
  const std::unique_ptr<ExifData, decltype(&exif_data_unref)> exif(exif_data_new(), exif_data_unref);
  if (!exif) throw std::bad_alloc();
  const std::string marked = std::string("Exif\0\0"sv).append(tiff);
  exif_data_unset_option(exif.get(), EXIF_DATA_OPTION_FOLLOW_SPECIFICATION);  // which makes up missing entries
  exif_data_load_data(exif.get(), reinterpret_cast<const unsigned char*>(marked.data()), marked.size());
  const ExifEntry* entry = exif_content_get_entry(exif->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION);
  if (!entry || !entry->data) return 1;
  const ExifByteOrder order = exif_data_get_byte_order(exif.get());
  size_t orientation = 0;
  if (entry->format == EXIF_FORMAT_SHORT && entry->size >= 2) orientation = exif_get_short(entry->data, order);
  if (entry->format == EXIF_FORMAT_LONG && entry->size >= 4) orientation = exif_get_long(entry->data, order);
  return orientation >= 1 && orientation <= std::size(kTurns) ? static_cast<int>(orientation) : 1;
}

}  // namespace data

Tensor load_picture(const std::filesystem::path& path) {
  const FileContents file = data::read_picture_file(path.string());
  return text::within(path.string(), [&] { return data::decode_picture(file.bytes); });
}

}  // namespace cotan
