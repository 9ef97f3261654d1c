// All the examples of one file or folder: a few facts about each, and the way to read it again.
#pragma once

#include "cotan/examples.h"
#include "data/model_inputs.h"

namespace cotan::data {

inline constexpr int32_t kIgnored = -100;  // the label that no loss counts

struct Sequence {
  Tokens tokens;
  std::vector<int32_t> types;  ///< For each token, or empty for all zeros.
  Tokens labels;               ///< For a decoder: each token that is to be predicted, and elsewhere `kIgnored`.
};

/// It has sequences or values.
struct Example {
  std::vector<Sequence> sequences;  ///< One, or an anchor and its candidates.
  Tensor values;                    ///< A picture, or a row's numbers.
  int32_t label = 0;
  std::vector<float> targets;
};

struct Facts {
  uint64_t key = 0;    ///< The same for examples with equal inputs, and for the parts of one row.
  int64_t row = 0;     ///< In the table, among the files, or among a text's windows.
  int32_t part = 0;    ///< Among that row's examples.
  int32_t length = 0;  ///< Of the longest sequence.
  int32_t label = 0;
};

struct Corpus {
  Corpus(const Pipeline& model, const DataOptions& options);

  /// Whether the examples have targets for that objective.
  bool teaches(Objective objective) const { return has_targets && preprocessing.objective == objective; }
  bool is_packed() const { return teaches(Objective::NextToken) && inputs.takes_packed_texts; }
  /// In tokens.
  int64_t length_limit() const { return preprocessing.max_length > 0 ? preprocessing.max_length : INT32_MAX; }

  ModelInputs inputs;
  Preprocessing preprocessing;
  bool has_targets, is_for_evaluation;
  std::optional<Table> table;
  std::vector<std::string> remarks;
  std::map<std::string, std::string> identity;  ///< As in `BatchSource`, apart from what `preprocessing` holds.

  int64_t longest_row = 0;  ///< Padding must not go past this many tokens.
  std::vector<Facts> facts;
  std::vector<uint64_t> text_keys;  ///< For pairs: a hash of each sequence of each example.
  /// With a seed, a picture is augmented. Any thread may call these two.
  std::function<Example(const Facts&, std::optional<uint64_t> seed)> read;
  std::function<std::string(int64_t row)> place;
};

Corpus read_table(const std::filesystem::path& path, const Pipeline& model, const DataOptions& options);
Corpus read_texts(std::vector<std::string> texts, const Pipeline& model);
Corpus read_pictures(const std::filesystem::path& folder, const Pipeline& model, const DataOptions& options);
Corpus read_pictures(std::vector<std::filesystem::path> files, const Pipeline& model);

/// "1 row", "2 rows".
std::string counted(int64_t count, std::string_view noun);
uint64_t hash_of(std::span<const int32_t> tokens, uint64_t seed = 0);

}  // namespace cotan::data
