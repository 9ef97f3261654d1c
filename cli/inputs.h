// A model's inputs: read from the user's files, or made up.
#pragma once

#include <cotan/func.h>

#include "run_files.h"

namespace cotan::cli {

/// Converts floats, and integers that fit, to the input's width. Other data is left for the model to refuse, but for
/// two near misses that are refused here with advice: uint8 for a float input, and channels in the last axis.
Tensor convert_input(const Tensor& data, const InputSpec& input);
/// The same for each feed that is one of `inputs`.
Feeds convert_inputs(Feeds feeds, const std::vector<InputSpec>& inputs);

/// The flag --input.
Flag input_flag(Strings& sources);
/// The files of a model and of the values of --input.
RunFiles files_read(const std::string& model, const Strings& sources);
/// Reads the values of --input as they are stored. A later one overrides an earlier one.
Feeds read_stored_inputs(const Strings& sources, const Func& model);
/// Reads and converts them.
Feeds read_inputs(const Strings& sources, const Func& model);

/// Adds seeded data for each input that `given` lacks and the model needs. Dynamic axes take their sizes from `given`
/// and from `shapes`, the values of --shape; any other gets a default, which is announced.
Feeds complete_inputs(Feeds given, const Func& model, const Strings& shapes);
/// The model's graph for those inputs, without the cost of making them.
Graph sized_graph(Feeds given, const Func& model, const Strings& shapes);
/// Throws if the values of --shape contradict the model's inputs or `given`.
void check_shapes(const Feeds& given, const Func& model, const Strings& shapes);

/// Seeded integers from 0 to `limit` - 1.
Tensor random_integers(const Shape& shape, int64_t limit, uint64_t seed);

/// The feed, input or output of that name, or null.
template <class List>
auto* find_named(List& list, std::string_view name) {
  const auto found = std::find_if(list.begin(), list.end(), [&](const auto& item) { return item.name == name; });
  return found == list.end() ? nullptr : &*found;
}

}  // namespace cotan::cli
