// A graph compiled for a card.
#pragma once

#include "backends/cuda/card.h"
#include "compiler/backend.h"

namespace cotan::cuda {

/// `None` does what a machine without cuBLASLt and cuDNN does, and runs no linear algebra or Fourier transform.
enum class Libraries { Installed, None };

/// With `facts`, cotan's own kernels are chosen, compiled and held to the limits of a lesser card than the one that
/// runs them.
std::unique_ptr<Executable> make_executable(const Graph& graph, const CompileOptions& options,
                                            Libraries libraries = Libraries::Installed,
                                            const std::optional<CardFacts>& facts = {});

}  // namespace cotan::cuda
