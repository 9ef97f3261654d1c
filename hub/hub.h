// Models by name from Hugging Face's hub, for the command and the Python package. The library has no network.
//
// The work is done in a module that is loaded at the first such name, so that nothing else needs libcurl and OpenSSL.
#pragma once

#include <cotan/error.h>
#include <dlfcn.h>

#include <cstdint>
#include <filesystem>
#include <functional>

namespace cotan::hub {

enum class Wanted { Model, Tokenizer, Adapter };

struct Progress {
  std::string file;             ///< Empty while the hub is asked for its list.
  int64_t done = 0, total = 0;  ///< In bytes. A download that resumes starts above 0.
};

struct Request {
  std::string name;  ///< hf:OWNER/NAME, with an optional /FILE and @REVISION.
  Wanted wanted = Wanted::Model;
  /// Called often, also while nothing arrives. What it throws ends the download, which the next one resumes.
  std::function<void(const Progress&)> on_progress;
  std::function<void(const std::string&)> on_remark;
};

}  // namespace cotan::hub

extern "C" [[gnu::visibility("default")]] void cotan_hub_fetch(const cotan::hub::Request& request,
                                                               std::filesystem::path& result);

namespace cotan::hub {

inline bool is_hub_name(std::string_view name) { return name.starts_with("hf:"); }

/// Whether it is OWNER/NAME, as other tools spell a name on the hub, and cannot be meant as a path.
inline bool lacks_prefix(const std::filesystem::path& name) {
  for (const char* extension : {".onnx", ".gguf", ".safetensors", ".npz", ".json"})
    if (name.extension() == extension) return false;
  std::error_code ignored;
  return std::distance(name.begin(), name.end()) == 2 && name.has_filename() && !exists(name.parent_path(), ignored);
}

/// The file or folder in Hugging Face's cache, with what was missing downloaded. Any other name is a path already.
inline std::filesystem::path fetch(const Request& request) {
  if (!is_hub_name(request.name)) {
    if (!lacks_prefix(request.name)) return request.name;
    throw Error(ErrorKind::BadFile,
                request.name + ": there is no such file or folder. A model on the hub is named hf:" + request.name);
  }
  void* module = dlopen("libcotan_hub.so", RTLD_NOW | RTLD_LOCAL);
  if (!module) {
    throw Error(
        ErrorKind::Unsupported,
        request.name + ": downloading needs libcurl and OpenSSL, and a cotan built with them (" + dlerror() + ")");
  }
  std::filesystem::path result;
  reinterpret_cast<decltype(&cotan_hub_fetch)>(dlsym(module, "cotan_hub_fetch"))(request, result);
  return result;
}

}  // namespace cotan::hub
