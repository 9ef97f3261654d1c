// JPEG files, through TurboJPEG.
#include <turbojpeg.h>

#include "data/picture_formats.h"
#include "text/checks.h"

namespace cotan::data {
namespace {

using namespace std::string_view_literals;

constexpr int kMostScans = 100;              // each may pass over the whole picture, and encoders make about ten
constexpr int64_t kMostPixelsPerByte = 512;  // a block of 64 takes at least a bit
constexpr int64_t kBlockSide = 8;

/// Cameras and editors cause these in pictures that are whole. Any other warning means that pixels were made up.
constexpr std::string_view kHarmlessWarnings[] = {"extraneous bytes before marker", "Invalid SOS parameters",
                                                  "unknown JFIF revision", "Unknown Adobe color transform"};

/// What TurboJPEG does not tell.
struct Outline {
  std::string_view exif;
  int64_t scans = 0;
  bool has_end = false;
};

/// A marker is 0xFF and a code. Most are followed by their segment's length, which counts its own two bytes.
Outline outline_of(std::string_view file) {
  constexpr uint8_t kFirstSegment = 0xC0, kFirstRestart = 0xD0, kEnd = 0xD9, kScan = 0xDA, kExif = 0xE1, kFill = 0xFF;
  constexpr std::string_view kExifMark = "Exif\0\0"sv;
  const auto byte = [&](size_t at) -> uint8_t { return at < file.size() ? file[at] : 0; };
  Outline outline;
  for (size_t at = 0; !outline.has_end && (at = file.find('\xFF', at)) != std::string_view::npos;) {
    const uint8_t code = byte(++at);
    outline.has_end = code == kEnd;
    outline.scans += code == kScan;
    if (code < kFirstSegment || code == kFill || (code >= kFirstRestart && code <= kEnd)) continue;
    const std::string_view segment = file.substr(at + 1, byte(at + 1) << 8 | byte(at + 2));
    if (code == kExif && outline.exif.empty() && segment.find(kExifMark) == 2)
      outline.exif = segment.substr(2 + kExifMark.size());
    at += 1 + segment.size();
  }
  return outline;
}

class Decoder {
 public:
  explicit Decoder(Bytes file) : data_(reinterpret_cast<const unsigned char*>(file.data())), size_(file.size()) {
    if (!handle_) throw std::bad_alloc();
    // It also reports a failure for a warning, and for an unusual subsampling that it decodes all the same.
    int subsampling = 0;
    tjDecompressHeader3(handle_.get(), data_, size_, &width_, &height_, &subsampling, &colours_);
    if (width_ < 1 || height_ < 1 || colours_ < 0) reject();
    check_picture_size(height_, width_);
    text::check_file(int64_t{height_} * width_ <= kMostPixelsPerByte * std::ssize(file),
                     "this JPEG picture is damaged: {} bytes cannot hold {} x {} pixels", size_, width_, height_);
  }

  bool has_inks() const { return colours_ == TJCS_CMYK || colours_ == TJCS_YCCK; }

  /// u8 [height, width, 3 or 4], each side divided by `reduction`.
  Tensor decode(int64_t reduction) const {
    const int height = (height_ + reduction - 1) / reduction, width = (width_ + reduction - 1) / reduction;
    Tensor pixels = Tensor::empty({height, width, has_inks() ? 4 : 3}, DType::U8);
    const auto succeeds = [&](int flags) {
      if (tjDecompress2(handle_.get(), data_, size_, pixels.mutable_data<uint8_t>().data(), width, /*pitch=*/0, height,
                        has_inks() ? TJPF_CMYK : TJPF_RGB, flags) == 0)
        return true;
      if (!is_harmless(tjGetErrorStr2(handle_.get()))) reject();
      return false;
    };
    if (!succeeds(TJFLAG_STOPONWARNING)) succeeds(0);
    return pixels;
  }

 private:
  static bool is_harmless(std::string_view message) {
    return std::ranges::any_of(kHarmlessWarnings,
                               [&](std::string_view words) { return message.find(words) != std::string_view::npos; });
  }

  [[noreturn]] void reject() const {
    fail(ErrorKind::BadFile, "this JPEG picture cannot be decoded: {}", tjGetErrorStr2(handle_.get()));
  }

  std::unique_ptr<void, decltype(&tjDestroy)> handle_{tjInitDecompress(), tjDestroy};
  const unsigned char* data_;
  size_t size_;
  int height_ = 0, width_ = 0, colours_ = -1;
};

/// Adobe's files, which all others follow, store the share of light that each ink lets through.
Tensor inks_to_rgb(const Tensor& inks) {
  Tensor result = Tensor::empty(inks.shape().with(2, 3), DType::U8);
  const std::span<const uint8_t> from = inks.data<uint8_t>();
  uint8_t* to = result.mutable_data<uint8_t>().data();
  for (size_t at = 0; at < from.size(); at += 4)
    for (int channel = 0; channel < 3; ++channel) *to++ = (from[at + channel] * from[at + 3] + 127) / 255;
  return result;
}

}  // namespace

StoredPicture decode_jpeg(Bytes file, Detail detail) {
  const Outline outline = outline_of(text_of(file));
  text::check_file(outline.has_end, "this JPEG picture is cut short");
  text::check_supported(outline.scans <= kMostScans, "its {} scans are past the limit of {}", outline.scans,
                        kMostScans);
  const Decoder decoder(file);
  const Tensor pixels = decoder.decode(detail == Detail::Whole ? 1 : kBlockSide);
  return {decoder.has_inks() ? inks_to_rgb(pixels) : pixels, exif_orientation(outline.exif)};
}

}  // namespace cotan::data
