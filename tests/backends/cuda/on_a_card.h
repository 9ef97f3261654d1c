// The fixture of tests that need an NVIDIA GPU.
#pragma once

#include "backends/cuda/backend.h"
#include "backends/cuda/libraries.h"
#include "support/testing.h"

namespace cotan::cuda {

/// Skips without a card, or fails if COTAN_TEST_DEVICE asks for one.
class OnACard : public ::testing::Test {
 protected:
  void SetUp() override {
    const DeviceStatus status = cuda_backend().status()[0];
    if (status.available) return;
    ASSERT_FALSE(environment_variable("COTAN_TEST_DEVICE").starts_with("cuda")) << status.detail;
    GTEST_SKIP() << status.detail;
  }
};

}  // namespace cotan::cuda
