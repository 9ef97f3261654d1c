// The files that hold a model's external data, found without reading the model.
#pragma once

#include <set>
#include <vector>

#include "formats/file.h"

namespace cotan::onnx {

/// The locations that a model states. Nothing if the bytes are no ONNX model.
std::optional<std::set<std::string>> list_external_data(Bytes bytes);

/// Their files, beside the model and, if that is a link, beside the real file. One that is missing is where it should
/// be.
std::vector<std::filesystem::path> named_files(const std::filesystem::path& model);
/// Those that exist.
std::vector<std::filesystem::path> external_files(const std::filesystem::path& model);

/// For the data of a model that has just been replaced: removes each file that no model can be found to read.
void remove_unread(const std::vector<std::filesystem::path>& data, const std::filesystem::path& model);

}  // namespace cotan::onnx
