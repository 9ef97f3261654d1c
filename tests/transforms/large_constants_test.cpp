// Large constants are worked out in little more memory than their result, and a causal mask in none.
#include <cmath>

#include "cotan/cotan.h"
#include "ir/host_memory.h"
#include "ops/op.h"
#include "support/testing.h"
#include "transforms/passes.h"

namespace cotan {
namespace {

using namespace cotan::testing;

constexpr int64_t kLength = 600;
const Shape kSquare{kLength, kLength};

/// While it lives, new tensors and the plain evaluation's own arrays must fit in so many bytes.
class Room {
 public:
  explicit Room(size_t bytes) : limit_(exchange_memory_limit(0)) {
    constexpr size_t kStep = 1 << 16;
    size_t held = 0;
    while (!has_room_for(1)) exchange_memory_limit(held += kStep);
    exchange_memory_limit(held + bytes);
  }
  Room(const Room&) = delete;
  Room& operator=(const Room&) = delete;
  ~Room() { exchange_memory_limit(limit_); }

 private:
  size_t limit_;
};

Value is_visible(Graph& g) { return g.iota(kSquare, 1) <= g.iota(kSquare, 0); }

TEST(LargeConstants, ACausalMaskIsRecognisedWithoutBeingHeld) {
  Graph stored;
  const Tensor table = known_value(where(is_visible(stored), 0, -HUGE_VAL));
  const std::function<Value(Graph&)> biases[] = {
      [](Graph& g) { return where(is_visible(g), 0, -HUGE_VAL); },
      [](Graph& g) { return (1 - cast(g.iota({kLength}, 0) < g.iota({kLength, 1}, 0) + 1, DType::F32)) * -1e9; },
      [](Graph& g) { return log(cast(transpose(reverse(is_visible(g), {0, 1})), DType::F32)); },
      [](Graph& g) {
        const Value rest = slice(where(is_visible(g), 0, -HUGE_VAL), 1, {1, {}});
        return concat({g.full({kLength, 1}, 0), rest}, 1);
      },
      [&](Graph& g) { return g.constant(table); },
  };
  for (const auto& bias : biases) {
    Graph g;
    Value x = g.input("x", {kLength, 4});
    for (int layer = 0; layer < 2; ++layer) x = matmul(softmax(matmul(x, transpose(x)) + bias(g)), x);
    g.set_outputs({x});
    const Room room(table.byte_count() / 4);
    const Graph raised = raise(simplify(g));
    const auto is_causal = [](const Node& node) {
      return node.kind == OpKind::Attention && node.attributes->text == "scale=1 offset=0 right=0";
    };
    EXPECT_EQ(std::ranges::count_if(raised.nodes(), is_causal), 2) << &bias - biases;
  }
}

TEST(LargeConstants, AKnownValueHoldsOnlyItsResult) {
  const auto build = [](Graph& g) {
    const Shape shape{3, 200, 150};
    const Value x =
        cast(g.iota(shape, 1) * 7 - g.iota(shape, 2), DType::F32) + g.constant(Tensor::normal({3, 1, 150}, 1));
    const Value joined = concat({slice(x, 1, {{}, {}, -2}), relu(x)}, 1);
    return reshape(transpose(joined, {2, 0, 1}), {300, -1}) * 0.5;
  };
  Graph whole, streamed;
  whole.set_outputs({build(whole)});
  const Tensor wanted = interpret(whole, {}, {})[0];
  const Value value = build(streamed);
  Tensor found;
  {
    const Room room(wanted.byte_count() * 2);
    found = known_value(value);
  }
  EXPECT_EQ(found.type(), wanted.type());
  EXPECT_EQ(found.to_vector<float>(), wanted.to_vector<float>());
}

TEST(LargeConstants, ALongChainIsFoldedOnlyInPart) {
  Graph g;
  Value x = g.constant(Tensor::normal({128, 128}, 1, 1, DType::F64));
  for (int step = 0; step < 500; ++step) x = x + 1;  // 128 KiB each
  g.set_outputs({x});
  const Room room(24 << 20);
  EXPECT_GT(count_nodes(simplify(g), OpKind::Add), 0);
}

}  // namespace
}  // namespace cotan
