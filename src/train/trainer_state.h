// What a Trainer holds, shared by its steps, its loop over data and its checkpoints.
#pragma once

#include <list>

#include "runtime/program.h"
#include "train/forward.h"
#include "train/lora.h"
#include "train/step.h"

namespace cotan {

/// What must be the same for a run to continue: a description for each subject, such as "seed".
using Identity = std::map<std::string, std::string>;
/// Throws, naming the first subject that differs. `source` is what `saved` came from.
void require_same(const Identity& saved, const Identity& current, std::string_view source);
/// A short hash of the bytes of a host tensor.
std::string fingerprint(const Tensor& tensor);

/// What the first training batch showed of the model.
struct Survey {
  BatchSignature signature;
  std::map<std::string, Tensor> params;  ///< The model's own, as they were before training.
  std::vector<Adapter> adapters;
  mutable std::optional<std::vector<double>> response;  ///< To a made-up batch. The first checkpoint computes it.
};

/// The place of `fit` in its data.
struct Run {
  Identity data;
  int64_t first_step = 0;
  int64_t epoch = 0;
  int64_t row = 0;
  bool is_loaded = false;  ///< From a checkpoint, so other data is a mistake and not a new run.
};

/// How far training has come, apart from what the parameter store holds.
struct Position {
  double lr = 0;
  int64_t steps = 0;
  int64_t batches = 0;  ///< With the seed, this is the whole random state.
  int64_t pending = 0;  ///< Batches that are accumulated and not applied yet.
  std::optional<Run> run;
};

struct Trainer::State {
  State(Func model, Loss loss, Optimizer optimizer, TrainerOptions options);

  const Program& program_for(const Feeds& batch, Phase phase);
  /// Compiles every program that training on such batches needs, which settles `variables`.
  const Program& prepare(const Feeds& batch);
  /// Gives the step's report. `completes` forces an update even if fewer batches than usual are accumulated.
  Tensor take_step(const Feeds& batch, double lr, bool completes, Plan* profile = nullptr);

  /// Loads a checkpoint, or changes nothing. With `data`, one of a run on other data is refused too.
  void restore(const std::filesystem::path& path, const Identity* data);

  const Func model;
  const Loss loss;
  const Optimizer optimizer;
  const TrainerOptions options;
  const Session session;

  ParameterStore store;
  /// Every parameter that a step writes, all of them in `store`: weights, statistics and the optimizer's state.
  std::map<std::string, TensorType> variables;
  std::map<std::string, TrainedParam> trained;
  std::optional<Survey> survey;
  Position position;

 private:
  struct Compiled {
    BatchSignature signature;
    Phase phase;
    std::shared_ptr<const Program> program;
  };
  Compiled compile(const Feeds& batch, Phase phase);
  void initialize_variables(const Graph& step, const Program& program);
  void evict();

  std::list<Compiled> compiled_;  ///< The most recently used first.
};

}  // namespace cotan
