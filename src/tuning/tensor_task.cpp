// Jobs on a file of tensors, where the options say what to predict and how.
#include <cmath>
#include <utility>

#include "cotan/table.h"
#include "cotan/tensor_files.h"
#include "formats/gguf/format.h"
#include "formats/tensor_formats.h"
#include "ir/fail.h"
#include "ir/seeds.h"
#include "runtime/func_state.h"
#include "train/dataset.h"
#include "transforms/supplied_inputs.h"
#include "tuning/pipeline_state.h"
#include "tuning/recipe.h"

namespace cotan {
namespace tuning {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;
using Listener = std::function<void(const std::string&)>;

constexpr const char* kMask = "attention_mask";
constexpr uintmax_t kLargestRead = 64 << 20;  // a copy is safe from changes to the file, and this much costs little

Tensor find_entry(const Feeds& data, const std::string& name) {
  const auto entry = std::ranges::find(data, name, &Feed::name);
  return entry == data.end() ? Tensor() : entry->value.tensor;
}

bool takes(const std::vector<InputSpec>& inputs, const std::string& name) {
  return std::ranges::count(inputs, name, &InputSpec::name) > 0;
}

std::string listed(const Names& names) {
  std::string list;
  for (const std::string& name : names) list += (list.empty() ? "" : ", ") + name;
  return list;
}

void tell_of_supplied(const std::vector<InputSpec>& inputs, const Feeds& data, const Listener& on_remark) {
  bool has_told_of_cache = false;
  for (const InputSpec& input : inputs) {
    if (input.is_optional || find_entry(data, input.name)) continue;
    if (!is_growing_cache(input)) {
      on_remark(fmt::format("the data has no {}: supplying {}", input.name, supply_of(input)));
    } else if (!std::exchange(has_told_of_cache, true)) {
      on_remark("the data has no past_key_values.*: supplying them empty");
    }
  }
}

/// As `load_samples`. The file must have `target`, unless that is empty.
Feeds read_entries(const fs::path& path, const Func& model, const std::string& target, const Names& also,
                   const Listener& on_remark) {
  const std::vector<InputSpec> inputs = model.inputs();
  std::error_code unknown_size;
  const TensorFile file = load_tensors(path, {.map_files = file_size(path, unknown_size) > kLargestRead});
  Feeds data;
  Names names, ignored;
  for (const auto& [name, tensor] : file.tensors) {
    names.push_back(name);
    if (name == target || takes(inputs, name) || std::ranges::count(also, name) > 0) {
      data.push_back({name, tensor});
    } else {
      ignored.push_back(name);
    }
  }
  const auto require_entry = [&](const std::string& name, std::string_view role) {
    require(file.tensors.contains(name), "{} lacks the {} \"{}\"; it has: {}", path.string(), role, name,
            listed(names));
  };
  if (!target.empty()) require_entry(target, "target");
  for (const InputSpec& input : inputs)
    if (!input.is_optional && supply_of(input).empty()) require_entry(input.name, "model's input");
  if (!on_remark) return data;
  if (!ignored.empty()) on_remark(fmt::format("ignoring in {}: {}", path.string(), listed(ignored)));
  tell_of_supplied(inputs, data, on_remark);
  return data;
}

std::string target_of(const TrainOptions& options) {
  return options.data.target.empty() ? kTokenIds : options.data.target[0];
}

/// The entries that the model and the loss read, and the masks that a new head might.
Feeds read_data(const fs::path& path, const Func& model, const TrainOptions& options) {
  const bool is_next_token = options.loss.name == "next-token";
  Names also{options.head.mask.value_or(""), options.head.padding_mask.value_or("")};
  if (is_next_token || options.new_head > 0) also.emplace_back(kMask);
  if (is_next_token && takes(model.inputs(), target_of(options))) also.emplace_back(kLabels);
  return read_entries(path, model, target_of(options), also, options.on_remark);
}

/// Targets that are one for each sample call for the mean, and those for each token for no pooling.
Pooling pooling_for(const Tensor& target, const TrainOptions& options) {
  const Shape& shape = target.shape();
  const bool has_class_axis = options.loss.name == "mse" || options.loss.name == "bce" || is_float(target.dtype());
  const int64_t each = shape.rank() == 0 ? 1 : shape.with(0, 1).element_count();
  const bool is_one_row = shape.rank() == 2 && has_class_axis && each == options.new_head;
  return each == 1 || is_one_row ? Pooling::Mean : Pooling::None;
}

Pipeline with_head_for(const Feeds& data, const Pipeline& model, LossKind loss, const TrainOptions& options) {
  HeadOptions head = options.head;
  head.seed += options.trainer.seed;
  head.loss = head.loss.value_or(loss);
  if (head.pooling == Pooling::None) head.pooling = pooling_for(find_entry(data, target_of(options)), options);

  // The data may mark padding for a model that takes no mask. The head then takes it.
  const std::vector<InputSpec> inputs = model.func().inputs();
  const auto is_mask = [](const InputSpec& input) { return input.name.find("mask") != std::string::npos; };
  if (!head.mask && !head.padding_mask && find_entry(data, kMask) && std::ranges::none_of(inputs, is_mask))
    head.mask = kMask;
  const std::string mask = head.padding_mask.value_or(head.mask.value_or(""));
  const bool is_new = !mask.empty() && !takes(inputs, mask);
  require(!is_new || find_entry(data, mask), "neither the model nor the data has the mask \"{}\"", mask);
  Pipeline headed = with_head(model, options.new_head, head);
  if (is_new && headed.func().inputs().size() > inputs.size())
    remark(options,
           fmt::format("the new head adds the input {}, so as not to pool padding (--mask none pools it)", mask));
  return headed;
}

void drop_unused_masks(Feeds& data, const Func& headed, const TrainOptions& options) {
  const std::vector<InputSpec> inputs = headed.inputs();
  std::erase_if(data, [&](const Feed& entry) {
    const bool is_mask = entry.name == options.head.mask || entry.name == options.head.padding_mask ||
                         (entry.name == kMask && options.loss.name != "next-token");
    return is_mask && entry.name != target_of(options) && !takes(inputs, entry.name);
  });
}

/// Labels that fit the model's old classes, or the width of its embedding, train without any error.
void remark_on_unused_classes(const Tensor& labels, const Func& model, const TrainOptions& options) try {
  constexpr int64_t kUnusedForEachUsed = 3;
  if (!is_integer(labels.dtype()) || labels.shape().rank() != 1 || labels.element_count() == 0) return;
  const int64_t used = std::ranges::max(labels.to_vector<int64_t>()) + 1;
  const Graph graph = some_graph(model);
  const auto is_scores = [&](const Graph::Output& output) { return is_float(graph.type(output.id).dtype); };
  const auto scores = std::ranges::find_if(graph.outputs(), is_scores);
  if (scores == graph.outputs().end()) return;
  const Shape& shape = graph.type(scores->id).shape;
  if (used < 2 || shape.rank() != 2 || (shape[1] - used) / kUnusedForEachUsed < used) return;
  remark(options,
         fmt::format(
             "the labels are all below {}, but the model has {} classes; for classes of your own, give --new-head {}",
             used, shape[1], used));
} catch (const Error&) {  // NOLINT(bugprone-empty-catch): the trainer says what is wrong with such a model
}

/// Tensors hold their targets as they are, so a model that gives them so is not standardised.
Pipeline in_own_units(const Pipeline& model) {
  Preprocessing plain = model.preprocessing();
  if (plain.objective != Objective::Numbers) return model;
  for (NumberColumn& target : plain.targets) target = {target.name};
  return model.suited_to(std::move(plain));
}

/// Copies of the data less a share of its rows, taken at random, and of that share.
std::pair<TaskData, TaskData> split(const Feeds& data, const fs::path& path, double share, uint64_t seed) {
  const Dataset all(data, {}, PrecisionPolicy::F64);  // which converts nothing
  require(all.size() > 1, "{} has one row, so --eval-split cannot divide it", path.string());
  const auto held_out = std::clamp<int64_t>(std::llround(share * static_cast<double>(all.size())), 1, all.size() - 1);
  const Ints order = shuffled(all.size(), derive_seed(seed, "split"));
  const auto part = [&](Ints rows) {
    std::ranges::sort(rows);
    return TaskData(all.batch(rows), path, rows);
  };
  return {part(Ints(order.begin() + held_out, order.end())), part(Ints(order.begin(), order.begin() + held_out))};
}

}  // namespace

Task task_of_tensors(const Pipeline& model, const fs::path& path, const TrainOptions& options) {
  Feeds data = read_data(path, model.func(), options);
  Feeds held_out = options.eval.empty() ? Feeds() : read_data(options.eval, model.func(), options);
  const Loss loss = named_loss(options.loss, target_of(options));
  Pipeline headed = in_own_units(model);
  if (options.new_head > 0) {
    headed = with_head_for(data, headed, loss.kind, options);
    for (Feeds* feeds : {&data, &held_out}) drop_unused_masks(*feeds, headed.func(), options);
  } else if (loss.kind == LossKind::Classes) {
    remark_on_unused_classes(find_entry(data, target_of(options)), model.func(), options);
  }

  Task task{.model = headed,
            .loss = loss,
            .is_classifier = loss.kind != LossKind::Regression && options.loss.name != "next-token",
            .recipe = recipe_for_tensors(options),
            .training = {data, path}};
  if (!held_out.empty()) task.held_out.emplace(held_out, options.eval);
  if (*task.recipe.eval_split > 0)
    std::tie(task.training, task.held_out) = split(data, path, *task.recipe.eval_split, options.trainer.seed);
  return task;
}

}  // namespace tuning

bool holds_tensors(const std::filesystem::path& data) {
  for (const char* extension : {".npz", ".safetensors", ".gguf", ".npy"})
    if (data.extension() == extension) return true;
  std::error_code ignored;
  if (is_table_file(data) || !exists(data, ignored) || is_directory(data, ignored)) return false;
  if (!is_regular_file(data, ignored)) return true;  // a pipe, from which no table can be read
  return read_watched(data, [](const FileContents& file) {
    return gguf::is_gguf(file.bytes) || is_safetensors(file.bytes) || (is_zip(file.bytes) && starts_as_npz(file.bytes));
  });
}

Feeds load_samples(const std::filesystem::path& path, const Func& model, const std::vector<std::string>& also,
                   const std::function<void(const std::string&)>& on_remark) {
  return tuning::read_entries(path, model, "", also, on_remark);
}

Metrics evaluate_tensors(const Func& model, const std::filesystem::path& data, const TrainOptions& options) {
  Tuning::check(data, options);
  require(holds_tensors(data), "{} is no npz, safetensors or GGUF file", data.string());
  const tuning::TaskData samples(tuning::read_data(data, model, options), data);
  Trainer trainer(model, tuning::named_loss(options.loss, tuning::target_of(options)), SGD{}, options.trainer);
  return samples.evaluate(trainer, {options.recipe.batch.value_or(EvaluateOptions().batch), options.stop});
}

}  // namespace cotan
