// The places where NVIDIA's libraries get installed.
#include "backends/cuda/libraries.h"

#include <dlfcn.h>
#include <glob.h>

#include <cstdlib>

namespace cotan::cuda {
namespace {

using Paths = std::vector<std::string>;

void* open(const std::string& path, int flags = 0) { return dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL | flags); }

Paths matching(const std::string& pattern) {
  glob_t found{};
  Paths paths;
  // NOLINTNEXTLINE(concurrency-mt-unsafe)
  if (glob(pattern.c_str(), 0, nullptr, &found) == 0) paths.assign(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  return paths;
}

/// The absolute paths in a variable such as PATH.
Paths listed_in(const char* variable) {
  const std::string list = environment_variable(variable);
  Paths paths;
  for (size_t start = 0, end = 0; start < list.size(); start = end + 1) {
    end = std::min(list.find(':', start), list.size());
    if (list[start] == '/') paths.push_back(list.substr(start, end - start));
  }
  return paths;
}

std::string folder_of(const std::string& path) { return path.substr(0, path.rfind('/')); }

/// Patterns. These come before the system's copies, since a PyTorch that is imported later needs its own.
Paths preferred_folders() {
  Paths folders = listed_in("LD_LIBRARY_PATH"), prefixes;
  Dl_info self{};
  if (dladdr(reinterpret_cast<void*>(&preferred_folders), &self) && self.dli_fname && self.dli_fname[0] == '/') {
    const std::string folder = folder_of(self.dli_fname);
    if (const size_t packages = folder.rfind("-packages/"); packages != std::string::npos)
      folders.push_back(folder.substr(0, packages) + "-packages/nvidia/*/lib");
  }
  for (const char* variable : {"VIRTUAL_ENV", "CONDA_PREFIX"})
    for (const std::string& prefix : listed_in(variable)) prefixes.push_back(prefix);
  for (const std::string& programs : listed_in("PATH")) prefixes.push_back(folder_of(programs));
  for (const std::string& home : listed_in("HOME")) prefixes.push_back(home + "/.local");
  for (const std::string& prefix : prefixes) folders.push_back(prefix + "/lib/python3*/*-packages/nvidia/*/lib");
  return folders;
}

Paths toolkit_folders() {
  Paths folders;
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"})
    for (const std::string& prefix : listed_in(variable)) folders.push_back(prefix + "/lib*");
  folders.emplace_back("/usr/local/cuda*/lib*");
  return folders;
}

void* open_in(const Paths& folders, const std::string& file, const std::string& companions) {
  for (const std::string& folder : folders) {
    for (const std::string& path : matching(folder + "/" + file)) {
      if (!companions.empty())
        for (const std::string& companion : matching(folder_of(path) + "/" + companions)) open(companion);
      if (void* handle = open(path)) return handle;
    }
  }
  return nullptr;
}

}  // namespace

std::string environment_variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value ? value : "";
}

Library Library::find(const std::vector<std::string>& files, const std::string& companions) {
  for (const std::string& file : files)
    if (void* handle = open(file, RTLD_NOLOAD)) return Library(handle);
  for (const std::string& file : files) {
    void* handle = open_in(preferred_folders(), file, companions);
    if (!handle) handle = open(file);
    if (!handle) handle = open_in(toolkit_folders(), file, companions);
    if (handle) return Library(handle);
  }
  return Library(nullptr);
}

Library Library::from_system(const std::string& file) { return Library(open(file)); }

std::string Library::problem() const { return handle_ ? "is too old to have " + missing_ : "was not found"; }

Library::Symbol Library::operator[](const char* name) {
  void* address = handle_ ? dlsym(handle_, name) : nullptr;
  if (!address) missing_ = name;
  return {address};
}

}  // namespace cotan::cuda
