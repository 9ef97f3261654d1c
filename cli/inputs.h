// A model's inputs: read from the user's files, or made up.
#pragma once

#include <cotan/func.h>

#include "verb.h"

namespace cotan::cli {

/// Converts f64 to f32, and integers to another width where every one fits. Other data is left as it is for the model
/// to refuse, but for uint8 given to a float input, which is refused here with a word on normalising.
Tensor convert_input(const Tensor& data, const InputSpec& input);

/// Reads the values of --input: FILE.npz, FILE.safetensors or NAME=FILE.npy. A later one overrides an earlier one.
Feeds read_inputs(const Strings& sources, const Func& model);

/// Adds seeded data for each input that `given` lacks and the model needs. Dynamic axes take their sizes from `given`
/// and from `shapes`, the values of --shape; any other gets a default, which is announced.
Feeds complete_inputs(Feeds given, const Func& model, const Strings& shapes);

}  // namespace cotan::cli
