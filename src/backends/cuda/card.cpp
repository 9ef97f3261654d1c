// Opens cards, and takes kernels from source to launch.
#include "backends/cuda/card.h"

#include <atomic>
#include <future>

#include "backends/cuda/dialect.h"
#include "backends/cuda/disk_cache.h"
#include "backends/cuda/nvrtc.h"
#include "ir/fail.h"

namespace cotan::cuda {
namespace {

constexpr int kStaticSharedBytesAttribute = 1, kMostSharedBytesAttribute = 8, kCarveOutAttribute = 9;
constexpr int kDependentLaunchAttribute = 6;
constexpr int kFirstEarlyArchitecture = 90, kFirstEarlyDriver = 12030;
constexpr uintptr_t kArgumentsFollow = 1, kTheirSizeFollows = 2;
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

/// A kernel must ask before its static and dynamic shared memory together may pass 48 KiB.
void allow_shared_memory(Function kernel, const CardFacts& card) {
  int fixed = 0;
  check(driver().get_function_attribute(&fixed, kStaticSharedBytesAttribute, kernel), "size a kernel");
  check(driver().set_function_attribute(kernel, kMostSharedBytesAttribute, card.shared_bytes - fixed), "size a kernel");
  check(driver().set_function_attribute(kernel, kCarveOutAttribute, kSharedPercent), "size a kernel");
}

}  // namespace

CardFacts read_card_facts(int index) {
  const auto attribute = [&](CardAttribute which) {
    int value = 0;
    check(driver().get_card_attribute(&value, which, index), "describe the card");
    return value;
  };
  char name[256] = {};
  size_t bytes = 0;
  int version = 0;
  check(driver().get_version(&version), "give its version");
  check(driver().get_card_name(name, sizeof name - 1, index), "describe the card");
  check(driver().get_card_bytes(&bytes, index), "describe the card");
  const int architecture = read_architecture(index);
  return {.name = name,
          .architecture = architecture,
          .processors = attribute(CardAttribute::Processors),
          .shared_bytes = attribute(CardAttribute::SharedBytes),
          .memory_bytes = bytes,
          .has_memory_pools = attribute(CardAttribute::HasMemoryPools) != 0,
          .starts_kernels_early = architecture >= kFirstEarlyArchitecture && version >= kFirstEarlyDriver};
}

Card& Card::at(int index) {
  static std::mutex mutex;
  static auto& cards = *new std::map<int, Card*>;
  const std::lock_guard lock(mutex);
  Card*& card = cards[index];
  if (!card) card = new Card(index);
  return *card;
}

Card::Card(int index) : index_(index), facts_(read_card_facts(index)) {
  check(driver().retain_context(&context_, index), "open the card");
}

Card::Scope::~Scope() {
  Context popped = nullptr;
  if (is_pushed_) (void)driver().pop_context(&popped);
}

std::vector<Function> Card::load(std::span<const std::string_view> sources) {
  std::vector<std::string> keys;
  for (const std::string_view source : sources) keys.push_back(digest(source));
  std::map<std::string, size_t> places;  // in `missing`
  std::vector<std::string_view> missing;
  std::unique_lock lock(mutex_);
  for (size_t index = 0; index < keys.size(); ++index)
    if (!kernels_.contains(keys[index]) && places.emplace(keys[index], missing.size()).second)
      missing.push_back(sources[index]);

  lock.unlock();
  const std::vector<std::string> images = compile_all(missing, *nvrtc_target(facts_.architecture));
  lock.lock();
  for (const auto& [key, place] : places) {
    if (kernels_.contains(key)) continue;  // another thread was faster
    Module module = nullptr;
    Function kernel = nullptr;
    check(driver().load_module(&module, images[place].c_str()), "load a kernel");
    check(driver().get_function(&kernel, module, kKernelName), "load a kernel");
    allow_shared_memory(kernel, facts_);
    kernels_[key] = kernel;
  }
  std::vector<Function> kernels;
  for (const std::string& key : keys) kernels.push_back(kernels_.at(key));
  return kernels;
}

void Card::launch(Function kernel, const Launch& shape, std::span<const std::byte> arguments, Stream stream) const {
  if (shape.blocks > INT32_MAX)
    fail(ErrorKind::Unsupported, "a kernel needs {} blocks, which is more than CUDA allows", shape.blocks);
  size_t size = arguments.size();
  const void* const packed[] = {reinterpret_cast<void*>(kArgumentsFollow), arguments.data(),
                                reinterpret_cast<void*>(kTheirSizeFollows), &size, nullptr};
  const LaunchAttribute early{kDependentLaunchAttribute, {1}};
  const LaunchConfig config{{static_cast<unsigned>(shape.blocks), 1, 1},
                            {static_cast<unsigned>(shape.threads), 1, 1},
                            static_cast<unsigned>(shape.shared_bytes),
                            stream,
                            &early,
                            shape.starts_early};
  void* only = const_cast<std::byte*>(arguments.data());
  check(shape.takes_one_struct ? driver().launch(&config, kernel, &only, nullptr)
                               : driver().launch(&config, kernel, nullptr, packed),
        "launch a kernel");
}

}  // namespace cotan::cuda
