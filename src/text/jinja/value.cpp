// The values of a template.
#include "text/jinja/value.h"

#include <sstream>

#include "text/checks.h"
#include "text/json.h"

namespace cotan::text::jinja {
namespace {

constexpr int kDeepestValue = 100;  // printing, comparing and freeing all recurse

constexpr std::string_view kDescriptions[] = {"undefined",   "none",     "a boolean", "an integer",
                                              "a float",     "a string", "a list",    "a dict",
                                              "a namespace", "a loop",   "a function"};

}  // namespace

Value::Value(TracedText text) : kind_(Kind::String) {
  size_ += static_cast<int64_t>(text.size());
  object_ = std::make_shared<TracedText>(std::move(text));
}

Value Value::undefined(std::string reason) {
  return {Kind::Undefined, std::make_shared<std::string>(std::move(reason))};
}

void Value::hold(const Value& part) {
  check_supported(part.depth_ < kDeepestValue, "its lists nest past the limit of {}", kDeepestValue);
  depth_ = std::max<uint8_t>(depth_, part.depth_ + 1);
  size_ += part.size_;
}

Value Value::list(Values items, ListKind kind) {
  Value value(Kind::List, std::make_shared<List>(List{std::move(items), kind}));
  for (const Value& item : value.list().items) value.hold(item);
  return value;
}

Value Value::dict(Entries entries) {
  Value value(Kind::Dict, std::make_shared<Entries>(std::move(entries)));
  for (const auto& [key, item] : value.entries()) {
    value.hold(key);
    value.hold(item);
  }
  return value;
}

Value Value::loop(std::shared_ptr<Loop> loop, const Value& over) {
  Value value(Kind::Loop, std::move(loop));
  value.hold(over);
  return value;
}

Value Value::function(Function function) {
  Value value(Kind::Function, std::make_shared<Function>(std::move(function)));
  value.hold(value.function().self);
  return value;
}

Value Value::as_markup() const {
  Value marked = *this;
  marked.integer_ = 1;
  return marked;
}

std::string_view Value::description() const { return kDescriptions[static_cast<int>(kind_)]; }

bool Value::truth() const {
  switch (kind_) {
    case Kind::Undefined:
    case Kind::None: return false;
    case Kind::Boolean:
    case Kind::Integer:
    case Kind::Real: return real() != 0;
    case Kind::String: return text().size() > 0;
    case Kind::List: return !list().items.empty() || list().kind == ListKind::Generator;
    case Kind::Dict: return !entries().empty();
    default: return true;
  }
}

void Value::require_defined() const {
  if (is(Kind::Undefined)) fail(ErrorKind::InvalidArgument, "{}", *static_cast<std::string*>(object_.get()));
}

void* Value::object(Kind kind) const {
  if (is(kind)) return object_.get();
  require_defined();
  fail(ErrorKind::InvalidArgument, "{} is where {} is needed", description(), kDescriptions[static_cast<int>(kind)]);
}

int64_t Value::integer() const {
  if (!is_integral()) object(Kind::Integer);
  return integer_;
}

double Value::real() const {
  if (!is_number()) object(Kind::Real);
  return is(Kind::Real) ? real_ : static_cast<double>(integer_);
}

const TracedText& Value::text() const { return *static_cast<TracedText*>(object(Kind::String)); }
List& Value::list() const { return *static_cast<List*>(object(Kind::List)); }
const Entries& Value::entries() const { return *static_cast<Entries*>(object(Kind::Dict)); }
Variables& Value::space() const { return *static_cast<Variables*>(object(Kind::Namespace)); }
Loop& Value::loop() const { return *static_cast<Loop*>(object(Kind::Loop)); }
const Function& Value::function() const { return *static_cast<Function*>(object(Kind::Function)); }

bool Loop::has_item(int64_t wanted) {
  while (wanted >= std::ssize(items) && fetch && fetch()) continue;
  return wanted >= 0 && wanted < std::ssize(items);
}

std::optional<double> parse_real(std::string_view text) {
  std::istringstream stream{std::string(text)};
  stream.imbue(std::locale::classic());
  double number = 0;
  return stream >> number && stream.eof() ? std::optional(number) : std::nullopt;
}

Value from_json(const Json& json, Origin origin) {
  Values items;
  Entries entries;
  switch (json.kind()) {
    case Json::Kind::Null: return None{};
    case Json::Kind::Boolean: return json.boolean();
    case Json::Kind::String: return TracedText(json.string(), origin);
    case Json::Kind::Number:
      if (json.literal().find_first_not_of("-0123456789") == kNowhere) return json.integer();
      if (const std::optional<double> number = parse_real(json.literal())) return *number;
      return json.real();
    case Json::Kind::Array:
      for (const Json& item : json.items()) items.push_back(from_json(item, origin));
      return Value::list(std::move(items));
    default:
      for (const Json& item : json.members())
        entries.emplace_back(TracedText(item.key(), origin), from_json(item, origin));
      return Value::dict(std::move(entries));
  }
}

}  // namespace cotan::text::jinja
