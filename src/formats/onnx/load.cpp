// Opens an ONNX model, from a file with its external data or from bytes, as a Func.
#include "cotan/onnx.h"
#include "formats/neighbours.h"
#include "formats/onnx/import/cut.h"
#include "formats/onnx/import/ops/random.h"
#include "formats/onnx/import/ports.h"
#include "formats/onnx/import/prepare.h"
#include "formats/onnx/import/updates.h"
#include "formats/onnx/import/walk.h"
#include "formats/onnx/import/weights.h"
#include "formats/onnx/reader.h"
#include "ir/fail.h"

namespace cotan {
namespace {

namespace fs = std::filesystem;

onnx::Model read(const onnx::ModelFile& file) {
  try {
    return onnx::read_model(file);
  } catch (const Error& error) {
    const std::string instead = error.kind() == ErrorKind::BadFile ? identify_file(file.contents.bytes) : "";
    if (instead.empty()) throw;
    const bool has_tensors = instead == "a safetensors file" || instead == "an npz file";
    fail(ErrorKind::BadFile, "it is not an ONNX model, but {}{}", instead,
         has_tensors ? ". Weights alone have no graph: name the model's ONNX file, or its folder with config.json. "
                       "Func::with_params gives a model other weights"
                     : "");
  }
}

/// Without a `name` it takes its graph's.
Func open(std::string name, const std::string& origin, const onnx::ModelFile& file, const OnnxOptions& options) {
  auto source = std::make_shared<onnx::Source>();
  source->origin = origin;
  try {
    source->file = read(file);
    onnx::sort_nodes(source->file);
    if (!options.outputs.empty()) onnx::cut(source->file.graph, options.outputs);
    onnx::separate_weights(*source);
    onnx::name_parameters(source->file.graph);
    source->graph = onnx::inline_functions(source->file);
    onnx::put_off_counting(source->graph);
    onnx::check_support(source->graph);
    source->boundary = onnx::find_boundary(source->graph, source->file);
    onnx::choose_weights(*source, options.trainable);
    source->may_draw = onnx::may_draw(source->graph);
    source->numberings = onnx::number_graphs(source->graph);
  } catch (const Error& error) {
    fail(error.kind(), "{}: {}", origin, error.what());
  }
  onnx::allow_stowing(*source);
  if (name.empty()) name = source->graph.name;
  const Func model(name.empty() ? "model" : name, [source, layers = onnx::find_linear_layers(*source)](Graph& graph) {
    onnx::build_with_updates(source, layers, graph);
  });
  return with_boundary(model, source->boundary);
}

}  // namespace

Func load_onnx(const fs::path& path, const OnnxOptions& options) {
  if (std::error_code error; is_directory(path, error))
    fail(ErrorKind::BadFile, "{}: it is a folder; name an ONNX file, or open it with load_model", path.string());
  const auto load = options.map_files ? map_file : read_file;
  std::map<fs::path, FileParts> files;
  const auto open_external = [&](const std::string& location) -> FileParts& {
    const fs::path file = locate_neighbour(path, location, "its external data");
    if (const auto known = files.find(file); known != files.end()) return known->second;
    const FileContents contents = load(file.string());
    if (is_lfs_pointer(contents.bytes))
      fail(ErrorKind::BadFile, "its external data, \"{}\", is {}", location, identify_file(contents.bytes));
    return files.try_emplace(file, contents, !options.map_files).first->second;
  };
  return open(path.filename().string(), path.string(), {load(path.string()), !options.map_files, open_external},
              options);
}

Func load_onnx(std::span<const std::byte> bytes, const OnnxOptions& options) {
  const auto open_external = [](const std::string& location) -> FileParts& {
    fail(ErrorKind::BadFile, "its data is in the file \"{}\", so the model must be loaded from a path", location);
  };
  return open("", "ONNX model", {{bytes}, false, open_external}, options);
}

}  // namespace cotan
