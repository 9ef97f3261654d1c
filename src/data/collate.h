// Examples as the tensors of one batch.
#pragma once

#include "data/batch_plan.h"

namespace cotan::data {

/// The model's inputs, in its types, and the labels if the corpus has any.
Feeds collate(const Corpus& corpus, const std::vector<Example>& examples, const Layout& layout);

}  // namespace cotan::data
