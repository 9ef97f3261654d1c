// The files of a model's folder that together are its tokenizer.
#pragma once

#include "cotan/tokenizer.h"

namespace cotan::text {

/// `stages_file` is a tokenizer.json under any name. If it is empty, the folder's own files are looked for.
Tokenizer read_tokenizer_folder(const std::filesystem::path& folder, const std::filesystem::path& stages_file = {});

}  // namespace cotan::text
