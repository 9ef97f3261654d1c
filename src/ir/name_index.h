// Finding things by name, in tables that many graphs can share.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cotan/graph.h"

namespace cotan {

/// Gives each name a place, counting from 0. Copies share one table until a name is added.
class NameIndex {
 public:
  std::optional<size_t> find(std::string_view name) const;
  /// Of a name that is there.
  size_t at(std::string_view name) const { return find(name).value(); }
  /// The name's place, which for a new one is the next.
  size_t add(std::string_view name);
  size_t size() const;
  /// By place.
  std::vector<std::string> names() const;

 private:
  struct Table;
  std::shared_ptr<Table> table_;
};

/// Values of one graph, by name. An import has thousands, and takes their names from the file's index.
struct NamedValues {
  NameIndex names;
  std::vector<std::optional<ValueId>> values;  ///< By place.

  std::optional<ValueId> find(std::string_view name) const;
  void set(std::string_view name, ValueId value);
};

}  // namespace cotan
