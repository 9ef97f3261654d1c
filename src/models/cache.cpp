// Chooses a cache's type and size, and lets it grow.
#include "models/cache.h"

#include "ir/fail.h"
#include "ir/format.h"
#include "platform/system.h"
#include "runtime/registry.h"

namespace cotan::models {
namespace {

// Each capacity has its own programs, so the first should outlast most conversations.
constexpr int64_t kUsualCapacity = 4096;
// Unless that is much memory, which a GPU spends whether it is used or not.
constexpr size_t kUsualBytes = size_t{512} << 20;
// Decomposed attention works through the whole capacity, so there it starts small.
constexpr int64_t kLeastDefaultCapacity = 256;
// So many keys and values are whole multiples of the alignment, even with one 16-bit number each.
constexpr int64_t kCapacityUnit = kRowAlignment / 4;

int64_t in_whole_units(int64_t tokens) { return (tokens + kCapacityUnit - 1) / kCapacityUnit * kCapacityUnit; }

DType cache_type(const Decoder& decoder, const GeneratorOptions& options) {
  const PrecisionPolicy policy = options.device.policy();
  if (policy == PrecisionPolicy::F64) {
    require(options.cache_type.value_or(DType::F64) == DType::F64, "under the policy f64 the cache must be f64 too");
    return DType::F64;
  }
  if (const std::optional<DType> given = options.cache_type) {
    require(is_float(*given) && *given != DType::F64, "the cache's type is {}, but must be f32, f16 or bf16", *given);
    return *given;
  }
  if (policy == PrecisionPolicy::AutoMixedBf16) return DType::BF16;
  return policy == PrecisionPolicy::AutoMixed || decoder.is_quantized ? DType::F16 : DType::F32;
}

}  // namespace

Cache::Cache(const Decoder& decoder, const GeneratorOptions& options, int64_t rows)
    : decoder_(decoder),
      device_(options.device.device()),
      backend_(available_backend(device_)),
      dtype_(cache_type(decoder, options)),
      rows_(rows),
      capacity_(options.cache_tokens.value_or(default_capacity(options.device.policy()))) {
  require(capacity_ > 0, "cache_tokens is {}, but must be positive", capacity_);
}

int64_t Cache::default_capacity(PrecisionPolicy policy) const {
  if (!backend_.lowers(OpKind::CachedAttention) || policy == PrecisionPolicy::F64) return kLeastDefaultCapacity;
  size_t token_bytes = 0;
  for (const CacheLayer& layer : decoder_.layers) token_bytes += TensorType{layer.shape(rows_, 1), dtype_}.byte_count();
  int64_t capacity = kUsualCapacity;
  while (capacity > kLeastDefaultCapacity && token_bytes > kUsualBytes / capacity) capacity /= 2;
  return capacity;
}

void Cache::grow(int64_t tokens, int64_t kept) {
  int64_t capacity = in_whole_units(std::min(capacity_, decoder_.context));
  while (capacity < tokens) capacity *= 2;
  capacity = std::min(capacity, in_whole_units(decoder_.context));

  std::vector<Tensor> grown;  // all of them first, so that running out of memory leaves the cache as it was
  for (const CacheLayer& layer : decoder_.layers) grown.push_back(allocate(layer, capacity));
  for (size_t layer = 0; layer < layers_.size(); ++layer) {
    if (kept > 0) copy_tokens(layers_[layer], grown[layer], kept);
    layers_[layer] = grown[layer];  // so that only one layer's tokens are ever there twice
  }
  layers_ = std::move(grown);
  capacity_ = capacity;
}

Tensor Cache::allocate(const CacheLayer& layer, int64_t capacity) const {
  Tensor tensor = backend_.allocate({layer.shape(rows_, capacity), dtype_}, device_);
  // With huge pages, the first token of each head would bring in the room for thousands.
  if (tensor.device() == Device::Cpu) avoid_new_huge_pages(tensor.mutable_raw(), tensor.byte_count());
  return tensor;
}

void Cache::copy_tokens(const Tensor& from, const Tensor& to, int64_t count) const {
  const auto live_part = [count](const Tensor& tensor, int64_t head) {
    const int64_t capacity = tensor.shape()[-2], head_size = tensor.shape()[-1];
    const Tensor slots = tensor.reshape({tensor.element_count() / head_size, head_size});
    return slots.rows(head * capacity, head * capacity + count);
  };
  const int64_t heads = from.shape()[0] * from.shape()[1] * from.shape()[2];
  for (int64_t head = 0; head < heads; ++head) backend_.copy(live_part(from, head), live_part(to, head));
}

std::map<std::string, Tensor> Cache::rows(int64_t first, int64_t count) const {
  std::map<std::string, Tensor> some;
  for (size_t layer = 0; layer < layers_.size(); ++layer)
    some[cache_name(layer)] = layers_[layer].rows(first, first + count);
  return some;
}

}  // namespace cotan::models
