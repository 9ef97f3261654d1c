#include "runtime/host_sums.h"

#include "runtime/mpi.h"

namespace cotan {
namespace {

constexpr std::chrono::milliseconds kBetweenLooks(50);  // for a stop

/// Adds the others to the first in a fixed order, so that the sum repeats bit for bit. Gives whether all ranks had one.
template <class T>
bool add_up(const std::vector<Tensor>& parts, bool has_parts, Mpi* mpi) {
  const std::span<T> total = parts[0].mutable_data<T>();
  for (size_t worker = 1; worker < parts.size() && has_parts; ++worker) {
    std::transform(total.begin(), total.end(), parts[worker].data<T>().begin(), total.begin(), std::plus<T>());
  }
  total.back() = has_parts ? 0 : 1;
  if (mpi) mpi->sum(parts[0]);
  return total.back() == 0;
}

}  // namespace

class HostSums::End final : public HostCollective {
 public:
  End(std::shared_ptr<HostSums> sums, size_t worker) : sums_(std::move(sums)), worker_(worker) {}

  Tensor part(int bucket) const override { return view(bucket, worker_); }

  void start(int bucket) override {
    if (bucket + 1 == std::ssize(sums_->buckets_)) sums_->commitments_[worker_].emplace();
    const std::lock_guard lock(sums_->mutex_);
    if (++sums_->buckets_[bucket].started == sums_->workers_) sums_->changed_.notify_all();
  }

  Tensor finish(int bucket) override {
    std::unique_lock lock(sums_->mutex_);
    const auto is_settled = [&] { return sums_->summed_ > bucket || sums_->has_stopped_; };
    while (!sums_->changed_.wait_for(lock, kBetweenLooks, is_settled)) look_for_stop(lock);
    if (sums_->summed_ <= bucket) throw Cancelled();
    return view(bucket, 0);
  }

  void cancel() override { sums_->cancel(); }

 private:
  /// The worker that is waited for may be in a loop that never ends. This one takes back its start of the last bucket
  /// while it looks, so that none can update if it throws.
  void look_for_stop(std::unique_lock<std::mutex>& lock) {
    size_t& started = sums_->buckets_.back().started;
    if (started == sums_->workers_) return;
    const bool has_started = sums_->commitments_[worker_].has_value();
    sums_->commitments_[worker_].reset();
    started -= has_started;
    lock.unlock();
    heed_stop();
    if (has_started) start(static_cast<int>(sums_->buckets_.size()) - 1);
    lock.lock();
  }

  Tensor view(int bucket, size_t worker) const {
    const auto& [type, parts, started] = sums_->buckets_[bucket];
    return parts[worker].rows(0, type.shape.element_count()).reshape(type.shape);
  }

  std::shared_ptr<HostSums> sums_;
  size_t worker_;
};

std::shared_ptr<Collective> HostSums::collective_of(size_t worker) {
  return std::make_shared<End>(shared_from_this(), worker);
}

void HostSums::expect(const Types& buckets) {
  buckets_.resize(buckets.size());
  for (size_t index = 0; index < buckets.size(); ++index) {
    const TensorType& type = buckets[index];
    if (buckets_[index].type != type) buckets_[index] = {type};
    std::vector<Tensor>& parts = buckets_[index].parts;
    while (parts.size() < workers_) parts.push_back(Tensor::zeros({type.shape.element_count() + 1}, type.dtype));
    buckets_[index].started = 0;
  }
  summed_ = 0;
  is_cancelled_ = has_stopped_ = false;
}

void HostSums::take_part(size_t worker, const std::function<void(size_t)>& step) {
  const struct Release {
    std::optional<Unstoppable>& commitment;
    ~Release() { commitment.reset(); }
  } release{commitments_[worker]};
  step(worker);
}

void HostSums::serve() {
  std::unique_lock lock(mutex_);
  std::exception_ptr error;
  while (!has_stopped_ && summed_ < buckets_.size()) {
    const Bucket& bucket = buckets_[summed_];
    changed_.wait(lock, [&] { return bucket.started == workers_ || is_cancelled_; });
    const bool has_parts = bucket.started == workers_;
    // A worker that has not failed may still be writing its part, so a rank that has only failure to tell sends zeros.
    lock.unlock();
    bool is_summed = false;
    try {
      const TensorType& padded = bucket.parts[0].type();
      const std::vector<Tensor> parts = has_parts ? bucket.parts : Tensors{Tensor::zeros(padded.shape, padded.dtype)};
      is_summed = (padded.dtype == DType::F64 ? add_up<double> : add_up<float>)(parts, has_parts, mpi_);
    } catch (...) {
      if (mpi_) mpi_->abandon();
      error = std::current_exception();
    }
    lock.lock();
    summed_ += is_summed;
    has_stopped_ = !is_summed;
    changed_.notify_all();
  }
  if (error) std::rethrow_exception(error);
}

void HostSums::cancel() {
  const std::lock_guard lock(mutex_);
  is_cancelled_ = true;
  changed_.notify_all();
}

bool HostSums::is_complete() const {
  const std::lock_guard lock(mutex_);
  return summed_ == buckets_.size();
}

}  // namespace cotan
