// Examples: some of a corpus, and their batches.
#include "cotan/examples.h"

#include <numeric>

#include "data/collate.h"
#include "data/holding_out.h"
#include "data/in_parallel.h"
#include "ir/fail.h"
#include "ir/seeds.h"

namespace cotan {

struct Examples::State {
  std::shared_ptr<const data::Corpus> corpus;
  Ints members;

  const data::Facts& facts(int64_t example) const {
    require(example >= 0 && example < std::ssize(members), "there is no example {} among {}", example, members.size());
    return corpus->facts[members[example]];
  }
};

namespace {

using data::BatchPlan;
using State = Examples::State;

Examples all_of(data::Corpus corpus) {
  Ints members(corpus.facts.size());
  std::iota(members.begin(), members.end(), 0);
  return Examples(std::make_shared<State>(std::make_shared<data::Corpus>(std::move(corpus)), std::move(members)));
}

BatchPlan plan_of(const State& state, const BatchOptions& options) {
  require(options.size > 0, "the batch size is {}, but must be 1 or more", options.size);
  return {*state.corpus, state.members, options.size};
}

uint64_t seed_of(const EpochStart& start) { return derive_seed(start.seed, fmt::format("epoch {}", start.epoch)); }

std::vector<Ints> order_of(const BatchPlan& plan, const EpochStart& start) {
  require(start.skip >= 0, "an epoch cannot skip {} batches", start.skip);
  std::vector<Ints> batches = plan.epoch(start.shuffle ? std::optional(seed_of(start)) : std::nullopt);
  batches.erase(batches.begin(), batches.begin() + std::min(start.skip, plan.count()));
  return batches;
}

Feeds read_batch(const State& state, std::span<const int64_t> chosen, const data::Layout& layout,
                 std::optional<uint64_t> augmenting_seed) {
  std::vector<data::Example> examples(chosen.size());
  const auto read = [&](int64_t index) {
    const data::Facts& facts = state.facts(chosen[index]);
    std::optional<uint64_t> seed;
    if (augmenting_seed) seed = derive_seed(*augmenting_seed, fmt::format("picture {}", facts.row));
    examples[index] = state.corpus->read(facts, seed);
  };
  // Decoding pictures on one core would keep a GPU waiting. Rows are read in less time than threads take to start.
  if (state.corpus->inputs.kind == data::ModelInputs::Kind::Pictures) {
    data::in_parallel(std::ssize(chosen), read);
  } else {
    for (int64_t index = 0; index < std::ssize(chosen); ++index) read(index);
  }
  return data::collate(*state.corpus, examples, layout);
}

std::string describe(const std::vector<NumberColumn>& columns) {
  std::string text;
  for (const auto& [name, mean, deviation] : columns)
    text += fmt::format("{}{} (mean {:.7g}, deviation {:.7g})", text.empty() ? "" : ", ", name, mean, deviation);
  return text;
}

std::map<std::string, std::string> identity_of(const State& state, const BatchOptions& options) {
  const data::Corpus& corpus = *state.corpus;
  const Preprocessing& preprocessing = corpus.preprocessing;
  uint64_t members = 0, labels = 0;
  for (const int64_t member : state.members) members = derive_seed(members, std::to_string(member));
  for (const std::string& label : preprocessing.labels) labels = derive_seed(labels, label);

  std::map<std::string, std::string> identity = corpus.identity;
  identity["batch"] = std::to_string(options.size);
  identity["examples"] = fmt::format("{} of {}, {:016x}", state.members.size(), corpus.facts.size(), members);
  if (corpus.teaches(Objective::Classes))
    identity["labels"] = fmt::format("{}, {:016x}", preprocessing.labels.size(), labels);
  if (corpus.teaches(Objective::Numbers)) identity["targets"] = describe(preprocessing.targets);
  switch (corpus.inputs.kind) {
    case data::ModelInputs::Kind::Tokens: identity["max_length"] = std::to_string(preprocessing.max_length); break;
    case data::ModelInputs::Kind::Numbers: identity["features"] = describe(preprocessing.number_columns); break;
    case data::ModelInputs::Kind::Pictures:
      identity["pictures"] = fmt::format("{:016x}", derive_seed(0, preprocessing.pictures->json()));
      identity["augmenting"] = options.augments ? "on" : "off";
  }
  return identity;
}

}  // namespace

int64_t Examples::size() const { return std::ssize(state_->members); }
const Preprocessing& Examples::preprocessing() const { return state_->corpus->preprocessing; }
const std::vector<std::string>& Examples::remarks() const { return state_->corpus->remarks; }
const std::optional<Table>& Examples::table() const { return state_->corpus->table; }
std::string Examples::place(int64_t example) const { return state_->corpus->place(state_->facts(example).row); }

std::pair<Examples, Examples> Examples::split(double share, uint64_t seed) const {
  require(share >= 0 && share < 1, "the share to hold out is {}, but must be in [0, 1)", share);
  auto [kept, held] = data::hold_out(state_->corpus->facts, state_->members, share, seed);
  return {Examples(std::make_shared<State>(state_->corpus, std::move(kept))),
          Examples(std::make_shared<State>(state_->corpus, std::move(held)))};
}

BatchSource Examples::batches(const BatchOptions& options) const {
  const auto plan = std::make_shared<const BatchPlan>(plan_of(*state_, options));
  const auto start_epoch = [state = state_, plan, options](const EpochStart& start) -> BatchSource::Next {
    const std::optional<uint64_t> seed = options.augments ? std::optional(seed_of(start)) : std::nullopt;
    return [state, plan, seed, batches = order_of(*plan, start), next = size_t{0}]() mutable -> std::optional<Batch> {
      if (next == batches.size()) return std::nullopt;
      const Ints& chosen = batches[next++];
      return Batch{read_batch(*state, chosen, plan->layout(), seed), std::ssize(chosen)};
    };
  };
  BatchSource source(start_epoch, plan->count());
  source.identity = identity_of(*state_, options);
  return source;
}

std::vector<Ints> Examples::order(const BatchOptions& options, const EpochStart& start) const {
  return order_of(plan_of(*state_, options), start);
}

Feeds Examples::batch(std::span<const int64_t> examples) const {
  require(!examples.empty(), "a batch needs at least one example");
  return read_batch(*state_, examples, data::plain_layout(*state_->corpus, std::ssize(examples)), std::nullopt);
}

Examples load_examples(const std::filesystem::path& path, const Pipeline& model, const DataOptions& options) {
  std::error_code ignored;
  const bool is_folder = std::filesystem::is_directory(path, ignored);
  return all_of(is_folder ? data::read_pictures(path, model, options) : data::read_table(path, model, options));
}

Examples examples_of_texts(std::vector<std::string> texts, const Pipeline& model) {
  return all_of(data::read_texts(std::move(texts), model));
}

Examples examples_of_pictures(std::vector<std::filesystem::path> files, const Pipeline& model) {
  return all_of(data::read_pictures(std::move(files), model));
}

}  // namespace cotan
