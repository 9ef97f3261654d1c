// Whether a model is the one that an adapter was trained on, at whatever precision either was stored.
#pragma once

#include "models/adapters/adapter_file.h"

namespace cotan::models {

/// Among `ModelOptions::ignored_settings`, it lets an adapter go on any model of the right shapes.
inline constexpr const char* kBaseSetting = "adapter_base";

/// A few numbers from some of the base's matrices and vectors, but for the tensors that the adapter replaces.
std::string sample_base(const AdapterBase& base, const AdapterFile& adapter);

/// Throws if the adapter's samples are of another model, or if this one has the adapter merged in already. The
/// adapter's shapes must have been checked.
void require_same_base(const AdapterBase& base, const AdapterFile& adapter);

}  // namespace cotan::models
