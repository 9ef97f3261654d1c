// Finds the cache folder from the environment.
#include "platform/cache_folder.h"

#include "platform/library.h"

namespace cotan {

std::string cache_folder(const std::string& name) {
#ifdef __APPLE__
  constexpr const char* kAtHome = "/Library/Caches/cotan/";  // an iOS app may not write to its home itself
#else
  constexpr const char* kAtHome = "/.cache/cotan/";
#endif
  for (const auto& [variable, rest] :
       {std::pair{"COTAN_CACHE", "/"}, {"XDG_CACHE_HOME", "/cotan/"}, {"HOME", kAtHome}}) {
    if (std::string folder = environment_variable(variable); !folder.empty()) return folder.append(rest).append(name);
  }
  return "";
}

}  // namespace cotan
