// Filters, tests, methods and global functions. Each is a row of a table.
#pragma once

#include <deque>
#include <span>

#include "text/jinja/budget.h"
#include "text/jinja/value.h"

namespace cotan::text::jinja {

/// What lasts for one rendering.
struct Context {
  Budget budget;
  std::deque<Variables> namespaces;
};

struct Arguments {
  Values positional;
  Entries named;
};

/// What a builtin is given. Arguments with the keyword of a parameter have moved to its place.
struct Call {
  const Value& self;  ///< What is filtered or tested, or has the method.
  std::vector<std::optional<Value>> parameters;
  Arguments rest;
  Context& context;
  Budget& budget;

  /// Throws if it was not given.
  const Value& operator[](size_t index) const;
  Value get(size_t index, const Value& fallback = None{}) const { return parameters[index].value_or(fallback); }
  bool flag(size_t index) const { return get(index).truth(); }
};

struct Builtin {
  std::string_view name;
  /// With spaces between. A last "*" takes any further arguments.
  std::string_view parameters;
  Value (*run)(const Call&);
};

const Builtin* find_builtin(std::span<const Builtin> table, std::string_view name);

// These throw for a name that cotan lacks.
const Builtin& filter_named(std::string_view name);
const Builtin& test_named(std::string_view name);
// And these are null.
const Builtin* find_method(const Value& self, std::string_view name);
const Builtin* find_global(std::string_view name);

/// Puts arguments in the places of the parameters, and leaves the others in `arguments`.
std::vector<std::optional<Value>> bind(std::span<const std::string_view> parameters, Arguments& arguments);
/// For what takes no others.
void require_all_bound(const Arguments& arguments, std::string_view name);
Value invoke(const Builtin& builtin, const Value& self, Arguments arguments, Context& context);

/// A dict's items as pairs.
Values pairs_of(const Entries& entries, Budget& budget);

}  // namespace cotan::text::jinja
