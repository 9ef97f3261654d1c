// ONNX models and tensor files, from paths and from bytes, and Core ML packages.
#include <cotan/calibration.h>
#include <cotan/coreml.h>
#include <cotan/output_files.h>
#include <nanobind/stl/filesystem.h>

#include "conversions.h"

COTAN_RECORD(cotan::TensorFile, TensorFile, it.tensors, it.metadata);
COTAN_RECORD(cotan::QuantizationReport::Layer, QuantizedLayer, it.node, it.op, bindings::to_tuple(it.shape), it.format,
             it.reason);
COTAN_RECORD(cotan::QuantizationReport::Output, QuantizedOutput, it.name, it.relative_error, it.largest_difference,
             it.cosine);
COTAN_RECORD(cotan::QuantizationReport, QuantizationReport, it.layers, it.outputs, it.calibrated_rows, it.measured_rows,
             it.bytes_before, it.bytes_after);

namespace bindings {
namespace {

using Metadata = std::map<std::string, std::string>;

TensorFile to_file(Like<Feeds> tensors, const Metadata& metadata) {
  if (!nb::hasattr(tensors.object, "keys")) refuse(tensors.object, "a mapping from names to arrays");
  TensorFile file{.metadata = metadata};
  for (const nb::handle name : tensors.object) file.tensors[(*Like<Name>{name}).text] = to_tensor(tensors.object[name]);
  return file;
}

template <class Model>
void bind_saving(nb::module_& module) {
  module.def(
      "save_onnx",
      [](const Model& model, Like<Path> path) { without_gil([&](const Path& to) { save_onnx(model, to); }, *path); },
      "model"_a, "path"_a, "Writes the model with its parameters' values, whole or not at all.");
  module.def(
      "to_onnx", [](const Model& model) { return to_bytes(without_gil([&] { return to_onnx(model); })); }, "model"_a,
      "The bytes that `save_onnx` would write.");
}

void bind_onnx(nb::module_& module) {
  module.def(
      "load_onnx",
      [](Like<Source> source, Like<Strings> trainable, bool map_files, Like<Strings> outputs) {
        const OnnxOptions options{*trainable, map_files, *outputs};
        const Source from = *source;
        const WithoutGil released;
        return from.bytes ? load_onnx(*from.bytes, options) : load_onnx(from.path, options);
      },
      "source"_a, nb::kw_only(), "trainable"_a = nb::tuple(), "map_files"_a = false, "outputs"_a = nb::tuple(),
      "Opens a path, or the bytes of a model. Dynamic axes stay dynamic, and float weights become parameters.\n"
      "`trainable` names stored tensors that must become parameters. Mapped files must not change while it lives.\n"
      "`outputs` cuts it at these tensors, after which it may have ops that cotan lacks.");
  bind_saving<Func>(module);
  bind_saving<Graph>(module);
}

void warn(const std::string& remark) {
  with_gil([&] {
    if (PyErr_WarnFormat(PyExc_RuntimeWarning, 1, "%s", remark.c_str()) != 0) throw nb::python_error();
  });
}

using Samples = COTAN_TYPED("collections.abc.Mapping[str, numpy.typing.ArrayLike] | str | os.PathLike[str]");

Feeds samples_of(const Samples& data, const Path& model) {
  if (nb::hasattr(data.object, "keys")) return to_file({data.object}, {}).feeds();
  const Path path = *Like<Path>{data.object};
  return without_gil([&] { return load_calibration_data(path, load_pipeline(model, {.map_files = true}), {}, warn); });
}

std::map<std::string, Tensor> load_calibration(Like<Path> path, const Pipeline& model, Like<Strings> text,
                                               Like<Strings> features, Like<Strings> target,
                                               std::optional<int64_t> max_length, const std::string& encoding) {
  const DataOptions options{
      .text = *text, .features = *features, .target = *target, .max_length = max_length, .encoding = encoding};
  std::map<std::string, Tensor> tensors;
  for (const auto& [name, value] : without_gil(load_calibration_data, *path, model, options, warn))
    tensors[name] = value.tensor;
  return tensors;
}

void bind_onnx_quantization(nb::module_& module) {
  COTAN_ENUM(module, Quantization, "What `quantize_onnx` stores weights as: bytes by channel, or `MatMulNBits`.", Int8,
             Q8_0, Q4_0);
  module.def(
      "quantize_onnx",
      [](Like<Path> model, Like<Path> output, Like<Quantization> quantization, const Samples& data, Like<Feeds> inputs,
         Like<Session> session) {
        const QuantizeOptions options{samples_of(data, *model), to_file(inputs, {}).feeds(), *session};
        return without_gil(quantize_onnx, *model, *output, *quantization, options);
      },
      "model"_a, "output"_a, "quantization"_a, nb::kw_only(), "data"_a = nb::dict(), "inputs"_a = nb::dict(),
      "session"_a = Device::Auto,
      "Writes the ONNX file with its weights in 8 or 4 bits. `data` calibrates int8, which is otherwise dynamic:\n"
      "it has a sample in each row, or is a path for `load_calibration_data`.\n"
      "The outputs' error is measured on `inputs`, or else on `data`.");
  module.def("load_calibration_data", load_calibration, "path"_a, "model"_a, nb::kw_only(), "text"_a = nb::tuple(),
             "features"_a = nb::tuple(), "target"_a = nb::tuple(), "max_length"_a = nb::none(), "encoding"_a = "",
             "`data` for `quantize_onnx`, from all that `train` reads. Of raw data it takes up to 128 examples,\n"
             "in equal numbers from each class, or 32 for a decoder. Remarks on the data are warnings.");
}

void bind_coreml(nb::module_& module) {
  module.def(
      "save_coreml",
      [](const Graph& graph, Like<Path> path, Like<PrecisionPolicy> policy, Like<Strings> inputs) {
        without_gil(save_coreml, graph, *path, CoreMlOptions{*policy, *inputs});
      },
      "graph"_a, "path"_a, nb::kw_only(), "policy"_a = PrecisionPolicy::AlwaysF32, "inputs"_a = nb::tuple(),
      "Writes a Core ML package, whole or not at all. A parameter that the graph updates or differentiates, that has\n"
      "no value or that `inputs` names is an input, and the rest are stored. An update is the output `new.NAME`.");
}

void bind_tensor_files(nb::module_& module) {
  module.def(
      "load_tensors",
      [](Like<Source> source, bool map_files) {
        const Source from = *source;
        const WithoutGil released;
        return from.bytes ? load_tensors(*from.bytes) : load_tensors(from.path, {map_files});
      },
      "source"_a, nb::kw_only(), "map_files"_a = false,
      "Reads npz, safetensors or GGUF, from a path or bytes, as read-only tensors. GGUF's quantized tensors become\n"
      "the f32 numbers that they stand for, and its metadata becomes text; `load_gguf` keeps both as they are.");
  module.def(
      "load_npy",
      [](Like<Source> source, bool map_files) {
        const Source from = *source;
        const WithoutGil released;
        return from.bytes ? load_npy(*from.bytes) : load_npy(from.path, {map_files});
      },
      "source"_a, nb::kw_only(), "map_files"_a = false, "Reads npy, from a path or bytes, as a read-only tensor.");
  module.def(
      "save_tensors",
      [](Like<Feeds> tensors, Like<Path> path, const Metadata& metadata) {
        without_gil(save_tensors, to_file(tensors, metadata), *path);
      },
      "tensors"_a, "path"_a, nb::kw_only(), "metadata"_a = nb::dict(),
      "Writes .npz, .safetensors or .gguf, as the path says, whole or not at all. npz holds no metadata or bf16.");
  module.def(
      "save_npy", [](Like<Tensor> tensor, Like<Path> path) { without_gil(save_npy, *tensor, *path); }, "tensor"_a,
      "path"_a, "Writes npy, whole or not at all.");
  module.def(
      "to_safetensors",
      [](Like<Feeds> tensors, const Metadata& metadata) {
        return to_bytes(without_gil(to_safetensors, to_file(tensors, metadata)));
      },
      "tensors"_a, nb::kw_only(), "metadata"_a = nb::dict(), "The bytes of a safetensors file.");
  module.def(
      "to_npz", [](Like<Feeds> tensors) { return to_bytes(without_gil(to_npz, to_file(tensors, {}))); }, "tensors"_a,
      "The bytes of an npz file.");
  module.def(
      "to_npy", [](Like<Tensor> tensor) { return to_bytes(without_gil(to_npy, *tensor)); }, "tensor"_a,
      "The bytes of an npy file.");
}

void bind_output_files(nb::module_& module) {
  COTAN_ENUM(module, FileKind, "What a file holds. A save replaces only its own kind.", Model, Checkpoint, Tensors,
             Weights, Results, GgufModel);
  module.def(
      "check_output",
      [](Like<Path> path, FileKind kind, Like<Strings> names, uint64_t least_bytes) {
        without_gil(check_output, *path, PlannedOutput{kind, *names, least_bytes});
      },
      "path"_a, "kind"_a, nb::kw_only(), "names"_a = nb::tuple(), "least_bytes"_a = 0,
      "Raises if such a file could not be saved at `path`, or might not replace what is there.\n"
      "Weights and results replace unmarked tensors only if `names` has all of theirs.");
  module.def(
      "save_tensors_as",
      [](FileKind kind, Like<Feeds> tensors, Like<Path> path, const Metadata& metadata) {
        without_gil(save_tensors_as, kind, to_file(tensors, metadata), *path);
      },
      "kind"_a, "tensors"_a, "path"_a, nb::kw_only(), "metadata"_a = nb::dict(),
      "`save_tensors`, with the mark of `FileKind.Weights` or `FileKind.Results`.");
  module.def(
      "external_data_of", [](Like<Path> model) { return without_gil(external_data_of, *model); }, "model"_a,
      "The files that hold a model's external data.");
}

}  // namespace

void bind_files(nb::module_& module) {
  bind_onnx(module);
  bind_onnx_quantization(module);
  bind_coreml(module);
  bind_tensor_files(module);
  bind_output_files(module);
}

}  // namespace bindings
