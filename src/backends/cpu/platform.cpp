// Cores, caches and instruction sets.
#include "backends/cpu/platform.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <string_view>

#include <hwy/detect_compiler_arch.h>

#include "ir/fail.h"
#include "platform/system.h"
#include "platform/topology.h"

namespace cotan::cpu {
namespace {

// Stands in where the system does not say; nearly every core of the last ten years has at least this much.
constexpr CacheSizes kModestCaches{32 << 10, 512 << 10};

constexpr const char* kIsaNames[] = {"baseline", "neon", "neon-dot", "avx2", "avx512", "avx512-vnni"};

Isa choose_isa() {
  const std::vector<Isa> supported = supported_isas();
  const char* cap = std::getenv("COTAN_CPU_ISA");
  if (cap == nullptr || *cap == '\0') return supported.back();
  const auto* name = std::ranges::find(kIsaNames, std::string_view(cap));
  require(name != std::end(kIsaNames),
          "COTAN_CPU_ISA is \"{}\", but must be baseline, neon, neon-dot, avx2, avx512 or avx512-vnni", cap);
  const auto wider = std::ranges::upper_bound(supported, static_cast<Isa>(name - std::begin(kIsaNames)));
  return wider == supported.begin() ? supported.front() : wider[-1];
}

std::atomic<Isa>& chosen_isa() {
  static std::atomic<Isa> isa{choose_isa()};
  return isa;
}

}  // namespace

int available_cores() {
  static const int cores = std::max(1, permitted_cores());
  return cores;
}

CacheSizes cache_sizes() {
  static const CacheSizes detected{machine_topology().l1_bytes, machine_topology().l2_bytes};
  return detected.l1_bytes > 0 && detected.l2_bytes > 0 ? detected : kModestCaches;
}

const char* isa_name(Isa isa) { return kIsaNames[static_cast<int>(isa)]; }

std::vector<Isa> supported_isas() {
#if HWY_ARCH_X86_64
  // Highway could say, but nothing else needs its library, which measures a timer for 5 ms as it is loaded.
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("ssse3")) fail(ErrorKind::Device, "the cpu device needs a processor with SSSE3");
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                        __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2");  // all such have F16C
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
  std::vector<Isa> isas{Isa::Baseline};
  if (has_avx2) isas.push_back(Isa::Avx2);
  if (has_avx512) isas.push_back(Isa::Avx512);
  if (has_avx512 && __builtin_cpu_supports("avx512vnni")) isas.push_back(Isa::Avx512Vnni);
  return isas;
#elif HWY_ARCH_ARM_A64
  if (has_arm_dot_product()) return {Isa::Neon, Isa::NeonDot};
  return {Isa::Neon};
#else
  return {Isa::Baseline};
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
