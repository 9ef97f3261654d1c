// A model's preprocessing as small JSON files, which lie in its folder or among the properties of its ONNX file.
//
//   cotan_inputs.json          version, max_length, lowers_case, text_columns, number_columns
//   cotan_labels.json          objective, labels, multi_label, targets
//   preprocessor_config.json   the pictures' settings, as Transformers has them
//
// A column of numbers is {"name", "mean", "deviation"}. The labels are apart since a new head outdates only them.
#pragma once

#include "cotan/preprocessing.h"

namespace cotan::tuning {

/// Before each file's name, in an ONNX file's properties.
inline constexpr const char* kDescriptionPrefix = "cotan.pipeline/";

/// The files' contents, by name. The tokenizer is not among them.
using Description = std::map<std::string, std::string>;

/// Empty if there is nothing to say.
Description describe(const Preprocessing& preprocessing);
/// Those of the files that the folder has.
Description description_in(const std::filesystem::path& folder);
/// Sets what the files say, and leaves the rest. `origin` stands for their folder in errors.
void read_description(const Description& files, const std::filesystem::path& origin, Preprocessing& preprocessing);

}  // namespace cotan::tuning
