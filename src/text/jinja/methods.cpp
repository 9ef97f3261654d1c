// The methods of strings, dicts, lists and loops. As in Jinja's sandbox, none changes its object.
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace cotan::text::jinja {
namespace {

using Kind = Value::Kind;

constexpr int64_t kNoLimit = -1;

template <Ends kEnds>
Value strip_method(const Call& call) {
  return strip(call.self.text(), call.get(0), kEnds, call.budget);
}

template <Case kCase>
Value case_method(const Call& call) {
  return with_case(call.self.text(), kCase, call.budget);
}

template <bool kFromRight>
Value split_method(const Call& call) {
  return Value::list(split(call.self.text(), call.get(0), call.get(1, kNoLimit).integer(), kFromRight, call.budget));
}

template <Ends kEnd>
bool has_affix(std::string_view text, std::string_view affix) {
  return kEnd == Ends::Left ? text.starts_with(affix) : text.ends_with(affix);
}

template <Ends kEnd>
Value test_affix(const Call& call) {
  return std::ranges::any_of(call[0].is(Kind::String) ? Values{call[0]} : items_of(call[0], call.budget),
                             [&](const Value& affix) {
                               call.budget.handle_bytes(affix.size());
                               return has_affix<kEnd>(call.self.bytes(), affix.bytes());
                             });
}

template <Ends kEnd>
Value remove_affix(const Call& call) {
  const TracedText& text = call.self.text();
  const size_t size = has_affix<kEnd>(text.bytes(), call[0].bytes()) ? call[0].text().size() : 0;
  return text.slice(kEnd == Ends::Left ? Extent{size, text.size()} : Extent{0, text.size() - size});
}

/// In characters, or -1.
template <bool kFromRight>
Value find(const Call& call) {
  if (call[0].bytes().empty()) return kFromRight ? length_of(call.self) : 0;
  const Values parts = split(call.self.text(), call[0], 1, kFromRight, call.budget);
  return parts.size() == 2 ? length_of(parts[0]) : -1;
}

Value index_in_text(const Call& call) {
  Value index = find<false>(call);
  require(index.integer() >= 0, "\"index\" does not find its string");
  return index;
}

Value count_in_text(const Call& call) {
  if (call[0].bytes().empty()) return length_of(call.self) + 1;
  return std::ssize(split(call.self.text(), call[0], kNoLimit, false, call.budget)) - 1;
}

Value partition(const Call& call) {
  const TracedText& text = call.self.text();
  const size_t begin = std::min(find_part(text.bytes(), call[0].bytes()), text.size());
  const size_t end = std::min(begin + call[0].text().size(), text.size());
  return Value::list({text.slice({0, begin}), text.slice({begin, end}), text.slice({end, text.size()})},
                     ListKind::Tuple);
}

Value join(const Call& call) {
  TracedText text;
  for (size_t index = 0; const Value& item : items_of(call[0], call.budget)) {
    if (index++ > 0) append_text(call.self, text, call.budget);
    append_text(item.text(), text, call.budget);
  }
  return text;
}

Value is_all(const Call& call, bool (*test)(char32_t)) {
  return call.self.truth() && skip_forward(call.self.bytes(), 0, test) == call.self.text().size();
}

constexpr Builtin kStringMethods[] = {
    {"strip", "chars", strip_method<Ends::Both>},
    {"lstrip", "chars", strip_method<Ends::Left>},
    {"rstrip", "chars", strip_method<Ends::Right>},
    {"lower", "", case_method<Case::Lower>},
    {"upper", "", case_method<Case::Upper>},
    {"capitalize", "", case_method<Case::Capital>},
    {"title", "", case_method<Case::Title>},
    {"split", "sep maxsplit", split_method<false>},
    {"rsplit", "sep maxsplit", split_method<true>},
    {"splitlines", "keepends",
     [](const Call& call) { return Value::list(split_lines(call.self.text(), call.flag(0), call.budget)); }},
    {"partition", "sep", partition},
    {"startswith", "prefix", test_affix<Ends::Left>},
    {"endswith", "suffix", test_affix<Ends::Right>},
    {"removeprefix", "prefix", remove_affix<Ends::Left>},
    {"removesuffix", "suffix", remove_affix<Ends::Right>},
    {"find", "sub", find<false>},
    {"rfind", "sub", find<true>},
    {"index", "sub", index_in_text},
    {"count", "sub", count_in_text},
    {"join", "iterable", join},
    {"replace", "old new count",
     [](const Call& call) -> Value {
       return replace(call.self.text(), call[0].bytes(), call[1].text(), call.get(2, kNoLimit).integer(), call.budget);
     }},
    {"format", "*",
     [](const Call& call) -> Value {
       return format_with_braces(call.self.text(), call.rest.positional, call.rest.named, call.budget);
     }},
    {"isspace", "", [](const Call& call) { return is_all(call, is_space); }},
    {"isdigit", "", [](const Call& call) { return is_all(call, is_decimal); }},
};

Value get(const Call& call) {
  const Value* found = find_entry(call.self.entries(), call[0], call.budget);
  return found ? *found : call.get(1);
}

Value values(const Call& call) {
  Values items;
  for (const auto& [key, value] : call.self.entries()) items.push_back(value);
  call.budget.step(std::ssize(items));
  return Value::list(std::move(items), ListKind::View);
}

constexpr Builtin kDictMethods[] = {
    {"get", "key default", get},
    {"items", "",
     [](const Call& call) { return Value::list(pairs_of(call.self.entries(), call.budget), ListKind::View); }},
    {"keys", "", [](const Call& call) { return Value::list(items_of(call.self, call.budget), ListKind::View); }},
    {"values", "", values},
    {"copy", "", [](const Call& call) { return call.self; }},
};

Value index_in_list(const Call& call) {
  const Values& items = call.self.list().items;
  const auto found = std::ranges::find_if(items, [&](const Value& item) { return equal(item, call[0], call.budget); });
  require(found != items.end(), "\"index\" does not find its item");
  return static_cast<int64_t>(found - items.begin());
}

Value count_in_list(const Call& call) {
  const auto is_counted = [&](const Value& item) { return equal(item, call[0], call.budget); };
  return static_cast<int64_t>(std::ranges::count_if(call.self.list().items, is_counted));
}

constexpr Builtin kListMethods[] = {
    {"index", "value", index_in_list},
    {"count", "value", count_in_list},
    {"copy", "", [](const Call& call) { return call.self; }},
};

Value cycle(const Call& call) {
  const Values& choices = call.rest.positional;
  require(!choices.empty(), "\"cycle\" has nothing to go through");
  return choices[call.self.loop().index % choices.size()];
}

constexpr Builtin kLoopMethods[] = {{"cycle", "*", cycle}};

}  // namespace

const Builtin* find_method(const Value& self, std::string_view name) {
  switch (self.kind()) {
    case Kind::String: return find_builtin(kStringMethods, name);
    case Kind::Dict: return find_builtin(kDictMethods, name);
    case Kind::List: return find_builtin(kListMethods, name);
    case Kind::Loop: return find_builtin(kLoopMethods, name);
    default: return nullptr;
  }
}

}  // namespace cotan::text::jinja
