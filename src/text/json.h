// JSON as tokenizers need it, whose files hold millions of short strings. nlohmann-json parses it, but its own tree
// allocates for each of them, and takes longer to build than a small model takes to load and answer.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace cotan::text {

/// A value, directly followed in memory by all that it holds. So it is handled only by reference.
/// What it is asked for and does not hold throws `ErrorKind::BadFile`, with its key.
class Json {
 public:
  enum class Kind : uint8_t { Null, Boolean, Number, String, Array, Object };

  Json() = default;
  Json(Json&&) = default;

  Kind kind() const { return kind_; }
  bool is_null() const { return kind_ == Kind::Null; }
  bool is_string() const { return kind_ == Kind::String; }
  /// Its name in the object that holds it.
  std::string_view key() const { return {key_, key_size_}; }

  bool boolean() const;
  bool boolean_or(bool fallback) const { return is_null() ? fallback : boolean(); }
  int64_t integer() const;
  /// Rounded as the `tokenizers` library rounds it, which can be one bit off, and decides ties between scores.
  double real() const;
  std::string_view string() const;
  std::string_view string_or(std::string_view fallback) const { return is_null() ? fallback : string(); }
  /// A number as it was written.
  std::string_view literal() const { return {text_, size_}; }

  /// The last member of that name, if there is one. Null has no members.
  const Json* find(std::string_view name) const;
  /// The same, or null.
  const Json& operator[](std::string_view name) const;
  /// The same, or an error.
  const Json& at(std::string_view name) const;

  class Children {
   public:
    struct Cursor {
      const Json* at;
      const Json& operator*() const { return *at; }
      void operator++() { at += at->descendants_ + 1; }
      bool operator==(const Cursor&) const = default;
    };
    explicit Children(const Json& parent) : parent_(parent) {}
    Cursor begin() const { return {&parent_ + 1}; }
    Cursor end() const { return {&parent_ + 1 + parent_.descendants_}; }
    size_t size() const { return parent_.size_; }

   private:
    const Json& parent_;
  };
  // Null counts as empty.
  Children items() const;
  Children members() const;
  /// The items of an array of two.
  std::pair<const Json&, const Json&> pair() const;

 private:
  friend class JsonBuilder;
  void expect(Kind kind) const;

  const char* key_ = "";
  const char* text_ = "";
  uint32_t key_size_ = 0;
  uint32_t size_ = 0;  ///< Bytes of the text, or children.
  uint32_t descendants_ = 0;
  Kind kind_ = Kind::Null;
};

class JsonDocument {
 public:
  /// Throws `ErrorKind::BadFile`, with the place of the fault.
  explicit JsonDocument(std::string_view text);
  JsonDocument(JsonDocument&&) = default;

  const Json& root() const { return values_.front(); }

 private:
  std::vector<char> text_;  ///< Of the keys, strings and numbers.
  std::vector<Json> values_;
};

/// As a JSON string. Throws unless it is UTF-8.
std::string json_text(std::string_view text);

}  // namespace cotan::text
