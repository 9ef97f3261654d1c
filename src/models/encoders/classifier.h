// Giving a folder's encoder the head that Transformers gives it for classes or numbers.
#pragma once

#include <filesystem>

#include "cotan/func.h"

namespace cotan::models {

struct Classifier {
  Func func;                            ///< Its parameters have the names of that class, such as "bert.embeddings...".
  std::vector<std::string> new_params;  ///< Those that were drawn from the seed.
  std::string last_layer;               ///< Such as "classifier". It has a weight [outputs, width] and a bias.
  std::string architecture;             ///< Such as "BertForSequenceClassification".
};

/// `encoder` is what `load_model` gave for the folder, with any head and any parameters. It keeps all but its head.
Classifier as_classifier(const Func& encoder, const std::filesystem::path& folder, int64_t outputs, uint64_t seed = 0);

/// Adds the folder's tensors that Transformers expects though no output reads them, such as an unused pooler.
void add_unread_tensors(const std::filesystem::path& folder, bool is_new_classifier,
                        std::map<std::string, Tensor>& tensors);

}  // namespace cotan::models
