// Writing graphs as Core ML packages, on any operating system.
#pragma once

#include <filesystem>

#include "cotan/graph.h"

namespace COTAN_PUBLIC cotan {

struct CoreMlOptions {
  PrecisionPolicy policy = PrecisionPolicy::AlwaysF32;  ///< `AutoMixed` is the one for the Neural Engine.
  std::vector<std::string> inputs;                      ///< Further parameters to make inputs of the package.
};

/// Writes an ML Program for macOS 14 and iOS 17, whole or not at all, also over an earlier package.
/// A parameter that the graph updates or differentiates, or that has no value, is an input, and the rest are stored.
/// An update is the output `new.NAME`. Names become identifiers, and each feature's description holds the original.
/// Throws `ErrorKind::Unsupported`, naming the node, for what `Device::Ane` cannot run.
void save_coreml(const Graph& graph, const std::filesystem::path& path, const CoreMlOptions& options = {});

}  // namespace cotan
