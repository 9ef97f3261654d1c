// How the command shows the inputs and outputs that are no plain tensors.
#pragma once

#include <cotan/boundary.h>

#include "json.h"

namespace cotan::cli {

/// Such as "string[4]", "f32[4,3] as maps" or "f32[2] of a sequence".
std::string describe_type(const Port* port, DType dtype, Dims shape);
/// "dtype" and "shape", and for a port its "kind" and any "keys".
Json::Fields type_fields(const Port* port, DType dtype, const Dims& shape);
/// The first few strings, or the start of the first map. Nothing for any other tensor.
std::optional<std::string> describe_contents(const Port* port, const Tensor& tensor, size_t most);

}  // namespace cotan::cli
