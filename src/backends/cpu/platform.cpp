// Asks the operating system about the machine. No other file of the backend makes a system-specific call.
#include "backends/cpu/platform.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <string>
#include <thread>

#if defined(__linux__)
#include <sched.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

#include <hwy/targets.h>

#include "ir/fail.h"

namespace cotan::cpu {
namespace {

// Stands in where the system does not say; nearly every core of the last ten years has at least this much.
constexpr CacheSizes kModestCaches{32 << 10, 512 << 10};

#if defined(__linux__)

/// The number that a file opens with, or 0.
double read_number(const std::string& path) {
  double number = 0;
  std::ifstream(path) >> number;
  return number;
}

/// The cores' worth of time that one cgroup's folder allows, in version 2's files or version 1's.
double cgroup_quota(const std::string& folder) {
  double quota = 0, period = 0;
  if (!(std::ifstream(folder + "/cpu.max") >> quota >> period)) {
    quota = read_number(folder + "/cpu.cfs_quota_us");
    period = read_number(folder + "/cpu.cfs_period_us");
  }
  return quota > 0 && period > 0 ? quota / period : INFINITY;
}

/// The tightest quota among this process's cgroups and their ancestors.
double process_quota() {
  double quota = INFINITY;
  std::ifstream groups("/proc/self/cgroup");
  for (std::string id, controllers, path;
       std::getline(groups, id, ':') && std::getline(groups, controllers, ':') && std::getline(groups, path);) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    const std::string root = controllers.empty() ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu";
    for (size_t end = path.size(); end != std::string::npos; end = path.rfind('/')) {
      path.resize(end);
      quota = std::min(quota, cgroup_quota(root + path));
    }
  }
  return quota;
}

double detect_cores() {
  cpu_set_t allowed;
  const bool known = sched_getaffinity(getpid(), sizeof allowed, &allowed) == 0;
  const double cores = known ? CPU_COUNT(&allowed) : std::thread::hardware_concurrency();
  return std::min(cores, std::ceil(process_quota()));
}

CacheSizes detect_caches() {
  // The kernel lists the level 1 data cache, the instruction cache and level 2, in that order and in KiB.
  const auto bytes = [](const char* index) {
    return static_cast<int64_t>(read_number(fmt::format("/sys/devices/system/cpu/cpu0/cache/{}/size", index))) << 10;
  };
  return {bytes("index0"), bytes("index2")};
}

#elif defined(__APPLE__)

int64_t read_setting(const char* name) {
  int64_t value = 0;
  size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 ? value : 0;
}

double detect_cores() { return std::thread::hardware_concurrency(); }

CacheSizes detect_caches() {
  const int64_t sharers = std::max<int64_t>(1, read_setting("hw.perflevel0.cpusperl2"));
  return {read_setting("hw.perflevel0.l1dcachesize"), read_setting("hw.perflevel0.l2cachesize") / sharers};
}

#else

double detect_cores() { return std::thread::hardware_concurrency(); }
CacheSizes detect_caches() { return kModestCaches; }

#endif

Isa choose_isa() {
  const std::vector<Isa> supported = supported_isas();
  const char* cap = std::getenv("COTAN_CPU_ISA");
  if (cap == nullptr || *cap == '\0') return supported.back();
  for (const Isa named : {Isa::Baseline, Isa::Neon, Isa::Avx2, Isa::Avx512}) {
    if (std::string_view(cap) != isa_name(named)) continue;
    const auto wider = std::upper_bound(supported.begin(), supported.end(), named);
    return wider == supported.begin() ? supported.front() : wider[-1];
  }
  fail(ErrorKind::InvalidArgument, "COTAN_CPU_ISA is \"{}\", but must be baseline, neon, avx2 or avx512", cap);
}

std::atomic<Isa>& chosen_isa() {
  static std::atomic<Isa> isa{choose_isa()};
  return isa;
}

}  // namespace

int available_cores() {
  static const int cores = std::max(1, static_cast<int>(detect_cores()));
  return cores;
}

CacheSizes cache_sizes() {
  static const CacheSizes detected = detect_caches();
  return detected.l1_bytes > 0 && detected.l2_bytes > 0 ? detected : kModestCaches;
}

const char* isa_name(Isa isa) {
  constexpr const char* kNames[] = {"baseline", "neon", "avx2", "avx512"};
  return kNames[static_cast<int>(isa)];
}

std::vector<Isa> supported_isas() {
#if HWY_ARCH_X86_64
  const int64_t targets = hwy::SupportedTargets();
  if ((targets & HWY_SSSE3) == 0) fail(ErrorKind::Device, "the cpu device needs a processor with SSSE3");
  std::vector<Isa> isas{Isa::Baseline};
  if (targets & HWY_AVX2) isas.push_back(Isa::Avx2);
  if (targets & HWY_AVX3) isas.push_back(Isa::Avx512);
  return isas;
#else
  return {HWY_ARCH_ARM_A64 ? Isa::Neon : Isa::Baseline};
#endif
}

Isa active_isa() { return chosen_isa().load(std::memory_order_relaxed); }

ScopedIsa::ScopedIsa(Isa isa) : previous_(active_isa()) {
  const std::vector<Isa> supported = supported_isas();
  require(std::binary_search(supported.begin(), supported.end(), isa), "this machine lacks {}", isa_name(isa));
  chosen_isa() = isa;
}

ScopedIsa::~ScopedIsa() { chosen_isa() = previous_; }

void relax_core() {
#if HWY_ARCH_X86
  __builtin_ia32_pause();
#elif HWY_ARCH_ARM_A64
  asm volatile("isb");  // `yield` retires at once on a core without hardware threads
#endif
}

void call_after_fork(void (*handler)()) { pthread_atfork(nullptr, nullptr, handler); }

}  // namespace cotan::cpu
