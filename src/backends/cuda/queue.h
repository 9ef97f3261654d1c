// The order of all work on a card. Runs, copies and allocations go into one stream, and the host waits only to read.
//
// Runs therefore never overlap, and all of them share one arena. Their inputs are copied into it and their outputs out
// of it, so that a graph can be replayed whatever tensors it is called with.
#pragma once

#include <array>
#include <set>

#include "backends/cuda/kernel_store.h"
#include "backends/cuda/pool.h"
#include "codegen/faults.h"

namespace cotan::cuda {

/// As in the prelude. The first bad index of a run sets it.
struct Fault {
  int32_t is_set = 0;
  int32_t check = 0;  ///< An index into the run's `IndexChecks`.
  int64_t index = 0;
};

/// Thread-safe. Get it with `per_card`.
class Queue {
 public:
  explicit Queue(Card& card);

  Tensor allocate(const TensorType& type);
  /// Returns at once if both are on the card. Reading to the host throws what the fault log has for `from`.
  void copy(const Tensor& from, const Tensor& to);
  /// The arena, which every program shares, and what the pool has idle.
  size_t idle_bytes();
  /// The card's own, and those.
  size_t free_bytes();
  /// Waits, and gives the card all the memory and kernels that no tensor or program needs.
  void release_idle();

  /// Where a run has its tensors in the arena. Its `Fault` is at the start.
  struct Places {
    std::vector<size_t> inputs, outputs;
    size_t end = 0;  ///< Of the outputs, which follow the inputs.
  };

  /// Says that runs will need an arena of this size, and tensors for these places. When it ends, the card gets back
  /// most of what the other demands do not need.
  class Demand {
   public:
    Demand(Queue& queue, size_t arena_bytes, const Places& places);
    Demand(const Demand&) = delete;
    Demand& operator=(const Demand&) = delete;
    ~Demand();

   private:
    friend class Queue;
    Queue& queue_;
    size_t arena_bytes_, tensor_bytes_;
  };

  /// Whether a run is small and has all its tensors on the host, so that `Turn::round_trip` takes it.
  static bool is_round_trip(std::span<const Tensor> inputs, std::span<const Tensor> outputs, const Places& places);

  /// One thread's turn to add a run, with the card current.
  class Turn {
   public:
    explicit Turn(const Demand& demand);

    Stream stream() const { return queue_.stream_; }
    char* arena() const { return queue_.arena_.data(); }
    /// Waits, and gives the card what the pool has idle.
    void trim_pool() const { check(queue_.pool_.trim(), "free memory"); }
    /// The caller may change the host's tensors as soon as this returns.
    void take_inputs(std::span<const Tensor> inputs, const Places& places, bool checks_indices);
    /// The outputs are on the card. They inherit the faults of the inputs.
    void give_outputs(std::span<const Tensor> outputs, std::span<const Tensor> inputs, const Places& places,
                      const IndexChecks& checks);

    /// In place of those two: passes the tensors through the mailbox, and waits. `launch` adds `receive`, the run and
    /// `reply` to the stream. Their addresses never change, so one graph can hold all three.
    void round_trip(std::span<const Tensor> inputs, std::span<const Tensor> outputs, const Places& places,
                    const IndexChecks& checks, const std::function<void()>& launch);
    void receive(const Places& places, Stream stream) const;
    void reply(const Places& places, Stream stream) const;

   private:
    Queue& queue_;
    std::lock_guard<std::mutex> lock_;
    Card::Scope scope_;
    Event staging_done_ = nullptr;
    Fault* fault_ = nullptr;
  };

 private:
  /// Memory that belongs to no tensor, and grows when it must.
  class Block {
   public:
    char* data() const { return static_cast<char*>(data_); }
    size_t size() const { return size_; }
    /// The contents are lost. It waits for the work that may use them.
    void resize(Queue& queue, size_t bytes, bool is_pinned);

   private:
    void* data_ = nullptr;
    size_t size_ = 0;
  };

  /// Holds a run's inputs from the host, and its fault, until the run has ended.
  struct Staging {
    Block pinned, on_card;
    Owned<Event> uploaded = make_event(false), done = make_event(false);
  };
  struct Copy {
    const void* from;
    void* to;
    size_t bytes;
  };

  Staging& next_staging(size_t bytes);
  void copy_all(std::span<const Copy> copies, Stream stream);
  void* allocate_bytes(size_t bytes, bool is_from_pool, const std::string& purpose);
  void wait() const;
  void release_arena();
  void unload_idle_kernels(size_t most);

  Card& card_;
  KernelStore& kernels_;
  std::shared_ptr<const LoadedKernel> copy_kernel_;
  Stream stream_;
  Owned<Stream> upload_stream_ = make_side_stream();
  Pool pool_{card_, stream_};
  FaultLog faults_;

  std::mutex turn_;  // guards all that follows
  Block arena_;
  Block mailbox_;  // pinned, and laid out as the arena's start
  std::multiset<size_t> arena_demands_{0}, tensor_demands_{0};
  std::array<Staging, 4> stagings_;  // so the host gets at most this many runs ahead
  size_t stagings_used_ = 0;
};

}  // namespace cotan::cuda
