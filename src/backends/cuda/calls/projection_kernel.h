// The source of the projections' kernel. projection.cpp defines its constants.
#pragma once

#include <string_view>

namespace cotan::cuda {

/// Each defines `Factor`, a thread's part of x. The second follows a `StoredMatrix`.
extern const std::string_view kExactFactor, kRoundedFactor;
/// Follows one of those.
extern const std::string_view kProjection;

}  // namespace cotan::cuda
