// Zip archives, as far as npz needs them.
#pragma once

#include <exception>

#include "formats/tensor_formats.h"

namespace cotan {

struct ZipEntry {
  std::string name;
  Bytes stored;  ///< Within the archive.
  uint64_t size;
  uint32_t checksum;
  bool is_deflated;
};

std::vector<ZipEntry> list_zip(Bytes archive);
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
  void finish();

 private:
  void open_entry(const std::string& name, uint64_t size);
  template <class Action>
  bool attempt(const Action& action);
  void check(int status) const;

  Sink& sink_;
  std::exception_ptr failure_;
  void* archive_ = nullptr;
};

}  // namespace cotan
