// The data of `cotan train`, and the inputs that it supplies where the data has none.
#pragma once

#include <cotan/func.h>

#include "verb.h"

namespace cotan::cli {

/// Null if there is no such entry.
Tensor find_entry(const Feeds& data, std::string_view name);

/// Reads a file of tensors, or maps a large one, and gives the entries that the model takes, any target, and
/// those in `also`.
Feeds read_training_data(const std::string& path, const Func& model, const std::string& target, const Strings& also);

/// All of the model's inputs, converted, from such a file. Those that can be worked out may be absent from it.
Feeds read_samples(const std::string& path, const Func& model);

/// The model without those inputs of a language model that `data` lacks and that can be worked out. It says which.
Func with_supplied_inputs(const Func& model, const Feeds& data);

}  // namespace cotan::cli
