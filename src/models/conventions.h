// What Transformers' models of all kinds have in common: the names of activations, and inputs that may be left out.
#pragma once

#include "cotan/nn.h"
#include "models/settings.h"

namespace cotan::models {

Activation read_activation(const Settings& config, std::string_view key, const std::string& fallback);

/// i64[batch, sequence].
Value token_input(Graph& graph, const std::string& name);
/// The same if the call has it, and otherwise null. The graph then lacks the input, so it cannot be fed to no effect.
Value optional_token_input(Graph& graph, const std::string& name);

/// The rows of a table that were looked up for `indices`, of which those for `padding` give the table no gradient.
Value without_padding_gradient(const Value& rows, const Value& indices, int64_t padding);

/// What a model is called: by its file or its folder, or in Hugging Face's cache by its repository.
std::string name_of_model(const std::filesystem::path& path);

}  // namespace cotan::models
