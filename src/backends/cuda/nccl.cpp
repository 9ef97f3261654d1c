#include "backends/cuda/nccl.h"

#include <atomic>
#include <thread>

#include "backends/cuda/libraries.h"
#include "backends/cuda/site.h"

namespace cotan::cuda {
namespace {

using Communicator = struct OpaqueCommunicator*;
struct GroupId {
  char bytes[128];
};
constexpr int kSum = 0, kF32 = 7, kF64 = 8;

/// The part of NCCL's interface that cotan uses. Its functions give 0 for success.
struct Nccl {
  Library library = find_nvidia_library({"libnccl.so.2"});

  int (*new_group)(GroupId*) = library["ncclGetUniqueId"];
  int (*join)(Communicator*, int count, GroupId, int worker) = library["ncclCommInitRank"];
  int (*leave)(Communicator) = library["ncclCommAbort"];  // which, unlike ncclCommDestroy, waits for no other worker
  int (*all_reduce)(const void* from, void* to, size_t count, int type, int operation, Communicator,
                    Stream) = library["ncclAllReduce"];
  const char* (*explain)(int) = library["ncclGetErrorString"];
};

const Nccl& nccl() {
  static const Nccl& loaded = *new Nccl;
  return loaded;
}

void check_nccl(int result, const char* action) {
  if (result == 0) return;
  fail(ErrorKind::Device, "NCCL failed to {}: {}; set NCCL_DEBUG=WARN for more", action, nccl().explain(result));
}

class NcclWorker final : public Collective {
 public:
  NcclWorker(const GroupId& group, int count, int worker, Card& card) : card_(card) {
    const Card::Scope scope(card);
    Communicator joined = nullptr;
    check_nccl(nccl().join(&joined, count, group, worker), "connect the cards");
    communicator_ = joined;
  }
  NcclWorker(const NcclWorker&) = delete;
  NcclWorker& operator=(const NcclWorker&) = delete;

  /// The programs that use it are gone by now, but their last runs may not have ended.
  ~NcclWorker() override {
    const Card::Scope scope(card_);
    Event event = nullptr;
    if (!communicator_ || driver().create_event(&event, 0) != Result::Success) return;  // the driver may have shut down
    const Owned<Event> idle(event);
    // The default stream keeps in order with the card's queue.
    if (driver().record_event(event, nullptr, 0) == Result::Success) (void)driver().wait_for_event(event);
    nccl().leave(communicator_);
  }

  /// Leaving ends the sums at once, but then waits until the CUDA graphs that hold them are destroyed.
  void cancel() override {
    Communicator left = communicator_.exchange(nullptr);
    if (!left) return;
    std::thread([left, &card = card_] {
      const Card::Scope scope(card);
      nccl().leave(left);
    }).detach();
  }

  void sum(const void* from, void* to, const TensorType& type, Stream stream) const {
    Communicator communicator = communicator_;
    if (!communicator) fail(ErrorKind::Device, "another worker has failed");
    const int element = type.dtype == DType::F64 ? kF64 : kF32;
    check_nccl(nccl().all_reduce(from, to, type.shape.element_count(), element, kSum, communicator, stream),
               "sum the gradients");
  }

 private:
  Card& card_;
  std::atomic<Communicator> communicator_;
};

std::shared_ptr<NcclWorker> worker_of(const Node& node) {
  const AllReduceAttributes* start = find_all_reduce(node, AllReduceAttributes::Start);
  return start ? std::dynamic_pointer_cast<NcclWorker>(start->collective) : nullptr;
}

}  // namespace

std::string nccl_address(const std::string& host, int card) {
  if (!nccl().library) return "";
  Library cuda = driver().library;
  Result (*get_bus_id)(char*, int size, int card) = cuda["cuDeviceGetPCIBusId"];
  char bus[32] = {};
  check(get_bus_id(bus, sizeof bus, card), "find the card's address");
  const std::string stated_host = environment_variable("NCCL_HOSTID");  // which NCCL goes by, if it is set
  return fmt::format("{}/{}", stated_host.empty() ? host : stated_host, bus);
}

std::string new_nccl_group() {
  GroupId group{};
  check_nccl(nccl().new_group(&group), "make a group");
  return {group.bytes, sizeof group.bytes};
}

std::shared_ptr<Collective> join_nccl_group(const std::string& group, int count, int worker, int card) {
  GroupId id{};
  group.copy(id.bytes, sizeof id.bytes);
  return std::make_shared<NcclWorker>(id, count, worker, Card::at(card));
}

bool is_nccl_call(const Node& node) { return worker_of(node) != nullptr; }

void lower_all_reduce(Site& site) {
  site.call_name = "all_reduce (NCCL)";
  Arguments arguments{site.operand(0), site.result()};
  if (site.step.operands.size() > 1) arguments.push_back(site.operand(1));  // so that every card keeps one order
  site.call([worker = worker_of(site.node()), type = site.node().results[0]](
                Stream stream, void* const* pointers) { worker->sum(pointers[0], pointers[1], type, stream); },
            std::move(arguments));
}

}  // namespace cotan::cuda
