// Which of a repository's files a name needs.
#pragma once

#include "hub.h"
#include "repository.h"

namespace cotan::hub {

/// Gives the local path of a listed file, which it may have to download.
using Get = std::function<std::filesystem::path(const std::string& path)>;

/// Gets what `file` needs, and no more: no code, and the weights in one form. `file` may be a folder, or empty.
/// Gives the file or folder to open, as a path in the repository.
std::string get_needed(const Listing& listing, const std::string& file, Wanted wanted, const Get& get);

}  // namespace cotan::hub
