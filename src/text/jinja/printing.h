// Values as text: Python's `str`, `json.dumps`, `%` and `str.format`.
#pragma once

#include "text/jinja/budget.h"
#include "text/jinja/value.h"

namespace cotan::text::jinja {

void append_text(const Value& value, TracedText& output, Budget& budget);
TracedText to_text(const Value& value, Budget& budget);

struct JsonStyle {
  std::optional<std::string> indent;
  std::string after_item = ", ", after_key = ": ";
  bool only_ascii = false;
  bool sorts_keys = false;
};
TracedText to_json(const Value& value, const JsonStyle& style, Budget& budget);

/// Has %s, %d and %%.
TracedText format_with_percents(const TracedText& format, const Values& arguments, Budget& budget);
/// Has {}, {0} and {name}.
TracedText format_with_braces(const TracedText& format, const Values& arguments, const Entries& named, Budget& budget);

}  // namespace cotan::text::jinja
