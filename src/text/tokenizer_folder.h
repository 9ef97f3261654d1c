// The files of a model's folder that together are its tokenizer.
#pragma once

#include "cotan/tokenizer.h"

namespace cotan::text {

/// `stages_file` is a tokenizer.json under any name. If it is empty, the folder's own files are looked for.
Tokenizer read_tokenizer_folder(const std::filesystem::path& folder, const std::filesystem::path& stages_file = {});

/// The contents of such files, by name.
using TokenizerFiles = std::map<std::string, std::string>;
/// `origin` stands for their folder in errors.
Tokenizer read_tokenizer_files(TokenizerFiles files, const std::filesystem::path& origin);
/// All that those need to give this tokenizer again. There are none for one that came from GGUF.
TokenizerFiles files_of(const Tokenizer& tokenizer);

}  // namespace cotan::text
