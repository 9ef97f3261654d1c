#include "train/batches.h"

#include "cotan/parallel.h"
#include "ir/fail.h"
#include "ir/flat_numbers.h"
#include "ir/format.h"
#include "ir/seeds.h"
#include "train/prefetch.h"

namespace cotan {
namespace {

bool is_on_host(const Feed& feed) { return feed.value.tensor.device() == Device::Cpu; }

/// A batch that the source can no longer change, as it would by filling the same buffers again.
Batch settled(Batch batch, const std::vector<InputSpec>& inputs, PrecisionPolicy policy) {
  for (Feed& feed : batch.feeds) {
    Tensor& tensor = feed.value.tensor;
    require(bool(tensor), "the batch's \"{}\" is a null tensor", feed.name);
    if (batch.samples == 0 && tensor.shape().rank() > 0) batch.samples = tensor.shape()[0];
    if (is_on_host(feed) && has_shape(feed.value)) tensor = in_batch_type(feed, inputs, policy);
    tensor = std::move(tensor).frozen();
  }
  return batch;
}

}  // namespace

std::string DrawnBatch::mark() const {
  if (!unreviewed) return {};
  std::vector<std::string> texts{is_last ? "last" : ""};
  for (const auto& [name, description] : identity_of_batch(unreviewed->batch, /*in_full=*/false))
    texts.insert(texts.end(), {name, description});
  return fingerprint(pack(texts));
}

void require_same_marks(const std::vector<std::string>& marks, std::string_view what) {
  const auto other = std::ranges::find_if(marks, [&](const std::string& mark) { return mark != marks[0]; });
  if (other == marks.end()) return;
  throw JobError(ErrorKind::InvalidArgument,
                 fmt::format("the ranks disagree: ranks 0 and {} differ in {}; the source must give each rank the same "
                             "whole batches, of which it takes its own rows",
                             other - marks.begin(), what));
}

TensorBatches::TensorBatches(Trainer::State& state, const Feeds& data, int64_t size)
    : state_(state), dataset_(data, state.inputs(), state.options.policy), size_(size) {}

Rows TensorBatches::in_order_from(int64_t first) const {
  return {std::min(size_, dataset_.size() - first),
          [this, first](int64_t begin, int64_t end) { return dataset_.batch(first + begin, first + end); }};
}

Rows TensorBatches::first() const { return in_order_from(0); }

Identity TensorBatches::identity(Identity settings) const {
  for (const Dataset::Column& column : dataset_.columns()) {
    settings["data \"" + column.name + "\""] = fingerprint(column.tensor);
  }
  return settings;
}

void TensorBatches::review(const Replica::Compiled& compiled, bool is_reordered) const {
  if (const std::optional<InputAxis>& place = state_.batch_place; place && place->axis > 0 && is_reordered) {
    const Dims& dims = std::ranges::find(state_.inputs(), place->input, &InputSpec::name)->shape;
    const std::string message = fmt::format(
        "the data is taken to have a row for each sample, but the model's input \"{}\" {} has its samples on axis {}. "
        "Export it batch first, call it behind a transpose, or give Trainer::step whole batches",
        place->input, dims, place->axis);
    throw JobError(ErrorKind::InvalidArgument, message);
  }
  Feeds columns;
  for (const Dataset::Column& column : dataset_.columns()) columns.push_back({column.name, column.tensor});
  state_.review_targets(compiled, {columns, TargetReview::Everything});
}

void TensorBatches::start(const EpochStart& start) {
  order_ = start.shuffle ? shuffled(dataset_.size(), start.seed) : Ints();
  row_ = start.skip * size_;
}

DrawnBatch TensorBatches::draw() {
  Rows rows = in_order_from(row_);
  if (!order_.empty()) {
    rows.take = [this, first = row_](int64_t begin, int64_t end) {
      return dataset_.batch(std::span(order_).subspan(first + begin, end - begin));
    };
  }
  row_ += rows.count;
  return {.rows = rows, .samples = rows.count, .is_last = row_ == dataset_.size()};
}

SourceBatches::SourceBatches(Trainer::State& state, const BatchSource& source) : state_(state), source_(source) {
  require(bool(source.start), "the source of batches has no function to start a pass");
  require(source.count.value_or(1) > 0, "the source has no batches: its count is {}", source.count.value_or(0));
}

SourceBatches::~SourceBatches() = default;

void SourceBatches::start(const EpochStart& start) {
  pass_.reset();
  epoch_ = start.epoch;
  drawn_ = start.skip;
  pass_ = std::make_unique<Prefetch>(
      [&source = source_, start, &inputs = state_.inputs(), policy = state_.options.policy]() -> BatchSource::Next {
        BatchSource::Next next = source.start(start);
        require(bool(next), "the source gave no function for the batches of epoch {}", start.epoch);
        return [next = std::move(next), &inputs, policy] {
          std::optional<Batch> batch = next();
          return batch ? std::optional(settled(std::move(*batch), inputs, policy)) : std::nullopt;
        };
      });
}

void SourceBatches::await(const std::function<bool()>& gives_up) {
  pass_->await(may_end_with(drawn_ + 1) ? 2 : 1, gives_up);
}

std::string SourceBatches::explain_early_end() const {
  if (drawn_ == 0) return fmt::format("the source has no batches in epoch {}; it must start afresh each time", epoch_);
  if (source_.count)
    return fmt::format("the source ended epoch {} after {} batches, but its count is {}", epoch_, drawn_,
                       *source_.count);
  return fmt::format("the source has no batch in epoch {} after the {} that the run has taken already", epoch_, drawn_);
}

DrawnBatch SourceBatches::draw() {
  std::optional<Batch> batch = pass_->take();
  if (!batch) throw Error(ErrorKind::InvalidArgument, explain_early_end());
  latest_ = std::move(*batch);
  ++drawn_;
  const bool is_last = may_end_with(drawn_) && pass_->is_exhausted();
  require(is_last || drawn_ != source_.count, "the source has more batches in epoch {} than its count of {}", epoch_,
          drawn_);
  // Looking at a tensor on a device would make the host wait for each step.
  const auto extent = std::ranges::all_of(latest_.feeds, is_on_host) ? TargetReview::Everything : TargetReview::Quick;
  return {.rows = state_.rows_in(latest_.feeds),
          .samples = latest_.samples,
          .is_last = is_last,
          .unreviewed = Unreviewed{latest_.feeds, extent, drawn_}};
}

}  // namespace cotan
