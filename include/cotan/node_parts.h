// What a node keeps its lists and its name in. Every pass copies every node, and with these that allocates nothing.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "cotan/error.h"

namespace COTAN_PUBLIC cotan {

/// A list that holds up to `kUsual` items in itself. It converts to and from a vector.
template <class T, size_t kUsual>
class ShortList {
 public:
  ShortList() = default;
  ShortList(std::span<const T> items) {
    if (items.size() > kUsual) {
      many_.assign(items.begin(), items.end());
    } else {
      for (const T& item : items) few_[few_count_++] = item;
    }
  }
  ShortList(std::initializer_list<T> items) : ShortList(std::span(items.begin(), items.size())) {}
  ShortList(const std::vector<T>& items) : ShortList(std::span(items)) {}
  operator std::vector<T>() const { return {begin(), end()}; }

  size_t size() const { return many_.empty() ? few_count_ : many_.size(); }
  bool empty() const { return size() == 0; }
  T* begin() { return many_.empty() ? few_.data() : many_.data(); }
  const T* begin() const { return many_.empty() ? few_.data() : many_.data(); }
  T* end() { return begin() + size(); }
  const T* end() const { return begin() + size(); }
  T& operator[](size_t index) { return begin()[index]; }
  const T& operator[](size_t index) const { return begin()[index]; }
  const T& front() const { return *begin(); }
  const T& back() const { return end()[-1]; }

  void push_back(T item) {
    if (size() < kUsual) {
      few_[few_count_++] = item;
      return;
    }
    if (many_.empty()) many_.assign(few_.begin(), few_.end());
    many_.push_back(item);
  }

  friend bool operator==(const ShortList& a, const ShortList& b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end());
  }

 private:
  std::vector<T> many_;  ///< Has all the items, or none.
  uint32_t few_count_ = 0;
  std::array<T, kUsual> few_{};
};

/// Text that never changes, and that its copies share. It reads as a string.
class SharedText {
 public:
  SharedText() = default;
  SharedText(std::string text);
  SharedText(const char* text) : SharedText(std::string(text)) {}

  const std::string& text() const;
  operator const std::string&() const { return text(); }
  operator std::string_view() const { return text_ ? std::string_view(*text_) : std::string_view(); }
  bool empty() const { return !text_; }
  template <std::convertible_to<std::string_view> Text>
  bool operator==(const Text& other) const {
    return std::string_view(*this) == std::string_view(other);
  }
  bool operator==(const SharedText& other) const { return *this == std::string_view(other); }

 private:
  std::shared_ptr<const std::string> text_;  ///< Null if it is empty.
};

}  // namespace cotan
