// What every runner needs: being chosen, dense copies of its outputs, and the cache of what it compiles.
#include "backends/coreml/runner.h"

#include <atomic>

#include "backends/coreml/package.h"
#include "formats/file.h"
#include "ir/elements.h"

namespace cotan::coreml {
namespace {

namespace fs = std::filesystem;

std::atomic<const Runner*>& chosen_runner() {
  static std::atomic<const Runner*> runner = system_runner();
  return runner;
}

std::shared_ptr<ScratchFolder> scratch_in(const fs::path& cache) try {
  if (cache.empty()) return nullptr;
  if (fs::create_directories(cache)) fs::permissions(cache, fs::perms::owner_all);  // it holds the models' weights
  return std::make_shared<ScratchFolder>(cache);
} catch (const fs::filesystem_error&) {
  return nullptr;
}

}  // namespace

#ifndef __APPLE__
const Runner* system_runner() { return nullptr; }
#endif

const Runner* current_runner() { return chosen_runner(); }
const Runner* exchange_runner(const Runner* runner) { return chosen_runner().exchange(runner); }

Tensor copy_strided(std::span<const std::byte> bytes, const TensorType& type, const Ints& strides) {
  const auto& [shape, dtype] = type;
  bool is_sound = std::ssize(strides) == shape.rank() && shape.element_count() > 0;
  int64_t last = 0;
  for (int axis = 0; is_sound && axis < shape.rank(); ++axis) {
    is_sound = strides[axis] >= 0;
    last += (shape[axis] - 1) * strides[axis];
  }
  if (!is_sound || (last + 1) * size_of(dtype) > bytes.size()) {
    fail(ErrorKind::Device, "Core ML gave {} with strides {} in {} bytes", type, strides, bytes.size());
  }

  // The axes at the end that are dense are copied as one piece.
  int outer = shape.rank();
  int64_t piece = 1;
  while (outer > 0 && (strides[outer - 1] == piece || shape[outer - 1] == 1)) piece *= shape[--outer];
  Tensor dense = Tensor::empty(shape, dtype);
  auto* next = static_cast<std::byte*>(dense.mutable_raw());
  for (const int64_t offset :
       strided_offsets(std::span(shape.begin(), outer), {strides.begin(), strides.begin() + outer})) {
    next = std::copy_n(&bytes[offset * size_of(dtype)], piece * size_of(dtype), next);
  }
  return dense;
}

std::shared_ptr<Model> load_cached(const Runner& runner, const Package& package, ComputeUnits units,
                                   const fs::path& cache) try {
  const std::string name = package.digest(runner.system()) + ".mlmodelc";
  const fs::path entry = cache / name;
  std::error_code error;
  if (!cache.empty() && fs::exists(entry, error)) {
    try {
      return runner.load(entry, units);
    } catch (const Error&) {
      fs::remove_all(entry, error);
    }
  }

  std::shared_ptr<ScratchFolder> scratch = scratch_in(cache);
  const bool can_keep = scratch != nullptr;
  if (!can_keep) scratch = std::make_shared<ScratchFolder>(fs::temp_directory_path());
  const fs::path source = *scratch / "model.mlpackage", compiled = *scratch / name;
  package.save(source);
  runner.compile(source, compiled);
  fs::remove_all(source);
  if (can_keep) {
    fs::rename(compiled, entry, error);
    if (!error) return runner.load(entry, units);
  }
  // With no cache, or after another process was first, the folder stays for as long as the model may read it.
  return {runner.load(compiled, units).release(), [scratch](const Model* model) { delete model; }};
} catch (const fs::filesystem_error& error) {
  fail(ErrorKind::Device, "there is nowhere to compile for Core ML: {}", error.what());
}

}  // namespace cotan::coreml
