#include "run_files.h"

#include <cotan/gguf.h>
#include <cotan/output_files.h>
#include <fmt/core.h>
#include <fnmatch.h>

#include <algorithm>
#include <csignal>

namespace cotan::cli {
namespace {

namespace fs = std::filesystem;

constexpr const char* kModelRole = "the model";
constexpr const char* kFolderFiles[] = {"*model*.safetensors*", "*config*.json", "*token*.json", "modules.json",
                                        "chat_template.*",      "vocab.*",       "merges.txt",   "cotan_*.json"};
constexpr int kLongestLinkChain = 40;  // as in Linux

/// Without dots or links, even one to a file that does not exist yet.
fs::path resolved(fs::path path) {
  std::error_code error;
  for (int hop = 0; hop < kLongestLinkChain && is_symlink(path, error); ++hop) {
    path = path.parent_path() / read_symlink(path, error);
  }
  const fs::path whole = weakly_canonical(absolute(path), error);
  if (error) return absolute(path);
  return whole.has_filename() ? whole : whole.parent_path();
}

bool overlap(const fs::path& one, const fs::path& other) {
  std::error_code ignored;
  if (is_other(status(one, ignored))) return false;  // a pipe, or /dev/null
  if (equivalent(one, other, ignored)) return true;
  const fs::path a = resolved(one), b = resolved(other);
  const auto [in_a, in_b] = std::ranges::mismatch(a, b);
  return in_a == a.end() || in_b == b.end();
}

/// What a model's folder is made of. The results of earlier runs may lie there too, and may be replaced.
std::vector<fs::path> files_of_folder(const fs::path& folder) {
  std::error_code error;
  const bool is_onnx =
      !exists(folder / "model.safetensors", error) && !exists(folder / "model.safetensors.index.json", error);
  std::vector<fs::path> files;
  for (fs::recursive_directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
    if (entry.depth() > 0) entry.disable_recursion_pending();
    const std::string name = entry->path().filename().string();
    const auto fits = [&](const char* pattern) { return fnmatch(pattern, name.c_str(), 0) == 0; };
    if (std::ranges::any_of(kFolderFiles, fits) || (is_onnx && fits("*.onnx"))) files.push_back(entry->path());
  }
  return files;
}

}  // namespace

void RunFiles::reads(const std::string& role, const std::string& path) {
  std::error_code ignored;
  for (const fs::path& part : gguf_parts(path))
    if (fs::is_regular_file(part, ignored)) files_.push_back({role, part});
}

void RunFiles::reads_model(const std::string& path) {
  reads(kModelRole, path);
  for (const fs::path& file : files_of_folder(path)) {
    reads("a file of the model", file);
    for (const fs::path& data : external_data_of(file)) reads("the model's external data", data);
  }
  for (const fs::path& data : external_data_of(path)) reads("the model's external data", data);
}

void RunFiles::reads_adapter(const std::string& path) {
  reads("--adapter", path);
  if (path.empty()) return;
  for (const fs::path& file : files_of_folder(path)) reads("a file of the adapter", file);
}

void RunFiles::writes(const std::string& role, const std::string& path) { add_output(role, path, false); }
void RunFiles::writes_model(const std::string& role, const std::string& path) { add_output(role, path, true); }

void RunFiles::add_output(const std::string& role, const std::string& path, bool may_be_model) {
  if (path.empty()) return;
  for (const File& other : files_) {
    require_usage(
        (may_be_model && other.role == kModelRole) || !overlap(path, other.path),
        fmt::format("{} {} would overwrite {}, {}; choose another name", role, path, other.role, other.path.string()));
  }
  files_.push_back({role, path});
  std::signal(SIGPIPE, SIG_IGN);
}

}  // namespace cotan::cli
