// Surviving a read of a mapped file that has been cut short.
#pragma once

#include <atomic>
#include <cstddef>
#include <span>

namespace cotan {

/// Reading a page that its file no longer has raises SIGBUS. While a shield lives, that page and those after it become
/// zeros instead, for good, so whatever was read counts only if `was_hit` is false afterwards.
///
/// The handler is there only while some shield is, and hands other faults to the one before it.
class FaultShield {
 public:
  explicit FaultShield(std::span<const std::byte> mapped);
  FaultShield(const FaultShield&) = delete;
  FaultShield& operator=(const FaultShield&) = delete;
  ~FaultShield();

  bool was_hit() const { return was_hit_; }

 private:
  struct Handler;

  std::span<const std::byte> mapped_;
  std::atomic<bool> was_hit_ = false;
};

}  // namespace cotan
