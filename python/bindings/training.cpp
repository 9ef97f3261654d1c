// Layers, losses, optimizers and schedules.
#include <cotan/noise.h>
#include <cotan/parallel.h>

#include "callbacks.h"
#include "trainer.h"

namespace bindings {
namespace {

using LossFunction =
    COTAN_TYPED("collections.abc.Callable[[cotan._core.Graph, list[cotan._core.Value]], cotan._core.Value]");
using TermsFunction =
    COTAN_TYPED("collections.abc.Callable[[cotan._core.Graph, list[cotan._core.Value]], cotan.records.LossTerms]");
using RuleFunction = COTAN_TYPED("collections.abc.Callable[[cotan._core.ParamStep], cotan._core.Value]");

void bind_layers(nb::module_& module) {
  module.def("is_training", &is_training, "graph"_a, "Whether a builder is being run for a `Trainer`'s step.");
  module.def("random_key", &random_key, "graph"_a, "name"_a,
             "A key for the random ops that depends on the trainer's seed, the batch's number and `name`.");
  module.def("noise_key", &noise_key, "graph"_a, "name"_a,
             "A key for noise that is drawn in evaluation too. It follows the optional input `random/seed`, and is\n"
             "fresh in a run that is given none.");
  module.def("dropout_layer", &dropout_layer, "x"_a, "rate"_a, "name"_a, "Dropout in training, and `x` in evaluation.");

  const BatchNormLayerOptions defaults;
  const auto eps = "eps"_a = defaults.eps, momentum = "momentum"_a = defaults.momentum, frozen = "frozen"_a = false;
  module.def(
      "batch_norm_layer",
      [](const Value& x, const std::string& name, double epsilon, double share, bool is_frozen) {
        return batch_norm_layer(x, name, {epsilon, share, is_frozen});
      },
      "x"_a, "name"_a, nb::kw_only(), eps, momentum, frozen,
      "Batch norm with new parameters under `name`, whose running statistics follow the batches in training.");
  module.def(
      "batch_norm_layer",
      [](const Value& x, const Value& gamma, const Value& beta, const Value& mean, const Value& variance,
         double epsilon, double share,
         bool is_frozen) { return batch_norm_layer(x, gamma, beta, mean, variance, {epsilon, share, is_frozen}); },
      "x"_a, "gamma"_a, "beta"_a, "mean"_a, "variance"_a, nb::kw_only(), eps, momentum, frozen,
      "The same with parameters of your own.");

  COTAN_ENUM(module, Pooling, "How a new head makes one row of features for each sample.", Mean, First);
  COTAN_ENUM(module, LossKind, "What a loss trains a model to predict.", Other, Classes, Binary, Regression);
  module.def(
      "with_new_head",
      [](const Func& model, int64_t classes, Like<Pooling> pooling, uint64_t seed, Like<LossKind> loss,
         const std::optional<std::string>& mask, const std::optional<std::string>& padding_mask,
         std::optional<int64_t> channel_axis) {
        return with_new_head(
            model, classes,
            {pooling.object.is_none() ? Pooling::None : *pooling, seed,
             loss.object.is_none() ? std::nullopt : std::optional(*loss), mask, padding_mask, channel_axis});
      },
      "model"_a, "classes"_a, nb::kw_only(), "pooling"_a = nb::none(), "seed"_a = 0, "loss"_a = nb::none(),
      "mask"_a = nb::none(), "padding_mask"_a = nb::none(), "channel_axis"_a = nb::none(), KeepsCallbacks(),
      "Replaces the linear layer that gives the model's scores, or appends one. The other outputs are dropped.\n"
      "`loss` settles its activation, which otherwise a `Trainer` does.\n"
      "`mask`, `padding_mask` and `channel_axis` are for where the graph and the inputs' names do not tell.");
}

void define_mean_loss(Loss* self, const std::string& name, const LossFunction& function) {
  new (self) Loss(name, [callback = Callback(nb::find(self), function.object)](Graph& graph, const Values& outputs) {
    Value loss;
    lend_graph(graph, [&](nb::handle lent) {
      loss = returned<Value>(callback.function()(lent, outputs), "a loss function must return a Value");
    });
    return loss;
  });
}

void define_loss_by_terms(Loss* self, const std::string& name, const TermsFunction& function) {
  new (self) Loss(name, [callback = Callback(nb::find(self), function.object)](Graph& graph, const Values& outputs) {
    std::vector<std::optional<Value>> terms;
    lend_graph(graph, [&](nb::handle lent) {
      terms = returned<decltype(terms)>(callback.function()(lent, outputs), "`terms` must return LossTerms");
    });
    terms.resize(3);
    return LossTerms{terms[0].value_or(Value()), terms[1].value_or(Value()), terms[2].value_or(Value())};
  });
}

std::optional<Scores> if_given(const Like<Scores>& scores) {
  return scores.object.is_none() ? std::nullopt : std::optional(*scores);
}

void bind_losses(nb::module_& module) {
  nb::class_<Loss>(module, "Loss", nb::dynamic_attr(),
                   "What a `Trainer` minimises. `name` stands for it in checkpoints.")
      .def("__init__", define_mean_loss, "name"_a, "function"_a,
           "The mean of `function(graph, outputs)`, which declares its targets as inputs of the graph.")
      .def("__init__", define_loss_by_terms, "name"_a, nb::kw_only(), "terms"_a,
           "A loss that gives its own sum and count, so that it can leave labels out and report an accuracy.")
      .def_ro("name", &Loss::name)
      .def("__repr__", [](const Loss& self) { return "<Loss " + self.name + ">"; });

  COTAN_ENUM(module, Scores, "What a classifier's output holds.", Logits, Probabilities, LogProbabilities);
  const auto over_classes = [&](const char* name, decltype(&next_token_loss) make, const char* doc) {
    module.def(
        name,
        [make](const std::string& target, int64_t ignore_index, double smoothing, Like<Scores> scores,
               std::optional<int64_t> class_axis, std::optional<bool> shift) {
          return make(target, {ignore_index, smoothing, if_given(scores), class_axis, shift});
        },
        "target"_a, nb::kw_only(), "ignore_index"_a = CrossEntropyLossOptions().ignore_index, "label_smoothing"_a = 0.0,
        "scores"_a = nb::none(), "class_axis"_a = nb::none(), "shift"_a = nb::none(), doc);
  };
  over_classes("cross_entropy_loss", cross_entropy_loss,
               "The batch's entry `target` holds class numbers, or probabilities in the output's shape.\n"
               "`scores`, `class_axis` and `shift` are for where the graph and the data do not tell.");
  over_classes("next_token_loss", next_token_loss,
               "Position i of the output predicts position i + 1 of the batch's entry `target`, or of its `labels`.");
  module.def("mse_loss", &mse_loss, "target"_a, "Mean squared error against the batch's entry `target`.");
  module.def(
      "bce_loss", [](const std::string& target, Like<Scores> scores) { return bce_loss(target, {if_given(scores)}); },
      "target"_a, nb::kw_only(), "scores"_a = nb::none(), "Binary cross-entropy against the batch's entry `target`.");
  const ContrastiveLossOptions contrastive;
  module.def(
      "contrastive_loss", [](int64_t group, double scale) { return contrastive_loss({group, scale}); }, nb::kw_only(),
      "group"_a = contrastive.group, "scale"_a = contrastive.scale,
      "Draws each anchor's embedding towards its match's, and away from all the batch's other candidates.\n"
      "The output's rows come in groups: an anchor, its match, and then any texts that do not match it.");
}

void define_optimizer(Optimizer* self, const std::string& name, double lr, const RuleFunction& rule) {
  new (self) Optimizer(name, lr, [callback = Callback(nb::find(self), rule.object)](ParamStep& step) {
    Value next;
    lend_graph(step.param.graph(), [&](nb::handle /*graph*/) {
      const nb::object copy = nb::cast(step, nb::rv_policy::copy);
      next = returned<Value>(callback.function()(copy), "an optimizer's rule must return the parameter's next Value");
      step = nb::cast<const ParamStep&>(copy);
    });
    return next;
  });
}

template <class Settings>
void bind_adam(nb::module_& module, const char* name, const char* doc) {
  const Settings defaults;
  module.def(
      name,
      [](double lr, double beta1, double beta2, double eps, double decay) {
        return Optimizer(Settings{lr, beta1, beta2, eps, decay});
      },
      "lr"_a = defaults.lr, nb::kw_only(), "beta1"_a = defaults.beta1, "beta2"_a = defaults.beta2,
      "eps"_a = defaults.eps, "weight_decay"_a = defaults.weight_decay, doc);
}

void bind_optimizers(nb::module_& module) {
  nb::class_<ParamStep>(module, "ParamStep", "One parameter in one step, as an optimizer's rule sees it.")
      .def_ro("name", &ParamStep::name)
      .def_ro("param", &ParamStep::param)
      .def_ro("gradient", &ParamStep::gradient, "Averaged and clipped.")
      .def_ro("lr", &ParamStep::lr, "A scalar, with the schedule applied.")
      .def_ro("count", &ParamStep::count, "A scalar: 1 in the first update.")
      .def("state", &ParamStep::state, "slot"_a, "What the rule last kept under `slot`: at first, zeros.")
      .def("keep", &ParamStep::keep, "slot"_a, "value"_a, "Keeps `value` for the next step, and gives it back.")
      .def("weight_decay", &ParamStep::weight_decay, "usual"_a,
           "What `Optimizer.with_weight_decay` has set for this parameter, or else `usual`.")
      .def("__repr__", [](const ParamStep& self) { return "<ParamStep '" + self.name + "'>"; });
  nb::class_<Optimizer>(module, "Optimizer", nb::dynamic_attr(), "A rule for updating parameters, written in ops.")
      .def("__init__", define_optimizer, "name"_a, "lr"_a, "rule"_a,
           "`rule(step)` gives a parameter's next value. `name` stands for it and its settings in checkpoints.")
      .def("with_lr", &Optimizer::with_lr, "pattern"_a, "rate"_a, KeepsCallbacks(),
           "Gives the parameters that match a rate of their own, which follows the schedule. The last match holds.")
      .def("with_weight_decay", &Optimizer::with_weight_decay, "pattern"_a, "decay"_a, KeepsCallbacks(),
           "Gives the parameters that match a weight decay of their own.")
      .def_ro("name", &Optimizer::name)
      .def_ro("lr", &Optimizer::lr)
      .def("__repr__",
           [](const Optimizer& self) { return nb::str("<Optimizer {} lr={}>").format(self.name, self.lr); });

  module.def(
      "SGD",
      [](double lr, double momentum, bool nesterov, double decay) {
        return Optimizer(SGD{lr, momentum, nesterov, decay});
      },
      "lr"_a = SGD().lr, nb::kw_only(), "momentum"_a = 0.0, "nesterov"_a = false, "weight_decay"_a = 0.0,
      "Stochastic gradient descent. Weight decay is added to the gradient.");
  bind_adam<Adam>(module, "Adam", "Adam. Weight decay is added to the gradient.");
  bind_adam<AdamW>(module, "AdamW", "Adam with decoupled weight decay.");
  const Lion lion;
  module.def(
      "Lion",
      [](double lr, double beta1, double beta2, double decay) { return Optimizer(Lion{lr, beta1, beta2, decay}); },
      "lr"_a = lion.lr, nb::kw_only(), "beta1"_a = lion.beta1, "beta2"_a = lion.beta2,
      "weight_decay"_a = lion.weight_decay, "Steps by the sign of the momentum.");
  const Muon muon;
  module.def(
      "Muon",
      [](double lr, double momentum, double decay, Like<Strings> adamw_for) {
        return Optimizer(Muon{lr, momentum, decay, *adamw_for});
      },
      "lr"_a = muon.lr, nb::kw_only(), "momentum"_a = muon.momentum, "weight_decay"_a = muon.weight_decay,
      "adamw_for"_a = nb::tuple(), "Orthogonalised momentum for matrices, and AdamW for the rest and for `adamw_for`.");
}

void bind_schedule(nb::module_& module) {
  COTAN_ENUM(module, Decay, "How the learning rate falls.", Cosine, Linear, Step);
  nb::class_<Schedule>(module, "Schedule", "A factor on the learning rate: a linear warm-up, and then a decay.")
      .def(
          "__init__",
          [](Schedule* self, int64_t warmup_steps, Like<Decay> decay, int64_t decay_steps, double decay_to) {
            new (self) Schedule{warmup_steps, decay.object.is_none() ? Decay::None : *decay, decay_steps, decay_to};
          },
          nb::kw_only(), "warmup_steps"_a = 0, "decay"_a = nb::none(), "decay_steps"_a = 0, "decay_to"_a = 0.0,
          "In `Trainer.fit`, 0 `decay_steps` is the rest of the run. With `Step`, both describe one stair.")
      .def("factor", &Schedule::factor, "step"_a, "The factor at a step. The first step is 0.")
      .def("__repr__", [](const Schedule& self) {
        const auto decay = self.decay == Decay::None ? std::nullopt : std::optional(self.decay);
        return nb::str("Schedule(warmup_steps={}, decay={}, decay_steps={}, decay_to={})")
            .format(self.warmup_steps, decay, self.decay_steps, self.decay_to);
      });
}

}  // namespace

void bind_training(nb::module_& module) {
  bind_layers(module);
  bind_losses(module);
  bind_optimizers(module);
  bind_schedule(module);
  bind_batch_source(module);
  bind_trainer(module);
  module.def("this_rank", &this_rank, "This process's number, from 0, among those that `mpirun` or `srun` started.");
  module.def("rank_count", &rank_count, "How many processes the launcher started, or 1.");
}

}  // namespace bindings
