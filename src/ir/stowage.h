// Giving back the memory of a weight that can be made again, as from its packed form.
//
// A large frozen tensor that has its memory to itself is stowable. Once it has a backing, its pages are given back
// whenever nobody reads it, and it is written again at the same address when somebody does:
//
//                  stow, or the last lease ends                raw()
//      present  ---------------------------------->  stowed  ---------->  pinned: present for good
//               <----------------------------------
//                              lease
//
// `raw()` pins, so code that knows nothing of this is always right. What reads a weight only for a while takes a lease.
#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <mutex>

#include "cotan/tensor.h"

namespace cotan {

/// Something from which a tensor can be made again.
struct Backing {
  std::function<void(void* data)> recover;
  std::string origin;           ///< What `tensors` were computed from, and how. May be empty.
  std::vector<Tensor> tensors;  ///< For whoever would otherwise compute the same.
};

/// The state that the handles of a stowable tensor share. Its functions take any tensor, and are thread-safe.
class [[gnu::visibility("hidden")]] Stowage {
 public:
  /// Less than this fills too few whole pages to repay the calls to the system.
  static constexpr size_t kLeastBytes = 64 << 10;

  enum class Memory : uint8_t {
    Allocated,  ///< Part of a block from `allocate_host`, which no other tensor covers.
    Mapped,     ///< Part of a read-only mapping of a file, which brings its pages back by itself.
  };
  /// The stowable form of a frozen tensor, which takes its place. A small one, or one on a device, stays as it is.
  static Tensor adopt(Tensor frozen, Memory memory = Memory::Allocated);
  /// For whoever has just made a tensor, and looked at it: no address that `raw()` gave is in use any more.
  static void unpin(const Tensor& tensor);

  /// The same data, present while the result or a copy of it lives. Only a part of a stowed tensor pins it.
  static Tensor lease(const Tensor& tensor);
  /// Whether two tensors start at one place.
  static bool coincide(const Tensor& a, const Tensor& b) { return a.data_ == b.data_ && a.device_ == b.device_; }
  /// A number that no other data has in this process, or 0 unless this is the whole of a stowable tensor.
  static uint64_t serial(const Tensor& tensor);

  /// While this lives, its backing is in use anyway. Of the others, a tensor keeps one at most, and only if it must.
  using Claim = std::shared_ptr<const void>;
  static Claim stow(const Tensor& tensor, Backing backing);
  /// The tensors of a backing of that origin, or none.
  static std::vector<Tensor> find_backing(const Tensor& tensor, const std::string& origin);
  /// Gives back the pages of a mapped tensor, which needs no backing.
  static void drop_if_mapped(const Tensor& tensor);

  /// As `stow`, for a tensor with a serial number whose backing `make` has yet to fill. It gets the data, and may
  /// `discard` what it is done with, so that the two are never whole at once. After that it must not fail.
  static Claim consume(const Tensor& tensor, Backing backing, const std::function<void(const Tensor&)>& make);
  /// Whether this thread is consuming a tensor at that address, which nobody else is reading.
  static bool may_discard(const void* data);
  /// Gives back the whole pages in a part of that tensor.
  static void discard(const void* data, size_t bytes);

  Stowage(const Tensor& frozen, Memory memory);
  Stowage(const Stowage&) = delete;
  Stowage& operator=(const Stowage&) = delete;
  ~Stowage();

 private:
  friend class Tensor;
  struct Kept {
    Backing backing;
    bool is_claimed = true;
  };

  /// Null unless the tensor is stowable.
  static std::shared_ptr<Stowage> of(const Tensor& tensor);
  static void pin(const Tensor& stowable);
  static Claim add_backing(const Tensor& tensor, Backing backing, const std::function<void(Stowage&)>& fill);

  // For these the caller holds `mutex_`.
  bool is_read() const { return is_pinned_ || leases_ > 0; }
  void recover();
  void settle();

  void* const data_;
  const size_t bytes_;
  const std::shared_ptr<const void> owner_;
  const Memory memory_;
  const uint64_t serial_;

  std::mutex mutex_;
  std::atomic<bool> is_pinned_ = false;
  bool is_stowed_ = false;
  int64_t leases_ = 0;
  std::list<Kept> backings_;
};

}  // namespace cotan
