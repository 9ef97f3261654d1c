// PNG files, through libspng.
#include <spng.h>

#include "data/picture_formats.h"
#include "text/checks.h"

namespace cotan::data {
namespace {

constexpr size_t kMostMetadata = 64 << 20;  // texts and colour profiles, which it unpacks

void check(int status) {
  text::check_file(status != SPNG_IO_EOF, "this PNG picture is cut short");
  text::check_supported(status != SPNG_EOVERFLOW, "its size is past the limit");
  text::check_supported(status != SPNG_ECHUNK_LIMITS, "its metadata is past the limit of {} bytes in 1,000 chunks",
                        kMostMetadata);
  text::check_file(status == SPNG_OK, "this PNG picture cannot be decoded: {}", spng_strerror(status));
}

/// Dropping the alpha instead would show whatever colour was left beneath, and make a black drawing all black.
Tensor on_white(const Tensor& rgba) {
  Tensor result = Tensor::empty(rgba.shape().with(2, 3), DType::U8);
  const std::span<const uint8_t> from = rgba.data<uint8_t>();
  uint8_t* to = result.mutable_data<uint8_t>().data();
  for (size_t at = 0; at < from.size(); at += 4)
    for (int channel = 0; channel < 3; ++channel) *to++ = 255 - ((255 - from[at + channel]) * from[at + 3] + 127) / 255;
  return result;
}

std::optional<int> orientation_so_far(spng_ctx* png) {
  spng_exif exif{};
  if (spng_get_exif(png, &exif) != SPNG_OK) return {};
  return exif_orientation({exif.data, exif.length});
}

}  // namespace

StoredPicture decode_png(Bytes file) {
  const std::unique_ptr<spng_ctx, decltype(&spng_ctx_free)> owner(spng_ctx_new(0), spng_ctx_free);
  spng_ctx* png = owner.get();
  if (!png) throw std::bad_alloc();
  check(spng_set_chunk_limits(png, kMostMetadata, kMostMetadata));
  check(spng_set_png_buffer(png, file.data(), file.size()));
  spng_ihdr header{};
  check(spng_get_ihdr(png, &header));
  check_picture_size(header.height, header.width);

  spng_trns transparency{};
  const int status = spng_get_trns(png, &transparency);  // reads all that comes before the pixels
  if (status != SPNG_ECHUNKAVAIL) check(status);
  const bool has_alpha = status == SPNG_OK || header.color_type == SPNG_COLOR_TYPE_GRAYSCALE_ALPHA ||
                         header.color_type == SPNG_COLOR_TYPE_TRUECOLOR_ALPHA;
  std::optional<int> orientation = orientation_so_far(png);

  const Tensor pixels = Tensor::empty({header.height, header.width, has_alpha ? 4 : 3}, DType::U8);
  check(spng_decode_image(png, pixels.mutable_raw(), pixels.byte_count(), has_alpha ? SPNG_FMT_RGBA8 : SPNG_FMT_RGB8,
                          has_alpha ? SPNG_DECODE_TRNS : 0));
  if (!orientation && spng_decode_chunks(png) == SPNG_OK) orientation = orientation_so_far(png);
  return {has_alpha ? on_white(pixels) : pixels, orientation.value_or(1)};
}

}  // namespace cotan::data
