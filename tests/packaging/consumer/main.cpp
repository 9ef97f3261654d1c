// Prints a gradient, and then the kind of an error that crossed from the library.
#include <cotan/cotan.h>

#include <cstdio>

int main() {
  const cotan::Func squares("squares", [](cotan::Graph& g) { return sum(pow(g.input("x", {2}), 2)); });
  const auto gradient = squares.grad({"x"}).run_on(cotan::Device::Cpu, {{"x", {1.5, -2.0}}})[0].to_vector<float>();
  std::printf("%g %g\n", gradient[0], gradient[1]);
  try {
    squares.run();
  } catch (const cotan::Error& error) {
    std::puts(error.kind() == cotan::ErrorKind::InvalidArgument ? "invalid argument" : error.what());
  }
}
