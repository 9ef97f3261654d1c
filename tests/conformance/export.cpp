// Writes what Reference computes for each row of the conformance table to a folder, for outside oracles to check.
#include <cstdio>
#include <set>

#include "conformance/table.h"
#include "cotan/onnx.h"
#include "cotan/session.h"
#include "cotan/tensor_files.h"
#include "cotan/transforms.h"
#include "ops/family.h"

namespace cotan::conformance {
namespace {

/// Saves a graph's inputs and outputs by name. Inputs that the row does not have are seeded.
void record(const Graph& graph, Feeds feeds, const std::filesystem::path& path) {
  for (const auto& input : graph.inputs()) {
    const auto& [shape, dtype] = graph.type(input.id);
    if (std::ranges::find(feeds, input.name, &Feed::name) == feeds.end())
      feeds.push_back({input.name, Tensor::normal(shape, 100 + feeds.size(), 1, dtype)});
  }
  TensorFile file;
  for (const auto& [name, value] : feeds) file.tensors[name] = value.tensor;
  auto output = graph.outputs().begin();
  for (const Tensor& result : Session(Device::Reference).compile(graph).run(feeds))
    file.tensors[output++->name] = result;
  save_tensors(file, path);
}

void export_row(const Case& row, const std::filesystem::path& folder) {
  const Names wrt = row.differentiable();
  const auto with_gradients = [&](DType floats) {
    return wrt.empty() ? row.graph(floats) : grad_with_loss(row.graph(floats), wrt);
  };
  const auto path = [&](const char* suffix) { return folder / (row.name + suffix); };
  const Graph exact = with_gradients(DType::F64), single = with_gradients(DType::F32);
  record(exact, row.feeds(DType::F64), path(".f64.npz"));
  record(single, row.feeds(), path(".f32.npz"));
  if (!row.has_linear_algebra()) save_onnx(single, path(".onnx"));

  if (!row.is_composed || wrt.empty()) return;
  constexpr int64_t kSamples = 3;
  Case sampled = row;
  sampled.operands[0].shape = batched(row.operands[0].shape, kSamples);
  record(grad_with_loss(exact, wrt, {.output = "grad." + wrt.back().text}), row.feeds(DType::F64),
         path(".grad_of_grad.npz"));
  record(vmap(exact, {"0"}, kSamples), sampled.feeds(DType::F64), path(".vmap_of_grad.npz"));
  record(hvp(row.graph(DType::F64), {"0"}), row.feeds(DType::F64), path(".hvp.npz"));
}

}  // namespace
}  // namespace cotan::conformance

int main(int count, char** arguments) {
  if (count < 2) {
    std::fputs("usage: export_conformance FOLDER [ROW...]\n", stderr);
    return 2;
  }
  const std::set<std::string> chosen(arguments + 2, arguments + count);
  for (const auto& row : cotan::conformance::table()) {
    if (chosen.empty() || chosen.contains(row.name)) cotan::conformance::export_row(row, arguments[1]);
  }
}
