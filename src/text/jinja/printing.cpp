// Values as text.
#include "text/jinja/printing.h"

#include <utf8proc.h>

#include <charconv>
#include <cmath>

#include "text/jinja/operators.h"

namespace cotan::text::jinja {
namespace {

using Kind = Value::Kind;

std::string real_text(double number) {
  std::string text = fmt::format("{}", number);
  return text.find_first_not_of("-0123456789") == kNowhere ? text + ".0" : text;
}

/// Empty for a character that stands for itself.
std::string python_escape(char32_t code, char quote) {
  if (code == '\\' || code == static_cast<char32_t>(quote)) return {'\\', static_cast<char>(code)};
  if (const size_t index = std::u32string_view(U"\n\r\t").find(code); index != kNowhere) return {'\\', "nrt"[index]};
  const utf8proc_category_t category = utf8proc_category(static_cast<int32_t>(code));
  if (code == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS)) return "";
  const uint32_t number = code;
  if (number <= 0xFF) return fmt::format("\\x{:02x}", number);
  return number <= 0xFFFF ? fmt::format("\\u{:04x}", number) : fmt::format("\\U{:08x}", number);
}

std::string json_escape(char32_t code, bool only_ascii) {
  if (const size_t index = std::u32string_view(U"\\\"\b\f\n\r\t").find(code); index != kNowhere)
    return {'\\', "\\\"bfnrt"[index]};
  const uint32_t number = code;
  if (number >= ' ' && (number < 0x7F || !only_ascii)) return "";
  if (number <= 0xFFFF) return fmt::format("\\u{:04x}", number);
  return fmt::format("\\u{:04x}\\u{:04x}", 0xD800 + ((number - 0x10000) >> 10), 0xDC00 + (number & 0x3FF));
}

/// Python's `repr`, or with a style, JSON.
class Printer {
 public:
  Printer(const JsonStyle* json, TracedText& output, Budget& budget) : json_(json), output_(output), budget_(budget) {}

  void print(const Value& value, int depth = 0) {
    switch (value.kind()) {
      case Kind::None: return put(json_ ? "null" : "None");
      case Kind::Boolean: return put(value.truth() ? (json_ ? "true" : "True") : (json_ ? "false" : "False"));
      case Kind::Integer: return put(std::to_string(value.integer()));
      case Kind::Real: return print_real(value.real());
      case Kind::String: return print_string(value.text());
      case Kind::List: return print_list(value.list(), depth);
      case Kind::Dict: return print_dict(value.entries(), depth);
      default:
        if (json_) value.require_defined();
        check_supported(value.is(Kind::Undefined), "cotan does not print {}", value.description());
        put("Undefined");
    }
  }

 private:
  void put(std::string_view bytes, Origin origin = kFromTemplate) {
    budget_.step();
    budget_.handle_bytes(std::ssize(bytes));
    budget_.check_size(output_.size() + bytes.size());
    output_.append(bytes, origin);
  }

  void print_real(double number) {
    if (!json_ || std::isfinite(number)) return put(std::isnan(number) ? "nan" : real_text(number));
    put(std::isnan(number) ? "NaN" : (number > 0 ? "Infinity" : "-Infinity"));
  }

  void print_string(const TracedText& text) {
    const std::string_view bytes = text.bytes();
    const std::string_view quote = json_ || (bytes.find('\'') != kNowhere && bytes.find('"') == kNowhere) ? "\"" : "'";
    put(quote);
    for (const Character c : Characters(bytes)) {
      const std::string escape = json_ ? json_escape(c.code, json_->only_ascii) : python_escape(c.code, quote[0]);
      put(escape.empty() ? c.in(bytes) : escape, text.origin(c.begin));
    }
    put(quote);
  }

  void start_line(int depth) {
    if (!json_ || !json_->indent) return;
    put("\n");
    for (int level = 0; level < depth; ++level) put(*json_->indent);
  }

  void start_item(size_t index, int depth) {
    if (index > 0) put(json_ ? json_->after_item : ", ");
    start_line(depth + 1);
  }

  void print_list(const List& list, int depth) {
    check_supported(list.kind == ListKind::List || list.kind == ListKind::Tuple,
                    "a range, a view or a generator needs \"|list\" before it is printed");
    const bool is_tuple = list.kind == ListKind::Tuple && !json_;
    put(is_tuple ? "(" : "[");
    for (size_t index = 0; index < list.items.size(); ++index) {
      start_item(index, depth);
      print(list.items[index], depth + 1);
    }
    if (!list.items.empty()) start_line(depth);
    put(is_tuple ? (list.items.size() == 1 ? ",)" : ")") : "]");
  }

  void print_dict(Entries entries, int depth) {
    if (json_ && json_->sorts_keys) sort_by_keys(entries, budget_);
    put("{");
    for (size_t index = 0; const auto& [key, item] : entries) {
      start_item(index++, depth);
      const std::string_view quote = json_ && !key.is(Kind::String) ? "\"" : "";
      put(quote);
      print(key, depth + 1);
      put(quote);
      put(json_ ? json_->after_key : ": ");
      print(item, depth + 1);
    }
    if (!entries.empty()) start_line(depth);
    put("}");
  }

  const JsonStyle* json_;
  TracedText& output_;
  Budget& budget_;
};

const Value& argument_at(const Values& arguments, size_t index) {
  require(index < arguments.size(), "a format has too few arguments");
  return arguments[index];
}

}  // namespace

void append_text(const Value& value, TracedText& output, Budget& budget) {
  if (value.is(Kind::String)) {
    budget.handle_bytes(std::ssize(value.bytes()));
    budget.check_size(output.size() + value.text().size());
    output.append(value.text());
  } else if (!value.is(Kind::Undefined)) {
    Printer(nullptr, output, budget).print(value);
  }
}

TracedText to_text(const Value& value, Budget& budget) {
  TracedText text;
  append_text(value, text, budget);
  return text;
}

TracedText to_json(const Value& value, const JsonStyle& style, Budget& budget) {
  TracedText text;
  Printer(&style, text, budget).print(value);
  return text;
}

TracedText format_with_percents(const TracedText& format, const Values& arguments, Budget& budget) {
  const std::string_view bytes = format.bytes();
  TracedText result;
  size_t done = 0, used = 0;
  for (size_t at = 0; (at = bytes.find('%', done)) != kNowhere; done = at + 2) {
    const std::string_view field = bytes.substr(at, 2);
    check_supported(field == "%s" || field == "%d" || field == "%%", "cotan lacks the format \"{}\"",
                    bytes.substr(at, 4));
    result.append(format, {done, field == "%%" ? at + 1 : at});
    if (field == "%s") append_text(argument_at(arguments, used++), result, budget);
    if (field == "%d") append_text(truncated(argument_at(arguments, used++)), result, budget);
  }
  require(used == arguments.size(), "a format has too many arguments");
  result.append(format, {done, bytes.size()});
  return result;
}

TracedText format_with_braces(const TracedText& format, const Values& arguments, const Entries& named, Budget& budget) {
  const std::string_view bytes = format.bytes();
  TracedText result;
  size_t done = 0, used = 0;
  for (size_t at = 0; (at = bytes.find_first_of("{}", done)) != kNowhere;) {
    const bool is_doubled = at + 1 < bytes.size() && bytes[at + 1] == bytes[at];
    const size_t last = is_doubled ? at + 1 : bytes.find('}', at + 1);
    require(is_doubled || (bytes[at] == '{' && last != kNowhere), "a format has a single brace");
    result.append(format, {done, at + is_doubled});
    done = last + 1;
    if (is_doubled) continue;

    const std::string_view field = bytes.substr(at + 1, last - at - 1);
    size_t index = field.empty() ? used++ : kNowhere;
    const bool is_index = std::from_chars(&bytes[at + 1], &bytes[last], index).ptr == &bytes[last];
    const Value* value = is_index ? &argument_at(arguments, index) : find_entry(named, Value(field), budget);
    check_supported(value, "cotan lacks the format \"{{{}}}\", or it has no argument", field);
    append_text(*value, result, budget);
  }
  result.append(format, {done, bytes.size()});
  return result;
}

}  // namespace cotan::text::jinja
