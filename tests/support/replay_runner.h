// A stand-in for Apple's framework, which has tests/python/coreml_replay.py check and run each package.
#pragma once

#include "backends/coreml/package.h"
#include "backends/coreml/runner.h"
#include "formats/file.h"

namespace cotan::testing {

/// While it lives, it serves `Device::Ane`, with a cache folder of its own.
class ReplayRunner final : public coreml::Runner {
 public:
  ReplayRunner();
  ReplayRunner(const ReplayRunner&) = delete;
  ReplayRunner& operator=(const ReplayRunner&) = delete;
  ~ReplayRunner() override;

  std::string system() const override { return "a replay through coremltools"; }
  void compile(const std::filesystem::path& package, const std::filesystem::path& compiled) const override;
  std::unique_ptr<coreml::Model> load(const std::filesystem::path& compiled, ComputeUnits units) const override;

  const ScratchFolder cache{std::filesystem::temp_directory_path()};
  mutable int compilations = 0;
  mutable ComputeUnits last_units = ComputeUnits::Auto;

 private:
  const Runner* previous_;
  std::string previous_cache_;
};

}  // namespace cotan::testing
