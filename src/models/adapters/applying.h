// Between an adapter's file and a model's parameters, both ways.
#pragma once

#include "models/adapters/adapter_file.h"
#include "models/encoders/classifier.h"

namespace cotan::models {

/// What to give the base with `with_params`, so that it has the adapter. Every update stays apart.
/// Throws for an adapter of another model.
Feeds adapter_params(AdapterFile adapter, const AdapterBase& base, std::span<const std::string> ignored_settings);

/// The folder's encoder with a head for the adapter's, if it brings one.
std::optional<Classifier> classifier_for(const AdapterFile& adapter, const Func& encoder,
                                         const std::filesystem::path& folder);

/// `adapter` is by the base's parameters, as a `Trainer` gives it. `task` is PEFT's, or empty.
AdapterFile adapter_file(const LoraAdapter& adapter, const AdapterBase& base, const std::string& task);

/// Throws if PEFT's adapters would not mean on this base what they mean on its folder.
void require_peft_terms(const AdapterBase& base);

}  // namespace cotan::models
