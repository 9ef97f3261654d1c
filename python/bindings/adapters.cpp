// LoRA's updates apart from their model.
#include <cotan/adapters.h>
#include <nanobind/stl/pair.h>

#include "trainer.h"

namespace bindings {
namespace {

using Factors = std::pair<Like<Tensor>, Like<Tensor>>;

void define_adapter(LoraAdapter* self, const std::map<std::string, Factors>& updates, double alpha,
                    const std::optional<std::map<std::string, Like<Tensor>>>& trained) {
  LoraAdapter adapter{.alpha = alpha};
  for (const auto& [name, factors] : updates)
    adapter.updates[name] = {(*factors.first).frozen(), (*factors.second).frozen()};
  if (trained)
    for (const auto& [name, value] : *trained) adapter.trained[name] = (*value).frozen();
  new (self) LoraAdapter(std::move(adapter));
}

std::map<std::string, std::pair<Tensor, Tensor>> updates_of(const LoraAdapter& adapter) {
  std::map<std::string, std::pair<Tensor, Tensor>> updates;
  for (const auto& [name, update] : adapter.updates) updates[name] = {update.a, update.b};
  return updates;
}

}  // namespace

void bind_adapters(nb::module_& module) {
  nb::class_<LoraAdapter>(module, "LoraAdapter", "LoRA's updates: each weight W acts as W + (alpha / rank) B A.")
      .def("__init__", define_adapter, "updates"_a, nb::kw_only(), "alpha"_a, "trained"_a = nb::none())
      .def_prop_ro("updates", updates_of, "A [rank, in] and B [out, rank], by the name of the weight.")
      .def_ro("alpha", &LoraAdapter::alpha)
      .def_prop_ro(
          "trained", [](const LoraAdapter& self) { return self.trained; },
          "The parameters that were trained in full, such as a new head.");
  nb::borrow<nb::class_<SharedTrainer>>(module.attr("Trainer"))
      .def(
          "adapter", [](SharedTrainer& self) { return self.use(&Trainer::adapter); },
          "LoRA's updates alone, with whatever was trained in full beside them.");
  module.def(
      "save_adapter",
      [](const LoraAdapter& adapter, const Pipeline& model, Like<Path> path) {
        without_gil(save_adapter, adapter, model, *path);
      },
      "adapter"_a, "model"_a, "path"_a,
      "Writes a .gguf file for llama.cpp, or else a folder in PEFT's layout. `model` is the one that it was trained "
      "on.");
  module.def(
      "check_saving_adapter",
      [](const Pipeline& model, Like<Path> path) { without_gil(check_saving_adapter, model, *path); }, "model"_a,
      "path"_a, "Raises what `save_adapter` would for this kind of model and this path, and writes nothing.");
}

}  // namespace bindings
