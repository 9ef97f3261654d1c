// Tables of names, which are copied only when a shared one is added to.
#include "ir/name_index.h"

#include <unordered_map>

namespace cotan {

struct NameIndex::Table {
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };
  std::unordered_map<std::string, size_t, Hash, std::equal_to<>> places;
};

std::optional<size_t> NameIndex::find(std::string_view name) const {
  if (!table_) return std::nullopt;
  const auto found = table_->places.find(name);
  return found == table_->places.end() ? std::nullopt : std::optional(found->second);
}

size_t NameIndex::add(std::string_view name) {
  if (!table_) table_ = std::make_shared<Table>();
  // Taking a reference, unlike reading the count alone, comes after the reads of a thread that has just let go.
  if (std::shared_ptr(table_).use_count() > 2) table_ = std::make_shared<Table>(*table_);
  return table_->places.try_emplace(std::string(name), size()).first->second;
}

size_t NameIndex::size() const { return table_ ? table_->places.size() : 0; }

std::vector<std::string> NameIndex::names() const {
  if (!table_) return {};
  std::vector<std::string> names(size());
  for (const auto& [name, place] : table_->places) names[place] = name;
  return names;
}

std::optional<ValueId> NamedValues::find(std::string_view name) const {
  const std::optional<size_t> place = names.find(name);
  return place ? values[*place] : std::nullopt;
}

void NamedValues::set(std::string_view name, ValueId value) {
  const size_t place = names.add(name);
  values.resize(names.size());
  values[place] = value;
}

}  // namespace cotan
