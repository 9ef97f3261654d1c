// What a Trainer has learnt, with LoRA's updates apart from the model.
#include "cotan/adapters.h"
#include "runtime/update_merging.h"
#include "train/finite.h"
#include "train/trainer_state.h"

namespace cotan {

LoraAdapter Trainer::adapter() const {
  const State& state = *state_;
  require(state.survey.has_value(), "the trainer has seen no batch yet, so it has no adapter");
  const Survey& survey = *state.survey;
  const auto present = [&](const std::string& name) {
    if (!state.variables.contains(name)) return survey.params.at(name);
    const Tensor value = state.store().get(name).to(Device::Cpu);
    require_still_finite(name, value, survey.original(name));
    return value;
  };

  LoraAdapter adapter{.alpha =
                          state.options.lora.alpha.value_or(survey.adapters.empty() ? 0 : state.options.lora.rank)};
  for (const Adapter& each : survey.adapters) {
    if (state.variables.contains(each.a_name()))
      adapter.updates[each.weight.name] = {scaled(present(each.a_name()), 1), scaled(present(each.b_name()), 1)};
  }
  for (const auto& [name, original] : survey.params) {
    if (name.ends_with(kUpdateA)) {  // an update that the model came with, whose A has its scale in it
      const std::string weight = name.substr(0, name.rfind(kUpdateA));
      const auto rank = static_cast<double>(original.shape()[0]);
      if (adapter.alpha == 0) adapter.alpha = rank;
      adapter.updates[weight] = {scaled(present(name), rank / adapter.alpha), scaled(present(weight + kUpdateB), 1)};
    } else if (state.variables.contains(name) && !name.ends_with(kUpdateB)) {
      adapter.trained[name] = present(name).cast(original.dtype());
    }
  }
  require(!adapter.updates.empty(), "the trainer has no LoRA updates to make an adapter of; give LoRA a rank (--lora)");
  return adapter;
}

}  // namespace cotan
