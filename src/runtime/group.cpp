#include "runtime/group.h"

#include <unistd.h>

#include <set>
#include <thread>

#include "backends/cuda/nccl.h"
#include "platform/topology.h"
#include "runtime/host_sums.h"
#include "runtime/mpi.h"
#include "runtime/registry.h"
#include "runtime/sharding.h"

namespace cotan {
namespace {

constexpr const char* kPurpose = "making a Trainer";

std::string host_name() {
  char name[256] = {};
  gethostname(name, sizeof name - 1);
  return name;
}

/// This rank's place among those on its machine.
struct Neighbours {
  int64_t before, count;
};

std::vector<Session> sessions_for(std::vector<Device> devices, const Session& settings, int threads,
                                  Neighbours neighbours) {
  for (Device& device : devices) device = Session(device).device();
  if (devices == std::vector{Device::Cuda}) {
    devices[0].index = static_cast<int>(neighbours.before % std::ssize(available_backend(Device::Cuda).status()));
  }
  if (threads == 0) {
    // A launcher that binds ranks to cores has divided them already, and then the first term is the smaller.
    const int64_t machine_cores = std::thread::hardware_concurrency() / machine_topology().threads_per_core;
    const int64_t cores = std::min<int64_t>(default_thread_count(), machine_cores / neighbours.count);
    threads =
        static_cast<int>(std::max<int64_t>(1, cores / std::max<int64_t>(1, std::ranges::count(devices, Device::Cpu))));
  }
  std::vector<Session> sessions;
  for (const Device device : devices) {
    sessions.push_back(Session(device).with_policy(settings.policy()).with_threads(threads));
  }
  return sessions;
}

}  // namespace

Group::Group(const Job& job, std::vector<Device> devices, const Session& settings, int threads) : job_(job) {
  const auto turn = job.take_turn();
  std::string host = host_name();
  const std::vector<std::string> hosts =
      job.meet(kPurpose, {{"version of cotan", COTAN_VERSION}}, [&] { return host; });
  const Neighbours neighbours{std::count(hosts.begin(), hosts.begin() + job.rank(), host),
                              std::ranges::count(hosts, host)};

  const std::vector<std::string> offers = job.meet(kPurpose, {}, [&] {
    sessions_ = sessions_for(std::move(devices), settings, threads, neighbours);
    std::vector<std::string> entries;
    for (const Session& session : sessions_) {
      const Device device = session.device();
      // A CPU's description does not give its model, so those of two machines may differ.
      const std::string hardware = describe_hardware(session) + (device == Device::Cpu ? host : "");
      const std::string address = device.kind == DeviceKind::Cuda ? cuda::nccl_address(host, device.index) : "";
      entries.push_back(pack({to_string(device), hardware, address}));
    }
    return pack(entries);
  });

  std::set<std::string> hardware;
  std::vector<std::string> addresses;
  for (int rank = 0; rank < job.size(); ++rank) {
    if (rank == job.rank()) first_worker_ = workers_.size();
    for (const std::string& entry : unpack(offers[rank])) {
      const std::vector<std::string> fields = unpack(entry);
      workers_.push_back({.rank = rank, .device = parse_device(fields[0]), .share = 1});
      hardware.insert(fields[1]);
      addresses.push_back(fields[2]);
    }
  }
  is_uniform_ = hardware.size() == 1;
  connect(addresses);
}

/// NCCL takes only cards, and each only once.
void Group::connect(const std::vector<std::string>& addresses) {
  const std::set<std::string> distinct(addresses.begin(), addresses.end());
  collectives_.resize(sessions_.size());
  if (distinct.size() < addresses.size() || distinct.contains("")) {
    host_sums_ = std::make_shared<HostSums>(sessions_.size(), job_.mpi());
    for (size_t local = 0; local < sessions_.size(); ++local) collectives_[local] = host_sums_->collective_of(local);
    return;
  }
  const std::string group = job_.meet(kPurpose, {}, [&] { return job_.rank() == 0 ? cuda::new_nccl_group() : ""; })[0];
  job_.agree(kPurpose, {}, [&] {
    run_at_once(sessions_.size(), [&](size_t local) {
      collectives_[local] =
          cuda::join_nccl_group(group, static_cast<int>(workers_.size()), static_cast<int>(first_worker_ + local),
                                sessions_[local].device().index);
    });
  });
  for (Worker& worker : workers_) worker.uses_nccl = true;
}

void Group::expect(const Types& buckets) {
  if (is_broken_) {
    fail(ErrorKind::Device,
         "an earlier step failed halfway, so the workers may differ; resume from a checkpoint with "
         "a new Trainer");
  }
  if (host_sums_) host_sums_->expect(buckets);
}

void Group::run_on_host(const std::function<void(size_t)>& step) {
  try {
    run_at_once(
        sessions_.size() + 1,
        [&](size_t index) {
          try {
            index < sessions_.size() ? host_sums_->take_part(index, step) : host_sums_->serve();
          } catch (const HostSums::Cancelled&) {  // NOLINT(bugprone-empty-catch): whoever failed will say why
          }
        },
        [&] { host_sums_->cancel(); }, /*first_decides=*/true);
  } catch (...) {
    host_sums_->serve();  // in case its thread never started, since the other ranks wait for it
    throw;
  }
}

void Group::run(const std::function<void(size_t)>& step) {
  try {
    if (host_sums_) return job_.agree("ending a step", {}, [&] { run_on_host(step); });
    run_at_once(sessions_.size(), step, [&] {
      for (const auto& collective : collectives_) collective->cancel();
    });
  } catch (...) {
    is_broken_ = !host_sums_ || host_sums_->is_complete();
    if (!host_sums_ && job_.mpi()) job_.mpi()->abandon();  // the others may be waiting inside NCCL
    throw;
  }
}

}  // namespace cotan
