// Dividing a Trainer's batches among its workers, and keeping those in agreement.
#include <cmath>
#include <numeric>

#include "ir/graph_state.h"
#include "train/trainer_state.h"

namespace cotan {
namespace {

constexpr const char* kStarting = "starting to train";
constexpr const char* kStepping = "taking a step";
// Ranks compare all of the first batch, but of later ones only so much of each tensor, which takes 0.1 ms.
constexpr size_t kComparedBytes = 1 << 20;

std::string describe_structure(const Graph& graph) {
  std::string text;
  for (const Node& node : graph.nodes()) {
    text += to_string(node.kind);
    if (node.attributes) text += node.attributes->text;
    for (const ValueId operand : node.operands) text += fmt::format(" {}.{}", operand.node, operand.result);
  }
  return fmt::format("{} nodes with hash {}", graph.nodes().size(), fingerprint(text));
}

std::string describe(const std::vector<double>& shares) {
  std::string text;
  for (const double share : shares) text += fmt::format("{}{}", text.empty() ? "" : ",", share);
  return text.empty() ? "none" : text;
}

/// Equal ones until they are settled. A batch that is not divided goes to the worker with the largest.
std::vector<double> shares_among(size_t workers, const std::vector<double>& settled, bool divides) {
  if (divides) return settled.empty() ? std::vector(workers, 1.0) : settled;
  std::vector alone(workers, 0.0);
  alone[strongest(settled)] = 1;
  return alone;
}

}  // namespace

Identity identity_of_batch(const Feeds& batch, bool in_full) {
  Identity identity;
  for (const auto& [name, value] : batch) {
    const Tensor& tensor = value.tensor;
    require(bool(tensor), "the batch's \"{}\" is a null tensor", name);
    std::string& description = identity["batch's \"" + name + "\""];
    if (in_full || (tensor.device() == Device::Cpu && tensor.byte_count() <= kComparedBytes)) {
      description = fingerprint(tensor.to(Device::Cpu));
    } else if (tensor.device() == Device::Cpu) {
      const std::string_view start(static_cast<const char*>(tensor.raw()), kComparedBytes);
      description = fmt::format("{} whose start has hash {}", tensor.type(), fingerprint(start));
    } else {
      description = to_string(tensor.type());
    }
  }
  return identity;
}

Rows Trainer::State::rows_in(const Feeds& batch) {
  if (!group) return {1, [&batch](int64_t, int64_t) { return batch; }};
  std::vector<std::string> targets;
  for (const auto& [name, value] : batch) {
    require(bool(value.tensor), "the batch's \"{}\" is a null tensor", name);
    if (std::ranges::find(inputs(), name, &InputSpec::name) == inputs().end()) targets.push_back(name);
  }
  Rows rows = rows_of(batch, batched_inputs(inputs(), batch), targets);
  require(rows.count > 0, "the batch has no rows to divide among the workers");
  return rows;
}

Rows Trainer::State::divide(const Feeds& batch) {
  if (job.size() > 1) job.agree(kStepping, identity_of_batch(batch, !is_introduced_));
  return rows_in(batch);
}

int64_t Trainer::State::row_unit() {
  std::optional<int64_t> fixed;
  for (const InputSpec& input : inputs()) {
    if (input.shape.empty() || input.is_optional) continue;
    if (input.shape[0].is_dynamic) return 1;
    if (!fixed) fixed = input.shape[0].size;
  }
  return std::max<int64_t>(fixed.value_or(1), 1);
}

std::vector<Worker> Trainer::State::workers() const {
  if (!group) return {{.device = session().device()}};
  std::vector<Worker> all = group->workers();
  const std::vector<double> parts = shares_among(all.size(), shares, !mixes_rows_);
  const double total = std::reduce(parts.begin(), parts.end());
  for (size_t worker = 0; worker < all.size(); ++worker) all[worker].share = parts[worker] / total;
  return all;
}

Portions Trainer::State::portions_of(const Rows& batch, Phase phase) {
  if (!group || group->workers().size() == 1) return {.bounds = {0, batch.count}};
  const int64_t unit = row_unit();
  const Division division = divisions_.of(batch, unit, phase != Phase::Evaluate);
  if (phase != Phase::Evaluate && division.kind != Division::TooFewRows)
    mixes_rows_ = division.kind == Division::MixesRows;
  const Ints all =
      divide_rows(batch.count, shares_among(group->workers().size(), shares, division.kind == Division::InParts), unit);
  const auto first = all.begin() + static_cast<ptrdiff_t>(group->first_worker());
  return {division, {first, first + std::ssize(replicas) + 1}};
}

void Trainer::State::introduce_workers(const Rows& batch) {
  const auto count = std::ssize(group->workers());
  const int64_t unit = row_unit(), even_part = ((batch.count - 1) / count / unit + 1) * unit;
  Feeds sample;
  std::string structure;
  job.agree(kStarting, {{"list of shares", describe(shares)}}, [&] {
    const Division division = portions_of(batch, Phase::Update).division;
    sample =
        batch.take(0, division.kind == Division::InParts ? std::min(even_part, batch.count) : division.stand_in_rows);
    BatchSignature signature(sample);
    structure = describe_structure(build(sample, signature, Phase::Update));
  });
  if (job.size() > 1) {
    job.agree(kStarting, identity_of(*survey));
    job.agree(kStarting, {{"graph of the model and loss", structure}});
  }
  if (shares.empty() && group->is_uniform()) shares.assign(count, 1);
  if (shares.empty()) measure_shares(sample);
  is_introduced_ = true;
}

/// Every worker takes some steps alone and all at once, on a copy of its values.
void Trainer::State::measure_shares(const Feeds& sample) {
  const std::vector<std::string> answers = job.meet(kStarting, {}, [&] {
    Feeds feeds = sample;
    feeds.push_back({kKeyInput, {0U, 0U}});
    feeds.push_back({kLrInput, {0.0}});
    std::deque<WorkerProgram> programs;
    for (size_t replica = 0; replica < replicas.size(); ++replica) {
      BatchSignature signature(sample);
      Candidate step = compile(replica, sample, signature, Phase::Update, nullptr);
      initialize_variables(step.graph);
      programs.push_back(std::move(step.program));
    }
    std::vector<std::string> nanoseconds(replicas.size());
    run_at_once(replicas.size(), [&](size_t replica) {
      ParameterStore copy(replicas[replica].store);
      const double time = seconds_of([&] { programs[replica].run(copy, feeds).to(Device::Cpu); });
      nanoseconds[replica] = std::to_string(std::llround(time * 1e9));
    });
    return pack(nanoseconds);
  });
  std::vector<double> seconds;
  for (const std::string& answer : answers) {
    for (const std::string& text : unpack(answer)) seconds.push_back(std::stod(text) / 1e9);
  }
  shares = shares_for(seconds);
}

std::vector<Assignment> Trainer::State::assign(const Rows& batch, Phase phase, double lr) {
  std::vector<Assignment> work(replicas.size());
  if (!group) {
    work[0].feeds = batch.take(0, batch.count);
    work[0].compiled = &program_for(0, work[0].feeds, phase);
    return work;
  }
  if (!is_introduced_) introduce_workers(batch);
  const Identity place{{"number of batches so far", std::to_string(position.batches)},
                       {"learning rate", fmt::format("{}", lr)}};
  const auto require_one_layout = [](const std::string& a, const std::string& b) {
    require(a == b, "the workers' rows lead to steps that train different parameters");
  };
  const std::vector<std::string> layouts = job.meet(kStepping, place, [&] {
    const Portions portions = portions_of(batch, phase);
    for (size_t replica = 0; replica < work.size(); ++replica) {
      auto& [feeds, share, compiled] = work[replica];
      feeds = portions.take(batch, replica);
      share = static_cast<double>(portions.count(replica)) / static_cast<double>(batch.count);
      compiled = &program_for(replica, feeds, phase, group->workers()[0].uses_nccl ? batch.count : 0, portions.division,
                              share);
      require_one_layout(compiled->layout, work[0].compiled->layout);
    }
    group->expect(work[0].compiled->program.buckets());
    return work[0].compiled->layout;
  });
  for (const std::string& layout : layouts) require_one_layout(layout, layouts[0]);
  return work;
}

void Trainer::State::align_workers() {
  for (const auto& [name, type] : variables) {
    set_variable(name, job.from_first_rank(kStepping, [&, &name = name] { return store().get(name); }));
  }
}

}  // namespace cotan
