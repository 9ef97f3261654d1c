// Chooses the examples that a quantizer measures ranges on.
#include "cotan/calibration.h"

#include "cotan/tuning.h"

namespace cotan {
namespace {

constexpr size_t kMostExamples = 128;  // each is run three times, and ranges hardly grow after that
// A decoder's logits are large, and each token is a sample.
constexpr size_t kMostTexts = 32;
constexpr int64_t kLongestText = 512;

/// The examples by their picture's subfolder, or by the cell that the model predicts. They may all be in one group.
std::map<std::string, Ints> by_class(const Examples& examples, const std::filesystem::path& path,
                                     const Preprocessing& model, const DataOptions& options) {
  const std::optional<Table>& table = examples.table();
  std::optional<size_t> column;
  if (table && model.objective == Objective::Classes && !options.has_targets) {
    if (options.target.size() == 1) column = table->column(options.target[0]);
    if (!column && model.targets.size() == 1) column = table->find(model.targets[0].name);
  }
  const auto class_of = [&](int64_t example) {
    if (table) return column ? table->row(example)[*column] : "";
    const std::filesystem::path within = std::filesystem::path(examples.place(example)).lexically_relative(path);
    return within.has_parent_path() ? within.begin()->string() : "";
  };
  std::map<std::string, Ints> classes;
  for (int64_t example = 0; example < examples.size(); ++example) classes[class_of(example)].push_back(example);
  return classes;
}

void add_spread(const Ints& all, size_t count, Ints& chosen) {
  for (size_t i = 0; i < count; ++i) chosen.push_back(all[i * all.size() / count]);
}

/// What a small class cannot fill of its share goes to the others.
Ints choose(const std::map<std::string, Ints>& classes, size_t most) {
  std::vector<const Ints*> by_size;
  for (const auto& [name, members] : classes) by_size.push_back(&members);
  std::ranges::stable_sort(by_size, {}, [](const Ints* members) { return members->size(); });
  Ints chosen;
  if (by_size.size() > most) {
    Ints firsts;
    for (const Ints* members : by_size) firsts.push_back(members->front());
    add_spread(firsts, most, chosen);
    return chosen;
  }
  for (size_t left = by_size.size(); const Ints* members : by_size)
    add_spread(*members, std::min(members->size(), (most - chosen.size()) / left--), chosen);
  return chosen;
}

}  // namespace

Feeds load_calibration_data(const std::filesystem::path& path, const Pipeline& model, const DataOptions& options,
                            const std::function<void(const std::string&)>& on_remark) {
  if (holds_tensors(path)) return load_samples(path, model.func(), {}, on_remark);
  DataOptions reading = options;
  reading.has_targets = model.is_decoder();  // its texts are their own targets
  if (model.is_decoder() && !options.max_length) {
    const int64_t own = model.preprocessing().max_length;
    reading.max_length = own > 0 ? std::min(own, kLongestText) : kLongestText;
  }
  const Examples examples = load_examples(path, model, reading);
  if (on_remark) std::ranges::for_each(examples.remarks(), on_remark);

  const size_t most = model.is_decoder() ? kMostTexts : kMostExamples;
  Feeds batch = examples.batch(choose(by_class(examples, path, model.preprocessing(), reading), most));
  std::erase_if(batch, [](const Feed& feed) { return feed.name == kLabels; });
  return batch;
}

}  // namespace cotan
