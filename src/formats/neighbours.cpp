// Resolves a name, and checks where it leads.
#include "formats/neighbours.h"

#include <algorithm>

#include "ir/fail.h"

namespace cotan {

namespace fs = std::filesystem;

bool is_inside(const fs::path& folder, const fs::path& path) {
  return std::mismatch(folder.begin(), folder.end(), path.begin(), path.end()).first == folder.end();
}

fs::path locate_neighbour(const fs::path& file, const std::string& name, std::string_view role) {
  const fs::path relative = fs::path(name).lexically_normal();
  const auto refuse = [&] { fail(ErrorKind::BadFile, "{}, \"{}\", lies outside the model's folder", role, name); };
  if (relative.empty() || relative.has_root_path() || *relative.begin() == "..") refuse();
  std::error_code error;
  const fs::path folder = fs::canonical(fs::absolute(file, error).parent_path(), error);
  fs::path target = fs::canonical(folder / relative, error);
  if (error || name.find('\0') != std::string::npos || !fs::is_regular_file(target, error))
    fail(ErrorKind::BadFile, "{} is missing: there is no file \"{}\" beside the model", role, name);
  if (!is_inside(folder, target) && target.parent_path() != fs::canonical(file, error).parent_path()) refuse();
  return target;
}

fs::path folder_of_model(const fs::path& model) {
  std::error_code error;
  const fs::path folder = fs::absolute(is_directory(model, error) ? model / "" : model, error).parent_path();
  const auto has = [&](const char* name) { return exists(folder / name, error); };
  const bool is_below =
      folder.filename() == "onnx" && !has("config.json") && !has("genai_config.json") && !has("tokenizer.json");
  return is_below ? folder.parent_path() : folder;
}

}  // namespace cotan
