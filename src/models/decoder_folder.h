// A decoder as a folder that Transformers opens.
#pragma once

#include "cotan/conversion.h"
#include "models/folder_writer.h"

namespace cotan::models {

/// All but the weights: copies of the files that the model came with, or for a GGUF file new ones. What a folder cannot
/// hold throws `ErrorKind::Unsupported`.
FolderContents folder_without_weights(const LanguageModel& model, std::vector<std::string>& remarks);
FolderContents folder_of(const LanguageModel& model, const SaveOptions& options, std::vector<std::string>& remarks);

}  // namespace cotan::models
