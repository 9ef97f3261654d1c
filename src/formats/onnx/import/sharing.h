// Where a file does not store one tensor for each parameter. Exporters store a tied weight twice, once they have
// transposed it, and keep only one of several parameters that are equal, as evenly filled ones are before training.
#pragma once

#include "formats/onnx/import/flow.h"
#include "formats/onnx/import/provenance.h"
#include "formats/onnx/source.h"

namespace cotan::onnx {

/// The parameters that tensors of the main graph stand for, besides the one whose name each has.
std::vector<Separation> find_merged(Model& file);
/// Gives each a copy of its original.
void separate(GraphDef& graph, std::span<const Separation> separations);
/// Undoes that for the copies that still equal their originals, so that a file changes only where it was trained.
void merge_again(Model& file, std::span<const Separation> separations);

/// A stored tensor that is trained, with the name that nodes know it by.
struct Weight {
  std::string_view name;
  const StoredTensor* tensor;
};
/// Ties each weight that repeats an earlier one to that. The ties name parameters.
std::vector<Tie> find_ties(std::span<const Weight> weights, const Flow& flow);

/// Whether two names differ only in the number of a layer, as in "layers.0.bias" and "layers.1.bias". A stack that
/// was made by copying one layer has equal values under such names, and they are no less separate for it.
bool are_in_one_stack(std::string_view a, std::string_view b);

/// Where a node reads something, by the nearest matrix or filter before or after it. Two uses in one place, but at
/// different nodes that read that matrix, belong to one layer that is applied twice.
struct Place {
  std::string key;
  const NodeDef* landmark;
};
std::vector<Place> places_of(const Use& use, const Flow& flow);

}  // namespace cotan::onnx
