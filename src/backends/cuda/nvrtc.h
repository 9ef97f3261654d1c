// Compiles CUDA C++ with NVRTC, which needs no card.
#pragma once

#include <optional>
#include <string>

namespace cotan::cuda {

/// Why there is no NVRTC, such as "was not found".
std::optional<std::string> nvrtc_problem();
/// Such as "13.0".
std::string nvrtc_version();

/// What to compile for: "sm_90" gives machine code, and "compute_90" gives PTX, which later cards can take too.
/// `architecture` is ten times the compute capability. Nothing if the card is too old for this NVRTC.
std::optional<std::string> nvrtc_target(int architecture);

/// All but the source that decides what `compile` gives.
std::string nvrtc_settings(const std::string& target);

/// The source is compiled after the prelude. Thread-safe.
std::string compile(const std::string& source, const std::string& target);

}  // namespace cotan::cuda
