// Zip archives, as far as npz needs them.
#pragma once

#include <exception>

#include "formats/tensor_formats.h"

namespace cotan {

/// The signatures of the records at an archive's end.
inline constexpr std::string_view kZipEnd = "PK\5\6", kZip64End = "PK\6\6", kZip64Locator = "PK\6\7";
inline constexpr size_t kZipEndBytes = 22, kZip64LocatorBytes = 20;
/// What the plain end record says for this many entries, or more.
inline constexpr uint64_t kManyZipEntries = 0xFFFF;

struct ZipEntry {
  std::string name;
  Bytes stored;  ///< Within the archive.
  uint64_t size;
  uint32_t checksum;
  bool is_deflated;
};

std::vector<ZipEntry> list_zip(Bytes archive);
std::string_view zip_comment(Bytes archive);
/// The entry's contents. Where they are not compressed they stay in place, with the archive's `owner`.
FileContents unpack(const ZipEntry& entry, const std::shared_ptr<const void>& owner);

/// Stores entries uncompressed and aligned, so that they can be mapped.
class ZipWriter {
 public:
  explicit ZipWriter(Sink& sink);
  ZipWriter(const ZipWriter&) = delete;
  ZipWriter& operator=(const ZipWriter&) = delete;
  ~ZipWriter();

  /// An entry that holds `head` and then `body`.
  void add(const std::string& name, Bytes head, Bytes body);
  void finish(const std::string& comment);

 private:
  void open_entry(const std::string& name, uint64_t size);
  void write(Bytes bytes);
  template <class Action>
  bool attempt(const Action& action);
  void check(int status) const;

  Sink& sink_;
  uint64_t count_ = 0;
  std::optional<std::string> ending_;  ///< The directory and the end records, held back while the archive is closed.
  std::exception_ptr failure_;
  void* archive_ = nullptr;
};

}  // namespace cotan
