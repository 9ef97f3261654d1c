// Finding the files that a model's file names. A model is untrusted, so they must lie in its own folder.
#pragma once

#include <filesystem>
#include <string>

namespace cotan {

/// By the names alone, so both must be canonical.
bool is_inside(const std::filesystem::path& folder, const std::filesystem::path& path);

/// The real path of the regular file `name` in the folder of `file`. Where `file` is a link, as in Hugging Face's
/// cache, it may also be a link to a neighbour of the real file. Errors start with `role`, such as "its shard".
std::filesystem::path locate_neighbour(const std::filesystem::path& file, const std::string& name,
                                       std::string_view role);

/// Where a model has its configuration and its tokenizer: in the folder that is given, or the one that holds the file.
/// transformers.js keeps its ONNX files one level below those.
std::filesystem::path folder_of_model(const std::filesystem::path& model);

}  // namespace cotan
