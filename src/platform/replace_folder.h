// Putting a finished folder in the place of another.
#pragma once

#include <filesystem>

namespace cotan {

/// `fresh` lies in a scratch folder beside `target`, which need not exist. Afterwards it names the old contents, if
/// there were any. Throws `filesystem_error`, and has then changed nothing.
void replace_folder(const std::filesystem::path& fresh, const std::filesystem::path& target);

}  // namespace cotan
