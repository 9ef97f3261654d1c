// Python's operators.
#include "text/jinja/operators.h"

#include <cmath>

#include "text/jinja/builtins.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace cotan::text::jinja {
namespace {

using Kind = Value::Kind;

[[noreturn]] void refuse(const Value& x, std::string_view sign, const Value& y) {
  x.require_defined();
  y.require_defined();
  fail(ErrorKind::InvalidArgument, "\"{}\" does not take {} and {}", sign, x.description(), y.description());
}

bool are(Kind kind, const Value& x, const Value& y) { return x.is(kind) && y.is(kind); }

bool are_like_lists(const Value& x, const Value& y) {
  return are(Kind::List, x, y) && x.list().kind == y.list().kind && x.list().kind != ListKind::Generator;
}

/// Where two lists first differ, which may be at the end of either.
size_t common_start(const Values& x, const Values& y, Budget& budget) {
  size_t index = 0;
  while (index < std::min(x.size(), y.size()) && equal(x[index], y[index], budget)) ++index;
  return index;
}

bool contains(const Value& whole, const Value& part, Budget& budget) {
  if (whole.is(Kind::Dict)) return find_entry(whole.entries(), part, budget);
  if (!whole.is(Kind::String))
    return std::ranges::any_of(items_of(whole, budget), [&](const Value& item) { return equal(item, part, budget); });
  budget.handle_bytes(whole.size());
  return find_part(whole.bytes(), part.bytes()) != kNowhere;
}

int64_t calculate_integers(int64_t x, std::string_view sign, int64_t y) {
  int64_t result = 1;
  bool overflows = false;
  if (sign == "+") {
    overflows = __builtin_add_overflow(x, y, &result);
  } else if (sign == "-") {
    overflows = __builtin_sub_overflow(x, y, &result);
  } else if (sign == "*") {
    overflows = __builtin_mul_overflow(x, y, &result);
  } else if (sign == "**") {
    for (int64_t count = x >= -1 && x <= 1 ? std::min(y, 2 + y % 2) : y; count > 0 && !overflows; --count)
      overflows = __builtin_mul_overflow(result, x, &result);
  } else if (y == -1) {
    return sign == "%" ? 0 : calculate_integers(0, "-", x);
  } else {
    const bool rounds_down = x % y != 0 && (x < 0) != (y < 0);
    result = sign == "%" ? x % y + (rounds_down ? y : 0) : x / y - rounds_down;
  }
  check_supported(!overflows, "an integer does not fit 64 bits");
  return result;
}

Value calculate_numbers(const Value& first, std::string_view sign, const Value& second) {
  const double x = first.real(), y = second.real();
  require(y != 0 || (sign != "/" && sign != "//" && sign != "%"), "it divides by zero");
  if (first.is_integral() && second.is_integral() && sign != "/" && (sign != "**" || y >= 0))
    return calculate_integers(first.integer(), sign, second.integer());
  if (sign == "+") return x + y;
  if (sign == "-") return x - y;
  if (sign == "*") return x * y;
  if (sign == "/") return x / y;
  if (sign == "**") return std::pow(x, y);
  double rest = std::fmod(x, y);
  if (rest != 0 && (rest < 0) != (y < 0)) rest += y;
  return sign == "%" ? std::copysign(rest, y) : std::round((x - rest) / y);
}

Value repeat(const Value& x, int64_t count, Budget& budget) {
  if (!x.truth()) return x;
  budget.check_size(static_cast<double>(x.is(Kind::String) ? x.text().size() : x.size()) * count);
  TracedText text;
  Values items;
  for (int64_t i = 0; i < count; ++i) {
    budget.step();
    if (x.is(Kind::String)) {
      append_text(x, text, budget);
    } else {
      std::ranges::move(items_of(x, budget), std::back_inserter(items));
    }
  }
  return x.is(Kind::String) ? Value(std::move(text)) : Value::list(std::move(items), x.list().kind);
}

/// What is added to a string that is marked safe gets escaped.
Value add_strings(const Value& x, const Value& y, Budget& budget) {
  const bool is_markup = x.is_markup() || y.is_markup();
  TracedText text;
  for (const Value* part : {&x, &y})
    append_text(is_markup && !part->is_markup() ? Value(escape_html(part->text())) : *part, text, budget);
  const Value sum(std::move(text));
  return is_markup ? sum.as_markup() : sum;
}

std::optional<Value> loop_attribute(Loop& loop, std::string_view name) {
  const int64_t index = loop.index;
  if (name == "index" || name == "index0") return index + (name == "index");
  if (name == "first") return index == 0;
  if (name == "last") return !loop.has_item(index + 1);
  if (name == "depth" || name == "depth0") return int64_t{name == "depth"};
  if (name == "previtem" || name == "nextitem") {
    const int64_t other = name == "previtem" ? index - 1 : index + 1;
    return loop.has_item(other) ? std::optional(loop.items[other]) : std::nullopt;
  }
  if (name != "length" && name != "revindex" && name != "revindex0") return {};
  loop.has_item(INT64_MAX);
  return std::ssize(loop.items) - (name == "length" ? 0 : index + (name == "revindex0"));
}

std::optional<Value> own_attribute(const Value& x, std::string_view name) {
  if (const Builtin* method = find_method(x, name)) return Value::function({method, x});
  if (x.is(Kind::Loop)) return loop_attribute(x.loop(), name);
  if (!x.is(Kind::Namespace)) return {};
  const auto found = x.space().find(name);
  return found == x.space().end() ? std::nullopt : std::optional(found->second);
}

/// Where each character starts, and then the end.
std::vector<size_t> character_starts(const Value& text, Budget& budget) {
  budget.handle_bytes(text.size());
  std::vector<size_t> starts;
  for (const Character c : Characters(text.bytes())) starts.push_back(c.begin);
  starts.push_back(text.text().size());
  return starts;
}

std::optional<Value> own_item(const Value& x, const Value& key, Budget& budget) {
  if (x.is(Kind::Dict)) {
    const Value* found = find_entry(x.entries(), key, budget);
    return found ? std::optional(*found) : std::nullopt;
  }
  if (!key.is_integral() || !(x.is(Kind::String) || (x.is(Kind::List) && x.list().has_index()))) return {};
  const std::vector<size_t> starts = x.is(Kind::String) ? character_starts(x, budget) : std::vector<size_t>();
  const int64_t length = length_of(x), index = key.integer() + (key.integer() < 0 ? length : 0);
  if (index < 0 || index >= length) return {};
  return x.is(Kind::String) ? x.text().slice({starts[index], starts[index + 1]}) : x.list().items[index];
}

Value missing(const Value& x, std::string_view name) {
  constexpr size_t kLongestQuote = 100;
  return Value::undefined(fmt::format("{} has no \"{}\"", x.description(), name.substr(0, kLongestQuote)));
}

}  // namespace

bool equal(const Value& x, const Value& y, Budget& budget) {
  budget.step();
  if (x.is_integral() && y.is_integral()) return x.integer() == y.integer();
  if (x.is_number() && y.is_number()) return x.real() == y.real();
  if (x.kind() != y.kind()) return false;
  if (x.is(Kind::Undefined) || x.shares_object(y)) return true;
  if (x.is(Kind::String)) {
    if (x.size() == y.size()) budget.handle_bytes(std::ssize(x.bytes()));
    return x.bytes() == y.bytes();
  }
  if (are_like_lists(x, y))
    return length_of(x) == length_of(y) && common_start(x.list().items, y.list().items, budget) == length_of(x);
  return x.is(Kind::Dict) && length_of(x) == length_of(y) && std::ranges::all_of(x.entries(), [&](const auto& entry) {
           const Value* other = find_entry(y.entries(), entry.first, budget);
           return other && equal(entry.second, *other, budget);
         });
}

bool less(const Value& x, const Value& y, Budget& budget) {
  budget.step();
  if (x.is_integral() && y.is_integral()) return x.integer() < y.integer();
  if (x.is_number() && y.is_number()) return x.real() < y.real();
  if (are(Kind::String, x, y)) {
    budget.handle_bytes(std::min(x.size(), y.size()));
    return x.bytes() < y.bytes();
  }
  if (!are_like_lists(x, y)) refuse(x, "<", y);
  const Values &first = x.list().items, &second = y.list().items;
  const size_t index = common_start(first, second, budget);
  return index < second.size() && (index == first.size() || less(first[index], second[index], budget));
}

bool compare(const Value& x, std::string_view sign, const Value& y, Budget& budget) {
  if (sign == "==" || sign == "!=") return equal(x, y, budget) == (sign == "==");
  if (sign == "in" || sign == "not in") return contains(y, x, budget) == (sign == "in");
  return (sign[0] == '<' ? less(x, y, budget) : less(y, x, budget)) || (sign.ends_with('=') && equal(x, y, budget));
}

Value calculate(const Value& x, std::string_view sign, const Value& y, Budget& budget) {
  const auto is_sequence = [](const Value& value) {
    return value.is(Kind::String) ||
           (value.is(Kind::List) && (value.list().kind == ListKind::List || value.list().kind == ListKind::Tuple));
  };
  if (sign == "~") return add_strings(to_text(x, budget), to_text(y, budget), budget);
  if (x.is_number() && y.is_number()) return calculate_numbers(x, sign, y);
  if (sign == "+" && are(Kind::String, x, y)) return add_strings(x, y, budget);
  if (sign == "+" && are_like_lists(x, y) && is_sequence(x)) {
    Values items = items_of(x, budget);
    std::ranges::move(items_of(y, budget), std::back_inserter(items));
    return Value::list(std::move(items), x.list().kind);
  }
  if (sign == "*" && is_sequence(x) && y.is_integral()) return repeat(x, y.integer(), budget);
  if (sign == "*" && x.is_integral() && is_sequence(y)) return repeat(y, x.integer(), budget);
  if (sign != "%" || !x.is(Kind::String)) refuse(x, sign, y);
  budget.handle_bytes(x.size());
  const bool is_tuple = y.is(Kind::List) && y.list().kind == ListKind::Tuple;
  return format_with_percents(x.text(), is_tuple ? items_of(y, budget) : Values{y}, budget);
}

int64_t truncated(const Value& number) {
  if (number.is_integral()) return number.integer();
  check_supported(std::abs(number.real()) < 0x1p63, "an integer does not fit 64 bits");
  return static_cast<int64_t>(number.real());
}

Values items_of(const Value& value, Budget& budget) {
  Values items;
  if (value.is(Kind::Undefined)) return items;
  if (value.is(Kind::String)) {
    budget.step(4 * std::ssize(value.bytes()));
    for (const Character c : Characters(value.bytes())) items.emplace_back(value.text().slice(c));
  } else if (value.is(Kind::Dict)) {
    for (const auto& [key, item] : value.entries()) items.push_back(key);
  } else {
    List& list = value.list();
    items.assign(list.items.data() + list.taken, list.items.data() + list.items.size());
    if (list.kind == ListKind::Generator) list.taken = list.items.size();
  }
  budget.step(std::ssize(items));
  return items;
}

int64_t length_of(const Value& value) {
  if (value.is(Kind::Undefined)) return 0;
  if (value.is(Kind::String)) return static_cast<int64_t>(count_characters(value.bytes()));
  if (value.is(Kind::Dict)) return std::ssize(value.entries());
  require(value.list().kind != ListKind::Generator, "a generator has no length, until \"|list\" makes it a list");
  return std::ssize(value.list().items);
}

const Value* find_entry(const Entries& entries, const Value& key, Budget& budget) {
  for (const auto& [other, value] : entries)
    if (equal(other, key, budget)) return &value;
  return nullptr;
}

void set_entry(Entries& entries, const Value& key, const Value& value, Budget& budget) {
  const auto found = std::ranges::find_if(entries, [&](const auto& entry) { return equal(entry.first, key, budget); });
  (found == entries.end() ? entries.emplace_back(key, value) : *found).second = value;
}

void sort_by_keys(Entries& entries, Budget& budget) {
  // A tree stays sound whatever the comparisons say, as they may with NaN.
  const auto order = [&](const Value& x, const Value& y) { return less(x, y, budget); };
  const std::multimap<Value, Value, decltype(order)> sorted(entries.begin(), entries.end(), order);
  entries.assign(sorted.begin(), sorted.end());
}

Value attribute_of(const Value& x, std::string_view name, Budget& budget) {
  x.require_defined();
  std::optional<Value> found = own_attribute(x, name);
  if (!found) found = own_item(x, Value(name), budget);
  return found ? *found : missing(x, name);
}

Value item_of(const Value& x, const Value& key, Budget& budget) {
  x.require_defined();
  if (key.is(Kind::String)) budget.handle_bytes(std::ssize(key.bytes()));
  std::optional<Value> found = own_item(x, key, budget);
  if (!found && key.is(Kind::String)) found = own_attribute(x, key.bytes());
  if (found) return *found;
  return key.is(Kind::String) ? missing(x, key.bytes())
                              : missing(x, key.is_integral() ? std::to_string(key.integer()) : key.description());
}

Value slice_of(const Value& x, const Value& start, const Value& stop, const Value& step, Budget& budget) {
  const bool is_text = x.is(Kind::String);
  require(is_text || x.list().has_index(), "a view or a generator has no slices, until \"|list\" makes it a list");
  const int64_t length = length_of(x);
  const int64_t stride = step.is(Kind::None) ? 1 : std::clamp(step.integer(), -length - 1, length + 1);
  require(stride != 0, "a slice has the step 0");
  const int64_t lowest = stride > 0 ? 0 : -1, highest = stride > 0 ? length : length - 1;
  const auto place = [&](const Value& bound, int64_t fallback) {
    if (bound.is(Kind::None)) return fallback;
    return std::clamp(bound.integer() + (bound.integer() < 0 ? length : 0), lowest, highest);
  };
  const int64_t first = place(start, stride > 0 ? lowest : highest), end = place(stop, stride > 0 ? highest : lowest);

  const std::vector<size_t> starts = is_text ? character_starts(x, budget) : std::vector<size_t>();
  TracedText text;
  Values items;
  for (int64_t index = first; stride > 0 ? index < end : index > end; index += stride)
    is_text ? text.append(x.text(), {starts[index], starts[index + 1]}) : items.push_back(x.list().items[index]);
  budget.step(std::ssize(items));
  return is_text ? Value(std::move(text)) : Value::list(std::move(items), x.list().kind);
}

}  // namespace cotan::text::jinja
