// JSON text for programs to read, built from the inside out.
#pragma once

#include <cotan/shape.h>

#include <utility>

namespace cotan::cli {

class Json {
 public:
  using Fields = std::vector<std::pair<std::string, Json>>;

  Json() = default;  ///< null
  /// Bytes that are not UTF-8 are replaced.
  Json(const std::string& text);
  Json(const char* text) : Json(std::string(text)) {}
  /// NaN and the infinities become null.
  template <Number T>
  Json(T number) : text_(std::is_same_v<T, bool> ? (number ? "true" : "false") : format(number)) {}
  template <class T>
  Json(const std::vector<T>& items) : text_(array({items.begin(), items.end()})) {}
  static Json object(const Fields& fields);

  /// On one line.
  const std::string& text() const { return text_; }

 private:
  static std::string format(Scalar number);
  static std::string array(const std::vector<Json>& items);
  std::string text_ = "null";
};

}  // namespace cotan::cli
