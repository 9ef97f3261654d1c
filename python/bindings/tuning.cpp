// `train`, whose keywords are the fields of `TrainOptions`, and what it gives.
#include <cotan/tuning.h>

#include "callbacks.h"
#include "interruption.h"
#include "predictions.h"

namespace bindings {
namespace {

template <class T>
T as(nb::handle value, const char* expected) {
  T result;
  if (!nb::try_cast(value, result)) refuse(value, expected);
  return result;
}
int64_t as_int(nb::handle value) { return as<int64_t>(value, "an int"); }
double as_float(nb::handle value) { return as<double>(value, "a number"); }
bool as_bool(nb::handle value) { return as<bool>(value, "a bool"); }
std::string as_text(nb::handle value) { return as<std::string>(value, "a str"); }
template <class T>
T like(nb::handle value) {
  return *Like<T>{value};
}

std::vector<Optimizer::Override> as_overrides(nb::handle patterns) {
  std::vector<Optimizer::Override> overrides;
  for (const auto [pattern, value] : as<nb::dict>(patterns, "a dict of numbers by pattern"))
    overrides.push_back({as_text(pattern), as_float(value)});
  return overrides;
}

Decay as_decay(nb::handle value) { return value.equal(nb::str("constant")) ? Decay::None : like<Decay>(value); }

std::vector<Device> as_devices(nb::handle names) {
  std::vector<Device> devices;
  for (const nb::handle name : names) devices.push_back(like<Device>(name));
  return devices;
}

/// There are too many for the parameters of a C++ function. None leaves any of them as it is by default.
struct Keyword {
  const char* name;
  const char* type;
  void (*set)(TrainOptions& options, nb::handle value);
};
#define KEYWORD(name, type, field, convert)                                                     \
  Keyword {                                                                                     \
    name, type, [](TrainOptions& options, nb::handle value) { options.field = convert(value); } \
  }

constexpr const char* kPath = "str | os.PathLike[str]";
constexpr const char* kNames = "str | collections.abc.Sequence[str]";
constexpr const char* kByPattern = "dict[str, float]";

constexpr Keyword kKeywords[] = {
    KEYWORD("text", kNames, data.text, like<Strings>),
    KEYWORD("features", kNames, data.features, like<Strings>),
    KEYWORD("target", kNames, data.target, like<Strings>),
    KEYWORD("max_length", "int", data.max_length, as_int),
    KEYWORD("encoding", "str", data.encoding, as_text),
    KEYWORD("eval", kPath, eval, like<Path>),
    KEYWORD("eval_split", "float", recipe.eval_split, as_float),
    KEYWORD("keep", "cotan._core.Keep | str", recipe.keep, like<Keep>),
    KEYWORD("epochs", "int", recipe.epochs, as_int),
    KEYWORD("batch", "int", recipe.batch, as_int),
    KEYWORD("optimizer", "str", recipe.optimizer, as_text),
    KEYWORD("lr", "float", recipe.lr, as_float),
    KEYWORD("lr_for", kByPattern, recipe.lr_for, as_overrides),
    KEYWORD("momentum", "float", recipe.momentum, as_float),
    KEYWORD("nesterov", "bool", recipe.nesterov, as_bool),
    KEYWORD("weight_decay", "float", recipe.weight_decay, as_float),
    KEYWORD("weight_decay_for", kByPattern, recipe.weight_decay_for, as_overrides),
    KEYWORD("warmup_steps", "int", recipe.warmup_steps, as_int),
    KEYWORD("decay", "cotan._core.Decay | str", recipe.decay, as_decay),
    KEYWORD("clip_norm", "float", recipe.clip_norm, as_float),
    KEYWORD("shuffle", "bool", recipe.shuffle, as_bool),
    KEYWORD("dropout", "bool", recipe.dropout, as_bool),
    KEYWORD("augment", "bool", recipe.augment, as_bool),
    KEYWORD("loss", "str", loss.name, as_text),
    KEYWORD("label_smoothing", "float", loss.label_smoothing, as_float),
    KEYWORD("scores", "cotan._core.Scores | str", loss.scores, like<Scores>),
    KEYWORD("class_axis", "int", loss.class_axis, as_int),
    KEYWORD("shift", "bool", loss.shift, as_bool),
    KEYWORD("new_head", "int", new_head, as_int),
    KEYWORD("pooling", "cotan._core.Pooling | str", head.pooling, like<Pooling>),
    KEYWORD("mask", "str", head.mask, as_text),
    KEYWORD("padding_mask", "str", head.padding_mask, as_text),
    KEYWORD("channel_axis", "int", head.channel_axis, as_int),
    KEYWORD("device", "cotan._core.Device | str", trainer.device, like<Device>),
    KEYWORD("policy", "cotan._core.PrecisionPolicy | str", trainer.policy, like<PrecisionPolicy>),
    KEYWORD("threads", "int", trainer.threads, as_int),
    KEYWORD("seed", "int", trainer.seed, as_int),
    KEYWORD("accumulate", "int", trainer.accumulate, as_int),
    KEYWORD("train_only", kNames, trainer.train_only, like<Strings>),
    KEYWORD("freeze", kNames, trainer.freeze, like<Strings>),
    KEYWORD("unfreeze", kNames, trainer.unfreeze, like<Strings>),
    KEYWORD("lora_rank", "int", trainer.lora.rank, as_int),
    KEYWORD("lora_alpha", "float", trainer.lora.alpha, as_float),
    KEYWORD("update_statistics", "bool", trainer.update_statistics, as_bool),
    KEYWORD("recompute", "bool", trainer.recompute, as_bool),
    KEYWORD("memory_limit", "int", trainer.memory_limit, as_int),
    KEYWORD("devices", "collections.abc.Sequence[cotan._core.Device | str]", trainer.devices, as_devices),
    KEYWORD("shares", "collections.abc.Sequence[float]", trainer.shares, nb::cast<std::vector<double>>),
    KEYWORD("across_ranks", "bool", trainer.across_ranks, as_bool),
    KEYWORD("local_statistics", "bool", trainer.local_statistics, as_bool),
    KEYWORD("output", kPath, output, like<Path>),
    KEYWORD("adapter_output", kPath, adapter_output, like<Path>),
    KEYWORD("checkpoint", kPath, checkpoint, like<Path>),
    KEYWORD("checkpoint_seconds", "float", checkpoint_seconds, as_float),
};
#undef KEYWORD

TrainOptions options_of(const nb::kwargs& keywords) {
  TrainOptions options;
  for (const auto [name, value] : keywords) {
    const Keyword* keyword = std::ranges::find(kKeywords, as_text(name), &Keyword::name);
    if (keyword == std::end(kKeywords)) throw nb::type_error(("there is no keyword " + as_text(name)).c_str());
    if (!value.is_none()) keyword->set(options, value);
  }
  return options;
}

nb::object record_of(const std::optional<Metrics>& metrics) {
  return metrics ? make_record("Metrics", metrics->loss, metrics->accuracy) : nb::none();
}

nb::object record_of(const EpochReport& epoch) {
  return make_record("EpochReport", epoch.epoch, epoch.loss, epoch.samples_per_second, record_of(epoch.held_out));
}

nb::object record_of(const Recipe& recipe) {
  nb::dict rates;
  for (const auto& [pattern, rate] : recipe.lr_for) rates[nb::cast(pattern)] = rate;
  return make_record("Recipe", recipe.epochs, recipe.batch, recipe.optimizer, recipe.lr, rates, recipe.weight_decay,
                     recipe.warmup_steps, recipe.decay == Decay::None ? std::nullopt : recipe.decay, recipe.clip_norm,
                     recipe.eval_split, recipe.keep);
}

COTAN_TYPED("cotan.records.TuningReport") report_of(const Tuning& tuning) {
  const TuningReport& report = tuning.report();
  nb::list epochs;
  for (const EpochReport& epoch : report.epochs) epochs.append(record_of(epoch));
  return {make_record("TuningReport", report.objective, report.examples, report.held_out, report.new_params,
                      record_of(report.recipe), record_of(report.before), report.losses, report.skipped_steps, epochs,
                      report.is_finished, report.kept_epoch, report.after, report.is_worse)};
}

/// An interrupt, or an exception from a listener, stops the run as a request would, so that it saves its checkpoint.
Tuning train_model(const Pipeline& model, Like<Path> data, nb::handle stop, nb::handle on_remark, nb::handle on_step,
                   nb::handle on_epoch, const nb::kwargs& keywords) {
  Interruption interruption(stop);
  TrainOptions options = options_of(keywords);
  options.stop = interruption.token();
  const auto tell = [&](nb::handle listener, const auto& make_argument) {
    if (!listener.is_none() && !interruption.has_raised()) interruption.call([&] { listener(make_argument()); });
    interruption.poll();
  };
  if (!on_remark.is_none()) options.on_remark = [&](const std::string& text) { tell(on_remark, [&] { return text; }); };
  options.on_epoch = [&](const EpochReport& epoch) { tell(on_epoch, [&] { return record_of(epoch); }); };
  options.on_step = [&](const StepReport& it) {
    tell(on_step, [&] {
      return make_record("StepReport", it.epoch, it.step, it.total_steps, it.lr, it.loss, it.skipped,
                         it.samples_per_second);
    });
  };
  options.on_warning = [&](const std::string& message) {
    interruption.call([&] {
      if (PyErr_WarnFormat(PyExc_RuntimeWarning, 1, "%s", message.c_str()) != 0) throw nb::python_error();
    });
  };
  Tuning tuning = without_gil(train, model, *data, options);
  interruption.rethrow();
  return tuning;
}

}  // namespace

void bind_tuning(nb::module_& module) {
  COTAN_ENUM(module, Keep, "Which epoch's weights a run ends with.", Best, Last);
  nb::class_<Tuning>(module, "Tuning", nb::dynamic_attr(), "A run of `train`, with its trained weights.")
      .def("model", &Tuning::model, KeepsCallbacks(), "The tuned model, for `save_pipeline` and `predict`.")
      .def(
          "untrained", [](const Tuning& self) { return self.untrained(); }, KeepsCallbacks(),
          "The model with the job's head, as it was before training.")
      .def("adapter", &Tuning::adapter, "LoRA's updates, for `save_adapter` with `untrained()`.")
      .def_prop_ro("report", report_of, "What was chosen, and what came of it.")
      .def("__repr__", [](const Tuning& self) { return "<Tuning of '" + self.untrained().func().name() + "'>"; });

  std::string signature = std::string("def train(model: cotan._core.Pipeline, data: ") + kPath + ", *, ";
  for (const Keyword& keyword : kKeywords)
    signature += std::string(keyword.name) + ": " + keyword.type + " | None = None, ";
  signature +=
      "stop: threading.Event | None = None, on_remark: collections.abc.Callable[[str], object] | None = None, "
      "on_step: collections.abc.Callable[[cotan.records.StepReport], object] | None = None, "
      "on_epoch: collections.abc.Callable[[cotan.records.EpochReport], object] | None = None) -> cotan._core.Tuning";
  module.def(
      "train", train_model, "model"_a, "data"_a, nb::kw_only(), "stop"_a = nb::none(), "on_remark"_a = nb::none(),
      "on_step"_a = nb::none(), "on_epoch"_a = nb::none(), "keywords"_a, nb::sig(signature.c_str()), KeepsCallbacks(),
      "Tunes the model on a table, JSON Lines, a text, a folder of pictures or tensors, as `cotan train` does.\n"
      "What is left out is the usual for the job. `decay` may be \"constant\". The outputs are tried before the\n"
      "first step, and saved unless `stop` is set. A run that ends worse than it began is a RuntimeWarning.");

  module.def(
      "holds_tensors", [](Like<Path> data) { return holds_tensors(*data); }, "data"_a,
      "Whether `train` takes this for a file of tensors, and not for raw data.");
  module.def(
      "load_samples",
      [](Like<Path> path, const Func& model, Like<Strings> also) {
        std::map<std::string, Tensor> samples;
        for (const auto& [name, value] : without_gil(load_samples, *path, model, *also, nullptr))
          samples[name] = value.tensor;
        return samples;
      },
      "path"_a, "model"_a, nb::kw_only(), "also"_a = nb::tuple(),
      "The entries of a file of tensors that the model takes, and those in `also`. A large file is mapped.");
  module.def(
      "evaluate_tensors",
      [](const Func& model, Like<Path> data, const nb::kwargs& keywords) {
        return record_of(without_gil(evaluate_tensors, model, *data, options_of(keywords)));
      },
      "model"_a, "data"_a, "keywords"_a,
      nb::sig("def evaluate_tensors(model: cotan._core.Func, data: str | os.PathLike[str], **keywords: object) -> "
              "cotan.records.Metrics"),
      "The loss on a file of tensors. It takes the keywords of `train` for the target, the loss, the batch and the "
      "device.");
}

}  // namespace bindings
