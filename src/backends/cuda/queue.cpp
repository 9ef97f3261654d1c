// Memory on the card, and the ways in and out of it.
#include "backends/cuda/queue.h"

#include <cstring>
#include <utility>

#include "ir/fail.h"
#include "ir/format.h"

namespace cotan::cuda {
namespace {

constexpr size_t kVectorBytes = 16;
// The copy kernel reads this much straight from pinned memory in about the time that starting an upload takes.
constexpr size_t kMostUnuploadedBytes = 64 << 10;
// Larger inputs are copied through the driver's own buffers, so that little memory stays pinned.
constexpr size_t kMostStagedBytes = 128 << 20;
constexpr size_t kMostCopies = 16;  // for one launch
constexpr int kCopyThreads = 256, kCopyBlocksPerProcessor = 8;
constexpr size_t kNegligibleArenaBytes = 32 << 20;  // not worth waiting for the card
constexpr size_t kMostIdleKernels = 512;            // those of a few models, whose next programs need most again
constexpr size_t kRunsOfIdleTensors = 2;            // a caller holds one run's results while the next makes its own

// One launch for all of a run's tensors costs less than a copy for each.
constexpr std::string_view kCopyKernel = R"(
struct Copy { const char* from; char* to; i64 bytes; };
struct Copies { Copy all[16]; };

KERNEL(256)(i64 blocks_each, const __grid_constant__ Copies copies) {
  const Copy copy = copies.all[blockIdx.x / blocks_each];
  const i64 first = blockIdx.x % blocks_each * blockDim.x + threadIdx.x, step = blocks_each * blockDim.x;
  const i64 vectors = (u64(copy.from) | u64(copy.to)) % 16 == 0 ? copy.bytes / 16 : 0;
  for (i64 at = first; at < vectors; at += step) ((uint4*)copy.to)[at] = ((const uint4*)copy.from)[at];
  for (i64 at = vectors * 16 + first; at < copy.bytes; at += step) copy.to[at] = copy.from[at];
}
)";

bool is_staged(const Tensor& input) { return input.device() == Device::Cpu && input.byte_count() <= kMostStagedBytes; }
size_t staged_bytes(const Tensor& input) {
  return (input.byte_count() + kVectorBytes - 1) / kVectorBytes * kVectorBytes;
}

/// It keeps in order with the default stream, on which other libraries make and read the tensors that they share.
Stream make_main_stream() {
  Stream stream = nullptr;
  check(driver().create_stream(&stream, 0), "create a stream");
  return stream;
}

}  // namespace

Queue::Queue(Card& card)
    : card_(card),
      kernels_(per_card<KernelStore>(card)),
      copy_kernel_(kernels_.load({&kCopyKernel, 1}, card.facts().architecture)[0]),
      stream_(make_main_stream()) {
  mailbox_.resize(*this, kMostUnuploadedBytes, true);
}

void Queue::wait() const { check(driver().wait_for_stream(stream_), "finish its work"); }

void* Queue::allocate_bytes(size_t bytes, bool is_from_pool, const std::string& purpose) {
  void* memory = nullptr;
  const auto attempt = [&] {
    if (bytes > card_.facts().memory_bytes) return Result::OutOfMemory;
    return is_from_pool ? pool_.allocate(&memory, bytes) : driver().allocate(&memory, bytes);
  };
  const auto empty_pool = [&] { check(pool_.trim(), "free memory"); };
  Result result = attempt();
  if (result == Result::OutOfMemory) empty_pool(), result = attempt();
  if (result == Result::OutOfMemory) {
    empty_pool();
    size_t free = 0, total = 0;
    check(driver().get_memory(&free, &total), "measure its memory");
    fail(ErrorKind::OutOfMemory, "out of memory on {}: {} needs {} bytes, and {} of {} are free",
         Device::Cuda.with_index(card_.index()), purpose, bytes, free, total);
  }
  check(result, "allocate memory");
  return memory;
}

Tensor Queue::allocate(const TensorType& type) {
  const Card::Scope scope(card_);
  const size_t bytes = std::max<size_t>(type.byte_count(), 1);
  const std::shared_ptr<void> owner(allocate_bytes(bytes, true, to_string(type)), [this, bytes](void* memory) {
    const Card::Scope scope(card_);
    faults_.forget(memory, bytes);
    pool_.free(memory, bytes);
  });
  return Tensor::wrap(owner.get(), type, owner, Device::Cuda.with_index(card_.index()));
}

void Queue::copy(const Tensor& from, const Tensor& to) {
  const Card::Scope scope(card_);
  if (from.byte_count() > 0) check(driver().copy(to.mutable_raw(), from.raw(), from.byte_count(), stream_), "copy");
  if (from.device() != to.device()) wait();
  to.device() == Device::Cpu ? faults_.throw_for(from) : faults_.pass_on({&from, 1}, {&to, 1});
}

size_t Queue::idle_bytes() {
  const std::lock_guard lock(turn_);
  const Card::Scope scope(card_);
  return arena_.size() + pool_.idle_bytes();
}

size_t Queue::free_bytes() {
  const Card::Scope scope(card_);
  size_t free = 0, total = 0;
  check(driver().get_memory(&free, &total), "measure its memory");
  return free + idle_bytes();
}

void Queue::release_idle() {
  const std::lock_guard lock(turn_);
  const Card::Scope scope(card_);
  if (arena_.size() > *arena_demands_.rbegin()) release_arena();
  unload_idle_kernels(0);
  check(pool_.trim(), "free memory");
}

/// The stagings go with it, since they have grown for the same programs.
void Queue::release_arena() {
  arena_.resize(*this, 0, false);
  faults_.collect();  // which reads them for the last time, now that all runs have ended
  for (Staging& staging : stagings_) {
    staging.pinned.resize(*this, 0, true);
    staging.on_card.resize(*this, 0, false);
  }
  check(pool_.trim(), "free memory");
}

void Queue::unload_idle_kernels(size_t most) {
  const LoadedKernels idle = kernels_.take_idle(most);
  if (!idle.empty()) wait();
}

void Queue::Block::resize(Queue& queue, size_t bytes, bool is_pinned) {
  if (data_) {
    queue.wait();
    size_ = 0;
    check((is_pinned ? driver().free_pinned : driver().free)(std::exchange(data_, nullptr)), "free memory");
  }
  if (bytes == 0) return;
  if (is_pinned) {
    check(driver().allocate_pinned(&data_, bytes), fmt::format("pin {} bytes for the inputs", bytes).c_str());
  } else {
    data_ = queue.allocate_bytes(bytes, false, "running the graph");
  }
  size_ = bytes;
}

Queue::Demand::Demand(Queue& queue, size_t arena_bytes, const Places& places)
    : queue_(queue), arena_bytes_(arena_bytes), tensor_bytes_(std::min(places.end, queue.card_.facts().memory_bytes)) {
  const std::lock_guard lock(queue.turn_);
  queue.arena_demands_.insert(arena_bytes_);
  queue.tensor_demands_.insert(tensor_bytes_);
  queue.pool_.allow_idle(kRunsOfIdleTensors * *queue.tensor_demands_.rbegin());
}

Queue::Demand::~Demand() {
  const std::lock_guard lock(queue_.turn_);
  const Card::Scope scope(queue_.card_);
  queue_.arena_demands_.erase(queue_.arena_demands_.find(arena_bytes_));
  queue_.tensor_demands_.erase(queue_.tensor_demands_.find(tensor_bytes_));
  queue_.pool_.allow_idle(kRunsOfIdleTensors * *queue_.tensor_demands_.rbegin());
  try {
    const size_t bytes = queue_.arena_.size();
    if (bytes > kNegligibleArenaBytes && bytes / 2 > *queue_.arena_demands_.rbegin()) queue_.release_arena();
    queue_.unload_idle_kernels(kMostIdleKernels);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the card is lost or shut down, as the next run would say
  }
}

Queue::Staging& Queue::next_staging(size_t bytes) {
  Staging& staging = stagings_[stagings_used_++ % stagings_.size()];
  check(driver().wait_for_event(staging.done.get()), "finish its work");
  faults_.collect();
  if (staging.pinned.size() < bytes) staging.pinned.resize(*this, std::bit_ceil(bytes), true);
  if (bytes > kMostUnuploadedBytes && staging.on_card.size() < bytes)
    staging.on_card.resize(*this, std::bit_ceil(bytes), false);
  return staging;
}

void Queue::copy_all(std::span<const Copy> copies, Stream stream) {
  for (size_t first = 0; first < copies.size(); first += kMostCopies) {
    const std::span<const Copy> some = copies.subspan(first, std::min(kMostCopies, copies.size() - first));
    const size_t vectors = std::ranges::max(some, {}, &Copy::bytes).bytes / kVectorBytes;
    struct {
      int64_t blocks_each;
      Copy all[kMostCopies];
    } arguments{
        std::min<int64_t>(vectors / kCopyThreads + 1, int64_t{card_.facts().processors} * kCopyBlocksPerProcessor)};
    std::ranges::copy(some, arguments.all);
    card_.launch(copy_kernel_->function, {arguments.blocks_each * std::ssize(some), kCopyThreads},
                 std::as_bytes(std::span(&arguments, 1)), stream);
  }
}

Queue::Turn::Turn(const Demand& demand) : queue_(demand.queue_), lock_(queue_.turn_), scope_(queue_.card_) {
  if (queue_.arena_.size() < demand.arena_bytes_) queue_.arena_.resize(queue_, demand.arena_bytes_, false);
}

void Queue::Turn::take_inputs(std::span<const Tensor> inputs, const Places& places, bool checks_indices) {
  size_t total = checks_indices ? sizeof(Fault) : 0, used = total;
  for (const Tensor& input : inputs) total += is_staged(input) ? staged_bytes(input) : 0;
  const Staging* staging = total > 0 ? &queue_.next_staging(total) : nullptr;
  char* const pinned = staging ? staging->pinned.data() : nullptr;
  const char* const staged = total > kMostUnuploadedBytes ? staging->on_card.data() : pinned;
  staging_done_ = staging ? staging->done.get() : nullptr;

  std::vector<Copy> copies;
  if (checks_indices) {
    fault_ = new (pinned) Fault;
    copies.push_back({staged, arena(), sizeof(Fault)});
  }
  for (size_t index = 0; index < inputs.size(); ++index) {
    const Tensor& input = inputs[index];
    char* const place = arena() + places.inputs[index];
    if (input.byte_count() == 0) continue;
    if (is_staged(input)) {
      std::memcpy(pinned + used, input.raw(), input.byte_count());
      copies.push_back({staged + used, place, input.byte_count()});
      used += staged_bytes(input);
    } else if (input.device() == Device::Cpu) {
      check(driver().copy(place, input.raw(), input.byte_count(), stream()), "copy an input");
      queue_.wait();
    } else {
      copies.push_back({input.raw(), place, input.byte_count()});
    }
  }
  if (staged != pinned) {  // on another stream, while the run before this one still computes
    check(driver().copy(staging->on_card.data(), pinned, total, queue_.upload_stream_.get()), "copy the inputs");
    check(driver().record_event(staging->uploaded.get(), queue_.upload_stream_.get(), 0), "copy the inputs");
    check(driver().make_stream_wait(stream(), staging->uploaded.get(), 0), "copy the inputs");
  }
  queue_.copy_all(copies, stream());
}

void Queue::Turn::give_outputs(std::span<const Tensor> outputs, std::span<const Tensor> inputs, const Places& places,
                               const IndexChecks& checks) {
  std::vector<Copy> copies;
  if (fault_) copies.push_back({arena(), fault_, sizeof(Fault)});
  for (size_t index = 0; index < outputs.size(); ++index) {
    const Tensor& output = outputs[index];
    copies.push_back({arena() + places.outputs[index], output.mutable_raw(), output.byte_count()});
  }
  queue_.copy_all(copies, stream());
  queue_.faults_.pass_on(inputs, outputs);
  if (staging_done_) check(driver().record_event(staging_done_, stream(), 0), "record an event");
  if (!fault_) return;
  const auto outcome = [fault = fault_, done = staging_done_, checks]() -> std::optional<std::string> {
    if (driver().query_event(done) == Result::NotReady) return std::nullopt;
    return fault->is_set ? checks->at(fault->check).complaint(fault->index) : "";
  };
  queue_.faults_.expect(outcome, outputs);
}

bool Queue::is_round_trip(std::span<const Tensor> inputs, std::span<const Tensor> outputs, const Places& places) {
  const auto is_on_host = [](const Tensor& tensor) { return tensor.device() == Device::Cpu; };
  return !outputs.empty() && places.end <= kMostUnuploadedBytes && std::ranges::all_of(inputs, is_on_host) &&
         std::ranges::all_of(outputs, is_on_host);
}

void Queue::Turn::round_trip(std::span<const Tensor> inputs, std::span<const Tensor> outputs, const Places& places,
                             const IndexChecks& checks, const std::function<void()>& launch) {
  char* const mailbox = queue_.mailbox_.data();
  const Fault* fault = new (mailbox) Fault;
  for (size_t index = 0; index < inputs.size(); ++index)
    std::copy_n(static_cast<const char*>(inputs[index].raw()), inputs[index].byte_count(),
                mailbox + places.inputs[index]);
  launch();
  queue_.wait();
  for (size_t index = 0; index < outputs.size(); ++index)
    std::copy_n(mailbox + places.outputs[index], outputs[index].byte_count(),
                static_cast<char*>(outputs[index].mutable_raw()));
  queue_.faults_.throw_for(outputs[0]);
  if (fault->is_set) throw Error(ErrorKind::InvalidArgument, checks->at(fault->check).complaint(fault->index));
}

void Queue::Turn::receive(const Places& places, Stream stream) const {
  const Copy copies[] = {{queue_.mailbox_.data(), arena(), places.outputs[0]}};
  queue_.copy_all(copies, stream);
}

void Queue::Turn::reply(const Places& places, Stream stream) const {
  char* const mailbox = queue_.mailbox_.data();
  const size_t first = places.outputs[0];
  const Copy copies[] = {{arena(), mailbox, sizeof(Fault)}, {arena() + first, mailbox + first, places.end - first}};
  queue_.copy_all(copies, stream);
}

}  // namespace cotan::cuda
