// The one file that includes nlohmann-json, which spells the strings and numbers.
#include "json.h"

#include <nlohmann/json.hpp>

#include "terminal.h"

namespace cotan::cli {

Json::Json(const std::string& text)
    : text_(nlohmann::json(text).dump(-1, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace)) {}

std::string Json::format(Scalar number) {
  return number.dtype() == DType::F64 ? nlohmann::json(number.as<double>()).dump() : to_string(number);
}

std::string Json::array(const std::vector<Json>& items) {
  Strings parts;
  for (const Json& item : items) parts.push_back(item.text_);
  return "[" + join(parts, ", ") + "]";
}

Json Json::object(const Fields& fields) {
  Strings parts;
  for (const auto& [key, value] : fields) parts.push_back(Json(key).text_ + ": " + value.text_);
  Json result;
  result.text_ = "{" + join(parts, ", ") + "}";
  return result;
}

}  // namespace cotan::cli
