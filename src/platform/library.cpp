// The places where libraries get installed.
#include "platform/library.h"

#include <dlfcn.h>
#include <glob.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>

namespace cotan {
namespace {

using Paths = std::vector<std::string>;

#if defined(__APPLE__)
constexpr bool kMacOs = true;
#else
constexpr bool kMacOs = false;
#endif

Paths matching(const std::string& pattern) {
  glob_t found{};
  Paths paths;
  // NOLINTNEXTLINE(concurrency-mt-unsafe)
  if (glob(pattern.c_str(), 0, nullptr, &found) == 0) paths.assign(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  return paths;
}

/// The pattern that matches this path alone.
std::string literally(const std::string& path) {
  std::string pattern;
  for (const char letter : path) {
    if (letter == '*' || letter == '?' || letter == '[' || letter == '\\') pattern += '\\';
    pattern += letter;
  }
  return pattern;
}

std::string folder_of(const std::string& path) { return path.substr(0, path.rfind('/')); }

Paths find_own_folders() {
  Dl_info self{};
  if (!dladdr(reinterpret_cast<void*>(&find_own_folders), &self) || !self.dli_fname) return {};
  const std::filesystem::path file = self.dli_fname;
  std::error_code error;
  const std::filesystem::path folder = std::filesystem::absolute(file, error).parent_path();
  if (error || !file.has_parent_path()) return {};
  if (folder.filename() != "bin") return {literally(folder)};
  return {literally(folder.parent_path() / "lib")};  // this code is linked into a program, as it is into the tests
}

// The folder of cotan's library, if known. Found at once, since the path may be relative to a folder that is left
// later.
const Paths kOwnFolders = find_own_folders();  // NOLINT(bugprone-throwing-static-initialization)

/// Patterns for the site-packages folders that the user is likely to mean, best first.
Paths python_folders() {
  Paths folders, prefixes;
  for (const std::string& own : kOwnFolders) {
    const size_t packages = own.rfind("-packages/");
    if (packages != std::string::npos) folders.push_back(own.substr(0, packages) + "-packages");
    folders.push_back(own + "/site-packages");  // in a development build, a link to the tests' environment
  }
  for (const char* variable : {"VIRTUAL_ENV", "CONDA_PREFIX"})
    for (const std::string& prefix : paths_in_variable(variable)) prefixes.push_back(prefix);
  for (const std::string& programs : paths_in_variable("PATH")) prefixes.push_back(folder_of(programs));
  for (const std::string& prefix : prefixes) folders.push_back(literally(prefix) + "/lib/python3*/*-packages");
  for (const std::string& home : paths_in_variable("HOME"))
    folders.push_back(literally(home) + (kMacOs ? "/Library/Python/3*/lib/python" : "/.local/lib/python3*") +
                      "/site-packages");
  return folders;
}

/// These come before the system's copies, since a Python package that is imported later needs its own.
Paths preferred_folders(const Library::Search& search) {
  Paths folders;
  for (const std::string& folder : paths_in_variable(kMacOs ? "DYLD_LIBRARY_PATH" : "LD_LIBRARY_PATH"))
    folders.push_back(literally(folder));
  if (!search.wheel_folder.empty())
    for (const std::string& packages : python_folders()) folders.push_back(packages + "/" + search.wheel_folder);
  return folders;
}

Paths last_folders(const Library::Search& search) {
  Paths folders;
  for (const char* variable : {"CONDA_PREFIX", "HOMEBREW_PREFIX"})
    for (const std::string& prefix : paths_in_variable(variable)) folders.push_back(literally(prefix) + "/lib");
  if (kMacOs) folders.insert(folders.end(), {"/opt/homebrew/lib", "/usr/local/lib"});
  folders.insert(folders.end(), search.other_folders.begin(), search.other_folders.end());
  return folders;
}

}  // namespace

std::string library_file(const std::string& name, const std::string& version) {
  const std::string number = version.empty() ? "" : "." + version;
  return "lib" + name + (kMacOs ? number + ".dylib" : ".so" + number);
}

std::string environment_variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value ? value : "";
}

Paths paths_in_variable(const char* name) {
  const std::string list = environment_variable(name);
  Paths paths;
  for (size_t start = 0, end = 0; start < list.size(); start = end + 1) {
    end = std::min(list.find(':', start), list.size());
    if (list[start] == '/') paths.push_back(list.substr(start, end - start));
  }
  return paths;
}

bool Library::open(const std::string& path, int flags) {
  handle_ = dlopen(path.c_str(), flags);
  if (handle_) path_ = path;
  return handle_;
}

bool Library::open_in(const Paths& folders, const std::string& file, const std::string& companions, int flags) {
  for (const std::string& folder : folders) {
    for (const std::string& path : matching(folder + "/" + file)) {
      if (!companions.empty())
        for (const std::string& companion : matching(literally(folder_of(path)) + "/" + companions))
          dlopen(companion.c_str(), flags);
      if (open(path, flags)) return true;
      const char* reason = dlerror();  // NOLINT(concurrency-mt-unsafe)
      if (was_found()) continue;
      path_ = path;
      refusal_ = reason ? reason : path;
    }
  }
  return false;
}

Library Library::find(const Search& search) {
  const int flags = RTLD_LAZY | (search.global ? RTLD_GLOBAL : RTLD_LOCAL);
  Library library;
  for (const std::string& file : search.files)
    if (library.open(file, flags | RTLD_NOLOAD)) return library;
  for (const std::string& file : search.files)
    if (library.open_in(preferred_folders(search), file, search.companions, flags) || library.open(file, flags) ||
        library.open_in(last_folders(search), file, search.companions, flags))
      break;
  return library;
}

Library Library::from_system(const std::string& file) {
  Library library;
  library.open(file, RTLD_LAZY | RTLD_LOCAL);
  return library;
}

Library Library::plugin(const std::string& file) {
  Library library;
  library.open_in(kOwnFolders, file, "", RTLD_NOW | RTLD_LOCAL);
  return library;
}

std::string Library::problem() const {
  if (handle_) return "is too old to have " + missing_;
  return was_found() ? "did not load: " + refusal_ : "was not found";
}

Library::Symbol Library::operator[](const char* name) {
  void* address = handle_ ? dlsym(handle_, name) : nullptr;
  if (!address) missing_ = name;
  return {address};
}

void* Library::variable(const char* name) const {
  void* own = handle_ ? dlsym(handle_, name) : nullptr;
  void* shared = own ? dlsym(RTLD_DEFAULT, name) : nullptr;
  return shared ? shared : own;
}

}  // namespace cotan
