// Where compiled code is kept between processes.
#pragma once

#include <string>

namespace cotan {

/// The folder `name` in $COTAN_CACHE, which defaults to `cotan` in the user's cache folder, or "" if there is none.
std::string cache_folder(const std::string& name);

}  // namespace cotan
