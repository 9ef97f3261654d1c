// Saves a Func or a Graph as ONNX.
#include "cotan/onnx.h"
#include "formats/onnx/export/conversion.h"
#include "formats/onnx/writer.h"
#include "ir/fail.h"
#include "platform/system.h"

namespace cotan {
namespace {

template <class Program>
onnx::Model convert(const Program& program) {
  try {
    onnx::Model model = onnx::to_model(program);
    release_free_heap();  // dynamic axes take many builds, whose nodes can outweigh the weights
    return model;
  } catch (const Error& error) {
    fail(error.kind(), "\"{}\" cannot be saved as ONNX: {}", program.name(), error.what());
  }
}

}  // namespace

void save_onnx(const Func& model, const std::filesystem::path& path) {
  onnx::write_model(convert(model), path.string());
}
void save_onnx(const Graph& graph, const std::filesystem::path& path) {
  onnx::write_model(convert(graph), path.string());
}
std::vector<std::byte> to_onnx(const Func& model) { return onnx::write_model(convert(model)); }
std::vector<std::byte> to_onnx(const Graph& graph) { return onnx::write_model(convert(graph)); }

}  // namespace cotan
