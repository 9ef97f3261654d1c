// The model's part of a step: its graph for one signature of batch, at any number of rows.
#pragma once

#include "train/mode.h"
#include "transforms/staging.h"

namespace cotan {

/// All that a graph depends on in the batch that it was built for.
struct BatchSignature {
  struct Entry {
    std::string name;
    TensorType type;
    bool is_flat = false;
    Tensor value;  ///< Only if it decided a shape or a branch.
  };
  std::vector<Entry> entries;
  /// The computed values that the builder read, in turn. They are for building again without the data, and not to
  /// match.
  std::vector<Tensor> answers;

  BatchSignature() = default;
  explicit BatchSignature(const Feeds& batch);
  bool matches(const Feeds& batch) const;
  /// Whether this batch has one row, and the other several.
  bool is_lone_row_beside(const BatchSignature& other) const;
  /// A batch that matches, of zeros where the values do not matter.
  Feeds example() const;
  /// The entries that have values.
  Feeds decisive() const;
  /// Gives a builder the `answers`. Nothing if there are none.
  std::optional<Staging> replay() const;
};

/// Lets builders on `graph` see the batch, as they would in a `Func`. The values that they read join `signature`.
void show_batch(Graph& graph, const Feeds& batch, BatchSignature& signature);

enum class Form { Raised, AsBuilt };

/// The model's graph, whose updates are those of its running statistics.
Graph build_forward(const Func& model, const Feeds& batch, BatchSignature& signature, const TrainerOptions& options,
                    bool training, Form form = Form::Raised, std::optional<Staging> staging = std::nullopt);

/// The model, whose builder first lets `prepare` change the mode, and then shows `inspect` what it has built, unless
/// that was only to learn its inputs. Either may be null.
Func wrapped(const Func& model, std::function<void(Mode&)> prepare, std::function<void(Graph&)> inspect = nullptr);

}  // namespace cotan
