// Writes JSON through nlohmann-json, so that no other writer of a folder's files need include it.
#include "models/json_writer.h"

#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "ir/fail.h"

namespace cotan::models {

using Json = nlohmann::ordered_json;

std::string json_real(double number) { return Json(number).dump(); }

std::string json_list(const std::vector<std::string>& values) { return fmt::format("[{}]", fmt::join(values, ", ")); }

std::string json_object(const JsonEntries& entries, std::string_view original) try {
  Json object = Json::parse(original.begin(), original.end());
  for (const auto& [key, value] : entries) {
    if (value.empty()) {
      object.erase(key);
    } else {
      object[key] = Json::parse(value.data(), value.data() + value.size());
    }
  }
  return object.dump(2) + "\n";
} catch (const Json::exception& error) {
  fail(ErrorKind::InvalidArgument, "cannot write JSON: {}", error.what());
}

std::string json_member(std::string_view object, const std::string& key) {
  return Json::parse(object.begin(), object.end()).at(key).dump();
}

}  // namespace cotan::models
