// The little that only Apple's framework can do. Tests put a stand-in behind the same seam.
#pragma once

#include <filesystem>

#include "cotan/tensor.h"

namespace cotan::coreml {

/// One thread uses it at a time.
class Model {
 public:
  struct Input {
    std::string name;
    Tensor value;  ///< f32, f16 or i32, on the host.
  };

  virtual ~Model() = default;
  /// Gives the named outputs, in memory of their own.
  virtual std::vector<Tensor> predict(const std::vector<Input>& inputs, const std::vector<std::string>& outputs) = 0;
};

/// Its functions throw `ErrorKind::Device`.
class Runner {
 public:
  virtual ~Runner() = default;
  /// The system and its version. What one has compiled is not used under another.
  virtual std::string system() const = 0;
  /// Makes the folder `compiled`.
  virtual void compile(const std::filesystem::path& package, const std::filesystem::path& compiled) const = 0;
  /// `units` is not `Auto`.
  virtual std::unique_ptr<Model> load(const std::filesystem::path& compiled, ComputeUnits units) const = 0;
};

/// Core ML itself. Null before macOS 14 and iOS 17, and on other systems.
const Runner* system_runner();

/// The runner that `Device::Ane` uses, or null.
const Runner* current_runner();
/// Has another runner serve what is compiled from now on, and gives the one before. For tests.
const Runner* exchange_runner(const Runner* runner);

/// A dense copy of an array whose strides are counted in elements, as Core ML gives its outputs.
Tensor copy_strided(std::span<const std::byte> bytes, const TensorType& type, const Ints& strides);

struct Package;
/// Loads the package's compiled form from the folder `cache`, after compiling it if it is missing or damaged.
/// Processes may share the folder. One that has no name or cannot be written only makes each load slower.
std::shared_ptr<Model> load_cached(const Runner& runner, const Package& package, ComputeUnits units,
                                   const std::filesystem::path& cache);

}  // namespace cotan::coreml
