// Lists a GGUF file, and writes tensors in another format.
#include "gguf_files.h"

#include <cotan/conversion.h>
#include <cotan/output_files.h>
#include <fmt/core.h>

#include <fstream>

#include "terminal.h"

namespace cotan::cli {
namespace {

constexpr const char* kMix = "q4_k_m";
constexpr size_t kShownBytes = 72;  // of a value; a chat template has thousands

std::string type_of(const GgufTensor& tensor) {
  return tensor.format ? to_string(*tensor.format) : to_string(tensor.data.dtype());
}

std::string shortened(std::string text) {
  if (text.size() <= kShownBytes) return text;
  size_t end = kShownBytes;
  while (end > 0 && (text[end] & 0xc0) == 0x80) --end;  // to the start of a character
  return text.substr(0, end) + "...";
}

template <class T>
Json numbers_json(const Tensor& numbers) {
  const std::vector<T> values = numbers.to_vector<T>();
  return numbers.shape().rank() == 0 ? Json(T{values[0]}) : Json(values);
}

Json value_json(const GgufValue& value) {
  if (const auto* text = std::get_if<std::string>(&value.contents)) return *text;
  if (const auto* texts = std::get_if<GgufValue::Texts>(&value.contents)) return *texts;
  if (const auto* numbers = std::get_if<Tensor>(&value.contents)) {
    if (numbers->dtype() == DType::Bool) return numbers_json<bool>(*numbers);
    if (is_float(numbers->dtype())) return numbers_json<double>(*numbers);
    return is_signed_integer(numbers->dtype()) ? numbers_json<int64_t>(*numbers) : numbers_json<uint64_t>(*numbers);
  }
  std::vector<Json> lists;
  for (const GgufValue& list : std::get<GgufValue::Lists>(value.contents)) lists.push_back(value_json(list));
  return lists;
}

struct Totals {
  int64_t tensors = 0, values = 0;
  size_t bytes = 0;

  void add(const GgufTensor& tensor) {
    ++tensors, values += tensor.shape().element_count(), bytes += tensor.data.byte_count();
  }
  std::string text() const {
    return fmt::format("{} values in {} tensors, {}", format_count(values), tensors, format_bytes(bytes));
  }
};

void print_types(const GgufFile& file) {
  std::map<std::string, Totals> types;
  for (const GgufTensor& tensor : file.tensors) types[type_of(tensor)].add(tensor);
  std::vector<Strings> rows;
  for (const auto& [type, totals] : types) rows.push_back({type, totals.text()});
  print_table(rows);
}

Json tensors_json(const GgufFile& file) {
  std::vector<Json> tensors;
  for (const GgufTensor& tensor : file.tensors) {
    tensors.push_back(Json::object({{"name", tensor.name},
                                    {"type", type_of(tensor)},
                                    {"shape", tensor.shape().to_vector()},
                                    {"bytes", tensor.data.byte_count()}}));
  }
  return tensors;
}

GgufFile quantized(const GgufFile& file, const std::string& name) {
  GgufFile result = quantize_gguf(file, name);
  int64_t changed = 0, again = 0, other = 0;
  for (size_t i = 0; i < file.tensors.size(); ++i) {
    if (result.tensors[i].format == file.tensors[i].format) continue;
    ++changed;
    again += file.tensors[i].format.has_value();
    other += name != kMix && type_of(result.tensors[i]) != name;
  }
  if (changed == 0) {
    throw Error(ErrorKind::InvalidArgument,
                fmt::format("there is nothing to quantize: {} makes none of the {} tensors smaller; it is for matrices "
                            "of weights whose rows are whole blocks of 32",
                            name, file.tensors.size()));
  }
  if (again > 0) say(fmt::format("{} tensors were already quantized; starting from floats would lose less.", again));
  if (other > 0)
    say(fmt::format("{} tensors are not {}: rows that are no whole blocks of it, or a model's last layer.", other,
                    name));
  return result;
}

/// npz or safetensors.
void write_plain(const GgufFile& file, const std::string& output) {
  TensorFile plain = file.to_tensors();
  Strings remarks;
  if (const auto count =
          std::ranges::count_if(file.tensors, [](const GgufTensor& tensor) { return tensor.format.has_value(); }))
    remarks.push_back(fmt::format("{} quantized tensors are written as the f32 numbers that they stand for.", count));
  const auto is_typed = [](const auto& entry) { return entry.second.type() != "string"; };
  if (!output.ends_with(".npz")) {
    if (std::ranges::any_of(file.metadata, is_typed))
      remarks.emplace_back("The metadata is written as text, which loses its types and its order.");
  } else {
    if (!plain.metadata.empty())
      remarks.push_back(fmt::format("npz holds no metadata, so its {} entries are left out.", plain.metadata.size()));
    int64_t widened = 0;
    for (auto& [name, tensor] : plain.tensors)
      if (tensor.dtype() == DType::BF16) tensor = tensor.cast(DType::F32), ++widened;
    if (widened > 0) remarks.push_back(fmt::format("npz holds no bf16, so {} tensors are written as f32.", widened));
  }
  save_tensors(plain, output);
  for (const std::string& remark : remarks) say(remark);
}

}  // namespace

bool is_gguf_file(const std::string& path) {
  std::error_code ignored;
  std::string magic(4, '\0');
  if (std::filesystem::is_regular_file(path, ignored)) std::ifstream(path).read(magic.data(), std::ssize(magic));
  return magic == "GGUF" || path.ends_with(".gguf");
}

Json::Fields inspect_gguf(const std::string& path, bool as_json) {
  const GgufFile file = load_gguf(path, {.map_files = true});
  Totals all;
  for (const GgufTensor& tensor : file.tensors) all.add(tensor);
  if (as_json) {
    std::vector<Json> metadata;
    for (const auto& [key, value] : file.metadata)
      metadata.push_back(Json::object({{"key", key}, {"type", value.type()}, {"value", value_json(value)}}));
    return {
        {"metadata", metadata}, {"tensors", tensors_json(file)}, {"parameter_count", all.values}, {"bytes", all.bytes}};
  }
  std::vector<Strings> rows;
  for (const auto& [key, value] : file.metadata) rows.push_back({key, value.type(), shortened(to_string(value))});
  print("Metadata");
  print_table(std::exchange(rows, {}));
  for (const GgufTensor& tensor : file.tensors)
    rows.push_back({tensor.name, type_of(tensor) + to_string(tensor.shape())});
  print("Tensors");
  print_table(rows);
  print("  " + all.text());
  print("Types");
  print_types(file);
  return {};
}

Strings gguf_quantizations() {
  Strings names{kMix};
  for (int format = 0; format <= static_cast<int>(BlockFormat::IQ4_XS); ++format)
    names.push_back(to_string(static_cast<BlockFormat>(format)));
  return names;
}

Json::Fields write_tensors(GgufFile file, const std::string& output, const std::string& quantize, bool as_json) {
  if (!output.ends_with(".gguf")) {
    write_plain(file, output);
    return {};
  }
  if (!quantize.empty()) {
    if (file.metadata.find("general.architecture")) check_output(gguf_parts(output)[0], {FileKind::GgufModel});
    file = quantized(file, quantize);
  }
  save_gguf(file, output);
  return report_tensors(file, !as_json && !quantize.empty());
}

Json::Fields report_tensors(const GgufFile& file, bool prints) {
  if (prints) print_types(file);
  return {{"tensors", tensors_json(file)}};
}

}  // namespace cotan::cli
