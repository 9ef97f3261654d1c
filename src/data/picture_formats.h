// Decoding JPEG and PNG files. Errors give the cause, and leave the file's name to the caller.
#pragma once

#include "cotan/tensor.h"
#include "formats/file.h"

namespace cotan::data {

/// "JPEG", "PNG", the name of a format that cotan does not read, such as "WebP", or else empty.
std::string_view picture_format(Bytes head);
inline constexpr size_t kPictureHeadBytes = 16;  ///< All that it looks at.

/// As `load_picture`.
Tensor decode_picture(Bytes file);
/// Throws what `decode_picture` would, with less work.
void check_picture(Bytes file);
/// As `read_file`, within the limit on a picture's bytes.
FileContents read_picture_file(const std::string& path);

// What follows is between the formats and `decode_picture`.

struct StoredPicture {
  Tensor pixels;        ///< u8 [height, width, 3]
  int orientation = 1;  ///< As EXIF counts them, from 1 to 8.
};

enum class Detail {
  Whole,
  Least,  ///< All of the file is read, but the pixels need not be of any use.
};

StoredPicture decode_jpeg(Bytes file, Detail detail);
StoredPicture decode_png(Bytes file);

/// Throws past the limits.
void check_picture_size(int64_t height, int64_t width);
/// From EXIF's data, which starts with a TIFF header. Data that is damaged or says nothing gives 1.
int exif_orientation(std::string_view tiff);

}  // namespace cotan::data
