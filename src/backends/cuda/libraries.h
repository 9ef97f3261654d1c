// Where NVIDIA's libraries get installed.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "platform/library.h"

namespace cotan::cuda {

/// The first of these files that loads, from NVIDIA's pip packages, the system or the CUDA toolkit. Files that match
/// `companions` in the same folder are loaded first.
inline Library find_nvidia_library(std::vector<std::string> files, std::string companions = "") {
  std::vector<std::string> toolkits;
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"})
    for (const std::string& prefix : paths_in_variable(variable)) toolkits.push_back(prefix + "/lib*");
  toolkits.emplace_back("/usr/local/cuda*/lib*");
  return Library::find({.files = std::move(files),
                        .wheel_folder = "nvidia/*/lib",
                        .other_folders = std::move(toolkits),
                        .companions = std::move(companions)});
}

}  // namespace cotan::cuda
