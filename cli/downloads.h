// A MODEL that is a name on the hub.
#pragma once

#include "../hub/hub.h"
#include "verb.h"

namespace cotan::cli {

/// The same verb, which first gets an hf: name into the cache, showing the progress, and then sees its path as MODEL.
/// It does the same for --adapter.
Verb with_downloads(Verb verb, hub::Wanted wanted = hub::Wanted::Model);

}  // namespace cotan::cli
