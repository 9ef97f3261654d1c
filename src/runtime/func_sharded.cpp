// Running a Func on several workers, each with some of a batch's rows.
#include <cstring>

#include "ir/node.h"
#include "runtime/func_state.h"
#include "runtime/sharding.h"

namespace cotan {
namespace {

using Outputs = std::vector<Tensor>;

std::vector<InputSpec> inputs_to_split(const Func& func, const std::vector<InputSpec>& inputs, const Feeds& feeds,
                                       const std::vector<std::string>& names) {
  for (const auto& [name, value] : feeds) require(bool(value.tensor), "input \"{}\" was given a null tensor", name);
  std::vector<InputSpec> split = names.empty() ? batched_inputs(inputs, feeds) : std::vector<InputSpec>();
  for (const std::string& name : names) {
    const auto input = std::ranges::find(inputs, name, &InputSpec::name);
    require(input != inputs.end(), "\"{}\" has no input \"{}\"; {}", func.name(), name,
            suggest(name, names_of(inputs)));
    split.push_back(*input);
  }
  for (const InputSpec& input : split) {
    require(!input.shape.empty() && input.shape[0].is_dynamic,
            "input \"{}\" is {}, and needs a dynamic first axis to be divided among the workers", input.name,
            input.shape);
  }
  return split;
}

/// The outputs of each worker that has rows, on the host.
std::vector<Outputs> run_parts(const Func& func, const std::vector<Session>& workers, const Rows& rows,
                               const Ints& bounds) {
  std::vector<size_t> busy;
  for (size_t worker = 0; worker < workers.size(); ++worker) {
    if (bounds[worker] < bounds[worker + 1]) busy.push_back(worker);
  }
  std::vector<Outputs> parts(busy.size());
  run_at_once(busy.size(), [&](size_t part) {
    const size_t worker = busy[part];
    parts[part] = func.run_on(workers[worker], rows.take(bounds[worker], bounds[worker + 1]));
    for (Tensor& output : parts[part]) output = output.to(Device::Cpu);
  });
  return parts;
}

std::vector<double> measure_shares(const Func& func, const std::vector<Session>& workers, const Rows& rows) {
  const Feeds sample = rows.take(0, rows.count / std::ssize(workers));
  std::vector<double> seconds(workers.size());
  run_at_once(workers.size(), [&](size_t worker) {
    seconds[worker] = seconds_of([&] {
      for (const Tensor& output : func.run_on(workers[worker], sample)) output.to(Device::Cpu);
    });
  });
  return shares_for(seconds);
}

/// Measured at the first batch that has a row for every worker, unless the workers are alike.
std::vector<double> default_shares(const Func& func, Sharding& known, const std::vector<Session>& workers,
                                   const Rows& rows) {
  std::vector<std::string> hardware;
  for (const Session& worker : workers) hardware.push_back(describe_hardware(worker));
  if (std::ranges::count(hardware, hardware[0]) == std::ssize(workers)) return std::vector<double>(workers.size(), 1);
  if (const std::lock_guard lock(known.mutex); known.shares.contains(hardware)) return known.shares[hardware];
  if (rows.count < std::ssize(workers)) return std::vector<double>(workers.size(), 1);
  const std::vector<double> measured = measure_shares(func, workers, rows);
  const std::lock_guard lock(known.mutex);
  return known.shares.try_emplace(hardware, measured).first->second;
}

/// The shape of the parts of an output, one after another. Nothing if they do not fit together.
std::optional<Shape> joined_shape(const std::vector<Outputs>& parts, size_t output) {
  const Shape& first = parts[0][output].shape();
  int64_t rows = 0;
  for (const Outputs& part : parts) {
    const Shape& shape = part[output].shape();
    if (shape.rank() == 0 || first.rank() == 0 || shape.with(0, 0) != first.with(0, 0)) return std::nullopt;
    rows += shape[0];
  }
  return first.with(0, rows);
}

/// An output that sums over the batch, such as a loss or a weight's gradient, must not pass for one with rows.
void require_rows(const Graph& whole, const std::vector<Outputs>& parts) {
  for (size_t index = 0; index < whole.outputs().size(); ++index) {
    const auto& [name, id] = whole.outputs()[index];
    require(joined_shape(parts, index) == whole.type(id).shape,
            "output \"{}\" is {}, and has no row for each row of the batch, so its parts cannot be joined", name,
            whole.type(id));
  }
}

Tensor join(const std::vector<Outputs>& parts, size_t output) {
  const std::optional<Shape> shape = joined_shape(parts, output);
  require(shape.has_value(), "the parts of output {} have shapes that cannot be joined", output);
  Tensor whole = Tensor::empty(*shape, parts[0][output].dtype());
  auto* to = static_cast<std::byte*>(whole.mutable_raw());
  for (const Outputs& part : parts) {
    const Tensor rows = part[output].cast(whole.dtype());  // one worker may compute in f64
    to = std::copy_n(static_cast<const std::byte*>(rows.raw()), rows.byte_count(), to);
  }
  return whole;
}

}  // namespace

std::vector<Tensor> Func::run_sharded(const std::vector<Session>& workers, const Feeds& feeds,
                                      const ShardOptions& options) const {
  require(!workers.empty(), "run_sharded needs at least one worker");
  if (!options.shares.empty()) check_shares(options.shares, workers.size());
  for (const Session& worker : workers) describe_hardware(worker);  // even one that gets no rows must be available
  Sharding& known = state_->definition->sharding;
  std::unique_lock lock(known.mutex);
  if (!known.inputs) {
    lock.unlock();  // a builder may take long, or wait for a lock of its own
    std::vector<InputSpec> declared = inputs();
    lock.lock();
    if (!known.inputs) known.inputs = std::move(declared);
  }
  const std::vector<InputSpec> split = inputs_to_split(*this, *known.inputs, feeds, options.inputs);
  const bool has_rows = known.has_rows.contains(names_of(split));
  lock.unlock();

  const Rows rows = rows_of(feeds, split);
  std::vector<Outputs> parts;
  if (rows.count == 0) {
    parts.push_back(run_on(workers[0], feeds));
    for (Tensor& output : parts[0]) output = output.to(Device::Cpu);
  } else {
    const std::vector<double> shares =
        options.shares.empty() ? default_shares(*this, known, workers, rows) : options.shares;
    parts = run_parts(*this, workers, rows, divide_rows(rows.count, shares));
  }
  if (parts.size() == 1) return parts[0];
  if (!has_rows) {
    require_rows(graph(feeds), parts);
    lock.lock();
    known.has_rows.insert(names_of(split));
    lock.unlock();
  }
  Outputs outputs;
  for (size_t index = 0; index < parts[0].size(); ++index) outputs.push_back(join(parts, index));
  return outputs;
}

}  // namespace cotan
