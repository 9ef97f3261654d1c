// Building an imported model for its names alone.
#pragma once

namespace cotan {

/// In `GraphState::annotations`, put there before a build: only the inputs, parameters and tensors' names matter.
/// What a file's nodes compute is then a placeholder, so that no sizes need be known that it accepts.
struct InterfaceOnly {};

}  // namespace cotan
