// A little arithmetic before or after a model, which keeps its inputs, outputs and parameters by their names.
#pragma once

#include "cotan/func.h"
#include "cotan/preprocessing.h"

namespace cotan::tuning {

inline constexpr const char* kEmbeddingOutput = "sentence_embedding";

/// The model's one output is then `kEmbeddingOutput`: its own vector for each sample, or else the mean of its last
/// states over the real tokens.
Func with_embedding(const Func& model);

// These read the output that a loss would, which has a number for each column on its last axis.

Func with_standardised_output(const Func& model, const std::vector<NumberColumn>& targets);
Func with_output_in_own_units(const Func& model, const std::vector<NumberColumn>& targets);
/// The same without a wrapper: folds the targets' statistics into the tensors of the last layer.
void put_in_own_units(std::map<std::string, Tensor>& tensors, const std::string& layer,
                      const std::vector<NumberColumn>& targets);

/// For a model whose one matrix of floats is standardised.
Func with_input_in_own_units(const Func& model, const std::vector<NumberColumn>& columns);

}  // namespace cotan::tuning
