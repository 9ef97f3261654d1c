// Times candidates on memory of their own, as graphs, so that the host's part in a launch does not count.
#include "backends/cuda/routines.h"

#include <cmath>

#include "backends/cuda/capture.h"
#include "backends/cuda/disk_cache.h"

namespace cotan::cuda {
namespace {

constexpr double kFewestTimedFlops = 2e7;  // below this, every candidate takes about as long as its launch
constexpr size_t kMostTimed = 6;           // the winner is seldom further down a library's list
constexpr int kRepeats = 4;
constexpr double kClearGain = 0.98;      // anything less is noise, and the library's order stands
constexpr unsigned char kFiller = 0x2c;  // bytes that make a small, normal number in every float type
constexpr size_t kMostKept = 4096;       // routines, so that ever new shapes cannot fill the host's memory

/// Memory for some arguments.
class TrialMemory {
 public:
  TrialMemory() = default;
  TrialMemory(const TrialMemory&) = delete;
  TrialMemory& operator=(const TrialMemory&) = delete;
  ~TrialMemory() {
    for (void* block : blocks_) (void)driver().free(block);
  }

  void* add(const Argument& like, unsigned char filler, Stream stream) {
    if (like.bytes == 0) return nullptr;
    const size_t skew = like.value % kAlignment;
    void* block = nullptr;
    check(driver().allocate(&block, skew + like.bytes),
          fmt::format("allocate {} bytes for trying a library's kernel", like.bytes).c_str());
    blocks_.push_back(block);
    check(driver().fill(block, filler, skew + like.bytes, stream), "fill memory");
    return static_cast<char*>(block) + skew;
  }

 private:
  std::vector<void*> blocks_;
};

double seconds_of(const Routine& routine, void* const* pointers, Stream stream) {
  routine.run(stream, pointers);  // which loads its kernels
  Capture capture;
  const Owned<Event> start = capture.mark();
  for (int repeat = 0; repeat < kRepeats; ++repeat) routine.run(capture.stream(), pointers);
  const Owned<Event> end = capture.mark();
  const Owned<ReadyGraph> graph = capture.finish();
  double best = HUGE_VAL;
  for (int round = 0; round < 2; ++round) {
    check(driver().launch_graph(graph.get(), stream), "launch a graph");
    check(driver().wait_for_stream(stream), "finish its work");
    best = std::min(best, seconds_between(start, end));
  }
  return best;
}

bool passes_nan_on(const Routine& routine, Arguments arguments, size_t result) {
  constexpr unsigned char kNanFiller = 0xff;
  arguments.emplace_back(Argument::Kind::Scratch, kNoBuffer, 0, routine.workspace_bytes);
  const Owned<Stream> stream = make_side_stream();
  TrialMemory memory;
  std::vector<void*> pointers;
  for (const Argument& argument : arguments) pointers.push_back(memory.add(argument, kNanFiller, stream.get()));
  routine.run(stream.get(), pointers.data());
  uint64_t first = 0;
  check(driver().copy(&first, pointers[result], std::min(sizeof first, arguments[result].bytes), stream.get()), "copy");
  check(driver().wait_for_stream(stream.get()), "finish its work");
  return first != 0;
}

struct Built {
  size_t place;  // among the candidates
  Routine routine;
};

/// Nothing if the card has no room to try them.
std::optional<size_t> find_fastest(const std::vector<Built>& built, Arguments arguments) try {
  size_t workspace_bytes = 0;
  for (const Built& each : built) workspace_bytes = std::max(workspace_bytes, each.routine.workspace_bytes);
  arguments.emplace_back(Argument::Kind::Scratch, kNoBuffer, 0, workspace_bytes);
  const Owned<Stream> stream = make_side_stream();
  TrialMemory memory;
  std::vector<void*> pointers;
  for (const Argument& argument : arguments) pointers.push_back(memory.add(argument, kFiller, stream.get()));

  size_t fastest = 0;
  double best = HUGE_VAL;
  for (size_t index = 0; index < built.size(); ++index) {
    const double seconds = seconds_of(built[index].routine, pointers.data(), stream.get());
    if (seconds < best * kClearGain) fastest = index, best = seconds;
  }
  return fastest;
} catch (const Error& error) {
  if (error.kind() != ErrorKind::OutOfMemory) throw;
  return std::nullopt;
}

std::optional<Routine> choose(const Card& card, const LibraryCall& call) {
  const Candidates candidates = call.list();
  const bool is_timed = call.flops >= kFewestTimedFlops && candidates.size() > 1;
  const DiskCache cache = DiskCache::of_user();
  const std::string key = fmt::format("{} {} {}", card.facts().name, candidates.size(), call.key);
  if (const std::optional<std::string> kept = is_timed ? cache.find(key) : std::nullopt)
    if (std::optional<Routine> routine = candidates.at(std::stoul(*kept))()) return routine;

  std::vector<Built> built;
  for (size_t place = 0; place < candidates.size() && built.size() < (is_timed ? kMostTimed : 1); ++place)
    if (std::optional<Routine> routine = candidates[place]())
      if (!call.relu_result || passes_nan_on(*routine, call.arguments, *call.relu_result))
        built.push_back({place, std::move(*routine)});
  if (built.empty()) return std::nullopt;
  const std::optional<size_t> fastest = built.size() > 1 ? find_fastest(built, call.arguments) : std::nullopt;
  if (fastest) cache.keep(key, std::to_string(built[*fastest].place));
  return built[fastest.value_or(0)].routine;
}

class Routines {
 public:
  explicit Routines(const Card& card) : card_(card) {}

  std::optional<Routine> find(const LibraryCall& call) {
    const std::lock_guard lock(mutex_);
    if (const auto found = chosen_.find(call.key); found != chosen_.end()) return found->second;
    if (chosen_.size() >= kMostKept) chosen_.clear();
    return chosen_.emplace(call.key, choose(card_, call)).first->second;
  }

  void clear() {
    const std::lock_guard lock(mutex_);
    chosen_.clear();
  }

 private:
  const Card& card_;
  std::mutex mutex_;
  std::map<std::string, std::optional<Routine>> chosen_;
};

}  // namespace

bool call_fastest(Site& site, const LibraryCall& call) {
  const std::optional<Routine> routine = per_card<Routines>(*site.setting.card).find(call);
  if (!routine) return false;
  Arguments arguments = call.arguments;
  arguments.push_back(site.scratch(routine->workspace_bytes));
  site.call(routine->run, std::move(arguments));
  return true;
}

void forget_routines(Card& card) { per_card<Routines>(card).clear(); }

}  // namespace cotan::cuda
