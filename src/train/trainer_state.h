// What a Trainer holds, shared by its steps, its loop over data and its checkpoints.
#pragma once

#include <list>

#include "formats/file.h"
#include "ir/ties.h"
#include "runtime/group.h"
#include "runtime/program_cache.h"
#include "runtime/sharding.h"
#include "runtime/staged_call.h"
#include "runtime/worker_program.h"
#include "train/forward.h"
#include "train/lora.h"
#include "train/model_identity.h"
#include "train/ratings.h"
#include "train/step.h"
#include "train/step_memory.h"
#include "train/targets.h"
#include "transforms/axes.h"

namespace cotan {

/// What the training batches have shown of the model. Mostly the first shows all, but another may take another branch.
struct Survey {
  BatchSignature signature;              ///< Of the first.
  std::vector<BatchSignature> later;     ///< Of those that showed more, in turn.
  std::map<std::string, Tensor> params;  ///< The model's own, as they were before training.
  std::vector<Adapter> adapters;
  std::set<std::string> read;  ///< Under LoRA: the parameters of which it is settled whether they have an adapter.
  FirstUses first_uses;
  std::vector<Tie> ties;
  std::map<std::string, std::string> reasons;  ///< For each parameter and named constant: why it is left out, if it is.
  mutable std::optional<GraphIdentity> graph;  ///< The first checkpoint computes it.
  mutable Identity fingerprints;               ///< Of `params`, which may have to be unpacked for that.

  /// Null for what is not the model's own, such as an adapter.
  Tensor original(const std::string& name) const { return params.contains(name) ? params.at(name) : Tensor(); }
};

/// The place of `fit` in its data.
struct Run {
  Identity data;
  int64_t first_step = 0;
  int64_t epoch = 0;
  int64_t row = 0;         ///< Where a source makes the batches, this counts those.
  bool is_loaded = false;  ///< From a checkpoint, so other data is a mistake and not a new run.
  /// Where the latest call began, if it trained on after this trainer had finished the run. Its order is a new run's.
  int64_t first_epoch = 0;
  /// The epochs before that, which the same trainer's `epochs` leaves out. One that resumes asks for all.
  int64_t uncounted_epochs = 0;

  void begin_next_epoch() {
    ++epoch;
    row = 0;
    is_loaded = false;
  }
};

/// The checkpoint that `fit` last read or wrote.
struct OwnCheckpoint {
  std::optional<FileStamp> stamp;  ///< Only rank 0 has one.
  int64_t batches = 0;
};

/// How far training has come, apart from what the parameter store holds.
struct Position {
  double lr = 0;
  int64_t steps = 0;
  int64_t batches = 0;  ///< With the seed, this is the whole random state.
  int64_t pending = 0;  ///< Batches that are accumulated and not applied yet.
  std::optional<Run> run;
  Ratings ratings;  ///< Of the latest run, finished or not.
};

/// One of this process's workers. After each step, all have the same values in their stores.
struct Replica {
  explicit Replica(const Session& session) : session(session), store(session.device()) {}
  Replica(const Replica&) = delete;
  Replica& operator=(const Replica&) = delete;
  ~Replica() { forget_programs(this); }  // those of its stages

  struct Compiled {
    BatchSignature signature;
    Phase phase;
    int64_t whole_rows;  ///< NCCL wants all workers to begin a new CUDA graph together, even those whose rows stay.
    std::array<int, 3> share_powers;
    std::string layout;  ///< A fingerprint of its buckets.
    WorkerProgram program;
    std::vector<TargetRule> targets;
    std::optional<Digest> path;  ///< Through the stages before it, if there are any.
    std::vector<Digest> reads;   ///< What it takes from those.
    size_t trained_count;        ///< It is out of date once more parameters are trained.
  };

  const Session session;
  ParameterStore store;
  std::list<Compiled> compiled;  ///< The most recently used first.
  /// A card tells of a bad index only when a result is read, and the caller sees only the first replica's.
  Tensor unread_report;
  std::optional<MemoryBudget> budget;  ///< Settled with its first program.
};

/// Which rows of a batch this process's replicas take.
struct Portions {
  Division division;
  Ints bounds;  ///< Where each replica's rows begin, and where the last one's end.

  int64_t count(size_t replica) const { return bounds[replica + 1] - bounds[replica]; }
  /// Its own rows, or else stand-ins.
  Feeds take(const Rows& batch, size_t replica) const {
    return count(replica) > 0 ? batch.take(bounds[replica], bounds[replica + 1])
                              : batch.take(0, division.stand_in_rows);
  }
};

/// A replica's part in one step.
struct Assignment {
  Feeds feeds;
  double share = 1;
  const Replica::Compiled* compiled = nullptr;
};

/// Data whose targets are still to be checked.
struct Unreviewed {
  const Feeds& batch;
  TargetReview::Extent extent = TargetReview::Quick;
  int64_t number = 0;  ///< In its epoch, for messages. 0 if it has none.
};

struct [[gnu::visibility("hidden")]] Trainer::State {
  State(Func model, Loss loss, Optimizer optimizer, TrainerOptions options);

  /// The model, as this run builds it.
  Func model_for_run() const;
  /// The step's graph. Each adds to `survey` and `trained`.
  /// Without a `call`, computed values are the signature's answers, or else come from stages that are not kept.
  Graph build(const Feeds& batch, BatchSignature& signature, Phase phase, const Cooperation* cooperation = nullptr,
              bool must_recompute = false, StagedCall* call = nullptr);
  /// Gives each of `variables` that the step adds its first value, and each master weight too.
  void initialize_variables(const Graph& step);
  /// Runs the stages before the program, if there are any, and adds what it takes from them to `batch`.
  const Replica::Compiled& program_for(size_t replica, Feeds& batch, Phase phase, int64_t whole_rows = 0,
                                       const Division& division = {}, double share = 1);
  /// For the present batch. Each worker that has a part of it has its own, so that dropout differs between them.
  Feed key_for(size_t replica, double share) const;
  /// Compiles every program that training on such batches needs, and gives the first replica's update.
  const Replica::Compiled& prepare(const Rows& batch);
  /// Gives the step's report. `completes` forces an update even if fewer batches than usual are accumulated.
  Tensor take_step(const Rows& batch, double lr, bool completes, const std::optional<Unreviewed>& unreviewed,
                   Plan* profile = nullptr);
  static StepResult result_of(Tensor report);
  /// Checks the targets in `data` against what such a program expects, and tells it whether to shift them.
  void review_targets(const Replica::Compiled& compiled, const Unreviewed& data);

  // Dividing the work, in workers.cpp.

  /// A caller's batch. The result refers to it.
  Rows rows_in(const Feeds& batch);
  /// The same, after the ranks have checked that they agree on it.
  Rows divide(const Feeds& batch);
  /// Before the first step of several workers: checks that the ranks agree, and settles the shares.
  void introduce_workers(const Rows& batch);
  /// Gives each replica its rows and its program.
  std::vector<Assignment> assign(const Rows& batch, Phase phase, double lr = 0);
  Portions portions_of(const Rows& batch, Phase phase);
  /// Gives all workers the first one's values.
  void align_workers();
  std::vector<Worker> workers() const;

  // The best epoch's weights, in ratings.cpp.

  /// Puts them in the stores.
  void show_best();
  /// Undoes that.
  void return_to_latest();
  /// Before a step: the stores get the latest weights, and the best are safe from it.
  void set_best_aside();

  // Checkpoints, in checkpoint.cpp and resuming.cpp.

  /// Loads a checkpoint, or changes nothing. With `data`, one of a run on other data is refused too, and one that this
  /// trainer has already passed gives only the run's place.
  void restore(const std::filesystem::path& path, const Identity* data);
  Identity settings() const;
  /// Forgets all that was built and trained, to go on with other parameters.
  void start_over(std::optional<PinnedParams> params);

  const std::vector<InputSpec>& inputs();
  /// Whether a step has been built, and its variables have values.
  bool has_step() const { return survey && !variables.empty(); }
  const Session& session() const { return replicas.front().session; }
  const ParameterStore& store() const { return replicas.front().store; }
  void set_variable(const std::string& name, Tensor value);

  const Func model;
  const Loss loss;
  const Optimizer optimizer;
  const TrainerOptions options;
  const Job job;
  std::optional<Group> group;  ///< Nothing for one worker alone.
  std::deque<Replica> replicas;
  std::vector<double> shares;  ///< Of all the group's workers. Empty until they are settled.

  /// Every parameter that a step writes, all of them in each store: weights, statistics and the optimizer's state.
  std::map<std::string, TensorType> variables;
  std::map<std::string, TrainedParam> trained;
  std::optional<Survey> survey;
  std::optional<PinnedParams> pinned;
  std::optional<InputAxis> batch_place;  ///< As the first graph showed it.
  Position position;
  OwnCheckpoint own_checkpoint;
  std::optional<Run> finished_run;  ///< Of the last `fit` with a folder, which more epochs can continue.
  bool recomputes = options.recompute;

 private:
  struct Candidate {
    Graph graph;
    WorkerProgram program;
    std::vector<Digest> reads;
  };
  /// The model's part of that. In training it adds what it shows to `seen`.
  Graph build_model(const Feeds& batch, BatchSignature& signature, Survey* seen, StagedCall* call,
                    std::optional<Staging>& staging);
  /// A step that computes activations again if it must and that helps. Throws, before it allocates, if none would fit.
  Candidate compile(size_t replica, const Feeds& batch, BatchSignature& signature, Phase phase,
                    const Cooperation* cooperation, StagedCall* call = nullptr);
  /// Gives the stores the master weights that no step updates.
  void store_masters();

  // The stages before a step, in step_stages.cpp.

  StagedCall::Options stage_options(size_t replica, Phase phase, const BatchSignature& signature) const;
  Staging model_staging(StagedCall& call, BatchSignature& signature) const;
  Staging loss_staging(StagedCall& call, BatchSignature& signature);
  /// A part of the model as it was built, with the adapters and the master weights that the stores have by now.
  Graph as_in_training(const Graph& stage) const;
  bool is_stored_wide(const std::string& name) const;

  const MemoryBudget& budget_of(size_t replica);
  void measure_shares(const Feeds& sample);
  /// How many rows the model takes at a time.
  int64_t row_unit();

  std::optional<std::vector<InputSpec>> inputs_;
  /// The first values of weights that are trained wider than they are stored. One in f32 is in the stores already.
  std::map<std::string, Tensor> masters_;
  bool is_introduced_ = false;
  Divisions divisions_{model_for_run(), loss, options};
  bool mixes_rows_ = false;  ///< As the latest batch of several rows showed.
  TargetReview targets_;
};

/// The model's parameters as they were before training.
Identity identity_of(const Survey& survey);
/// For the ranks to compare. Unless `in_full`, it covers only the start of a large tensor, and none on a device.
Identity identity_of_batch(const Feeds& batch, bool in_full);

}  // namespace cotan
