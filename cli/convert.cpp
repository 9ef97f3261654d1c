// cotan convert: writes a model again: as GGUF, ONNX or a folder, with an adapter merged, quantized, as its weights, at
// fixed shapes, as its gradient graph, or for Core ML. It also takes tensors from one format to another.
#include <cotan/calibration.h>
#include <cotan/conversion.h>
#include <cotan/coreml.h>
#include <cotan/onnx.h>
#include <cotan/output_files.h>
#include <cotan/tuning.h>
#include <fmt/core.h>
#include <unistd.h>

#include <set>

#include "data_flags.h"
#include "gguf_files.h"
#include "inputs.h"
#include "quantization_report.h"
#include "shared_flags.h"
#include "terminal.h"

namespace cotan::cli {
namespace {

struct Settings {
  std::string model, output, wrt, quantize, dtype, data;
  Strings inputs;
  DataFlags columns;
  SharedFlags shared;
};

std::optional<Quantization> onnx_quantization(const std::string& name) {
  if (name == "int8") return Quantization::Int8;
  if (name == "q8_0") return Quantization::Q8_0;
  return name == "q4_0" ? std::optional(Quantization::Q4_0) : std::nullopt;
}

/// A shell completes the name of a folder with a slash.
bool is_package(const std::string& path) { return path.ends_with(".mlpackage") || path.ends_with(".mlpackage/"); }

/// With its other parts, its external data, or all that is in it.
size_t bytes_at(const std::filesystem::path& path) {
  std::set<std::filesystem::path> files;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(path, ignored)) files.insert(entry);
  for (const auto& list : {gguf_parts(path), external_data_of(path)})
    for (const std::filesystem::path& file : list) files.insert(weakly_canonical(file, ignored));
  size_t bytes = 0;
  for (const std::filesystem::path& file : files) bytes += is_regular_file(file, ignored) ? file_size(file) : 0;
  return bytes;
}

bool names_tensors(const std::string& path) {
  return path.ends_with(".safetensors") || path.ends_with(".npz") || path.ends_with(".gguf");
}

bool is_folder(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::is_directory(path, ignored);
}

bool writes_folder(const Settings& settings) {
  const std::string& output = settings.output;
  return !is_package(output) && !output.ends_with(".onnx") && !names_tensors(output);
}

bool merges(const Settings& settings) { return !settings.shared.adapter.empty(); }

/// A GGUF file is a model only where OUT needs a graph, or an adapter needs a base.
bool reads_tensors(const Settings& settings) {
  return is_gguf_file(settings.model) ? names_tensors(settings.output) && !merges(settings)
                                      : names_tensors(settings.model);
}

/// Whether a model becomes one in another format or with its adapter, and not a graph or weights that come from it.
bool changes_format(const Settings& settings) {
  const bool is_whole = settings.wrt.empty() && settings.shared.shapes.empty() && settings.shared.cut.empty();
  if (writes_folder(settings)) return true;
  if (settings.output.ends_with(".gguf")) return is_folder(settings.model) || merges(settings);
  return settings.output.ends_with(".onnx") && (is_whole || !settings.quantize.empty()) &&
         (is_folder(settings.model) || is_gguf_file(settings.model) || merges(settings));
}

void check_quantizing(const Settings& settings) {
  const bool has_samples = !settings.data.empty() || !settings.inputs.empty();
  require_usage(!has_samples || (!settings.quantize.empty() && settings.output.ends_with(".onnx")),
                "--data and --input are for --quantize with an ONNX file as OUT");
  if (settings.data.empty() || holds_tensors(settings.data))
    require_usage(settings.columns.tensor_target().empty(), "--target is for a table as --data");
  if (settings.quantize.empty()) return;
  require_usage(settings.wrt.empty(), "--quantize cannot be combined with --wrt");
  if (settings.output.ends_with(".onnx")) {
    require_usage(onnx_quantization(settings.quantize).has_value(),
                  fmt::format("an ONNX file is quantized to int8, q8_0 or q4_0, not to {}", settings.quantize));
    return;
  }
  require_usage(settings.output.ends_with(".gguf"), "with --quantize, OUT must be .onnx or .gguf");
  require_usage(settings.quantize != "int8", "GGUF has no int8; its 8-bit format is q8_0");
}

void check_settings(const Settings& settings) {
  const std::string& output = settings.output;
  require_usage(
      !writes_folder(settings) || is_folder(settings.model) || is_gguf_file(settings.model),
      fmt::format("OUT must end in .onnx, .safetensors, .npz, .gguf or .mlpackage, and \"{}\" does not. Only a "
                  "model's folder or GGUF file can become a folder",
                  output));
  require_usage(!merges(settings) || changes_format(settings) || !names_tensors(output),
                "--adapter is merged into a model, so OUT must be .gguf, .onnx or a folder");
  require_usage(settings.wrt.empty() || is_package(output) || output.ends_with(".onnx"),
                "--wrt writes a graph, so OUT must be .onnx or .mlpackage");
  const bool writes_graph = is_package(output) || (output.ends_with(".onnx") && settings.quantize.empty());
  require_usage(settings.shared.cut.empty() || writes_graph,
                "--cut writes a graph, so OUT must be .onnx or .mlpackage, without --quantize");
  require_usage(settings.shared.precision == "f32" || is_package(output), "only an .mlpackage takes a --precision");
  require_usage(
      !reads_tensors(settings) || (names_tensors(output) && settings.shared.shapes.empty()),
      fmt::format("{} holds tensors but no graph, so OUT must be .gguf, .safetensors or .npz, and it takes no --shape",
                  settings.model));
  require_usage(settings.dtype.empty() || changes_format(settings),
                "--dtype is for writing a folder or a GGUF file in another format, or with an --adapter");
  require_usage(settings.shared.shapes.empty() || !changes_format(settings) || output.ends_with(".onnx"),
                "a GGUF model or a folder takes any length, so it takes no --shape");
  check_quantizing(settings);
}

Json::Fields convert_tensors(const Settings& settings) {
  RunFiles files;
  files.reads("MODEL", settings.model);
  for (const std::filesystem::path& part : gguf_parts(settings.output)) files.writes("OUT", part);
  const TensorFileOptions mapped{.map_files = true};
  const bool is_gguf = is_gguf_file(settings.model);
  GgufFile file =
      is_gguf ? load_gguf(settings.model, mapped) : GgufFile::from_tensors(load_tensors(settings.model, mapped));
  if (!is_gguf && settings.output.ends_with(".gguf") && file.metadata.find("general.architecture")) {
    check_output(gguf_parts(settings.output)[0], {FileKind::Tensors});
    say("A model's metadata needs its types, and here it is all text: llama.cpp will not open this file.");
  }
  return write_tensors(std::move(file), settings.output, settings.quantize, settings.shared.json);
}

/// None if the model refuses them, which need not stop the work. An index out of range shows only in a run.
Feeds made_up_inputs(const Func& model, const Settings& settings, const Session& session) {
  Feeds inputs = complete_inputs({}, model, settings.shared.shapes);
  try {
    session.compile(model.graph(inputs)).run(inputs);
    return inputs;
  } catch (const Error& error) {
    say(fmt::format("The error is not measured, for want of --input: {}", error.what()));
    return {};
  }
}

void check_files(const Settings& settings) {
  RunFiles files = files_read(settings.model, settings.inputs);
  files.reads("--data", settings.data);
  files.reads_adapter(settings.shared.adapter);
  for (const std::filesystem::path& part : gguf_parts(settings.output)) files.writes_model("OUT", part);
  require_usage(settings.shared.shapes.empty() || settings.data.empty() || !settings.inputs.empty(),
                "with --quantize, --shape only sizes made-up inputs, and with --data there are none");
}

/// Raw data needs the preprocessing that is in MODEL or beside it.
Feeds read_data(const Func& floats, const Settings& settings) {
  if (holds_tensors(settings.data))
    return convert_inputs(load_samples(settings.data, floats, {}, say), floats.inputs());
  const Pipeline model =
      load_pipeline(settings.model, {.map_files = true, .ignored_settings = settings.shared.ignored_settings});
  return load_calibration_data(settings.data, model, settings.columns.options(), say);
}

/// `floats` is the ONNX file to start from.
Json::Fields quantize_file(const std::string& floats, const Settings& settings) {
  const Func model = load_onnx(floats, {.map_files = true});
  QuantizeOptions options{.session = settings.shared.session()};
  if (!settings.data.empty()) options.data = read_data(model, settings);
  std::string source = "data";
  if (!settings.inputs.empty()) {
    options.inputs = complete_inputs(read_inputs(settings.inputs, model), model, settings.shared.shapes);
    source = "inputs";
  } else if (settings.data.empty()) {
    options.inputs = made_up_inputs(model, settings, options.session);
    source = "made-up inputs";
  }
  const QuantizationReport report =
      quantize_onnx(floats, settings.output, *onnx_quantization(settings.quantize), options);
  if (!settings.shared.json) print_quantization(report, settings.quantize, source);
  return quantization_fields(report, settings.quantize, source);
}

Json::Fields quantize_model(const Settings& settings) {
  check_files(settings);
  return quantize_file(settings.model, settings);
}

/// A hidden folder beside a file, for as long as this lives. By its name a later save clears it away after a kill.
class ScratchFolder {
 public:
  explicit ScratchFolder(const std::filesystem::path& beside)
      : path_(beside.parent_path() / fmt::format(".cotan-{}-{}.partial", getpid(), kNumber)) {
    create_directory(path_);
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    remove_all(path_, ignored);
  }

  std::string operator/(const char* name) const { return path_ / name; }

 private:
  static constexpr int kNumber = 1 << 30;  // past those that the library counts through
  std::filesystem::path path_;
};

Json::Fields change_format(const Settings& settings) {
  check_files(settings);
  const auto write = [&](const std::string& path, const std::string& quantize) {
    SaveOptions options{.quantize = quantize};
    for (const DType dtype : {DType::F16, DType::BF16, DType::F32})
      if (to_string(dtype) == settings.dtype) options.dtype = dtype;
    const SharedFlags& shared = settings.shared;
    for (const std::string& remark :
         convert_model(settings.model, path, options, shared.ignored_settings, shared.adapter))
      say(remark);
  };
  if (settings.output.ends_with(".gguf")) {
    write(settings.output, settings.quantize);
    return report_tensors(load_gguf(settings.output, {.map_files = true}), !settings.shared.json);
  }
  if (settings.quantize.empty()) {
    write(settings.output, "");
    return {};
  }
  check_output(settings.output, {FileKind::Model});
  const ScratchFolder scratch(settings.output);
  const std::string floats = scratch / "floats.onnx";
  write(floats, "");
  if (merges(settings))
    say("Quantizing rounds the merged update too, and can undo it if the base was quantized alike. Try the result.");
  try {
    return quantize_file(floats, settings);
  } catch (const Error& error) {  // the user knows only the model's name
    std::string message = error.what();
    if (const size_t at = message.find(floats); at != std::string::npos)
      message.replace(at, floats.size(), settings.model);
    throw Error(error.kind(), message);
  }
}

Json::Fields write_weights(const Graph& graph, const Settings& settings) {
  TensorFile file;
  for (const Graph::Param& param : graph.params()) file.tensors[param.name] = param.value;
  if (settings.quantize.empty()) {
    save_tensors_as(FileKind::Weights, file, settings.output);
    return {};
  }
  file.metadata["cotan.contents"] = "weights";
  return write_tensors(GgufFile::from_tensors(file), settings.output, settings.quantize, settings.shared.json);
}

Json::Fields convert_graph(const Settings& settings) {
  RunFiles files = files_read(settings.model, {});
  const bool is_same_model = settings.output.ends_with(".onnx") && settings.wrt.empty() && settings.shared.cut.empty();
  is_same_model ? files.writes_model("OUT", settings.output) : files.writes("OUT", settings.output);
  const Strings wrt = settings.wrt.empty() ? Strings() : split(settings.wrt, ',');
  Func model = load_model(settings.model, settings.shared.for_model({.trainable = wrt}));
  const auto sized = [&] { return sized_graph({}, model, settings.shared.shapes); };

  if (settings.output.ends_with(".gguf"))
    say("GGUF holds no graph: this writes the parameters alone, under their own names.");
  if (names_tensors(settings.output)) return write_weights(sized(), settings);
  if (!wrt.empty()) model = model.value_and_grad({wrt.begin(), wrt.end()});
  if (is_package(settings.output)) {
    save_coreml(sized(), settings.output, {parse_policy(settings.shared.precision)});
  } else if (settings.shared.shapes.empty()) {
    save_onnx(model, settings.output);
  } else {  // a graph that no transform has touched would be saved as the file that it came from, dynamic axes too
    save_onnx(decompose_backward_ops_except(sized()), settings.output);
  }
  return {};
}

Json::Fields write_output(const Settings& settings) {
  if (changes_format(settings)) return change_format(settings);
  if (reads_tensors(settings)) return convert_tensors(settings);
  return !settings.quantize.empty() && settings.output.ends_with(".onnx") ? quantize_model(settings)
                                                                          : convert_graph(settings);
}

void convert(const Settings& settings) {
  check_settings(settings);
  const size_t before = settings.quantize.empty() ? 0 : bytes_at(settings.model);
  Json::Fields fields = write_output(settings);
  const size_t bytes = bytes_at(settings.output);
  fields.insert(fields.begin(), {{"output", settings.output}, {"bytes", bytes}});
  if (settings.shared.json) return print(Json::object(fields).text());
  print(fmt::format("saved {} ({}{})", settings.output, format_bytes(bytes),
                    before > 0 ? ", from " + format_bytes(before) : ""));
}

}  // namespace

Verb convert_verb() {
  auto settings = std::make_shared<Settings>();
  Strings quantizations = gguf_quantizations();
  quantizations.insert(quantizations.begin(), "int8");
  return {
      .name = "convert",
      .summary = "Write a model as GGUF, ONNX, a folder or Core ML: merged, quantized, as its gradient or its weights",
      .example = "cotan convert SmolLM2-360M-Instruct smol.gguf --quantize q4_k_m",
      .flags = settings->shared.after(settings->columns.after({
          {"MODEL", &settings->model, "FILE",
           "An ONNX or GGUF file, a model's folder, or tensors in safetensors or npz", true},
          {"OUT", &settings->output, "FILE",
           "A .gguf or .onnx file, a folder, a Core ML .mlpackage, or for tensors .safetensors or .npz", true},
          {"--wrt", &settings->wrt, "NAME,NAME", "Add the first output's gradients for these inputs or parameters"},
          {.name = "--quantize",
           .target = &settings->quantize,
           .help = "For ONNX int8, q8_0 or q4_0, and for GGUF any but int8",
           .choices = quantizations},
          {.name = "--dtype",
           .target = &settings->dtype,
           .help = "Of a decoder's float matrices; by default f16 in GGUF, and else as they are",
           .choices = {"f16", "bf16", "f32"}},
          {"--data", &settings->data, "PATH",
           "Typical data, as for `train`, which calibrates int8 and measures the error"},
          {"--input", &settings->inputs, "FILE", "Other inputs to measure the error on, as for `run`; repeats"},
          settings->shared.cut_flag(),
      })),
      .run = [settings] { convert(*settings); }};
}

}  // namespace cotan::cli
