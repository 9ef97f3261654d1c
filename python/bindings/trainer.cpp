// The Trainer: its steps, its loops over data, and its state.
#include "trainer.h"

#include "callbacks.h"

COTAN_RECORD(cotan::Metrics, Metrics, it.loss, it.accuracy);
COTAN_RECORD(cotan::Progress, Progress, it.epoch, it.step, it.total_steps, it.samples, it.lr, it.result);
COTAN_RECORD(cotan::TrainedParam, TrainedParam, it.name, it.type, it.aliases);
COTAN_RECORD(cotan::LeftOut, LeftOut, it.name, it.reason);
COTAN_RECORD(cotan::Worker, Worker, it.rank, it.device, it.share, it.uses_nccl);

namespace bindings {
namespace {

using Listener = COTAN_TYPED("collections.abc.Callable[[cotan.records.Progress], object]");
using Rater = COTAN_TYPED("collections.abc.Callable[[cotan.records.Progress], float | None]");
#define COTAN_FEEDS "collections.abc.Mapping[str, numpy.typing.ArrayLike]"
using Data = COTAN_TYPED(COTAN_FEEDS " | cotan._core.BatchSource | collections.abc.Iterable[" COTAN_FEEDS
                                     "] | "
                                     "collections.abc.Callable[[int], collections.abc.Iterable[" COTAN_FEEDS "]]");
#undef COTAN_FEEDS

void define_trainer(SharedTrainer* self, const Func& model, const Loss& loss, const Optimizer& optimizer,
                    Like<Device> device, Like<PrecisionPolicy> policy, int threads, uint64_t seed,
                    const std::optional<Schedule>& schedule, double clip_norm, int64_t accumulate,
                    Like<Strings> train_only, Like<Strings> freeze, Like<Strings> unfreeze, int64_t lora_rank,
                    std::optional<double> lora_alpha, bool update_statistics, bool recompute, uint64_t memory_limit,
                    const std::vector<Like<Device>>& devices, const std::vector<double>& shares, bool across_ranks,
                    bool local_statistics) {
  TrainerOptions options{.device = *device,
                         .policy = *policy,
                         .threads = threads,
                         .seed = seed,
                         .schedule = schedule.value_or(Schedule()),
                         .clip_norm = clip_norm,
                         .accumulate = accumulate,
                         .train_only = *train_only,
                         .freeze = *freeze,
                         .unfreeze = *unfreeze,
                         .lora = {lora_rank, lora_alpha},
                         .update_statistics = update_statistics,
                         .recompute = recompute,
                         .memory_limit = memory_limit,
                         .shares = shares,
                         .across_ranks = across_ranks,
                         .local_statistics = local_statistics};
  for (const Like<Device>& each : devices) options.devices.push_back(*each);
  new (self) SharedTrainer{without_gil([&] { return Trainer(model, loss, optimizer, options); })};
}

/// Null where the data is arrays with a row for each sample.
nb::object source_in(const Data& data, std::optional<int64_t> batch, int64_t epochs, bool is_training) {
  if (data.object.is_none() || nb::hasattr(data.object, "keys")) return {};
  nb::object source = nb::module_::import_("cotan._batches").attr("source_of")(data.object, epochs, is_training);
  if (batch) throw Error(ErrorKind::InvalidArgument, "`batch` is for arrays: batches that are given have their size");
  return source;
}

/// Python's listeners, as `fit` calls them. An interrupt, or an exception from one, stops the run as a request would,
/// so that it saves its checkpoint.
class Listeners {
 public:
  /// Without `errands`, `fit` runs on the caller's own thread.
  Listeners(Interruption& interruption, Errands* errands) : interruption_(interruption), errands_(errands) {}

  std::function<void(const Progress&)> notifying(nb::handle listener) const {
    if (errands_ && listener.is_none()) return nullptr;  // that thread looks for signals anyway
    return [this, listener](const Progress& progress) {
      call([&] {
        if (!listener.is_none() && !interruption_.has_raised()) listener(progress);
      });
    };
  }

  std::function<std::optional<double>(const Progress&)> rating(nb::handle rater) const {
    if (rater.is_none()) return nullptr;
    return [this, rater](const Progress& progress) {
      std::optional<double> rating;
      call([&] {
        if (interruption_.has_raised()) return;
        rating = returned<std::optional<double>>(rater(progress), "`rate_epoch` must return a number or None");
      });
      return rating;
    };
  }

  void warn(const std::string& message) const {
    call([&] {
      if (PyErr_WarnFormat(PyExc_RuntimeWarning, 1, "%s", message.c_str()) != 0) throw nb::python_error();
    });
  }

 private:
  void call(const std::function<void()>& function) const {
    const auto errand = [&] {
      interruption_.call([&] {
        function();
        interruption_.poll();
      });
    };
    errands_ ? errands_->run(errand) : errand();
  }

  Interruption& interruption_;
  Errands* errands_;
};

bool fit(SharedTrainer& self, const Data& data, int64_t epochs, std::optional<int64_t> batch, bool shuffle,
         Like<Path> checkpoint, double checkpoint_seconds, const StopEvent& stop, const Listener& on_step,
         const Listener& on_epoch, const Rater& rate_epoch) {
  const nb::object source = source_in(data, batch, epochs, /*is_training=*/true);
  Interruption interruption(stop.object);
  Errands errands(self, interruption);
  const Listeners listeners(interruption, source.is_valid() ? &errands : nullptr);
  const FitOptions options{.epochs = epochs,
                           .batch = batch.value_or(FitOptions().batch),
                           .shuffle = shuffle,
                           .checkpoint = checkpoint.object.is_none() ? Path() : *checkpoint,
                           .checkpoint_seconds = checkpoint_seconds,
                           .stop = interruption.token(),
                           .on_step = listeners.notifying(on_step.object),
                           .on_epoch = listeners.notifying(on_epoch.object),
                           .on_warning = [&](const std::string& message) { listeners.warn(message); },
                           .rate_epoch = listeners.rating(rate_epoch.object)};
  bool finished = false;
  if (source.is_valid()) {
    self.use([&, &batches = nb::cast<const BatchSource&>(source)](Trainer& it) {
      errands.serve(batches, [&](const BatchSource& served) { finished = it.fit(served, options); });
    });
  } else {
    finished =
        self.use([&](Trainer& it, const Feeds& feeds) { return it.fit(feeds, options); }, *Like<Feeds>{data.object});
  }
  interruption.rethrow();
  return finished;
}

Metrics evaluate(SharedTrainer& self, const Data& data, std::optional<int64_t> batch) {
  const nb::object source = source_in(data, batch, 1, /*is_training=*/false);
  Interruption interruption;
  const EvaluateOptions options{batch.value_or(EvaluateOptions().batch), interruption.token()};
  if (!source.is_valid()) {
    const Metrics metrics = self.use([&](Trainer& it, const Feeds& feeds) { return it.evaluate(feeds, options); },
                                     *Like<Feeds>{data.object});
    interruption.rethrow();
    return metrics;
  }
  Metrics metrics;
  self.use([&, &batches = nb::cast<const BatchSource&>(source)](Trainer& it) {
    Errands(self, interruption).serve(batches, [&](const BatchSource& served) {
      metrics = it.evaluate(served, options);
    });
  });
  return metrics;
}

void bind_stepping(nb::class_<SharedTrainer>& trainer) {
  const auto on_batch = [&](const char* name, auto method, const char* doc) {
    trainer.def(
        name, [method](SharedTrainer& self, Like<Feeds> batch) { return self.use(method, *batch); }, "batch"_a, doc);
  };
  on_batch("step", &Trainer::step, "One step. `batch` has the model's inputs and the loss's targets.");
  on_batch("prepare", &Trainer::prepare, "Compiles for batches like this one, and takes no step.");
  on_batch("profile", &Trainer::profile, "Takes a step, and gives the plan with the time of each part.");
  on_batch("step_graph", &Trainer::step_graph, "The graph of one worker's update, bound to the present values.");

  const FitOptions defaults;
  trainer.def(
      "fit", fit, "data"_a, nb::kw_only(), "epochs"_a = defaults.epochs, "batch"_a = nb::none(),
      "shuffle"_a = defaults.shuffle, "checkpoint"_a = nb::none(), "checkpoint_seconds"_a = defaults.checkpoint_seconds,
      "stop"_a = nb::none(), "on_step"_a = nb::none(), "on_epoch"_a = nb::none(), "rate_epoch"_a = nb::none(),
      "Steps through `data`: arrays with a row for each sample, 32 at a time unless `batch` says otherwise, or "
      "batches\n"
      "in their own order, from a list, a `DataLoader`, a function of the epoch or a `BatchSource`. False if `stop` "
      "was set.\n"
      "It resumes from the folder `checkpoint`, and saves there after each epoch, by the clock, and when it is\n"
      "stopped or interrupted. A checkpoint that cannot be saved, or that has every epoch done, is a RuntimeWarning.\n"
      "The run ends with the weights of the epoch for which `rate_epoch` gave the lowest number.");
  trainer.def("evaluate", evaluate, "data"_a, nb::kw_only(), "batch"_a = nb::none(),
              "The mean over all rows of `data`, which is as for `fit`, in evaluation mode.");
  trainer.def(
      "set_lr", [](SharedTrainer& self, double lr) { self.use(&Trainer::set_lr, lr); }, "lr"_a,
      "Replaces the optimizer's learning rate. Nothing is compiled again.");
}

void bind_state(nb::class_<SharedTrainer>& trainer) {
  trainer.def(
      "model", [](SharedTrainer& self) { return self.use(&Trainer::model); }, KeepsCallbacks(),
      "A snapshot: the model with `weights()`.");
  trainer.def(
      "weights",
      [](SharedTrainer& self) {
        std::map<std::string, Tensor> weights;
        for (const auto& [name, value] : self.use(&Trainer::weights)) weights[name] = value.tensor;
        return weights;
      },
      "The model's parameters that training changes, with LoRA's updates merged in where they can be.");
  trainer.def(
      "trained", [](SharedTrainer& self) { return self.use(&Trainer::trained); },
      "What the optimizer updates. Empty until a batch has been seen.");
  trainer.def(
      "left_out", [](SharedTrainer& self) { return self.use(&Trainer::left_out); },
      "What the optimizer does not update, and why. Empty until a batch has been seen.");
  trainer.def(
      "workers", [](SharedTrainer& self) { return self.use(&Trainer::workers); },
      "Those of all ranks. Shares that are to be measured are equal until a batch has been seen.");
  trainer.def(
      "ratings", [](SharedTrainer& self) { return self.use(&Trainer::ratings); },
      "What `rate_epoch` gave for each epoch of the latest run, or NaN.");
  trainer.def_prop_ro(
      "recomputes", [](SharedTrainer& self) { return self.use(&Trainer::recomputes); },
      "Whether some step computes activations again, as it was told to or in order to fit.");
  trainer.def_prop_ro("device", [](SharedTrainer& self) { return self.use(&Trainer::device); });
  trainer.def_prop_ro("steps", [](SharedTrainer& self) { return self.use(&Trainer::steps); }, "The updates so far.");
  trainer.def("__repr__", [](SharedTrainer& self) {
    return "<Trainer on " + to_string(self.use(&Trainer::device)) + " at step " +
           std::to_string(self.use(&Trainer::steps)) + ">";
  });

  trainer.def(
      "save_checkpoint",
      [](SharedTrainer& self, Like<Path> path) {
        self.use([](Trainer& it, const Path& to) { it.save_checkpoint(to); }, *path);
      },
      "path"_a, "Writes all that training has changed, as safetensors, whole or not at all.");
  trainer.def(
      "save_checkpoint",
      [](SharedTrainer& self) { return to_bytes(self.use([](Trainer& it) { return it.save_checkpoint(); })); },
      "Gives the same as bytes.");
  trainer.def(
      "load_checkpoint",
      [](SharedTrainer& self, Like<Source> source) {
        self.use(
            [](Trainer& it, const Source& from) {
              from.bytes ? it.load_checkpoint(*from.bytes) : it.load_checkpoint(from.path);
            },
            *source);
      },
      "source"_a, "Reads a path or bytes. It refuses a checkpoint of another model or other settings.");
}

}  // namespace

void bind_trainer(nb::module_& module) {
  nb::class_<StepResult>(module, "StepResult", "What a step found. Only asking waits for the step.")
      .def("loss", &StepResult::loss, ReleasesGil(), "The mean over the batches of this update so far.")
      .def("skipped", &StepResult::skipped, ReleasesGil(), "Whether no weight changed, since something was not finite.")
      .def("__repr__", [](const StepResult& self) {
        return nb::str("<StepResult loss={:.6g}{}>").format(self.loss(), self.skipped() ? " skipped" : "");
      });

  nb::class_<SharedTrainer> trainer(
      module, "Trainer", nb::dynamic_attr(),
      "Forward pass, backward pass and optimizer, compiled as one program. Calls from several threads take turns.");
  trainer.def(
      "__init__", define_trainer, "model"_a, "loss"_a, "optimizer"_a, nb::kw_only(), "device"_a = "auto",
      "policy"_a = PrecisionPolicy::AlwaysF32, "threads"_a = 0, "seed"_a = 0, "schedule"_a = nb::none(),
      "clip_norm"_a = 0.0, "accumulate"_a = 1, "train_only"_a = nb::tuple(), "freeze"_a = nb::tuple(),
      "unfreeze"_a = nb::tuple(), "lora_rank"_a = 0, "lora_alpha"_a = nb::none(), "update_statistics"_a = false,
      "recompute"_a = false, "memory_limit"_a = 0, "devices"_a = nb::tuple(), "shares"_a = nb::tuple(),
      "across_ranks"_a = true, "local_statistics"_a = false, KeepsCallbacks(),
      "`train_only`, `freeze` and `unfreeze` are patterns for parameters' names, with `*` and `?`.\n"
      "`accumulate` is the number of batches for each update. A `clip_norm` or `lora_rank` of 0 is off.\n"
      "A step recomputes activations if it would not fit in `memory_limit` bytes, or in what the device has free.\n"
      "Each batch is divided among `devices`, and under `mpirun` among the ranks, by `shares` or by speed.");
  bind_stepping(trainer);
  bind_state(trainer);
}

}  // namespace bindings
