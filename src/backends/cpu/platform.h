// What the CPU backend needs to know about the machine: cores, caches and instruction sets.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace cotan::cpu {

inline constexpr size_t kCacheLineBytes = 64;

/// The cores that this process may keep busy, given its affinity mask and its cgroup's CPU quota. At least 1.
int available_cores();

/// One core's share of each level of data cache.
struct CacheSizes {
  int64_t l1_bytes;
  int64_t l2_bytes;
};
CacheSizes cache_sizes();

/// The instruction sets that kernels are compiled for, narrowest first. The baseline is SSSE3 on x86, and portable C++
/// on a processor that is neither x86 nor Arm. `NeonDot` and `Avx512Vnni` add only a dot product of bytes.
enum class Isa : uint8_t { Baseline, Neon, NeonDot, Avx2, Avx512, Avx512Vnni };

constexpr bool has_dot_product(Isa isa) { return isa == Isa::NeonDot || isa == Isa::Avx512Vnni; }

/// "baseline", "neon", "neon-dot", "avx2", "avx512" or "avx512-vnni".
const char* isa_name(Isa isa);

/// The instruction sets that this machine runs, narrowest first.
std::vector<Isa> supported_isas();

/// The instruction set that new plans use: the widest supported one, or the widest that is no wider than the one named
/// by the environment variable COTAN_CPU_ISA.
Isa active_isa();

/// Makes one of supported_isas() the active one for as long as it lives. For tests.
class ScopedIsa {
 public:
  explicit ScopedIsa(Isa isa);
  ScopedIsa(const ScopedIsa&) = delete;
  ScopedIsa& operator=(const ScopedIsa&) = delete;
  ~ScopedIsa();

 private:
  Isa previous_;
};

/// Tells the core that this thread is spinning.
void relax_core();

/// Has `handler` called in the child after every fork.
void call_after_fork(void (*handler)());

}  // namespace cotan::cpu
