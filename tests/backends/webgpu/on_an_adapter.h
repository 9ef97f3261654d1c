// The fixture of tests that need a WebGPU adapter, which may be an emulated one.
#pragma once

#include "backends/webgpu/backend.h"
#include "support/testing.h"

namespace cotan::webgpu {

/// Skips without an adapter, or fails if COTAN_TEST_DEVICE asks for one.
class OnAnAdapter : public ::testing::Test {
 protected:
  void SetUp() override {
    const DeviceStatus status = webgpu_backend().status()[0];
    if (status.available) return;
    ASSERT_FALSE(testing::is_named(Device::Gpu)) << status.detail;
    GTEST_SKIP() << status.detail;
  }
};

inline Graph graph_of(const std::function<Values(Graph&)>& build) {
  Graph graph;
  graph.set_outputs(build(graph));
  return graph;
}

/// With seeded data for the float inputs.
inline ::testing::AssertionResult matches_cpu(Graph graph, const Feeds& integers = {}, double tolerance = 1e-3) {
  Feeds feeds = testing::seed_graph(graph);
  feeds.insert(feeds.end(), integers.begin(), integers.end());
  return testing::close(testing::run(Device::Gpu, graph, feeds), testing::run(Device::Cpu, graph, feeds), tolerance);
}

}  // namespace cotan::webgpu
