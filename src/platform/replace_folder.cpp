// A folder cannot be renamed over another that has files. Where the file system cannot swap them either, the old one
// waits beside its place, so that even a kill between the two steps loses nothing.
#include "platform/replace_folder.h"

#include "platform/system.h"

namespace cotan {

namespace fs = std::filesystem;

void replace_folder(const fs::path& fresh, const fs::path& target) {
  if (!fs::exists(target)) return fs::rename(fresh, target);
  if (swap_paths(fresh.c_str(), target.c_str())) return;
  const fs::path old = fresh.parent_path().replace_extension(".old");
  fs::rename(target, old);
  std::error_code error;
  fs::rename(fresh, target, error);
  fs::rename(old, error ? target : fresh);
  if (error) throw fs::filesystem_error("rename", error);
}

}  // namespace cotan
