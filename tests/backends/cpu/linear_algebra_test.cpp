// The CPU's blocked factorisations and solvers against Reference, on sizes that leave every kind of tail.
#include "cotan/linalg.h"
#include "ops/matrices.h"
#include "support/allocations.h"
#include "support/testing.h"

namespace cotan::testing {
namespace {

Graph everything(const Shape& batch, int64_t size, int64_t sides, DType dtype) {
  Graph graph;
  const Value x = graph.input("x", with_matrix(batch, size, size), dtype);
  const Value b = graph.input("b", with_matrix(batch, size, sides), dtype);
  const Value dominant = x + identity_like(x) * (4 * size), shuffled = reverse(dominant, {-2});
  const Value weighted = solve(shuffled, b) * solve_triangular(dominant, b, {.trans = true}) * size;
  graph.set_outputs({weighted, cholesky(dominant), slogdet(shuffled).sign, qr(b).r, eigh(x).eigenvalues,
                     svd(b, {.full_matrices = false}).s});
  return grad_with_loss(graph, {"x", "b"});
}

TEST(CpuLinearAlgebra, MatchesReferenceAndAllocatesNothing) {
  struct Sizes {
    Shape batch;
    int64_t size, sides;
    DType dtype;
  };
  for (const Sizes& sizes : {Sizes{{150}, 5, 3, DType::F32}, Sizes{{3}, 19, 83, DType::F32},
                             Sizes{{}, 147, 1, DType::F64}, Sizes{{}, 70, 21, DType::F64}}) {
    SCOPED_TRACE(sizes.size);
    Graph graph = everything(sizes.batch, sizes.size, sizes.sides, sizes.dtype);
    const Feeds feeds = seed_graph(graph);
    const std::vector<Tensor> expected = run(Device::Reference, graph, feeds);
    for_each_target([&](Device device) {
      if (device != Device::Cpu) return;
      const CompiledGraph compiled = Session(device).with_threads(2).compile(graph);
      const std::vector<Tensor> outputs = compiled.run(feeds);
      EXPECT_TRUE(close(outputs, expected, sizes.dtype == DType::F64 ? 1e-12 : 1e-5));
      compiled.run(feeds, outputs);
      const int64_t before = allocation_count();
      compiled.run(feeds, outputs);
      EXPECT_EQ(allocation_count(), before);
    });
  }
}

}  // namespace
}  // namespace cotan::testing
