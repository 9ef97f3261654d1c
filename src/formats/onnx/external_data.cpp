#include "formats/onnx/external_data.h"

#include <algorithm>

#include "formats/neighbours.h"
#include "formats/onnx/fields.h"
#include "formats/onnx/schema.h"

namespace cotan::onnx {
namespace {

namespace fs = std::filesystem;

constexpr int kMostDepth = 1000;  // messages within messages: far past what any reader takes

enum class Part { Model, Function, Graph, Node, Attribute, Sparse, Tensor };

/// Every way from a model to a tensor, also through what cotan cannot run: another program may.
constexpr struct {
  Part from;
  uint32_t field;
  Part to;
} kWays[] = {
    {Part::Model, model_field::kGraph, Part::Graph},
    {Part::Model, model_field::kFunction, Part::Function},
    {Part::Function, function_field::kNode, Part::Node},
    {Part::Function, function_field::kDefault, Part::Attribute},
    {Part::Graph, graph_field::kNode, Part::Node},
    {Part::Graph, graph_field::kInitializer, Part::Tensor},
    {Part::Graph, graph_field::kSparseInitializer, Part::Sparse},
    {Part::Node, node_field::kAttribute, Part::Attribute},
    {Part::Attribute, attribute_field::kTensor, Part::Tensor},
    {Part::Attribute, attribute_field::kGraph, Part::Graph},
    {Part::Attribute, /*tensors*/ 10, Part::Tensor},
    {Part::Attribute, /*graphs*/ 11, Part::Graph},
    {Part::Attribute, /*sparse_tensor*/ 22, Part::Sparse},
    {Part::Attribute, /*sparse_tensors*/ 23, Part::Sparse},
    {Part::Sparse, /*values*/ 1, Part::Tensor},
    {Part::Sparse, /*indices*/ 2, Part::Tensor},
};

struct Search {
  std::set<std::string> locations;
  bool has_nodes_or_outputs = false;

  void visit(Part part, std::string_view message, int depth) {
    if (depth > kMostDepth) throw protozero::exception();
    for (Fields field(message); field.next();) {
      const uint32_t number = field.number();
      has_nodes_or_outputs |= part == Part::Graph && (number == graph_field::kNode || number == graph_field::kOutput);
      const auto* way =
          std::ranges::find_if(kWays, [&](auto& each) { return each.from == part && each.field == number; });
      if (way != std::end(kWays)) {
        visit(way->to, field.bytes(), depth + 1);
      } else if (part == Part::Tensor && number == tensor_field::kExternal) {
        if (const auto [key, value] = read_entry(field.bytes()); key == "location") locations.emplace(value);
      } else {
        field.skip();
      }
    }
  }
};

/// The folder that holds the name, and the one that holds the file, which differ for a link.
std::set<fs::path> folders_of(const fs::path& model) {
  std::error_code ignored;
  return {fs::weakly_canonical(fs::absolute(model, ignored).parent_path(), ignored),
          fs::weakly_canonical(model, ignored).parent_path()};
}

/// A model names whatever it likes. What lies outside its folder, or has a format of its own, is more than its data.
bool is_mere_data(const fs::path& file, const std::set<fs::path>& folders) try {
  const fs::path folder = fs::canonical(file.parent_path());
  const auto has_no_format = [](const FileContents& contents) {
    return identify_file(contents.bytes).empty() && !list_external_data(contents.bytes);
  };
  return std::ranges::any_of(folders, [&](const fs::path& own) { return is_inside(own, folder); }) &&
         read_watched(file, has_no_format);
} catch (const std::runtime_error&) {
  return false;
}

/// Data lies in its model's folder or below it, so a reader is in the data's folder or above it. Any file may be a
/// model up to `home`, and further up those that are named so.
std::set<fs::path> possible_readers(const fs::path& data_folder, const fs::path& home) {
  std::set<fs::path> files;
  for (fs::path folder = data_folder;; folder = folder.parent_path()) {
    const bool is_near = is_inside(home, folder);
    const auto options = is_near ? fs::directory_options::none : fs::directory_options::skip_permission_denied;
    for (const fs::path& file : fs::directory_iterator(folder, options)) {
      if (is_near || file.extension() == ".onnx") files.insert(file);
    }
    if (!folder.has_relative_path()) return files;
  }
}

}  // namespace

std::optional<std::set<std::string>> list_external_data(Bytes bytes) {
  Search search;
  try {
    search.visit(Part::Model, text_of(bytes), 0);
  } catch (const protozero::exception&) {
    return std::nullopt;
  }
  return search.has_nodes_or_outputs ? std::optional(search.locations) : std::nullopt;
}

std::vector<fs::path> named_files(const fs::path& model) {
  if (!stamp_of(model)) return {};
  const auto locations = read_watched(model, [](const FileContents& file) { return list_external_data(file.bytes); });
  if (!locations) return {};
  std::vector<fs::path> files;
  for (const std::string& location : *locations) {
    const size_t before = files.size();
    for (const fs::path& folder : folders_of(model)) {
      if (stamp_of(folder / location)) files.push_back(folder / location);
    }
    if (files.size() == before) files.push_back(model.parent_path() / location);
  }
  return files;
}

std::vector<fs::path> external_files(const fs::path& model) {
  std::vector<fs::path> files = named_files(model);
  std::erase_if(files, [](const fs::path& file) { return !stamp_of(file); });
  return files;
}

void remove_unread(const std::vector<fs::path>& data, const fs::path& model) try {
  const std::set<fs::path> homes = folders_of(model);
  std::set<fs::path> data_folders, readers, read;
  for (const fs::path& file : data) data_folders.insert(fs::canonical(file.parent_path()));
  for (const fs::path& home : homes) {
    for (const fs::path& folder : data_folders) readers.merge(possible_readers(folder, home));
  }
  for (const fs::path& reader : readers) {
    for (const fs::path& file : external_files(reader)) read.insert(fs::canonical(file));
  }
  std::vector<fs::path> unread;  // first, since some may be links to others
  for (const fs::path& file : data) {
    if (!read.contains(fs::canonical(file)) && is_mere_data(file, homes)) unread.push_back(file);
  }
  for (const fs::path& file : unread) fs::remove(file);
} catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch): the model is saved, and in doubt the data stays
}

}  // namespace cotan::onnx
