// From a model and a file of data to a tuned model: all that `cotan train` does.
#pragma once

#include "cotan/adapters.h"
#include "cotan/layers.h"
#include "cotan/predictions.h"
#include "cotan/trainer.h"

namespace COTAN_PUBLIC cotan {

/// Which epoch's weights a run ends with. The best is by held-out accuracy for classes, and then by held-out loss.
enum class Keep { Best, Last };

/// What is left out is the usual for the job. With tensors, that is one epoch in batches of 32 at the optimizer's own
/// constant rate, with no clipping and nothing held out.
struct Recipe {
  std::optional<int64_t> epochs;
  std::optional<int64_t> batch;
  std::string optimizer = "adamw";  ///< Or sgd, adam, lion or muon.
  std::optional<double> lr;         ///< If it is given, it is a new head's rate too.
  std::vector<Optimizer::Override> lr_for;
  double momentum = 0;  ///< For sgd.
  bool nesterov = false;
  std::optional<double> weight_decay;  ///< Except with tensors, it spares norms and biases.
  std::vector<Optimizer::Override> weight_decay_for;
  std::optional<int64_t> warmup_steps;
  std::optional<Decay> decay;
  std::optional<double> clip_norm;   ///< 0 is off.
  std::optional<double> eval_split;  ///< The share of the examples to hold out.
  std::optional<Keep> keep;
  bool shuffle = true;
  bool dropout = true;  ///< Without it the model runs as in evaluation, so batch norm keeps its statistics too.
  bool augment = true;  ///< Crops and flips pictures at random.
};

struct LossOptions {
  /// cross-entropy, next-token, mse, bce or contrastive. By default the job's, which with tensors is cross-entropy.
  std::string name;
  double label_smoothing = 0;
  // As in `CrossEntropyLossOptions`.
  std::optional<Scores> scores;
  std::optional<int64_t> class_axis;
  std::optional<bool> shift;
};

struct StepReport {
  int64_t epoch = 0;  ///< From 1.
  int64_t step = 0;   ///< From 1, over all epochs.
  int64_t total_steps = 0;
  double lr = 0;
  double loss = 0;
  bool skipped = false;
  double samples_per_second = 0;  ///< In this epoch so far.
};

struct EpochReport {
  int64_t epoch = 0;
  double loss = 0;
  double samples_per_second = 0;
  std::optional<Metrics> held_out;
};

struct TrainOptions {
  DataOptions data;            ///< With tensors only `target` counts, and names their entry.
  std::filesystem::path eval;  ///< Held-out data, in place of a share.
  Recipe recipe;
  LossOptions loss;
  /// So many outputs for a head by `with_new_head`. Only with tensors is there no new head without it.
  int64_t new_head = 0;
  HeadOptions head;        ///< `Pooling::None` takes the mean if there is one target for each sample.
  TrainerOptions trainer;  ///< Its schedule and clipping are the recipe's to set.

  /// Both are tried before the first step. `output` is as for `save_pipeline`, or .safetensors for the changed weights.
  std::filesystem::path output, adapter_output;
  std::filesystem::path checkpoint;  ///< These three are as in `FitOptions`.
  double checkpoint_seconds = FitOptions().checkpoint_seconds;
  std::stop_token stop;

  /// Hears what was made of the data, and what saving had to change.
  std::function<void(const std::string&)> on_remark;
  /// Hears of what failed without ending the run, and of a run that ends worse than it began. Without a listener these
  /// go to standard error.
  std::function<void(const std::string&)> on_warning;
  std::function<void(const Metrics&)> on_start;    ///< With the held-out metrics of the model as it came.
  std::function<void(const StepReport&)> on_step;  ///< On an accelerator, up to a quarter of a second late.
  std::function<void(const EpochReport&)> on_epoch;
};

/// What was chosen, and what has come of it so far. A resumed run has only its own steps and epochs.
struct TuningReport {
  std::optional<Objective> objective;  ///< Nothing with tensors.
  int64_t examples = 0, held_out = 0;
  std::vector<std::string> new_params;  ///< Of the head that such a job was given.
  Recipe recipe;                        ///< With nothing left out.

  std::optional<Metrics> before;  ///< On the held-out data.
  std::vector<double> losses;     ///< Of each step.
  int64_t skipped_steps = 0;
  std::vector<EpochReport> epochs;

  bool is_finished = false;
  int64_t kept_epoch = 0;
  /// Of the kept epoch, on the held-out data, or where there is none on some of the training examples.
  std::optional<Evaluation> after;
  bool is_worse = false;  ///< Than before training, on the same data.

  bool lost_held_out = false;     ///< It could no longer be read, and the run went on without it.
  bool lacks_checkpoint = false;  ///< The last one could not be saved.
  /// The quantized weights whose updates were merged into an ONNX or safetensors `output`, and those that it has apart.
  std::vector<std::string> requantized, updates_apart;
};

/// One run. `train` is all of it in one call. One thread may use it at a time, and under `mpirun` all ranks make the
/// same calls, of which rank 0 does the saving.
class Tuning {
 public:
  /// Reads and checks the data, settles the job, compiles its step, and tries the outputs. `data` is what
  /// `load_examples` reads, or a file of tensors with a row of each input and of the target for each sample.
  Tuning(const Pipeline& model, const std::filesystem::path& data, TrainOptions options = {});
  Tuning(Tuning&& other) noexcept;
  Tuning& operator=(Tuning&& other) noexcept;
  ~Tuning();

  /// Throws for options that contradict each other or that such data would ignore. It needs no model.
  static void check(const std::filesystem::path& data, const TrainOptions& options);

  /// False if it was stopped. It is for one call.
  bool run();
  /// Writes the options' outputs. If one fails, the error says where the training has been put instead.
  void save();
  /// Puts the training so far in a new file, in the first of a few folders that takes it. Gives a sentence that says
  /// where, or that it could not.
  std::string rescue() const;

  /// A snapshot, for `save_pipeline` and `predict`.
  Pipeline model() const;
  /// The model with the job's head, as it was before training.
  const Pipeline& untrained() const;
  /// For `save_adapter`, with `untrained()`.
  LoraAdapter adapter() const;
  const Trainer& trainer() const;
  const TuningReport& report() const;

  struct State;

 private:
  std::unique_ptr<State> state_;
};

/// Makes a `Tuning`, runs it, and unless it was stopped saves the options' outputs. If the data fails meanwhile,
/// the error says where the training is.
Tuning train(const Pipeline& model, const std::filesystem::path& data, const TrainOptions& options = {});

/// Whether `train` takes this for a file of tensors, and not for raw data.
bool holds_tensors(const std::filesystem::path& data);
/// The entries of a file of tensors that the model takes, and those in `also`. A large file is mapped. It throws if an
/// input is absent that cotan cannot supply. `on_remark` hears what is ignored or supplied.
Feeds load_samples(const std::filesystem::path& path, const Func& model, const std::vector<std::string>& also = {},
                   const std::function<void(const std::string&)>& on_remark = {});
/// The loss on a file of tensors that is read as for `train`. The target, the loss, the batch and the device count.
Metrics evaluate_tensors(const Func& model, const std::filesystem::path& data, const TrainOptions& options);

}  // namespace cotan
