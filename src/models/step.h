// The program that takes some tokens into a cache and chooses the next, for each shape that is asked for.
#pragma once

#include <tuple>

#include "models/decoder.h"
#include "runtime/program.h"

namespace cotan::models {

/// A parameter beside the caches, for the repetition penalty: bool[B, V or more], whether each token is in the row's
/// text. A step marks the first token that it is given, and whoever brings a prompt marks the rest.
inline constexpr const char* kSeenTokens = "seen_tokens";

/// One program on one cache, with the tensors that it reads. A warm run allocates nothing.
class Step {
 public:
  struct Row {
    std::span<const int32_t> tokens;  ///< Those to take in. With none, the row is left alone.
    int64_t start = 0;                ///< How many the cache holds.
    int64_t total = 0;                ///< As `kTotalsInput`.
    float draw = 0;                   ///< In [0, 1).
  };
  void set_row(int64_t index, const Row& row, const Sampling& sampling);
  /// The token after each row's last, or -1 where the logits are not numbers. Good until the next run.
  std::span<const int32_t> run(Plan* profile);

 private:
  friend class StepPrograms;
  Step(int64_t rows, int64_t places);

  Tensor tokens_, starts_, counts_, totals_, settings_, penalties_;
  Feeds feeds_;
  Program::Instance instance_;
  Tensor result_;                ///< The tokens, or the logits for `sampler_`.
  std::optional<Func> sampler_;  ///< For a device that cannot draw by itself.
  Tensor drawn_;
};

/// Shared by all the `Generator`s of a model, as are its programs and its weights on each device. Thread-safe.
class StepPrograms {
 public:
  explicit StepPrograms(Decoder decoder);
  StepPrograms(const StepPrograms&) = delete;
  StepPrograms& operator=(const StepPrograms&) = delete;
  ~StepPrograms();

  const Decoder& decoder() const { return decoder_; }
  /// A step of so many places, on the caches in `own`. With `kSeenTokens` among them, it applies the penalty.
  Step make_step(const Session& session, int64_t places, const std::map<std::string, Tensor>& own) const;

 private:
  ParameterStore& store_for(const CompileOptions& options) const;

  Decoder decoder_;
  Func host_sampler_;
  mutable std::mutex mutex_;
  /// By device, and by whether floats are widened.
  mutable std::map<std::tuple<DeviceKind, int, bool>, ParameterStore> stores_;
};

}  // namespace cotan::models
