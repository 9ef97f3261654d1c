// Whether cotan can build a model, known before its weights are at hand.
#pragma once

#include <filesystem>
#include <string>

#include "cotan/error.h"

namespace COTAN_PUBLIC cotan {

/// The family of a folder in Hugging Face's layout, such as "llama". It reads only config.json, and throws as
/// `load_model` would for a family, a quantization or a setting's value. Settings that cotan does not know pass here.
std::string model_family(const std::filesystem::path& folder);

}  // namespace cotan
