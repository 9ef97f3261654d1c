// Takes a share of each class, in whole groups of equal inputs.
#include "data/holding_out.h"

#include <unordered_map>

#include "ir/seeds.h"

namespace cotan::data {
namespace {

/// The members that have each key, in the order of their first.
std::vector<Ints> groups_of(const std::vector<Facts>& facts, const Ints& members) {
  std::vector<Ints> groups;
  std::unordered_map<uint64_t, size_t> by_key;
  for (const int64_t member : members) {
    const auto [entry, is_new] = by_key.emplace(facts[member].key, groups.size());
    if (is_new) groups.emplace_back();
    groups[entry->second].push_back(member);
  }
  return groups;
}

/// Counts the group out of `left`, unless it has all that is left of some class.
bool spare(const std::vector<Facts>& facts, const Ints& group, std::map<int32_t, int64_t>& left) {
  bool can_be_spared = true;
  for (const int64_t member : group) can_be_spared &= --left[facts[member].label] > 0;
  if (can_be_spared) return true;
  for (const int64_t member : group) ++left[facts[member].label];
  return false;
}

}  // namespace

std::pair<Ints, Ints> hold_out(const std::vector<Facts>& facts, const Ints& members, double share, uint64_t seed) {
  const std::vector<Ints> groups = groups_of(facts, members);
  std::map<int32_t, Ints> groups_by_class;  // that of their first members
  for (const int64_t group : shuffled(std::ssize(groups), derive_seed(seed, "split")))
    groups_by_class[facts[groups[group][0]].label].push_back(group);
  std::map<int32_t, int64_t> left;
  for (const int64_t member : members) ++left[facts[member].label];

  // What rounding leaves over goes to the next class, so that many small classes still give their share.
  std::vector<bool> is_held(facts.size());
  int64_t seen = 0, taken = 0;
  for (const auto& [label, candidates] : groups_by_class) {
    for (const int64_t group : candidates) seen += std::ssize(groups[group]);
    for (const int64_t index : candidates) {
      const Ints& group = groups[index];
      const bool comes_closer = 2 * taken + std::ssize(group) <= 2 * share * seen;
      if (!comes_closer || !spare(facts, group, left)) continue;
      taken += std::ssize(group);
      for (const int64_t member : group) is_held[member] = true;
    }
  }
  std::pair<Ints, Ints> parts;
  for (const int64_t member : members) (is_held[member] ? parts.second : parts.first).push_back(member);
  return parts;
}

}  // namespace cotan::data
