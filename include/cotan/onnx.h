// Opening ONNX models, and writing models as ONNX.
#pragma once

#include <filesystem>

#include "cotan/func.h"

namespace COTAN_PUBLIC cotan {

struct OnnxOptions {
  /// Stored float tensors that become trainable parameters, whatever they look like. Inputs may be named too.
  std::vector<std::string> trainable;
  /// Maps the files instead of reading them. They must not change while the model lives.
  bool map_files = false;
  /// Cuts the model as it is opened: these tensors are its outputs, and the rest may have ops that cotan lacks.
  std::vector<std::string> outputs;
};

/// Dynamic axes stay dynamic, and every tensor of the main graph is labelled with its name. Float weights become
/// parameters; those that should not be trained are marked so, with the reason in their `note`. A weight that is
/// stored twice is one parameter, which `with_param` and `grad` know by both names.
/// Throws `ErrorKind::Unsupported`, listing them all, if the model has op types that cotan lacks.
Func load_onnx(const std::filesystem::path& path, const OnnxOptions& options = {});
/// Copies the bytes. The model cannot have external data.
Func load_onnx(std::span<const std::byte> bytes, const OnnxOptions& options = {});

/// Writes the model with its parameters' values, whole or not at all. What was imported keeps its nodes, names, opset
/// and metadata, and the rest is written in standard ops. Past 2 GB the weights go to a second file beside it.
/// It replaces nothing but a model, whose external data goes with it unless another model reads that.
void save_onnx(const Func& model, const std::filesystem::path& path);
void save_onnx(const Graph& graph, const std::filesystem::path& path);

/// The bytes that `save_onnx` would write, which must be under 2 GB.
std::vector<std::byte> to_onnx(const Func& model);
std::vector<std::byte> to_onnx(const Graph& graph);

}  // namespace cotan
