// Data as the loops of `fit` and `evaluate` see it: passes of batches, cut from tensors or made by a source.
#pragma once

#include "train/dataset.h"
#include "train/trainer_state.h"

namespace cotan {

class Prefetch;

/// It refers to its `Batches`, until the next one is drawn.
struct DrawnBatch {
  Rows rows;
  int64_t samples = 0;
  bool is_last = false;
  std::optional<Unreviewed> unreviewed;  ///< Nothing if all of the data was looked at beforehand.

  /// For the ranks to compare. Empty if they have compared all of the data beforehand.
  std::string mark() const;
};

class Batches {
 public:
  virtual ~Batches() = default;

  /// In each pass, if that is known.
  virtual std::optional<int64_t> count() const = 0;
  /// How far each batch moves `Run::row`.
  virtual int64_t stride() const = 0;

  virtual void start(const EpochStart& start) = 0;
  /// Waits until `draw` would not, or until `gives_up`.
  virtual void await(const std::function<bool()>& /*gives_up*/) {}
  /// The pass's next batch. None may be drawn after the last.
  virtual DrawnBatch draw() = 0;
};

/// Rows are copied only when a worker takes them, so each rank reads no more than its own.
class TensorBatches : public Batches {
 public:
  TensorBatches(Trainer::State& state, const Feeds& data, int64_t size);

  bool has_several() const { return size_ < dataset_.size(); }
  /// In the data's own order.
  Rows first() const;
  /// `settings`, and a hash of each tensor.
  Identity identity(Identity settings) const;
  /// Checks all the targets against what such a program expects, and that data which is cut or shuffled along its first
  /// axis has its samples there.
  void review(const Replica::Compiled& compiled, bool is_reordered) const;

  std::optional<int64_t> count() const override { return (dataset_.size() - 1) / size_ + 1; }
  int64_t stride() const override { return size_; }
  void start(const EpochStart& start) override;
  DrawnBatch draw() override;

 private:
  Rows in_order_from(int64_t first) const;

  Trainer::State& state_;
  Dataset dataset_;
  int64_t size_;
  Ints order_;  ///< Empty for the data's own.
  int64_t row_ = 0;
};

class SourceBatches : public Batches {
 public:
  SourceBatches(Trainer::State& state, const BatchSource& source);
  ~SourceBatches() override;

  std::optional<int64_t> count() const override { return source_.count; }
  int64_t stride() const override { return 1; }
  void start(const EpochStart& start) override;
  void await(const std::function<bool()>& gives_up) override;
  DrawnBatch draw() override;

 private:
  /// Whether only the source's next answer tells if the batch with this number is the last.
  bool may_end_with(int64_t number) const { return source_.count.value_or(number) == number; }
  std::string explain_early_end() const;

  Trainer::State& state_;
  const BatchSource& source_;
  std::unique_ptr<Prefetch> pass_;
  int64_t epoch_ = 0, drawn_ = 0;
  Batch latest_;
};

/// Throws on all ranks unless each has given the same mark for `what`.
void require_same_marks(const std::vector<std::string>& marks, std::string_view what);

}  // namespace cotan
