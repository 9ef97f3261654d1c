// The values of a template, which behave as Python's do.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "text/traced_text.h"

namespace cotan::text {
class Json;
}

namespace cotan::text::jinja {

struct None {};
struct List;
struct Loop;
struct Function;
class Value;
using Values = std::vector<Value>;
using Entries = std::vector<std::pair<Value, Value>>;
using Variables = std::map<std::string, Value, std::less<>>;

/// Python's kinds of sequence. A view or a generator has no index, and a generator can be read once, and has no length.
enum class ListKind { List, Tuple, Range, View, Generator };

/// Cheap to copy. Only namespaces, loops and generators ever change.
class Value {
 public:
  enum class Kind : uint8_t { Undefined, None, Boolean, Integer, Real, String, List, Dict, Namespace, Loop, Function };

  Value(None /*none*/ = {}) {}
  template <std::same_as<bool> Bool>
  Value(Bool truth) : kind_(Kind::Boolean), integer_(truth) {}
  Value(int64_t number) : kind_(Kind::Integer), integer_(number) {}
  Value(double number) : kind_(Kind::Real), real_(number) {}
  Value(TracedText text);
  explicit Value(std::string_view text) : Value(TracedText(text)) {}
  /// A namespace, which the interpreter owns, so that one may hold itself.
  explicit Value(Variables* space) : kind_(Kind::Namespace), object_(std::shared_ptr<void>(), space) {}

  /// `reason` is the error for any use that needs a value.
  static Value undefined(std::string reason);
  static Value list(Values items, ListKind kind = ListKind::List);
  /// With no key twice.
  static Value dict(Entries entries);
  static Value loop(std::shared_ptr<Loop> loop, const Value& over);
  static Value function(Function function);
  /// The same string, marked as `|safe` does.
  Value as_markup() const;

  Kind kind() const { return kind_; }
  bool is(Kind kind) const { return kind_ == kind; }
  bool is_integral() const { return is(Kind::Boolean) || is(Kind::Integer); }
  bool is_number() const { return is_integral() || is(Kind::Real); }
  bool is_markup() const { return is(Kind::String) && integer_; }
  /// Such as "a string".
  std::string_view description() const;
  /// About the bytes that it would take with nothing shared.
  int64_t size() const { return size_; }
  /// Whether the two are one object.
  bool shares_object(const Value& other) const { return object_ == other.object_; }

  bool truth() const;
  /// Throws for an undefined value.
  void require_defined() const;

  // These throw for a value of another kind.
  int64_t integer() const;
  double real() const;
  const TracedText& text() const;
  const std::string& bytes() const { return text().bytes(); }
  List& list() const;
  const Entries& entries() const;
  Variables& space() const;
  Loop& loop() const;
  const Function& function() const;

 private:
  Value(Kind kind, std::shared_ptr<void> object) : kind_(kind), object_(std::move(object)) {}
  void hold(const Value& part);
  void* object(Kind kind) const;

  Kind kind_ = Kind::None;
  uint8_t depth_ = 0;
  int64_t size_ = sizeof(Value);
  int64_t integer_ = 0;
  double real_ = 0;
  std::shared_ptr<void> object_;
};

struct List {
  Values items;
  ListKind kind;
  size_t taken = 0;  ///< From a generator.

  bool has_index() const { return kind != ListKind::View && kind != ListKind::Generator; }
};

/// A loop's items are fetched as late as they can be, since its filter may read what its body sets.
struct Loop {
  Values items;
  int64_t index = 0;
  std::function<bool()> fetch;  ///< Adds to `items`, or else is false. Empty once the loop is over.

  bool has_item(int64_t wanted);
};

struct Builtin;
struct Statement;
struct Scope;

/// A builtin with what it is a method of, or a macro with the scope that it was written in.
struct Function {
  const Builtin* builtin = nullptr;
  Value self;
  const Statement* macro = nullptr;
  std::weak_ptr<Scope> scope;
};

/// Whatever the locale.
std::optional<double> parse_real(std::string_view text);
Value from_json(const Json& json, Origin origin);

}  // namespace cotan::text::jinja
