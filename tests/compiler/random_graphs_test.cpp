// Optimised Cpu against unoptimised Reference, on seeded random graphs.
#include <gtest/gtest.h>

#include <cstdlib>

#include "backends/cpu/platform.h"
#include "support/random_graph.h"

namespace cotan {
namespace {

/// COTAN_RANDOM_GRAPHS asks for a longer search.
uint64_t graph_count() {
  const char* wanted = std::getenv("COTAN_RANDOM_GRAPHS");
  return wanted ? std::strtoull(wanted, nullptr, 10) : 300;
}

void expect_agreement(uint64_t count, bool in_f64) {
  for (const cpu::Isa isa : cpu::supported_isas()) {
    const cpu::ScopedIsa forced(isa);
    for (uint64_t seed = 0; seed < count; ++seed) {
      SCOPED_TRACE(std::string(cpu::isa_name(isa)) + ", seed " + std::to_string(seed));
      const int threads = 1 + static_cast<int>(seed % 3);
      EXPECT_NO_THROW(EXPECT_EQ(
          test::disagreement_with_reference(test::make_random_graph(seed), Device::Cpu, threads, in_f64), ""));
    }
  }
}

TEST(RandomGraphs, CpuAgreesWithReferenceOnEachInstructionSet) { expect_agreement(graph_count(), false); }

TEST(RandomGraphs, CpuAgreesWithReferenceInF64) { expect_agreement(graph_count() / 2, true); }

}  // namespace
}  // namespace cotan
