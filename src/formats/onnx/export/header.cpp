// Joins the headers of the imported files that a saved model draws on.
#include "formats/onnx/export/header.h"

#include "formats/onnx/fields.h"

namespace cotan::onnx {
namespace {

constexpr int64_t kOpset = 20;  // the first with Gelu; ONNX Runtime has had it since 1.17
constexpr int64_t kIrVersion = 9;
constexpr int64_t kIrWithoutListedInitializers = 4;
constexpr uint32_t kModelMetadataField = 14, kGraphMetadataField = 16;

void add_function(Model& model, const FunctionDef& function) {
  for (const FunctionDef& other : model.functions) {
    if (other.encoded == function.encoded) return;
    if (other.name == function.name && other.domain == function.domain && other.overload == function.overload) {
      fail(ErrorKind::Unsupported, "it joins models with different functions called \"{}\"", function.name);
    }
  }
  model.functions.push_back(function);
}

/// No standard says where class names go, so this goes by what exporters and model hubs call them.
bool is_about_classes(std::string_view key, std::string_view value) {
  std::string letters;  // so that class_names, classNames and "Class names" are one
  for (const unsigned char c : key) {
    if (std::isalnum(c)) letters += static_cast<char>(std::tolower(c));
  }
  for (const char* part : {"label", "classes", "classname", "classid", "classlist", "classmap", "2class", "class2",
                           "toclass", "classto", "categor", "synset", "targetnames"}) {
    if (letters.find(part) != std::string::npos) return true;
  }
  return letters == "names" || letters == "nc" || value.find("id2label") != std::string_view::npos;
}

void drop_class_names(std::string& encoded, uint32_t metadata_field) {
  std::string kept;
  for (Fields field(encoded); field.next();) {
    if (field.number() != metadata_field || !field.is_message()) {
      field.keep_in(kept);
    } else if (const auto [key, value] = read_entry(field.bytes()); !is_about_classes(key, value)) {
      field.copy_to(kept);
    }
  }
  encoded = std::move(kept);
}

}  // namespace

Model make_header(const std::deque<Splice>& splices, const std::string& name) {
  Model model{.ir_version = kIrVersion, .producer = "cotan", .graph = {.name = name}};
  if (!splices.empty()) {
    const Model& first = splices[0].file();
    model = {.producer = first.producer,
             .graph = {.name = first.graph.name, .other_fields = first.graph.other_fields},
             .other_fields = first.other_fields};
  }
  for (const Splice& splice : splices) {
    model.ir_version = std::max({model.ir_version, splice.file().ir_version, kIrWithoutListedInitializers});
    for (const auto& [domain, version] : splice.file().opsets) {
      const int64_t settled = model.opsets.emplace(domain, version).first->second;
      if (settled != version) fail(ErrorKind::Unsupported, "it joins models of opsets {} and {}", settled, version);
    }
    for (const FunctionDef& function : splice.file().functions) add_function(model, function);
  }
  model.opsets.emplace("", kOpset);
  return model;
}

void drop_class_names(Model& model) {
  drop_class_names(model.other_fields, kModelMetadataField);
  drop_class_names(model.graph.other_fields, kGraphMetadataField);
}

}  // namespace cotan::onnx
