// Why a stored float tensor is no weight. Each is followed to the nodes where it meets the model's data, and is judged
// by what it does on the way and there, and by its values.
#pragma once

#include "formats/onnx/import/flow.h"
#include "formats/onnx/import/provenance.h"

namespace cotan::onnx {

// The reasons, as users see them.
inline constexpr std::string_view kStatistics = "batch-norm statistics";
inline constexpr std::string_view kStandardises = "only standardises an input";
inline constexpr std::string_view kRotary = "a rotary or sinusoidal table";
inline constexpr std::string_view kPositions = "a table of positions or distances";
inline constexpr std::string_view kMask = "a mask";
inline constexpr std::string_view kPruningMask = "a pruning mask";
inline constexpr std::string_view kQuantization = "a quantization scale";
inline constexpr std::string_view kSetting = "a setting of the op that reads it";
inline constexpr std::string_view kInitialState = "an initial state";
inline constexpr std::string_view kScalar = "a fixed factor or epsilon";
inline constexpr std::string_view kFiller = "stands in for absent weights";
inline constexpr std::string_view kBuffer = "no parameter of the exported model";
inline constexpr std::string_view kUnused = "never meets the model's inputs";

/// A stored tensor that is to be judged.
struct Subject {
  std::string_view name;
  const Tensor& value;
  Provenance provenance;
  std::vector<Use> meetings;
};

class Roles {
 public:
  Roles(GraphDef& graph, const Flow& flow, const Provenances& provenances);

  /// Where a tensor, or what is computed from stored tensors alone, meets the data or an op that gives it a role.
  std::vector<Use> meetings(std::string_view name) const;
  /// Nothing for a weight.
  std::string_view objection(const Subject& subject) const;

 private:
  bool is_variance(std::string_view name, const Tensor& value) const;
  bool is_mean(const Subject& subject) const;
  bool standardises(const Subject& subject, const Use& use) const;
  bool standardises_input(const Subject& subject, const Use& use) const;
  bool standardises_features(const Subject& subject, const Use& use) const;
  bool is_learned_pair(std::string_view centre, const Use& scaling) const;
  bool is_quantization_scale(const Subject& subject) const;
  bool is_filler(const Subject& subject, const NodeDef& reader) const;
  bool masks_weights(const Subject& subject) const;
  bool starts_learned_frequencies(const Subject& subject) const;
  bool is_frequencies(const Subject& subject) const;
  bool multiplies_positions(const Subject& subject) const;
  std::string_view objection_to_table(const Subject& subject) const;

  const Flow& flow_;
  const Provenances& provenances_;
  std::unordered_set<std::string_view> variances_;
  std::unordered_set<std::string_view> deviations_;  ///< Computed from a variance and other stored tensors.
};

/// Whether the value goes into the scores of an attention, with no weights on the way.
bool shapes_attention(const Flow& flow, std::string_view name);

/// For a tensor of one element that has no other role. In scalars.cpp.
bool is_learned_scalar(const Flow& flow, const Subject& subject);

}  // namespace cotan::onnx
