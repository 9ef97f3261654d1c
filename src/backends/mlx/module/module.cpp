// The module itself: MLX's memory, and runs on a stream of cotan's own.
#include "backends/mlx/module.h"

#include <mlx/transforms.h>

#include <chrono>
#include <map>
#include <mutex>

#include "backends/mlx/module/operations.h"

namespace cotan::mlx {
namespace {

/// The arrays behind the device's tensors, which know only their addresses.
class Blocks {
 public:
  std::shared_ptr<void> allocate(const TensorType& type) {
    const int64_t count = std::max<int64_t>(type.shape.element_count(), 1);  // so that each has an address of its own
    mx::Shape flat = shape_for({&count, 1});
    mx::array block(mx::allocator::malloc(count * size_of(type.dtype)), std::move(flat), dtype_for(type.dtype));
    void* address = block.data<void>();
    if (!address) throw std::bad_alloc();
    std::shared_ptr<void> memory(address, [this](void* freed) {
      const std::lock_guard lock(mutex_);
      blocks_.erase(reinterpret_cast<uintptr_t>(freed));
    });
    const std::lock_guard lock(mutex_);
    blocks_.emplace(reinterpret_cast<uintptr_t>(address), std::move(block));
    return memory;
  }

  struct Place {
    mx::array block;
    int element;
  };
  std::optional<Place> find(const void* memory) const {
    const auto address = reinterpret_cast<uintptr_t>(memory);
    const std::lock_guard lock(mutex_);
    const auto after = blocks_.upper_bound(address);
    if (after == blocks_.begin()) return std::nullopt;
    const auto& [start, block] = *std::prev(after);
    if (address - start >= block.nbytes()) return std::nullopt;
    return Place{block, static_cast<int>((address - start) / block.itemsize())};
  }

 private:
  mutable std::mutex mutex_;
  std::map<uintptr_t, mx::array> blocks_;
};

/// The lowest and highest of the indices that an instruction checks.
struct Extremes {
  size_t instruction;
  mx::array lowest, highest;
};

class Mlx final : public Module {
 public:
  bool has_gpu() const override { return stream_.device == mx::Device::gpu; }

  std::string hardware() const override {
    const auto& facts = mx::device_info(stream_.device);
    const auto name = facts.find("device_name");
    return name == facts.end() ? "an unnamed processor" : std::get<std::string>(name->second);
  }

  std::shared_ptr<void> allocate(const TensorType& type) override { return blocks_.allocate(type); }

  std::optional<BadIndex> run(const Run& run) override {
    const std::lock_guard one_at_a_time(running_);
    const mx::config::ScopedUpdate precision(mx::config::ConfigDict{{"MLX_ENABLE_TF32", run.allows_tf32}});
    std::vector<Extremes> checks;
    const Arrays results = build(run, checks);
    Arrays wanted = results;
    for (const Extremes& check : checks) wanted.insert(wanted.end(), {check.lowest, check.highest});
    mx::eval(std::move(wanted));

    for (Extremes& check : checks) {
      const auto& range = std::get<CheckedIndices>(run.instructions[check.instruction].details);
      for (const int64_t index : {check.highest.item<int64_t>(), check.lowest.item<int64_t>()})
        if (index < (range.wraps ? -range.length : 0) || index >= range.length)
          return BadIndex{check.instruction, index};
    }
    write(results, run.destinations);
    return std::nullopt;
  }

 private:
  mx::array array_for(const Argument& source) const {
    const auto place = source.type.shape.element_count() > 0 ? blocks_.find(source.data) : std::nullopt;
    if (!place || place->block.dtype() != dtype_for(source.type.dtype)) return copy_of(source.data, source.type);
    const int end = place->element + static_cast<int>(source.type.shape.element_count());
    const mx::array elements = mx::slice(place->block, mx::Shape{place->element}, mx::Shape{end}, stream_);
    return mx::reshape(elements, shape_for(source.type.shape), stream_);
  }

  /// Any nonzero byte of a caller's is true.
  mx::array source_for(const Argument& source) const {
    if (source.type.dtype != DType::Bool || source.type.shape.element_count() == 0) return array_for(source);
    return mx::astype(mx::view(array_for(source), mx::uint8, stream_), mx::bool_, stream_);
  }

  /// MLX's lazy graph. Only the results are kept, so that it can reuse the memory of all else as it goes.
  Arrays build(const Run& run, std::vector<Extremes>& checks) const {
    Arrays values, operands, results;
    values.reserve(run.sources.size() + run.instructions.size());
    for (const Argument& source : run.sources) values.push_back(source_for(source));
    for (size_t index = 0; index < run.instructions.size(); ++index) {
      const Instruction& instruction = run.instructions[index];
      operands.clear();
      for (const uint32_t place : instruction.operands) operands.push_back(values[place]);
      values.push_back(apply(instruction, operands, stream_));
      if (std::holds_alternative<CheckedIndices>(instruction.details)) {
        const mx::array indices = mx::astype(operands[0], mx::int64, stream_);
        checks.push_back({index, mx::min(indices, stream_), mx::max(indices, stream_)});
      }
      if (!run.seconds.empty()) run.seconds[index] = seconds_to_evaluate(values.back());
    }
    for (const uint32_t place : run.results) results.push_back(mx::contiguous(values[place], false, stream_));
    return results;
  }

  static double seconds_to_evaluate(const mx::array& value) {
    const auto start = std::chrono::steady_clock::now();
    mx::eval(value);
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  void write(Arrays results, std::span<void* const> destinations) const {
    // A result that is only a view of a source may be about to change, as when two parameters swap.
    for (mx::array& result : results) {
      if (result.size() == 0 || !blocks_.find(result.data<void>())) continue;
      const mx::array view = result;
      result = mx::array(mx::allocator::malloc(view.nbytes()), view.shape(), view.dtype());
      std::memcpy(result.data<void>(), view.data<void>(), view.nbytes());
    }
    for (size_t i = 0; i < results.size(); ++i)
      if (results[i].size() > 0) std::memcpy(destinations[i], results[i].data<void>(), results[i].nbytes());
  }

  // Every call names this stream, which leaves MLX's defaults to whoever else in the process uses it.
  mx::Stream stream_ =
      mx::new_thread_unsafe_stream(mx::is_available(mx::Device::gpu) ? mx::Device::gpu : mx::Device::cpu);
  std::mutex running_;
  Blocks blocks_;
};

}  // namespace

extern "C" COTAN_PUBLIC Module* cotan_mlx_module(const char* build) {
  return std::string_view(build) == COTAN_MLX_BUILD ? new Mlx : nullptr;
}

}  // namespace cotan::mlx
