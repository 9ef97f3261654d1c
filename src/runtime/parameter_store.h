// Parameters on a device, shared by every program that runs against them.
#pragma once

#include <map>
#include <mutex>
#include <set>
#include <shared_mutex>

#include "ir/seed_source.h"
#include "ir/stowage.h"

namespace cotan {

class Program;

/// Thread-safe. Programs that only read run side by side; one that updates, and `set`, have the store to themselves.
class ParameterStore {
 public:
  explicit ParameterStore(Device device) : device_(device) {}
  /// Shares the other's values, and what was hoisted from them, until either changes.
  ParameterStore(const ParameterStore& other);

  /// The value is shared until a program updates it, and then copied.
  void set(const std::string& name, TensorArg value);
  /// A read-only snapshot on the host, or a null tensor.
  Tensor get(const std::string& name) const;
  /// The same without a copy of what is on the host, for an owner that runs no program while it reads the result.
  Tensor peek(const std::string& name) const;

  SeedSource seeds;  ///< For the runs against this store. A copy starts again.

 private:
  friend class Program;

  struct Entry {
    TensorArg value;  ///< As given, until a program gives it its type and moves it to the device. Frozen if shared.
    uint64_t version;
    Tensor initial;             ///< What a graph gave it, if it was never set.
    std::set<uint64_t> equals;  ///< The serial numbers of other graphs' tensors that were found equal to that.
  };
  struct Hoisted {
    Tensor value;
    std::vector<Stowage::Claim> claims;  ///< Of the parameters that are stowed in it.
    std::vector<uint64_t> versions;      ///< Of the parameters that it was computed from.
    bool is_false = false;               ///< Whether it is an assumption that they do not meet.
  };
  /// All that one program needs from the store, good while the store's epoch is this one.
  struct Binding {
    std::weak_ptr<const Program> program;
    uint64_t epoch = 0;
    std::vector<Tensor> params;  ///< Leased.
    std::vector<Entry*> updated;
    std::vector<std::shared_ptr<const Hoisted>> hoisted;
    bool meets_assumptions = true;
    bool is_for_instances = false;  ///< The parameters that the program updates are then null.
  };

  /// The parameter with its declared type. `initial`, which may be null, is for one that is not set. The caller holds
  /// `tables_`.
  Entry& declared(const std::string& name, const TensorType& type, const Tensor& initial, bool widen);
  /// The caller holds `tables_`.
  void move_to_device(Entry& entry) const;
  /// Null unless it is there and current. The caller holds `tables_`.
  std::shared_ptr<const Hoisted> find_hoisted(const std::string& key, const std::vector<uint64_t>& versions) const;
  std::shared_ptr<Binding> find_binding(const Program* program) const;
  /// Also forgets the bindings of programs that are gone, and what only those had hoisted.
  void add_binding(const Program* program, const std::shared_ptr<Binding>& binding);

  Device device_;
  mutable std::shared_mutex contents_;  ///< Held throughout a run. Guards the data, and `epoch_`.
  std::mutex hoisting_;        ///< Held while hoisted values are computed, so that two programs do not both make one.
  mutable std::mutex tables_;  ///< Held briefly. Guards the maps.
  uint64_t epoch_ = 1;         ///< Rises with every change, and numbers the versions.
  std::map<std::string, Entry> entries_;
  std::map<std::string, std::weak_ptr<const Hoisted>> hoisted_;
  std::vector<std::shared_ptr<const Hoisted>> inherited_;  ///< Keeps a copy's hoisted values until its first binding.
  std::map<const Program*, std::shared_ptr<Binding>> bindings_;
};

}  // namespace cotan
