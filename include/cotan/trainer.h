// Training a model. Forward pass, backward pass and optimizer are compiled as one program.
#pragma once

#include <filesystem>
#include <stop_token>

#include "cotan/batch_source.h"
#include "cotan/func.h"
#include "cotan/losses.h"
#include "cotan/optimizers.h"

namespace COTAN_PUBLIC cotan {

struct LoraAdapter;

/// Trains a low-rank update for each matmul's weight in place of the weight, but for shared ones and the output head.
struct LoraOptions {
  int64_t rank = 0;             ///< 0 is off.
  std::optional<double> alpha;  ///< The update is scaled by alpha / rank, which is 1 by default.
};

/// In a pattern, `*` stands for any text and `?` for any character. It must match the whole of a parameter's name or
/// of one of its aliases, and one that matches nothing is an error.
struct TrainerOptions {
  Device device = Device::Auto;
  PrecisionPolicy policy = PrecisionPolicy::AlwaysF32;  ///< f16 brings dynamic loss scaling with it.
  int threads = 0;
  uint64_t seed = 0;  ///< For dropout, shuffling and LoRA's first values.
  Schedule schedule;
  double clip_norm = 0;                 ///< Scales the gradients down to this global norm. 0 is off.
  int64_t accumulate = 1;               ///< Batches for each update.
  std::vector<std::string> train_only;  ///< Narrows the trainable parameters, or those that LoRA adapts.
  std::vector<std::string> freeze;
  std::vector<std::string> unfreeze;  ///< Trained in full, whatever the model, `train_only` and LoRA say.
  LoraOptions lora;
  bool update_statistics = false;  ///< Imported and `frozen` batch norms that are trained follow the batches too.
  /// Saves memory by computing most activations again in the backward pass. A step that would not fit does so anyway.
  bool recompute = false;
  uint64_t memory_limit = 0;    ///< The bytes that a step should fit in. 0 is what the device has free.
  std::vector<Device> devices;  ///< Splits each batch over these, in place of `device`.
  /// Each worker's part of a batch, in any unit. By default they follow the workers' measured speeds.
  std::vector<double> shares;
  /// Under `mpirun` or `srun` the ranks train one model together, unless this is false.
  bool across_ranks = true;
  /// Batch norms that use the batch's statistics take each worker's own rows. Otherwise one worker takes them all.
  bool local_statistics = false;
};

/// What a step found. It stays on the device, and only asking waits for the step.
class StepResult {
 public:
  /// The mean over the batches of this update so far.
  double loss() const;
  /// Whether no weight changed because the loss or a gradient was not finite.
  bool skipped() const;

 private:
  friend class Trainer;
  Tensor report_;
};

struct Metrics {
  double loss = 0;
  std::optional<double> accuracy;
};

struct Progress {
  int64_t epoch = 0;  ///< From 1.
  int64_t step = 0;   ///< From 1, over all epochs.
  int64_t total_steps = 0;
  int64_t samples = 0;  ///< In this step.
  double lr = 0;
  StepResult result;
};

struct FitOptions {
  int64_t epochs = 1;  ///< 0 only compiles the step, as `prepare` does.
  int64_t batch = 32;
  bool shuffle = true;
  /// A folder. The run resumes from what is there, and saves there after each epoch, on a stop, and by the clock.
  std::filesystem::path checkpoint;
  double checkpoint_seconds = 180;
  std::stop_token stop;
  std::function<void(const Progress&)> on_step;   ///< After each update.
  std::function<void(const Progress&)> on_epoch;  ///< After the last update of each epoch. It may call `evaluate`.
  /// Hears of a checkpoint that could not be saved, after which the run goes on, and of a run that has nothing left to
  /// do. Without a listener these go to standard error.
  std::function<void(const std::string&)> on_warning;
  /// Rates the model after each epoch, before `on_epoch`, as by its loss on held-out data. When the run has finished,
  /// `Trainer::weights` are those that were rated lowest. Checkpoints keep them, and the ratings.
  std::function<std::optional<double>(const Progress&)> rate_epoch;
};

struct EvaluateOptions {
  int64_t batch = 32;
  std::stop_token stop;  ///< A stop gives the metrics of the batches so far.
};

struct TrainedParam {
  std::string name;
  TensorType type;
  std::vector<std::string> aliases;
};

/// A parameter, or a named number in a model's file, that the optimizer does not update.
struct LeftOut {
  std::string name;
  std::string reason;
};

/// One device's part in a run.
struct Worker {
  int rank = 0;
  Device device;
  double share = 1;        ///< Of each batch, from 0 to 1.
  bool uses_nccl = false;  ///< Otherwise gradients are summed in the host's memory.
};

/// Holds the weights and the optimizer's state on the device, and compiles a step for each signature of batch.
/// A model whose inputs have a fixed first axis trains on any number of rows. One thread may use it at a time.
///
/// With several `devices`, or under `mpirun`, each worker takes some rows of every batch, unless the model or the loss
/// mixes rows: then one takes all. The ranks make the same calls with the same whole batches, but for the const ones,
/// which any rank may make alone.
class Trainer {
 public:
  Trainer(Func model, Loss loss, Optimizer optimizer, TrainerOptions options = {});
  Trainer(Trainer&& other) noexcept;
  Trainer& operator=(Trainer&& other) noexcept;
  ~Trainer();

  /// `batch` has the model's inputs and the loss's targets.
  StepResult step(const Feeds& batch);
  /// Compiles for batches like this one, and takes no step.
  Plan prepare(const Feeds& batch);
  /// Takes a step, and gives the plan with the time of each part.
  Plan profile(const Feeds& batch);
  /// The graph of one worker's update on such a batch, with its parameters bound to their present values.
  Graph step_graph(const Feeds& batch);

  /// Steps through `data`, whose tensors have a row for each sample, and uses a last short batch. Numbers are converted
  /// to the widths that the model takes. A run that was stopped, or loaded from a checkpoint, goes on until it has done
  /// `epochs` in all, and so does one that the folder has with fewer. Otherwise each call trains for `epochs` more.
  /// False if it was stopped. Throws if no step can change a weight: when no label counts, or all steps are skipped.
  bool fit(const Feeds& data, const FitOptions& options = {});
  /// The same with batches that are made meanwhile, beside the steps. Their source settles their size and order.
  bool fit(const BatchSource& batches, const FitOptions& options = {});
  /// The mean over all rows of `data`, in evaluation mode.
  Metrics evaluate(const Feeds& data, const EvaluateOptions& options = {});
  Metrics evaluate(const BatchSource& batches, const EvaluateOptions& options = {});

  /// A snapshot: the model with `weights()`.
  Func model() const;
  /// The model's parameters that training changes, with LoRA's updates merged in, or apart where a quantized weight
  /// would lose them. Throws if training has made one not finite, as saving a checkpoint does.
  Feeds weights() const;
  /// LoRA's updates alone, with whatever was trained in full beside them. It is declared in cotan/adapters.h.
  LoraAdapter adapter() const;
  /// What the optimizer updates: the chosen parameters that the loss depends on. Empty until a batch has been seen.
  std::vector<TrainedParam> trained() const;
  /// The rest, by name, but for the weights that LoRA adapts. Empty until a batch has been seen.
  std::vector<LeftOut> left_out() const;
  /// That of this process's first worker.
  Device device() const;
  /// Those of all ranks. Shares that are to be measured are equal until a batch has been seen.
  std::vector<Worker> workers() const;
  /// The updates so far, skipped ones included.
  int64_t steps() const;
  /// What `FitOptions::rate_epoch` gave for each epoch of the latest run, or NaN.
  std::vector<double> ratings() const;
  /// Whether some step computes activations again, as it was told to or in order to fit.
  bool recomputes() const;
  /// Replaces the optimizer's learning rate. Nothing is compiled again.
  void set_lr(double lr);

  /// Writes all that training has changed, as safetensors. The file is written whole or not at all, by rank 0,
  /// and replaces nothing but a checkpoint.
  void save_checkpoint(const std::filesystem::path& path) const;
  std::vector<std::byte> save_checkpoint() const;
  /// Refuses a checkpoint of another model or other settings, naming the difference. Rank 0 reads the file for all.
  void load_checkpoint(const std::filesystem::path& path);
  void load_checkpoint(std::span<const std::byte> bytes);

  struct State;

 private:
  std::unique_ptr<State> state_;
};

}  // namespace cotan
