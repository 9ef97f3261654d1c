// Spelling JSON. Values are passed as their text: `json_object({{"r", "8"}, {"bias", json_text("none")}})`.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "text/json.h"

namespace cotan::models {

using JsonEntries = std::map<std::string, std::string>;

using text::json_text;
/// With a point, which Python needs to take it for a float.
std::string json_real(double number);
inline std::string json_flag(bool is_on) { return is_on ? "true" : "false"; }
std::string json_list(const std::vector<std::string>& values);
/// Indented, and ending in a newline. It has the entries of `original`, which must be an object, in their order, unless
/// `entries` replaces them. An empty value removes its key.
std::string json_object(const JsonEntries& entries, std::string_view original = "{}");
/// The value that an object has under that key.
std::string json_member(std::string_view object, const std::string& key);

}  // namespace cotan::models
