// An encoder in three parts. Each takes its layers from the weights once, and then builds them into any graph.
#pragma once

#include "models/encoders/design.h"
#include "models/weights.h"

namespace cotan::models {

struct Sequence {
  Value x;     ///< [B, S, width].
  Value mask;  ///< Bool [B, S], false for padding. Null for pictures.
};

/// What the parts are taken from.
struct EncoderParts {
  const EncoderDesign& design;
  const Settings& config;
  Weights& weights;
  std::string prefix;              ///< As this file has it.
  std::optional<int64_t> classes;  ///< Asks for the family's classifier, whatever the configuration names.
  Embedding words;                 ///< Once the stem is taken, if it is one for tokens.

  Linear dense(const std::string& name, int64_t inputs, int64_t outputs) {
    return weights.linear(name, {.inputs = inputs, .outputs = outputs, .has_bias = true});
  }
  Norm norm(const std::string& name) { return weights.norm(name, design.width, {.eps = design.eps}); }
};

/// Declares the inputs, and embeds them.
using Stem = std::function<Sequence(Graph&)>;
Stem take_stem(EncoderParts& parts);

using Trunk = std::function<Value(const Sequence&)>;
Trunk take_trunk(EncoderParts& parts);

/// Adds the outputs.
using Head = std::function<void(const Sequence&)>;
/// The one that the configuration's `architectures` names.
Head take_head(EncoderParts& parts);
/// The pooling and what follows it, if the folder is sentence-transformers'. Otherwise null.
Head take_sentence_head(const std::filesystem::path& folder, int64_t width, const ModelOptions& options);

/// [B, S, width] -> [B, width].
inline Value first_token(const Value& x) { return squeeze(slice(x, 1, {0, 1}), {1}); }

/// Takes the layers from `weights`, and finishes those. A null `head` stands for the configuration's.
Func build_encoder(const EncoderDesign& design, const Settings& config, Weights& weights, Head head,
                   std::optional<int64_t> classes = {});

}  // namespace cotan::models
