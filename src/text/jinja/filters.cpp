// Jinja's filters, with Transformers' own `tojson`.
#include <charconv>
#include <cmath>

#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace cotan::text::jinja {
namespace {

using Kind = Value::Kind;

TracedText text_of(const Call& call) { return to_text(call.self, call.budget); }
Values items(const Call& call) { return items_of(call.self, call.budget); }
Value generator(Values values) { return Value::list(std::move(values), ListKind::Generator); }
Value no_item() { return Value::undefined("an empty list has no such item"); }

// Text.

template <Case kCase>
Value case_filter(const Call& call) {
  return with_case(text_of(call), kCase, call.budget);
}

Value replace_filter(const Call& call) {
  const int64_t most = call.get(2).is(Kind::None) ? -1 : call[2].integer();
  return replace(text_of(call), to_text(call[0], call.budget).bytes(), to_text(call[1], call.budget), most,
                 call.budget);
}

/// So many spaces, or the string itself.
Value indentation(const Value& width, Budget& budget) {
  return width.is(Kind::String) ? width : calculate(Value(" "), "*", width, budget);
}

Value indent(const Call& call) {
  const Value margin = indentation(call.get(0, int64_t{4}), call.budget);
  TracedText ended = call.self.text(), result;
  ended.append("\n");
  for (size_t index = 0; const Value& line : split_lines(ended, false, call.budget)) {
    if (index > 0) result.append("\n");
    if (index++ == 0 ? call.flag(1) : line.truth() || call.flag(2)) append_text(margin, result, call.budget);
    result.append(line.text());
  }
  return result;
}

Value escape(const Call& call) {
  return call.self.is_markup() ? call.self : Value(escape_html(text_of(call))).as_markup();
}

Value tojson(const Call& call) {
  JsonStyle style{.only_ascii = call.flag(0), .sorts_keys = call.flag(3)};
  if (!call.get(1).is(Kind::None)) {
    style.indent = indentation(call[1], call.budget).bytes();
    style.after_item = ",";
  }
  if (!call.get(2).is(Kind::None)) {
    const Values separators = items_of(call[2], call.budget);
    require(separators.size() == 2, "\"tojson\" takes two separators");
    style.after_item = to_text(separators[0], call.budget).bytes();
    style.after_key = to_text(separators[1], call.budget).bytes();
  }
  return to_json(call.self, style, call.budget);
}

// Numbers.

/// None if it is no number, and no string spells one.
Value number_of(const Call& call) {
  call.self.require_defined();
  if (!call.self.is(Kind::String)) return call.self.is_number() ? call.self : None{};
  const std::string text = strip(call.self.text(), None{}, Ends::Both, call.budget).bytes();
  int64_t integer = 0;
  const auto [end, fault] = std::from_chars(text.data(), text.data() + text.size(), integer);
  if (fault == std::errc() && end == text.data() + text.size()) return integer;
  call.budget.step(16);
  const std::optional<double> real = parse_real(text);
  return real ? Value(*real) : None{};
}

Value to_integer(const Call& call) {
  const Value number = number_of(call);
  return number.is_number() ? truncated(number) : call.get(0, int64_t{0});
}

Value to_real(const Call& call) {
  const Value number = number_of(call);
  return number.is_number() ? number.real() : call.get(0, 0.0);
}

Value absolute(const Call& call) {
  return calculate(call.self, "*", int64_t{std::signbit(call.self.real()) ? -1 : 1}, call.budget);
}

Value round_filter(const Call& call) {
  constexpr int64_t kMostDigits = 20;
  const int64_t digits = call.get(0, int64_t{0}).integer();
  check_supported(digits >= 0 && digits <= kMostDigits, "cotan rounds to between 0 and {} digits", kMostDigits);
  const std::string method = call.get(1, Value("common")).bytes();
  const double x = call.self.real(), scale = std::pow(10.0, digits);
  if (method == "floor" || method == "ceil")
    return (method == "floor" ? std::floor(x * scale) : std::ceil(x * scale)) / scale;
  require(method == "common", "\"round\" has no method \"{}\"", method);
  call.budget.step(32);
  return call.self.is_integral() ? Value(call.self.integer())
                                 : parse_real(fmt::format("{:.{}f}", x, digits)).value_or(x);
}

// Lists.

/// Follows a path such as "function.name", or with none, stays.
Value follow(Value item, const Value& path, Budget& budget) {
  if (path.is(Kind::None)) return item;
  if (!path.is(Kind::String)) return item_of(item, path, budget);
  budget.handle_bytes(path.size());
  for (const Value& part : split(path.text(), Value("."), -1, false, budget)) {
    const std::string& name = part.bytes();
    int64_t index = 0;
    const bool is_index =
        part.truth() && std::from_chars(name.data(), name.data() + name.size(), index).ptr == name.data() + name.size();
    item = item_of(item, is_index ? index : part, budget);
  }
  return item;
}

/// Each item with what it is compared by.
Entries keyed(const Values& values, bool minds_case, const Value& path, Budget& budget) {
  Entries entries;
  for (const Value& item : values) {
    Value key = follow(item, path, budget);
    if (!minds_case && key.is(Kind::String)) key = with_case(to_text(key, budget), Case::Lower, budget);
    entries.emplace_back(key, item);
  }
  return entries;
}

Value sorted(Entries entries, bool is_reversed, Budget& budget) {
  // Reversing twice keeps equal items in their order.
  if (is_reversed) std::ranges::reverse(entries);
  sort_by_keys(entries, budget);
  if (is_reversed) std::ranges::reverse(entries);
  Values values;
  for (const auto& [key, item] : entries) values.push_back(item);
  return Value::list(std::move(values));
}

Value sort(const Call& call) {
  return sorted(keyed(items(call), call.flag(1), call.get(2), call.budget), call.flag(0), call.budget);
}

Value sort_dict(const Call& call) {
  const int64_t by = call.get(1, Value("key")).bytes() == "value";
  return sorted(keyed(pairs_of(call.self.entries(), call.budget), call.flag(0), by, call.budget), call.flag(2),
                call.budget);
}

template <bool kIsGreatest>
Value extreme(const Call& call) {
  const Value order = sorted(keyed(items(call), call.flag(0), call.get(1), call.budget), kIsGreatest, call.budget);
  return order.truth() ? order.list().items.front() : no_item();
}

Value unique(const Call& call) {
  Entries seen;
  Values values;
  for (const auto& [key, item] : keyed(items(call), call.flag(0), call.get(1), call.budget)) {
    set_entry(seen, key, item, call.budget);
    if (seen.size() > values.size()) values.push_back(item);
  }
  return generator(std::move(values));
}

Value first(const Call& call) {
  if (!call.self.is(Kind::List) || call.self.list().kind != ListKind::Generator)
    return call.self.truth() ? items(call).front() : no_item();
  List& list = call.self.list();
  return list.taken < list.items.size() ? list.items[list.taken++] : no_item();
}

Value last(const Call& call) { return length_of(call.self) > 0 ? items(call).back() : no_item(); }

Value reverse(const Call& call) {
  if (call.self.is(Kind::String)) return slice_of(call.self, None{}, None{}, int64_t{-1}, call.budget);
  Values values = items(call);
  std::ranges::reverse(values);
  const bool is_generator = call.self.is(Kind::List) && call.self.list().kind == ListKind::Generator;
  return Value::list(std::move(values), is_generator ? ListKind::List : ListKind::Generator);
}

Value join(const Call& call) {
  TracedText text;
  for (size_t index = 0; const Value& item : items(call)) {
    if (index++ > 0 && call.parameters[0]) append_text(call[0], text, call.budget);
    append_text(follow(item, call.get(1), call.budget), text, call.budget);
  }
  return text;
}

Value sum(const Call& call) {
  Value total = call.get(1, int64_t{0});
  for (const Value& item : items(call))
    total = calculate(total, "+", follow(item, call.get(0), call.budget), call.budget);
  return total;
}

Value map(const Call& call) {
  Arguments rest = call.rest;
  Values values = call.self.truth() ? items(call) : Values();
  if (rest.positional.empty()) {
    constexpr std::string_view kNames[] = {"attribute", "default"};
    const auto given = jinja::bind(kNames, rest);
    require_all_bound(rest, "map");
    require(given[0].has_value(), "\"map\" needs a filter or an attribute");
    for (Value& item : values) {
      item = follow(item, *given[0], call.budget);
      if (item.is(Kind::Undefined) && given[1] && !given[1]->is(Kind::None)) item = *given[1];
    }
  } else {
    const Builtin& filter = filter_named(rest.positional[0].bytes());
    check_supported(filter.name != "map", "cotan does not map \"map\"");
    rest.positional.erase(rest.positional.begin());
    for (Value& item : values) item = invoke(filter, item, rest, call.context);
  }
  return generator(std::move(values));
}

template <bool kKeeps, bool kHasAttribute>
Value select(const Call& call) {
  const Value test = call.get(kHasAttribute ? 1 : 0);
  Values values = call.self.truth() ? items(call) : Values();
  std::erase_if(values, [&](const Value& item) {
    Value verdict = kHasAttribute ? follow(item, call[0], call.budget) : item;
    if (!test.is(Kind::None)) verdict = invoke(test_named(test.bytes()), verdict, call.rest, call.context);
    return verdict.truth() != kKeeps;
  });
  return generator(std::move(values));
}

Value items_filter(const Call& call) {
  return generator(call.self.is(Kind::Undefined) ? Values() : pairs_of(call.self.entries(), call.budget));
}

Value length(const Call& call) { return length_of(call.self); }

Value or_default(const Call& call) {
  const bool is_missing = call.self.is(Kind::Undefined) || (call.flag(1) && !call.self.truth());
  return is_missing ? call.get(0, Value("")) : call.self;
}

constexpr Builtin kFilters[] = {
    {"trim", "chars",
     [](const Call& call) -> Value { return strip(text_of(call), call.get(0), Ends::Both, call.budget); }},
    {"length", "", length},
    {"count", "", length},
    {"default", "default_value boolean", or_default},
    {"d", "default_value boolean", or_default},
    {"string", "", [](const Call& call) { return call.self.is(Kind::String) ? call.self : text_of(call); }},
    {"lower", "", case_filter<Case::Lower>},
    {"upper", "", case_filter<Case::Upper>},
    {"capitalize", "", case_filter<Case::Capital>},
    {"title", "", case_filter<Case::TitleWords>},
    {"replace", "old new count", replace_filter},
    {"indent", "width first blank", indent},
    {"format", "*",
     [](const Call& call) -> Value { return format_with_percents(text_of(call), call.rest.positional, call.budget); }},
    {"safe", "", [](const Call& call) { return Value(text_of(call)).as_markup(); }},
    {"escape", "", escape},
    {"e", "", escape},
    {"tojson", "ensure_ascii indent separators sort_keys", tojson},
    {"int", "default", to_integer},
    {"float", "default", to_real},
    {"abs", "", absolute},
    {"round", "precision method", round_filter},
    {"list", "", [](const Call& call) { return Value::list(items(call)); }},
    {"items", "", items_filter},
    {"first", "", first},
    {"last", "", last},
    {"reverse", "", reverse},
    {"join", "d attribute", join},
    {"sum", "attribute start", sum},
    {"sort", "reverse case_sensitive attribute", sort},
    {"dictsort", "case_sensitive by reverse", sort_dict},
    {"min", "case_sensitive attribute", extreme<false>},
    {"max", "case_sensitive attribute", extreme<true>},
    {"unique", "case_sensitive attribute", unique},
    {"map", "*", map},
    {"select", "test *", select<true, false>},
    {"reject", "test *", select<false, false>},
    {"selectattr", "attribute test *", select<true, true>},
    {"rejectattr", "attribute test *", select<false, true>},
};

}  // namespace

const Builtin& filter_named(std::string_view name) {
  const Builtin* filter = find_builtin(kFilters, name);
  check_supported(filter, "cotan lacks the filter \"{}\"", name);
  return *filter;
}

}  // namespace cotan::text::jinja
