// Each kernel is a module of its own, so that programs can share some and give back the others.
#include "backends/cuda/kernel_store.h"

#include <atomic>
#include <future>

#include "backends/cuda/dialect.h"
#include "backends/cuda/disk_cache.h"
#include "backends/cuda/nvrtc.h"
#include "ir/fail.h"

namespace cotan::cuda {
namespace {

constexpr int kMostThreadsAttribute = 0, kStaticSharedBytesAttribute = 1;
constexpr int kMostSharedBytesAttribute = 8, kCarveOutAttribute = 9;
// Of L1. A processor must drain before it can divide that anew, so kernels that ask for the same share follow each
// other sooner: by a tenth of a small model's time.
constexpr int kSharedPercent = 50;

std::vector<std::string> compile_all(const std::vector<std::string_view>& sources, const std::string& target) {
  const DiskCache cache = DiskCache::of_user();
  const std::string settings = nvrtc_settings(target);
  std::vector<std::string> images(sources.size());
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t index = next++; index < sources.size(); index = next++) {
      const std::string source(sources[index]);
      const std::optional<std::string> kept = cache.find(settings + source);
      images[index] = kept ? *kept : compile(source, target);
      if (!kept) cache.keep(settings + source, images[index]);
    }
  };
  std::vector<std::future<void>> helpers;
  while (helpers.size() + 1 < std::min<size_t>(sources.size(), std::thread::hardware_concurrency()))
    helpers.push_back(std::async(std::launch::async | std::launch::deferred, work));
  work();
  for (std::future<void>& helper : helpers) helper.get();
  return images;
}

std::shared_ptr<const LoadedKernel> load_image(const std::string& image, const CardFacts& card) {
  Module module = nullptr;
  check(driver().load_module(&module, image.c_str()), "load a kernel");
  LoadedKernel kernel{.module = Owned<Module>(module), .code_bytes = image.size()};
  check(driver().get_function(&kernel.function, module, kKernelName), "load a kernel");
  const auto get = [&](int attribute, int& value) {
    check(driver().get_function_attribute(&value, attribute, kernel.function), "size a kernel");
  };
  const auto set = [&](int attribute, int value) {
    check(driver().set_function_attribute(kernel.function, attribute, value), "size a kernel");
  };
  get(kMostThreadsAttribute, kernel.most_threads);
  get(kStaticSharedBytesAttribute, kernel.static_shared_bytes);
  // A kernel must ask before its static and dynamic shared memory together may pass 48 KiB.
  set(kMostSharedBytesAttribute, card.shared_bytes - kernel.static_shared_bytes);
  set(kCarveOutAttribute, kSharedPercent);
  return std::make_shared<LoadedKernel>(std::move(kernel));
}

}  // namespace

void LoadedKernel::check_fit(const Launch& shape, const CardFacts& card, std::string_view step) const {
  const int shared_bytes = static_shared_bytes + shape.shared_bytes;
  if (shared_bytes <= card.shared_bytes && shape.threads <= most_threads) return;
  fail(ErrorKind::Unsupported,
       "a kernel for {} needs {} threads and {} bytes of shared memory, but {} can give it {} and {}", step,
       shape.threads, shared_bytes, card.name, most_threads, card.shared_bytes);
}

LoadedKernels KernelStore::load(std::span<const std::string_view> sources, int architecture) {
  const std::string target =
      architecture == facts_.architecture ? *nvrtc_target(architecture) : fmt::format("compute_{}", architecture);
  std::vector<std::string> keys;
  for (const std::string_view source : sources) keys.push_back(target + digest(source));
  LoadedKernels kernels(sources.size());
  const auto take = [&](size_t index) {
    const auto found = entries_.find(keys[index]);
    if (found == entries_.end()) return false;
    found->second.last_load = ++loads_;
    kernels[index] = found->second.kernel;
    return true;
  };

  std::map<std::string, size_t> places;  // in `missing`
  std::vector<std::string_view> missing;
  std::unique_lock lock(mutex_);
  for (size_t index = 0; index < keys.size(); ++index)
    if (!take(index) && places.emplace(keys[index], missing.size()).second) missing.push_back(sources[index]);
  lock.unlock();
  const std::vector<std::string> images = compile_all(missing, target);
  lock.lock();
  for (size_t index = 0; index < keys.size(); ++index) {
    if (take(index)) continue;  // it was there, or another thread was faster
    kernels[index] = load_image(images[places.at(keys[index])], facts_);
    entries_[keys[index]] = {kernels[index], ++loads_};
  }
  return kernels;
}

LoadedKernels KernelStore::take_idle(size_t most) {
  const std::lock_guard lock(mutex_);
  std::vector<decltype(entries_)::iterator> idle;
  for (auto entry = entries_.begin(); entry != entries_.end(); ++entry)
    if (entry->second.kernel.use_count() == 1) idle.push_back(entry);
  if (idle.size() <= most) return {};
  std::ranges::sort(idle, std::greater(), [](const auto& entry) { return entry->second.last_load; });
  LoadedKernels taken;
  for (const auto& entry : std::span(idle).subspan(most / 2)) {
    taken.push_back(std::move(entry->second.kernel));
    entries_.erase(entry);
  }
  return taken;
}

}  // namespace cotan::cuda
