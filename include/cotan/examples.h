// Tables, conversations, texts and pictures, as batches for a model.
#pragma once

#include "cotan/batch_source.h"
#include "cotan/pipeline.h"
#include "cotan/table.h"

namespace COTAN_PUBLIC cotan {

/// What is left out follows from the model and the data, or is an error that names the choices.
struct DataOptions {
  std::vector<std::string> text;      ///< The column of texts, or several for a pair.
  std::vector<std::string> features;  ///< The columns of numbers, for a model without text.
  std::vector<std::string> target;    ///< The column to predict, or several of numbers.
  std::optional<Objective> objective;
  std::optional<int64_t> max_length;  ///< In tokens, in place of the model's own limit.
  std::string encoding;               ///< As in `TableOptions`.
  bool has_targets = true;            ///< False for data that is only to be answered, which implies the next.
  /// The model is measured as it is, so its objective, labels and statistics stand, and another label is an error.
  bool is_for_evaluation = false;
};

struct BatchOptions {
  int64_t size = 16;      ///< In examples.
  bool augments = false;  ///< Crops and flips pictures at random.
};

/// All are checked when they are loaded, and are read again for each batch, so they may be more than memory holds.
/// Immutable, cheap to copy, and safe to share between threads.
class Examples {
 public:
  int64_t size() const;
  /// The model's, completed from the data: the objective, the columns and the labels.
  const Preprocessing& preprocessing() const;
  /// For the user: how many rows were cut for length, and how many files were passed over.
  const std::vector<std::string>& remarks() const;
  /// The table that they were read from, if any. Without targets, they are its rows.
  const std::optional<Table>& table() const;

  /// These, less a share of them, and that share, which is empty if none can be spared. Classes keep their proportions
  /// and never lose their last example. Equal inputs stay on one side.
  std::pair<Examples, Examples> split(double share, uint64_t seed = 0) const;

  /// Texts are grouped by length into a few shapes, and a decoder's are packed. Targets are under `kLabels`.
  /// A short batch of texts is filled up with rows whose labels are -100, if it has labels that can be.
  BatchSource batches(const BatchOptions& options = {}) const;
  /// Which examples each of those batches has: in the order of its rows, unless they are packed.
  std::vector<std::vector<int64_t>> order(const BatchOptions& options = {}, const EpochStart& start = {}) const;
  /// These examples as one batch, with a row for each, or for each text of a pair.
  Feeds batch(std::span<const int64_t> examples) const;
  /// An example's file, and its line.
  std::string place(int64_t example) const;

  struct State;
  explicit Examples(std::shared_ptr<const State> state) : state_(std::move(state)) {}

 private:
  std::shared_ptr<const State> state_;
};

/// Reads a table, JSON Lines, a text file, or a folder of pictures with a subfolder for each class, as `model` takes
/// it.
Examples load_examples(const std::filesystem::path& path, const Pipeline& model, const DataOptions& options = {});
/// These two have no targets.
Examples examples_of_texts(std::vector<std::string> texts, const Pipeline& model);
Examples examples_of_pictures(std::vector<std::filesystem::path> files, const Pipeline& model);

}  // namespace cotan
