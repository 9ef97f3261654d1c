// The seam between the library and the loadable module that links MLX. Only these virtual functions cross it, so
// neither side needs a symbol of the other's. They are thread-safe, and throw what MLX throws.
#pragma once

#include "backends/mlx/instruction.h"

namespace cotan::mlx {

struct Argument {
  const void* data;
  TensorType type;
};

struct Run {
  std::span<const Argument> sources;  ///< Those in the module's memory are read in place, and the others copied.
  std::span<const Instruction> instructions;
  std::span<const uint32_t> results;    ///< Places, as for operands.
  std::span<void* const> destinations;  ///< One for each result. They may be sources too.
  bool allows_tf32 = false;
  std::span<double> seconds;  ///< If given, the instructions run one by one, and each gets its time.
};

struct BadIndex {
  size_t instruction;
  int64_t index;
};

class Module {
 public:
  virtual bool has_gpu() const = 0;
  virtual std::string hardware() const = 0;

  /// Memory that MLX and the host can both reach.
  virtual std::shared_ptr<void> allocate(const TensorType& type) = 0;
  /// Returns when the results have been written, or with a bad index, when none has.
  virtual std::optional<BadIndex> run(const Run& run) = 0;

 protected:
  ~Module() = default;  // it lives for good: tensors may be freed while the process exits
};

/// The module's one symbol, `cotan_mlx_module`. It gives null unless `build` names the build that it belongs to.
using OpenModule = Module*(const char* build);

}  // namespace cotan::mlx
