#include <fstream>
#include <iostream>
#include <sstream>
#include "backends/webgpu/on_an_adapter.h"
namespace cotan::webgpu {
// lines: kind a b c d e f g | tiles...
TEST(DISABLED_Tuning, Sweep) {
  std::ifstream in(getenv("SWEEP"));
  for (std::string line; std::getline(in, line);) {
    std::istringstream words(line);
    std::string kind; int64_t a, b, c, d, e, f;
    words >> kind >> a >> b >> c >> d >> e >> f;
    Graph graph = graph_of([&](Graph& g) -> Values {
      if (kind == "conv") return {relu(conv2d(g.input("x", {a, b, d, d}), g.param("w", {c, b, e, e}), {.stride = {f}, .padding = {e / 2}}))};
      return {matmul(d ? transpose(g.input("x", {f, c, a})) : g.input("x", {f, a, c}), e ? transpose(g.input("w", {f, b, c})) : g.input("w", {f, c, b}))};
    });
    Feeds feeds = testing::seed_graph(graph), host = feeds;
    for (Feed& feed : feeds) feed.value = feed.value.tensor.to(Device::Gpu);
    std::cout << kind << " " << a << " " << b << " " << c << " " << d << " " << e << " " << f;
    std::vector<float> first;
    for (std::string tile; words >> tile;) try {
      setenv("COTAN_TILE", tile == "auto" || tile == "cuda" ? "" : tile.c_str(), 1);
      const CompiledGraph compiled = Session(tile == "cuda" ? Device::Cuda : Device::Gpu).compile(graph);
      const Tensor out = compiled.run(tile == "cuda" ? host : feeds)[0];
      const auto got = out.reshape({out.element_count()}).rows(out.element_count() - 2000, out.element_count()).to_vector<float>();
      if (first.empty()) first = got;
      double worst = 0, best = 1e9;
      for (size_t i = 0; i < got.size(); ++i) worst = std::max<double>(worst, std::abs(got[i] - first[i]));
      for (int turn = 0; turn < (tile == "cuda" ? 2 : 6); ++turn) {
        double sum = 0;
        for (const auto& step : compiled.profile(tile == "cuda" ? host : feeds).steps) if (step.kernel != "copy") sum += step.seconds;
        best = std::min(best, sum);
      }
      std::cout << " | " << tile << " " << int(best * 1e6) << (worst < 0.01 ? "" : " WRONG");
    } catch (const Error& error) { std::cout << " | " << tile << " ERR " << std::string(error.what()).substr(0, 300); }
    std::cout << std::endl;
  }
}
}
