// Tensors that lie in a file's mapping, in its copy, or in memory of their own.
#include "formats/file_tensors.h"

#include <algorithm>
#include <cstring>

#include "ir/stowage.h"
#include "platform/system.h"

namespace cotan {
namespace {

constexpr size_t kPieceBytes = 4 << 20;  // of a mapping, which is resident beside its copy

bool is_aligned(Bytes data, const TensorType& type) {
  return reinterpret_cast<uintptr_t>(data.data()) % size_of(type.dtype) == 0;
}

Tensor in_place(const FileContents& data, const TensorType& type) {
  return Tensor::wrap(static_cast<const void*>(data.bytes.data()), type, data.owner);
}

/// Calls `when_copied` on each piece of the data.
Tensor copy_of(Bytes data, const TensorType& type, void (*when_copied)(const void*, size_t) = nullptr) {
  Tensor copy = Tensor::empty(type.shape, type.dtype);
  for (size_t done = 0; done < data.size(); done += kPieceBytes) {
    const Bytes piece = data.subspan(done, std::min(kPieceBytes, data.size() - done));
    // GCC 12 makes a loop over single bytes of ranges::copy.
    std::memcpy(static_cast<std::byte*>(copy.mutable_raw()) + done, piece.data(), piece.size());
    if (when_copied) when_copied(piece.data(), piece.size());
  }
  return copy;
}

}  // namespace

Tensor file_tensor(const FileContents& data, const TensorType& type) {
  const bool is_large_mapping = data.bytes.size() >= Stowage::kLeastBytes && is_mapped(data.bytes);
  if (!data.owner || !is_aligned(data.bytes, type))
    return copy_of(data.bytes, type, is_large_mapping ? release_mapped_pages : nullptr).frozen();
  return is_large_mapping ? Stowage::adopt(in_place(data, type), Stowage::Memory::Mapped) : in_place(data, type);
}

Tensor FileParts::take(Bytes part, const TensorType& type) {
  if (!is_own_copy_ || part.empty()) return file_tensor({part, contents_.owner}, type);
  const std::byte *begin = part.data(), *end = begin + part.size();
  const auto start_of = [](const auto& entry) { return entry.first - entry.second.byte_count(); };
  auto other = taken_.upper_bound(begin);
  if (other == taken_.end() || start_of(*other) >= end) {
    return taken_[end] = is_aligned(part, type) ? Stowage::adopt(in_place({part, contents_.owner}, type))
                                                : copy_of(part, type, release_pages).frozen();
  }
  if (other->first == end && start_of(*other) == begin && other->second.dtype() == type.dtype)
    return other->second.reshape(type.shape);

  // Stowing one tensor must not empty another. The bytes that earlier tensors have taken may have moved.
  Tensor copy = copy_of(part, type);
  for (; other != taken_.end() && start_of(*other) < end; ++other) {
    const std::byte *start = start_of(*other), *first = std::max(begin, start);
    const Tensor earlier = Stowage::lease(other->second);
    std::copy_n(static_cast<const std::byte*>(earlier.raw()) + (first - start), std::min(end, other->first) - first,
                static_cast<std::byte*>(copy.mutable_raw()) + (first - begin));
  }
  return std::move(copy).frozen();
}

}  // namespace cotan
