#include "runtime/sharding.h"

#include <atomic>
#include <chrono>
#include <cmath>
#include <future>
#include <numeric>

#include "cotan/stopping.h"
#include "ir/fail.h"
#include "ir/flat_numbers.h"
#include "ir/format.h"
#include "ir/stopping.h"
#include "runtime/registry.h"
#include "transforms/axes.h"

namespace cotan {
namespace {

constexpr int kTimedCalls = 3;
constexpr double kEnoughSeconds = 1;  // a call that long needs no repeat
constexpr double kNoise = 1.2;        // between times

const TensorArg* find_feed(const Feeds& feeds, const std::string& name) {
  const auto feed = std::ranges::find(feeds, name, &Feed::name);
  return feed == feeds.end() ? nullptr : &feed->value;
}

/// Nothing for a scalar, and for flat numbers whose rows have no fixed size.
std::optional<int64_t> count_rows(const InputSpec& input, const TensorArg& given) {
  if (input.shape.empty() || given.tensor.shape().rank() == 0) return std::nullopt;
  if (has_shape(given)) return given.tensor.shape()[0];
  int64_t row = 1;
  for (size_t axis = 1; axis < input.shape.size(); ++axis) row *= input.shape[axis].size;
  if (row == 0 || given.tensor.element_count() % row != 0) return std::nullopt;
  return given.tensor.element_count() / row;
}

}  // namespace

std::vector<InputSpec> batched_inputs(const std::vector<InputSpec>& inputs, const Feeds& feeds) {
  std::vector<InputSpec> fed;
  for (const InputSpec& input : inputs) {
    if (!input.shape.empty() && find_feed(feeds, input.name)) fed.push_back(input);
  }
  if (fed.empty()) return {};
  const InputSpec first = std::ranges::max(fed, {}, [](const InputSpec& input) {
    return std::pair(is_batch_name(input.shape[0]), input.shape[0].is_dynamic);
  });
  const auto rows = [&](const InputSpec& input) { return count_rows(input, *find_feed(feeds, input.name)); };
  std::erase_if(fed, [&, &axis = first.shape[0]](const InputSpec& input) {
    const Dim& own = input.shape[0];
    if (own.is_dynamic != axis.is_dynamic || own.size != axis.size) return true;
    return own.name.empty() || axis.name.empty() ? rows(input) != rows(first) : own.name != axis.name;
  });
  return fed;
}

Rows rows_of(const Feeds& feeds, const std::vector<InputSpec>& batched, const std::vector<std::string>& targets) {
  require(!batched.empty(), "no input has a batch axis to divide among the workers");
  std::vector<std::string> names;
  std::optional<int64_t> count;
  for (const InputSpec& input : batched) {
    const TensorArg* given = find_feed(feeds, input.name);
    require(given, "input \"{}\" is to be divided among the workers, but was not given", input.name);
    const std::optional<int64_t> rows = count_rows(input, *given);
    require(rows.has_value(), "input \"{}\" is {}, and was given {}, which shows no rows to divide", input.name,
            input.shape, given->tensor.type());
    require(rows == count.value_or(*rows), "input \"{}\" has {} rows, but \"{}\" has {}", input.name, *rows,
            batched[0].name, count.value_or(0));
    count = rows;
    names.push_back(input.name);
  }
  for (const std::string& name : targets) {
    const TensorArg& given = *find_feed(feeds, name);
    const int64_t size = given.tensor.shape().rank() > 0 ? given.tensor.shape()[0] : 0;
    if (size > 0 && *count > 0 && (has_shape(given) ? size == count : size % *count == 0)) names.push_back(name);
  }
  return {*count, [&feeds, names, rows = *count](int64_t begin, int64_t end) {
            Feeds part = feeds;
            for (auto& [name, value] : part) {
              if (std::ranges::find(names, name) == names.end()) continue;
              const int64_t each = value.tensor.shape()[0] / rows;  // more than 1 only for flat numbers
              value.tensor = value.tensor.rows(begin * each, end * each);
            }
            return part;
          }};
}

Feeds with_row_count(const Rows& batch, int64_t count) {
  Feeds feeds = batch.take(0, 1);
  const Feeds two = batch.take(0, 2);
  for (size_t i = 0; i < feeds.size(); ++i) {
    Tensor& tensor = feeds[i].value.tensor;
    if (tensor.shape() == two[i].value.tensor.shape()) continue;
    tensor = Tensor::zeros(tensor.shape().with(0, tensor.shape()[0] * count), tensor.dtype());
  }
  return feeds;
}

size_t strongest(const std::vector<double>& shares) { return std::ranges::max_element(shares) - shares.begin(); }

void check_shares(const std::vector<double>& shares, size_t workers) {
  require(shares.size() == workers, "there are {} shares for {} workers", shares.size(), workers);
  for (const double share : shares) require(share >= 0, "a share must be 0 or more, not {}", share);
  const double total = std::reduce(shares.begin(), shares.end());
  require(total > 0 && std::isfinite(total), "the shares must add up to a finite number above 0, not {}", total);
}

Ints divide_rows(int64_t rows, const std::vector<double>& shares, int64_t unit) {
  const int64_t units = (rows + unit - 1) / unit;
  const double total = std::reduce(shares.begin(), shares.end());
  Ints bounds{0};
  double before = 0;
  for (const double share : shares) {
    before += share;
    bounds.push_back(std::min<int64_t>(rows, std::llround(before / total * static_cast<double>(units)) * unit));
  }
  return bounds;
}

std::string describe_hardware(const Session& session) {
  const Device device = session.device();
  return fmt::format("{} ({}), {}, {} threads", device.with_index(0),
                     available_backend(device).status().at(device.index).detail, to_string(session.policy()),
                     device == Device::Cpu ? session.threads() : 0);
}

double seconds_of(const std::function<void()>& call) {
  call();
  double best = HUGE_VAL, total = 0;
  for (int repeat = 0; repeat < kTimedCalls && total < kEnoughSeconds; ++repeat) {
    const auto start = std::chrono::steady_clock::now();
    call();
    const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    best = std::min(best, seconds);
    total += seconds;
  }
  return std::max(best, 1e-9);
}

std::vector<double> shares_for(const std::vector<double>& seconds) {
  const auto [shortest, longest] = std::ranges::minmax(seconds);
  std::vector<double> shares;
  for (const double time : seconds) shares.push_back(longest <= shortest * kNoise ? 1 : shortest / time);
  return shares;
}

void run_at_once(size_t count, const std::function<void(size_t)>& work, const std::function<void()>& cancel,
                 bool first_decides) {
  if (count == 1 && !cancel) return work(0);
  std::atomic<bool> has_failed = false;
  std::exception_ptr error;
  std::stop_source stopping;
  const auto attempt = [&](const auto& call) {
    try {
      call();
    } catch (...) {
      if (has_failed.exchange(true)) return;
      error = std::current_exception();
      if (cancel) cancel();
      stopping.request_stop();
    }
  };
  const auto work_apart = [&](size_t index) {
    const StopScope scope(stopping.get_token());
    attempt([&] { work(index); });
  };
  std::vector<std::future<void>> others;
  attempt([&] {
    others.reserve(count);
    for (size_t index = 1; index < count; ++index) others.push_back(std::async(std::launch::async, work_apart, index));
  });
  if (count > 0 && !has_failed) work_apart(0);
  // Only this thread can ask its caller's scopes.
  constexpr std::chrono::milliseconds kBetweenLooks(50);
  for (const std::future<void>& other : others) {
    if (first_decides) other.wait();
    while (other.wait_for(kBetweenLooks) != std::future_status::ready) attempt(heed_stop);
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace cotan
