// Calling builtins; the global functions; and the tests.
#include "text/jinja/builtins.h"

#include <ctime>

#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace cotan::text::jinja {
namespace {

using Kind = Value::Kind;

constexpr int64_t kLongestRange = 100'000;  // as in Jinja's sandbox

Value range(const Call& call) {
  const bool has_start = call.parameters[1].has_value();
  const int64_t stop = call[has_start ? 1 : 0].integer(), step = call.get(2, int64_t{1}).integer();
  require(step != 0, "a range has the step 0");
  Values items;
  for (int64_t at = has_start ? call[0].integer() : 0; step > 0 ? at < stop : at > stop;) {
    check_supported(std::ssize(items) < kLongestRange, "a range is past the limit of {}", kLongestRange);
    items.emplace_back(at);
    if (__builtin_add_overflow(at, step, &at)) break;
  }
  call.budget.step(std::ssize(items));
  return Value::list(std::move(items), ListKind::Range);
}

Value make_dict(const Call& call) {
  require(call.rest.positional.size() <= 1, "a dict or a namespace is made from at most one other");
  Entries entries;
  for (const Value& source : call.rest.positional) {
    for (const Value& pair :
         source.is(Kind::Dict) ? pairs_of(source.entries(), call.budget) : items_of(source, call.budget)) {
      const Values parts = items_of(pair, call.budget);
      require(parts.size() == 2, "a dict is made from pairs");
      set_entry(entries, parts[0], parts[1], call.budget);
    }
  }
  for (const auto& [key, value] : call.rest.named) set_entry(entries, key, value, call.budget);
  return Value::dict(std::move(entries));
}

Value make_namespace(const Call& call) {
  const Value dict = make_dict(call);
  call.budget.step(8);
  Variables& space = call.context.namespaces.emplace_back();
  for (const auto& [key, value] : dict.entries()) {
    call.budget.handle_bytes(key.size());
    space[key.bytes()] = value;
  }
  return Value(&space);
}

Value raise_exception(const Call& call) {
  fail(ErrorKind::InvalidArgument, "{}", to_text(call[0], call.budget).bytes());
}

Value strftime_now(const Call& call) {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  char buffer[1024];
  const std::string_view text(buffer, std::strftime(buffer, sizeof buffer, call[0].bytes().c_str(), &local));
  require_utf8(text, "the date");
  call.budget.handle_bytes(sizeof buffer);
  return TracedText(text, call[0].text().origin({0, call[0].text().size()}));
}

constexpr Builtin kGlobals[] = {
    {"dict", "*", make_dict},
    {"namespace", "*", make_namespace},
    {"raise_exception", "message", raise_exception},
    {"range", "start stop step", range},
    {"strftime_now", "format", strftime_now},
};

template <Kind kKind>
Value has_kind(const Call& call) {
  return call.self.is(kKind);
}

bool holds(const Call& call, std::string_view sign) { return compare(call.self, sign, call[0], call.budget); }
Value is_equal(const Call& call) { return holds(call, "=="); }
Value is_less(const Call& call) { return holds(call, "<"); }
Value is_greater(const Call& call) { return holds(call, ">"); }

bool leaves(const Call& call, const Value& divisor, int64_t rest) {
  return equal(calculate(call.self, "%", divisor, call.budget), rest, call.budget);
}

Value is_iterable(const Call& call) {
  const Value& x = call.self;
  return x.is(Kind::Undefined) || x.is(Kind::String) || x.is(Kind::List) || x.is(Kind::Dict) || x.is(Kind::Loop);
}

Value is_sequence(const Call& call) {
  const Value& x = call.self;
  return x.is(Kind::List) ? x.list().has_index() : x.is(Kind::Undefined) || x.is(Kind::String) || x.is(Kind::Dict);
}

Value is_same(const Call& call) {
  return call.self.kind() == call[0].kind() && call.self.shares_object(call[0]) && holds(call, "==");
}

bool is_only(const Call& call, Case style) {
  const TracedText text = to_text(call.self, call.budget);
  return with_case(text, style, call.budget).bytes() == text.bytes() &&
         with_case(text, style == Case::Lower ? Case::Upper : Case::Lower, call.budget).bytes() != text.bytes();
}

constexpr Builtin kTests[] = {
    {"defined", "", [](const Call& call) -> Value { return !call.self.is(Kind::Undefined); }},
    {"undefined", "", has_kind<Kind::Undefined>},
    {"none", "", has_kind<Kind::None>},
    {"string", "", has_kind<Kind::String>},
    {"mapping", "", has_kind<Kind::Dict>},
    {"boolean", "", has_kind<Kind::Boolean>},
    {"integer", "", has_kind<Kind::Integer>},
    {"float", "", has_kind<Kind::Real>},
    {"callable", "",
     [](const Call& call) -> Value { return call.self.is(Kind::Function) || call.self.is(Kind::Undefined); }},
    {"number", "", [](const Call& call) -> Value { return call.self.is_number(); }},
    {"true", "", [](const Call& call) -> Value { return call.self.is(Kind::Boolean) && call.self.truth(); }},
    {"false", "", [](const Call& call) -> Value { return call.self.is(Kind::Boolean) && !call.self.truth(); }},
    {"iterable", "", is_iterable},
    {"sequence", "", is_sequence},
    {"lower", "", [](const Call& call) -> Value { return is_only(call, Case::Lower); }},
    {"upper", "", [](const Call& call) -> Value { return is_only(call, Case::Upper); }},
    {"even", "", [](const Call& call) -> Value { return leaves(call, int64_t{2}, 0); }},
    {"odd", "", [](const Call& call) -> Value { return leaves(call, int64_t{2}, 1); }},
    {"divisibleby", "num", [](const Call& call) -> Value { return leaves(call, call[0], 0); }},
    {"sameas", "other", is_same},
    {"in", "seq", [](const Call& call) -> Value { return holds(call, "in"); }},
    {"==", "b", is_equal},
    {"equalto", "b", is_equal},
    {"!=", "b", [](const Call& call) -> Value { return holds(call, "!="); }},
    {"<", "b", is_less},
    {"lessthan", "b", is_less},
    {"<=", "b", [](const Call& call) -> Value { return holds(call, "<="); }},
    {">", "b", is_greater},
    {"greaterthan", "b", is_greater},
    {">=", "b", [](const Call& call) -> Value { return holds(call, ">="); }},
};

}  // namespace

const Value& Call::operator[](size_t index) const {
  require(parameters[index].has_value(), "argument {} of a call is missing", index + 1);
  return *parameters[index];
}

const Builtin* find_builtin(std::span<const Builtin> table, std::string_view name) {
  const auto found = std::ranges::find(table, name, &Builtin::name);
  return found == table.end() ? nullptr : &*found;
}

const Builtin& test_named(std::string_view name) {
  static constexpr std::pair<std::string_view, std::string_view> kSigns[] = {{"eq", "=="}, {"ne", "!="}, {"lt", "<"},
                                                                             {"le", "<="}, {"gt", ">"},  {"ge", ">="}};
  for (const auto& [letters, sign] : kSigns)
    if (name == letters) name = sign;
  const Builtin* test = find_builtin(kTests, name);
  check_supported(test, "cotan lacks the test \"{}\"", name);
  return *test;
}

const Builtin* find_global(std::string_view name) { return find_builtin(kGlobals, name); }

std::vector<std::optional<Value>> bind(std::span<const std::string_view> parameters, Arguments& arguments) {
  std::vector<std::optional<Value>> bound(parameters.size());
  auto& [positional, named] = arguments;
  const auto count = std::min(std::ssize(parameters), std::ssize(positional));
  std::move(positional.begin(), positional.begin() + count, bound.begin());
  positional.erase(positional.begin(), positional.begin() + count);
  std::erase_if(named, [&](const auto& argument) {
    const size_t index = std::ranges::find(parameters, argument.first.bytes()) - parameters.begin();
    if (index == parameters.size() || bound[index]) return false;
    bound[index] = argument.second;
    return true;
  });
  return bound;
}

void require_all_bound(const Arguments& arguments, std::string_view name) {
  require(arguments.positional.empty(), "\"{}\" has too many arguments", name);
  if (!arguments.named.empty())
    fail(ErrorKind::InvalidArgument, "\"{}\" does not take \"{}\"", name, arguments.named[0].first.bytes());
}

Value invoke(const Builtin& builtin, const Value& self, Arguments arguments, Context& context) {
  std::vector<std::string_view> names;
  for (std::string_view rest = builtin.parameters; !rest.empty() && rest != "*";) {
    names.push_back(rest.substr(0, rest.find(' ')));
    rest.remove_prefix(std::min(names.back().size() + 1, rest.size()));
  }
  context.budget.step(1 + std::ssize(arguments.positional) + std::ssize(arguments.named));
  std::vector<std::optional<Value>> parameters = jinja::bind(names, arguments);
  if (!builtin.parameters.ends_with('*')) require_all_bound(arguments, builtin.name);

  // A builtin may read the strings that it gets a few times. It pays for all else itself.
  if (self.is(Kind::String)) context.budget.handle_bytes(self.size());
  for (const std::optional<Value>& given : parameters)
    if (given && given->is(Kind::String)) context.budget.handle_bytes(given->size());
  Value result = builtin.run({self, std::move(parameters), std::move(arguments), context, context.budget});
  if (result.is(Kind::String)) context.budget.handle_bytes(result.size());
  return result;
}

Values pairs_of(const Entries& entries, Budget& budget) {
  budget.step(4 * std::ssize(entries));
  Values pairs;
  for (const auto& [key, value] : entries) pairs.push_back(Value::list({key, value}, ListKind::Tuple));
  return pairs;
}

}  // namespace cotan::text::jinja
