// The programs that every Func of the process has compiled, by signature, least recently used first to go.
#include "runtime/program_cache.h"

#include <list>
#include <unordered_map>
#include <utility>

#include "ir/same_data.h"
#include "runtime/program.h"
#include "runtime/registry.h"

namespace cotan {
namespace {

struct Key {
  const void* owner;
  Device device;
  PrecisionPolicy policy;
  int threads;
  ComputeUnits compute_units;
  Digest part;
  bool operator==(const Key&) const = default;
};

Key key_of(const CacheKey& call) {
  const Session& session = call.session;
  return {call.owner, session.device(), session.policy(), session.threads(), session.compute_units(), call.part};
}

/// The same for feeds in any order.
size_t hash_of(const Key& key, const Feeds& feeds) {
  size_t total = std::hash<const void*>()(key.owner) ^ key.part.low;
  for (const Feed& feed : feeds) {
    size_t hash = std::hash<std::string>()(feed.name);
    for (const int64_t size : feed.value.tensor.shape()) hash = (hash + size) * 0x9e3779b97f4a7c15;
    total += hash ^ hash >> 32;
  }
  return total;
}

struct Entry {
  struct Fed {
    std::string name;
    TensorType type;
    bool is_flat;
    Tensor value;  ///< Only of a feed that decided a shape or a branch.
  };

  bool matches(const Key& other, const Feeds& feeds) const {
    if (key != other || signature.size() != feeds.size()) return false;
    return std::all_of(signature.begin(), signature.end(), [&](const Fed& fed) {
      return std::any_of(feeds.begin(), feeds.end(), [&](const Feed& feed) {
        const Tensor& tensor = feed.value.tensor;
        if (feed.name != fed.name || tensor.type() != fed.type || feed.value.is_flat != fed.is_flat) return false;
        return !fed.value || same_data(tensor, fed.value);
      });
    });
  }

  Key key;
  size_t hash = 0;
  std::vector<Fed> signature;
  size_t bytes = 0;  ///< Guarded by the cache's mutex.

  std::mutex compiling;
  std::optional<Graph> graph;  ///< Until it is compiled.
  std::shared_ptr<const Program> program;
  std::shared_ptr<const Stage> stage;  ///< In place of those two.
};
using EntryPtr = std::shared_ptr<Entry>;

class Cache {
 public:
  EntryPtr find(const Key& key, size_t hash, const Feeds& feeds) {
    const std::lock_guard lock(mutex_);
    return find_locked(key, hash, feeds);
  }

  /// Gives the entry that is there instead, if another thread was faster.
  EntryPtr insert(const EntryPtr& entry, const Feeds& feeds) {
    const std::lock_guard lock(mutex_);
    if (EntryPtr other = find_locked(entry->key, entry->hash, feeds)) return other;
    by_hash_.emplace(entry->hash, by_use_.insert(by_use_.end(), entry));
    return entry;
  }

  /// Counts a newly compiled entry, unless it was dropped meanwhile.
  void charge(Entry& entry, size_t bytes) {
    Removed removed;
    const std::lock_guard lock(mutex_);
    if (find_index(entry) != by_hash_.end()) bytes_ += bytes - std::exchange(entry.bytes, bytes);
    trim(removed);
  }

  template <class Predicate>
  void remove_if(Predicate should_go) {
    Removed removed;
    const std::lock_guard lock(mutex_);
    for (auto at = by_use_.begin(); at != by_use_.end();) {
      if (const auto place = at++; should_go(**place)) remove(place, removed);
    }
  }

  void set_limit(size_t bytes) {
    Removed removed;
    const std::lock_guard lock(mutex_);
    limit_ = bytes;
    trim(removed);
  }

  size_t bytes() {
    const std::lock_guard lock(mutex_);
    return bytes_;
  }

 private:
  using Order = std::list<EntryPtr>;
  using Index = std::unordered_multimap<size_t, Order::iterator>;
  /// Declared before the lock, so that programs are destroyed after it is released.
  using Removed = Order;

  EntryPtr find_locked(const Key& key, size_t hash, const Feeds& feeds) {
    for (auto [at, end] = by_hash_.equal_range(hash); at != end; ++at) {
      if (!(*at->second)->matches(key, feeds)) continue;
      by_use_.splice(by_use_.end(), by_use_, at->second);
      return *at->second;
    }
    return nullptr;
  }

  Index::iterator find_index(const Entry& entry) {
    for (auto [at, end] = by_hash_.equal_range(entry.hash); at != end; ++at) {
      if (at->second->get() == &entry) return at;
    }
    return by_hash_.end();
  }

  void remove(Order::iterator place, Removed& removed) {
    bytes_ -= (*place)->bytes;
    by_hash_.erase(find_index(**place));
    removed.splice(removed.end(), by_use_, place);
  }

  void trim(Removed& removed) {
    while (bytes_ > limit_) remove(by_use_.begin(), removed);
  }

  std::mutex mutex_;
  Order by_use_;
  Index by_hash_;
  size_t bytes_ = 0;
  size_t limit_ = size_t{1} << 30;
};

Cache& cache() {
  static Cache& instance = *new Cache;  // never destroyed: a static Func, or another thread, may outlive it
  return instance;
}

EntryPtr find_entry(const CacheKey& call) {
  const Key key = key_of(call);
  return cache().find(key, hash_of(key, call.feeds), call.feeds);
}

EntryPtr make_entry(const CacheKey& call, const Feeds& decisive) {
  auto entry = std::make_shared<Entry>();
  entry->key = key_of(call);
  entry->hash = hash_of(entry->key, call.feeds);
  for (const auto& [name, given] : call.feeds) {
    entry->signature.push_back({name, given.tensor.type(), given.is_flat});
    for (const Feed& read : decisive) {
      if (read.name == name) entry->signature.back().value = read.value.tensor;
    }
  }
  return entry;
}

std::shared_ptr<const Program> program_of(Entry& entry, const Session& session) {
  const std::lock_guard lock(entry.compiling);
  if (entry.program) return entry.program;
  try {
    entry.program = std::make_shared<Program>(*entry.graph, session);
  } catch (...) {
    cache().remove_if([&](const Entry& other) { return &other == &entry; });
    throw;
  }
  entry.graph.reset();
  cache().charge(entry, entry.program->resident_bytes());
  return entry.program;
}

}  // namespace

std::shared_ptr<const Program> find_compiled(const CacheKey& key) {
  const EntryPtr entry = find_entry(key);
  return entry ? program_of(*entry, key.session) : nullptr;
}

std::shared_ptr<const Program> add_program(const CacheKey& key, const Feeds& decisive, Graph graph) {
  EntryPtr entry = make_entry(key, decisive);
  entry->graph = std::move(graph);
  entry = cache().insert(entry, key.feeds);
  return program_of(*entry, key.session);
}

std::shared_ptr<const Program> find_program(const void* owner, const Session& session, const Feeds& feeds,
                                            const BuildForCall& build) {
  const CacheKey key{owner, session, feeds};
  if (auto program = find_compiled(key)) return program;
  Feeds decisive;
  Graph graph = build(decisive);
  return add_program(key, decisive, std::move(graph));
}

std::shared_ptr<const Stage> find_stage(const CacheKey& key) {
  const EntryPtr entry = find_entry(key);
  return entry ? entry->stage : nullptr;
}

void cache_stage(const CacheKey& key, const Feeds& decisive, std::shared_ptr<const Stage> stage, size_t bytes) {
  constexpr size_t kBytesPerEntry = 512;  // with its places in the list and the index
  const EntryPtr entry = make_entry(key, decisive);
  entry->stage = std::move(stage);
  for (const Feed& read : decisive) bytes += read.value.tensor.byte_count();
  cache().charge(*cache().insert(entry, key.feeds), bytes + kBytesPerEntry + key.feeds.size() * sizeof(Entry::Fed));
}

void forget_programs(const void* owner) {
  cache().remove_if([&](const Entry& entry) { return entry.key.owner == owner; });
}

void clear_cache() {
  cache().remove_if([](const Entry&) { return true; });
  release_idle_devices();
}

void set_cache_limit(size_t bytes) { cache().set_limit(bytes); }
size_t cache_bytes() { return cache().bytes(); }

}  // namespace cotan
