// Following a call's stages through the cache, and adding those that it lacks.
#include "runtime/staged_call.h"

#include "cotan/noise.h"
#include "runtime/program_cache.h"

namespace cotan {
namespace {

// Each costs a pass over the graph so far. A loop that asks at every step is better written with `while_loop`.
constexpr size_t kMostStages = 4096;

std::vector<ValueId> results_of(const Graph& graph) {
  std::vector<ValueId> results;
  for (const Graph::Output& output : graph.outputs()) results.push_back(output.id);
  for (const Graph::Update& update : graph.updates()) results.push_back(update.value);
  return results;
}

ValueNames value_names(const Graph& graph) {
  ValueNames names;
  names.catch_up_with(graph);
  return names;
}

}  // namespace

void append_steps(Plan& whole, Plan stage) {
  const double start = whole.steps.empty() ? 0 : whole.steps.back().start_seconds + whole.steps.back().seconds;
  for (Plan::Step& step : stage.steps) whole.steps.emplace_back(std::move(step)).start_seconds += start;
  whole.arena_bytes = std::max(whole.arena_bytes, stage.arena_bytes);
  whole.hoisted_bytes += stage.hoisted_bytes;
}

StagedCall::StagedCall(const Session& session, const Feeds& feeds, ParameterStore& store, Options options)
    : session_(session),
      feeds_(feeds),
      store_(store),
      options_(std::move(options)),
      path_(Digester().add(options_.variant).finish()) {}

std::optional<StagedCall::Ready> StagedCall::follow() {
  while (const auto stage = find_stage({options_.owner, session_, feeds_, path_})) {
    auto program = stage->program ? find_compiled({options_.owner, session_, {}, *stage->program}) : nullptr;
    if (stage->program && !program) break;
    if (stage->is_last) return with_feeds(std::move(program), *stage);
    take(*stage, std::move(program));
  }
  return std::nullopt;
}

Staging StagedCall::staging(bool is_eager, Adapt adapt, uint64_t salt) {
  const auto names = std::make_shared<ValueNames>(salt);
  return {.answer = [this, names,
                     adapt = std::move(adapt)](const Inquiry& inquiry) { return answer(inquiry, *names, adapt); },
          .is_eager = is_eager};
}

void StagedCall::rethrow_failure() const {
  if (failure_) std::rethrow_exception(failure_);
}

Answer StagedCall::answer(const Inquiry& inquiry, ValueNames& names, const Adapt& adapt) {
  rethrow_failure();
  const auto& [decisive, carried] = inquiry.questions[0];
  names.catch_up_with(decisive.graph());
  try {
    if (!answers_.contains(names[decisive.id()]) || !held_.contains(names[carried.id()]))
      add_stage_for(inquiry, names, adapt);
  } catch (...) {
    failure_ = std::current_exception();
    throw;
  }
  return {answers_.at(names[decisive.id()]), names[carried.id()]};
}

void StagedCall::add_stage_for(const Inquiry& inquiry, const ValueNames& names, const Adapt& adapt) {
  if (stage_count_ >= kMostStages)
    fail(ErrorKind::Unsupported, "the call takes more than the limit, {} stages", kMostStages);
  const Graph& graph = inquiry.questions[0].decisive.graph();
  Stage stage;
  std::vector<ValueId> outputs;
  for (const auto& [decisive, carried] : inquiry.questions) {
    stage.decisive.emplace_back(names[decisive.id()], decisive.dtype());
    outputs.insert(outputs.end(), {decisive.id(), carried.id()});
  }
  std::ranges::copy(cut(graph, names, outputs).worth_keeping(inquiry.needed()), std::back_inserter(outputs));
  if (auto early = cut(graph, names, outputs).early_results(); !early.empty())
    add_stage({}, graph, names, std::move(early), adapt);
  add_stage(std::move(stage), graph, names, std::move(outputs), adapt);
}

StagedCall::Ready StagedCall::finish(const Graph& graph) {
  const ValueNames names = value_names(graph);
  if (auto early = cut(graph, names, results_of(graph)).early_results(); !early.empty())
    add_stage({}, graph, names, std::move(early), nullptr);
  auto [rest, reads] = cut(graph, names, results_of(graph)).last();
  Stage stage{.reads = std::move(reads), .is_last = true};
  auto program = compile(std::move(rest), stage);
  remember(stage);
  return with_feeds(std::move(program), stage);
}

StageGraph StagedCall::remainder(const Graph& graph) const {
  const ValueNames names = value_names(graph);
  StageGraph rest = cut(graph, names, results_of(graph)).last();
  for (const Graph::Input& input : graph.inputs())
    rest.graph.input(input.name, graph.type(input.id).shape, graph.type(input.id).dtype, input);
  return rest;
}

StageCut StagedCall::cut(const Graph& graph, const ValueNames& names, const std::vector<ValueId>& wanted) const {
  return {graph, names, [this](const Digest& name) { return held_.contains(name); }, wanted};
}

void StagedCall::add_stage(Stage stage, const Graph& graph, const ValueNames& names, std::vector<ValueId> outputs,
                           const Adapt& adapt) {
  std::set<Digest> seen;
  std::erase_if(outputs, [&](ValueId id) { return held_.contains(names[id]) || !seen.insert(names[id]).second; });
  std::shared_ptr<const Program> program;
  if (!outputs.empty()) {
    auto [part, reads] = cut(graph, names, outputs).intermediate();
    stage.reads = std::move(reads);
    for (const ValueId id : outputs) stage.writes.push_back(names[id]);
    program = compile(adapt ? adapt(part) : std::move(part), stage);
  }
  remember(stage);
  take(stage, std::move(program));
}

std::shared_ptr<const Program> StagedCall::compile(Graph graph, Stage& stage) const {
  if (!options_.owner) return std::make_shared<Program>(graph, session_);
  stage.program = structure_of(graph);
  return add_program({options_.owner, session_, {}, *stage.program}, {}, std::move(graph));
}

void StagedCall::remember(const Stage& stage) const {
  if (!options_.owner) return;
  cache_stage({options_.owner, session_, feeds_, path_}, options_.decisive(), std::make_shared<Stage>(stage),
              (stage.reads.size() + stage.writes.size() + 2 * stage.decisive.size()) * sizeof(Digest));
}

Feeds StagedCall::held_feeds(const std::vector<Digest>& reads) const {
  Feeds feeds;
  for (const Digest& name : reads) feeds.push_back({held_input(feeds.size()), held_.at(name)});
  return feeds;
}

StagedCall::Ready StagedCall::with_feeds(std::shared_ptr<const Program> program, const Stage& stage) {
  const Graph& interface = program->interface();
  Feeds feeds = held_feeds(stage.reads);
  std::ranges::copy_if(feeds_, std::back_inserter(feeds),
                       [&](const Feed& feed) { return find_input(interface, feed.name) != nullptr; });
  if (find_input(interface, kSeedInput) && std::ranges::count(feeds, kSeedInput, &Feed::name) == 0) {
    if (!seed_) seed_ = store_.seeds.next();
    feeds.push_back({kSeedInput, seed_});
  }
  return {std::move(program), std::move(feeds)};
}

void StagedCall::take(const Stage& stage, std::shared_ptr<const Program> program) {
  ++stage_count_;
  Digester path;
  path.add(path_);
  if (program) {
    const Ready ready = with_feeds(std::move(program), stage);
    Plan plan;
    std::vector<Tensor> outputs = ready.program->run(store_, ready.feeds, options_.profile ? &plan : nullptr);
    if (options_.profile) append_steps(*options_.profile, std::move(plan));
    for (size_t i = 0; i < outputs.size(); ++i) held_[stage.writes[i]] = std::move(outputs[i]);
    for (const Digest& name : stage.writes) path.add(name);
  }
  for (const auto& [name, dtype] : stage.decisive) {
    const Tensor& value = answers_[name] = held_.at(name).to(Device::Cpu).cast(dtype).frozen();
    path.add(name).add_data(value);
  }
  path_ = path.finish();
}

}  // namespace cotan
