// Matches patterns against parameters, and decides what becomes of each.
#include "train/selection.h"

#include "ir/node.h"
#include "train/lora.h"
#include "train/output_layer.h"

namespace cotan {
namespace {

/// Not fnmatch: brackets and backslashes are ordinary characters in exporters' names.
bool glob_matches(std::string_view pattern, std::string_view text) {
  size_t p = 0, t = 0, star = std::string_view::npos, star_end = 0;
  while (t < text.size()) {
    if (p < pattern.size() && pattern[p] == '*') {
      star = p++;
      star_end = t;
    } else if (p < pattern.size() && (pattern[p] == '?' || pattern[p] == text[t])) {
      ++p;
      ++t;
    } else if (star != std::string_view::npos) {
      p = star + 1;
      t = ++star_end;
    } else {
      return false;
    }
  }
  return pattern.find_first_not_of('*', p) == std::string_view::npos;
}

/// To spell a parameter's name out is to overrule the model's guess that it is no weight.
bool is_candidate(const Graph::Param& param, const Patterns& train_only) {
  if (std::find(train_only.begin(), train_only.end(), param.name) != train_only.end()) return true;
  return param.trainable && (train_only.empty() || matches(train_only, param));
}

/// The parameter that a value is, perhaps in another type or shape. Null if there is none.
const Graph::Param* param_behind(Value value) {
  while (value && value.node().operands.size() == 1) value = value.graph().value(value.node().operands[0]);
  return value && value.node().kind == OpKind::Parameter ? find_param(value.graph(), value.node().name) : nullptr;
}

}  // namespace

std::string to_string(const Patterns& patterns) {
  std::string text;
  for (const std::string& pattern : patterns) text += (text.empty() ? "" : ", ") + pattern;
  return "[" + text + "]";
}

bool matches(const Patterns& patterns, const Graph::Param& param) {
  return std::any_of(patterns.begin(), patterns.end(), [&](const std::string& pattern) {
    const auto fits = [&](const std::string& name) { return glob_matches(pattern, name); };
    return fits(param.name) || std::any_of(param.aliases.begin(), param.aliases.end(), fits);
  });
}

void require_matches(const Patterns& patterns, const std::vector<Graph::Param>& params, std::string_view option) {
  for (const std::string& pattern : patterns) {
    const auto any_match = [&](const std::string& glob) {
      return std::any_of(params.begin(), params.end(), [&](const auto& param) { return matches({glob}, param); });
    };
    if (any_match(pattern)) continue;
    std::vector<std::string> names;
    for (const Graph::Param& param : params) names.push_back(param.name);
    const std::string looser = "*" + pattern + "*";
    fail(ErrorKind::InvalidArgument, "the {} pattern \"{}\" matches no parameter; {}", option, pattern,
         any_match(looser) ? fmt::format("it must match a whole name: try \"{}\"", looser) : suggest(pattern, names));
  }
}

void check_patterns(const Graph& model, const TrainerOptions& options) {
  const std::vector<Graph::Param>& params = model.params();
  require_matches(options.train_only, params, "train-only");
  require_matches(options.freeze, params, "freeze");
  require_matches(options.unfreeze, params, "unfreeze");
  for (const std::string& pattern : options.train_only) {
    const auto can_change = [&](const Graph::Param& param) {
      return is_candidate(param, {pattern}) ||
             (state_of(model).updated.contains(param.id) && matches({pattern}, param));
    };
    require(std::ranges::any_of(params, can_change),
            "the train-only pattern \"{}\" matches only parameters that are not trainable; unfreeze overrules that",
            pattern);
  }
  for (const Graph::Param& param : params) {
    require(is_float(model.type(param.id).dtype) || !matches(options.unfreeze, param),
            "the parameter \"{}\" is {}, and only floats can be trained", param.name, model.type(param.id));
  }
}

Treatment treatment_of(const Graph::Param& param, const TrainerOptions& options) {
  const bool is_adapter = options.lora.rank > 0 && (param.name.ends_with(kLoraA) || param.name.ends_with(kLoraB));
  if (is_adapter || param.note == kNewHeadNote || matches(options.unfreeze, param)) {
    return Treatment::Trained;
  }
  if (matches(options.freeze, param) || !is_candidate(param, options.train_only)) return Treatment::Frozen;
  const bool is_update = param.name.ends_with(kUpdateA) || param.name.ends_with(kUpdateB);  // from an earlier training
  return options.lora.rank > 0 && !is_update ? Treatment::Adapted : Treatment::Trained;
}

std::string reason_to_leave_out(const Graph::Param& param, const Graph& model, const TrainerOptions& options) {
  if (state_of(model).updated.contains(param.id)) return "statistics that follow the batches";
  switch (treatment_of(param, options)) {
    case Treatment::Trained:
      return is_float(model.type(param.id).dtype) ? "the loss does not depend on it" : "integer weights";
    case Treatment::Adapted: return "LoRA trains updates of unshared matmul weights instead";
    case Treatment::Frozen: break;
  }
  if (!param.trainable) return param.note.empty() ? "marked as not trainable" : param.note;
  return matches(options.freeze, param) ? "matches a freeze pattern" : "matches no train-only pattern";
}

bool is_frozen(const RunningNorm& norm, const TrainerOptions& options) {
  bool has_weights = false, is_chosen = false;
  for (const Graph::Param* weights : {param_behind(norm.gamma), param_behind(norm.beta)}) {
    if (!weights) continue;
    if (matches(options.unfreeze, *weights)) return false;
    has_weights |= weights->trainable;
    is_chosen |= treatment_of(*weights, options) != Treatment::Frozen;
  }
  for (const Graph::Param* statistic : {param_behind(norm.mean), param_behind(norm.variance)}) {
    if (!statistic) continue;
    if (matches(options.freeze, *statistic)) return true;
    is_chosen |= options.train_only.empty() ? !has_weights : matches(options.train_only, *statistic);
  }
  return !is_chosen;
}

}  // namespace cotan
