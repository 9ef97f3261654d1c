// The tokenizer of a GGUF file as the files of a folder.
#pragma once

#include "cotan/tokenizer.h"

namespace cotan::models {

/// tokenizer.json, tokenizer_config.json and any chat template, by their names. One that does not merge pairs throws
/// `ErrorKind::Unsupported`.
std::map<std::string, std::string> tokenizer_files(const Tokenizer& tokenizer);

}  // namespace cotan::models
