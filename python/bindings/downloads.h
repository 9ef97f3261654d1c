// A model's path, which may be given as a name on the hub.
#pragma once

#include "../../hub/hub.h"
#include "conversions.h"

namespace bindings {

/// For "hf:OWNER/NAME", its place in the cache, once that has it. Needs the GIL, which it releases meanwhile.
Path model_path(Like<Path> name, hub::Wanted wanted = hub::Wanted::Model);
/// The same for an adapter. Empty for `None`.
Path adapter_path(const std::optional<Like<Path>>& name);

}  // namespace bindings
