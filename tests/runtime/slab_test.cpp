// Tensors that share a block of large pages live and die apart.
#include "runtime/slab.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "ir/host_memory.h"
#include "ir/stowage.h"

namespace cotan {
namespace {

constexpr int64_t kOddBytes = (1 << 20) + 1;
const TensorType kOdd{{kOddBytes}, DType::U8}, kTiny{{5}, DType::F32}, kLarge{{16 << 20}, DType::U8};

TEST(Slab, CountsEachTensorFromWhenItIsTakenUntilItDies) {
  const size_t before = held_host_bytes();
  Tensor first, second;
  {
    Slab slab(std::vector{kOdd, kTiny, kOdd, kLarge});
    EXPECT_EQ(held_host_bytes(), before);
    first = slab.take(kOdd);
    EXPECT_EQ(slab.take(kTiny).type(), kTiny);
    second = slab.take(kOdd);
  }
  EXPECT_EQ(second.data<uint8_t>().data() - first.data<uint8_t>().data(), kOddBytes + 63);
  EXPECT_EQ(held_host_bytes(), before + 2 * kOddBytes);
  std::ranges::fill(second.mutable_data<uint8_t>(), 7);
  first = {};
  EXPECT_EQ(held_host_bytes(), before + kOddBytes);
  EXPECT_EQ(std::ranges::count(second.data<uint8_t>(), 7), kOddBytes);
}

TEST(Slab, BringingPagesInLeavesEarlierTensorsAlone) {
  const std::vector types{kOdd, kTiny, kOdd, kOdd};
  Slab slab(std::vector(25, kOdd));
  std::vector<Tensor> all;
  for (int round = 0; round < 7; ++round) {  // the last finds the block used up
    all.push_back(slab.take(kOdd));
    std::ranges::fill(all.back().mutable_data<uint8_t>(), 7);
    for (const Tensor& tensor : slab.take_present(types, 3)) {
      if (tensor.type() == kTiny) continue;
      std::ranges::fill(tensor.mutable_data<uint8_t>(), 7);
      all.push_back(tensor);
    }
  }
  ASSERT_EQ(all.size(), 28);
  for (const Tensor& tensor : all) EXPECT_EQ(std::ranges::count(tensor.data<uint8_t>(), 7), kOddBytes);
}

TEST(Slab, AFrozenTensorStaysWhereItIsAndCanBeStowed) {
  const size_t before = held_host_bytes();
  Tensor tensor = Slab(std::vector{kLarge}).take(kLarge);
  const void* const place = tensor.raw();
  tensor = Slab::frozen(std::move(tensor));
  Stowage::Claim claim = Stowage::stow(tensor, {.recover = [](void* data) { *static_cast<uint8_t*>(data) = 9; }});
  EXPECT_EQ(held_host_bytes(), before);
  EXPECT_EQ(tensor.raw(), place);
  EXPECT_EQ(tensor.data<uint8_t>()[0], 9);
  claim = {}, tensor = {};
  EXPECT_EQ(held_host_bytes(), before);
}

TEST(Slab, KeepsToTheMachinesMemory) {
  Slab slab(std::vector{kLarge});
  const size_t limit = exchange_memory_limit(held_host_bytes() + kOddBytes);
  EXPECT_THROW(slab.take(kLarge), Error);
  exchange_memory_limit(limit);
}

}  // namespace
}  // namespace cotan
