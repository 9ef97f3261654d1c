// Derives a key for each draw from the graph's one source of randomness.
#include "transforms/random_keys.h"

#include "ir/graph_state.h"
#include "ir/seeds.h"
#include "ops/building.h"
#include "transforms/loops/steps.h"
#include "transforms/training_mode.h"

namespace cotan {
namespace {

Value seed_of(Graph& graph) { return graph.input(kSeedInput, {}, DType::I64, {.fill = 0}); }

Value low_half(const Value& seed) { return cast(seed, DType::U32); }
Value high_half(const Value& seed) { return cast(seed >> 32, DType::U32); }

Value key_from(const Value& first, const Value& second) { return stack({first, second}); }

/// A key for this request alone, and for this step of each loop that is being built.
Value branch_off(const Value& key, const std::string& name, std::map<std::string, int64_t> Mode::* requests) {
  Mode& mode = mode_of(key.graph());
  const auto stream = static_cast<uint32_t>(derive_seed((mode.*requests)[name]++, name));
  return with_steps_folded_in(fold_in(key, stream));
}

}  // namespace

Value random_key(Graph& graph, const std::string& name) {
  const std::optional<ValueId> root = mode_of(graph).key;
  return branch_off(root ? graph.value(*root) : graph.full({2}, 0, DType::U32), name, &Mode::key_requests);
}

Value noise_key(Graph& graph, const std::string& name) {
  if (mode_of(graph).key) return random_key(graph, name);
  const Value seed = seed_of(graph);
  return branch_off(key_from(low_half(seed), high_half(seed)), name, &Mode::noise_requests);
}

Value seeded_noise_key(Graph& graph, const std::string& name, uint32_t own_seed) {
  if (mode_of(graph).key) return fold_in(random_key(graph, name), own_seed);
  const Value key = key_from(low_half(seed_of(graph)), graph.full({}, own_seed, DType::U32));
  return branch_off(key, name, &Mode::noise_requests);
}

void declare_seed(Graph& graph) {
  if (!mode_of(graph).key) seed_of(graph);
}

void assume_seed(Graph& graph, uint64_t seed) {
  Tensor number = Tensor::full({}, static_cast<int64_t>(seed), DType::I64);
  const Argument argument{.type = number.type(), .read = [number] { return number; }, .value = graph.constant(number)};
  state_of(graph).frames[0].arguments.try_emplace(kSeedInput, argument);
}

bool is_within_loop(Graph& graph) {
  const Value key = graph.full({2}, 0, DType::U32);
  return with_steps_folded_in(key).id() != key.id();
}

Value nested_seed(Graph& outer, const Shape& shape) {
  const auto gives_several = [](const Frame& frame) {
    const auto given = frame.arguments.find(kSeedInput);
    return given != frame.arguments.end() && !given->second.is_flat && given->second.type.shape.rank() > 0;
  };
  if (shape.rank() == 0 ? !is_within_loop(outer) : std::ranges::any_of(state_of(outer).frames, gives_several))
    return {};
  // The new low half must follow from the old one alone.
  const Value low = random_bits(seeded_noise_key(outer, "random/transform", 0), shape);
  return (seed_of(outer) >> 32 << 32) | cast(low, DType::I64);
}

}  // namespace cotan
