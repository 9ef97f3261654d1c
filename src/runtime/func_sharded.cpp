// Running a Func on several workers, each with some of a batch's rows.
#include <cstring>

#include "cotan/noise.h"
#include "cotan/stages.h"
#include "ir/node.h"
#include "runtime/func_state.h"
#include "runtime/job.h"
#include "runtime/sharding.h"
#include "transforms/rows.h"

namespace cotan {
namespace {

using Outputs = Results;
using Layouts = std::vector<Sharding::Output>;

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

/// Empty unless every output has a part for each row of the batch, which depends on that row alone.
Layouts find_layouts(const Func& func, const Feeds& feeds, const Rows& rows, std::set<std::string>& decisive) {
  if (std::ranges::count(func.inputs(), kSeedInput, &InputSpec::name) > 0) return {};  // parts would share their noise
  const std::optional<Graph> built = static_graph(func, feeds);
  if (!built) return {};
  const Graph& whole = *built;
  for (const Graph::Input& input : whole.inputs()) {
    if (state_of(whole).known.contains(input.id.node)) decisive.insert(input.name);
  }
  const int64_t other_rows = other_row_count(rows.count);
  std::optional<Graph> other;
  try {
    other = static_graph(func, with_row_count(rows, other_rows));
  } catch (const Error&) {  // it takes only some numbers of rows
    return {};
  }
  if (!other) return {};
  const auto assemblies = find_assemblies({whole, rows.count}, {*other, other_rows});
  if (!assemblies || std::ranges::count(*assemblies, 0, &Assembly::row_stride) > 0) return {};
  Layouts layouts;
  for (const Graph::Output& output : whole.outputs()) {
    layouts.push_back({whole.type(output.id).shape, (*assemblies)[layouts.size()].row_stride});
  }
  return layouts;
}

Layouts layouts_of(const Func& func, Sharding& known, const Feeds& feeds, const Rows& rows,
                   const std::vector<InputSpec>& split) {
  constexpr size_t kMostSignatures = 256;
  const auto signature = [&] {
    std::vector<std::string> parts = names_of(split);
    for (const auto& [name, value] : feeds) {
      const bool is_read = known.decisive.contains(name);
      parts.push_back(name + (is_read ? fingerprint(value.tensor.to(Device::Cpu)) : to_string(value.tensor.type())));
    }
    return pack(parts);
  };
  std::unique_lock lock(known.mutex);
  if (const auto found = known.outputs.find(signature()); found != known.outputs.end()) return found->second;
  lock.unlock();
  std::set<std::string> decisive;
  Layouts layouts = find_layouts(func, feeds, rows, decisive);
  lock.lock();
  known.decisive.merge(decisive);
  if (known.outputs.size() >= kMostSignatures) known.outputs.clear();
  return known.outputs[signature()] = std::move(layouts);
}

/// The rows need not be the output's first axis, so the parts may have to be interleaved.
Tensor join(const std::vector<Outputs>& parts, size_t output, const Sharding::Output& layout, int64_t rows) {
  Tensor whole = Tensor::empty(layout.shape, parts[0][output].dtype());
  const int64_t turns = whole.element_count() / (rows * layout.row_stride);
  size_t filled = 0;
  for (const Outputs& part : parts) {
    const Tensor own = part[output].cast(whole.dtype());  // one worker may compute in f64
    const size_t own_bytes = own.byte_count() / turns, whole_bytes = whole.byte_count() / turns;
    require(filled + own_bytes <= whole_bytes, "the parts of output {} are larger than the whole", output);
    for (int64_t turn = 0; turn < turns; ++turn) {
      std::memcpy(static_cast<std::byte*>(whole.mutable_raw()) + turn * whole_bytes + filled,
                  static_cast<const std::byte*>(own.raw()) + turn * own_bytes, own_bytes);
    }
    filled += own_bytes;
  }
  require(filled * turns == whole.byte_count(), "the parts of output {} are smaller than the whole", output);
  return whole;
}

}  // namespace

Results Func::run_sharded(const std::vector<Session>& workers, const Feeds& feeds, const ShardOptions& options) const {
  require(!workers.empty(), "run_sharded needs at least one worker");
  if (!options.shares.empty()) check_shares(options.shares, workers.size());
  for (const Session& worker : workers) describe_hardware(worker);  // even one that gets no rows must be available
  Sharding& known = state_->definition->sharding;
  const std::vector<InputSpec> split = inputs_to_split(*this, inputs_of(*state_->definition), feeds, options.inputs);

  const Rows rows = rows_of(feeds, split);
  const Layouts layouts =
      rows.count > 1 && workers.size() > 1 ? layouts_of(*this, known, feeds, rows, split) : Layouts();
  if (layouts.empty()) {
    Outputs outputs = run_on(workers[strongest(options.shares)], feeds);
    for (Tensor& output : outputs) output = output.to(Device::Cpu);
    return outputs;
  }
  const std::vector<double> shares =
      options.shares.empty() ? default_shares(*this, known, workers, rows) : options.shares;
  const std::vector<Outputs> parts = run_parts(*this, workers, rows, divide_rows(rows.count, shares));
  if (parts.size() == 1) return parts[0];
  Outputs outputs = parts[0];
  for (size_t i = 0; i < layouts.size(); ++i) outputs[i] = join(parts, i, layouts[i], rows.count);
  return outputs;
}

}  // namespace cotan
