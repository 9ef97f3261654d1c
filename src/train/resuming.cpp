// Checks that a checkpoint is of a Trainer's own model and settings, and then gives the Trainer its state.
#include "formats/file.h"
#include "ir/node.h"
#include "train/checkpoint.h"

namespace cotan {
namespace {

constexpr const char* kLoading = "loading a checkpoint";

/// Those of the checkpoint, unless the options give some or the devices are others.
std::vector<double> shares_after_loading(const Trainer::State& state, const Saved& saved) {
  if (!state.group || !state.options.shares.empty() || saved.devices != devices_of(state)) return state.shares;
  check_shares(saved.shares, state.workers().size());
  return saved.shares;
}

/// A program that was not changed since cotan 0.1 may ask for the same run in other words today.
void allow_for_new_defaults(Saved& saved, const Trainer::State& state, const Identity* data) {
  struct Rates {
    std::string_view optimizer;
    double then, now;
  };
  constexpr Rates kRates[] = {
      {"adam(", 1e-3, 1e-4}, {"adamw(", 1e-3, 1e-4}, {"muon(", 1e-3, 1e-4}, {"lion(", 1e-4, 1e-5}};
  std::string& rate = saved.settings["learning rate"];  // the run goes on at that of its position
  for (const auto& [optimizer, then, now] : kRates) {
    if (state.optimizer.name.starts_with(optimizer) && state.optimizer.lr == now && rate == fmt::format("{}", then))
      rate = fmt::format("{}", now);
  }
  constexpr const char* kLabels = "data \"labels\"";  // which the command did not read for next-token
  if (data && data->contains(kLabels) && saved.position.run)
    saved.position.run->data.emplace(kLabels, data->at(kLabels));
}

void survey_with(Trainer::State& state, const BatchSignature& batch) {
  const Feeds example = batch.example();
  try {
    BatchSignature signature(example);
    signature.answers = batch.answers;
    state.initialize_variables(state.build(example, signature, Phase::Update));
  } catch (const Error& error) {
    fail(error.kind(), "its batches do not suit this model: {}", error.what());
  }
}

void survey_with(Trainer::State& state, const Saved& saved) {
  survey_with(state, saved.batch);
  for (const BatchSignature& batch : saved.later) survey_with(state, batch);
}

/// Whether the trainer has built a step of the checkpoint's parameters, as far as that is sure without building.
bool has_same_survey(const Trainer::State& state, const Saved& saved) {
  const bool may_branch = !saved.batch.answers.empty() || !saved.batch.decisive().empty() || !saved.later.empty();
  return state.has_step() && state.pinned == saved.pinned && !may_branch && state.survey->later.empty();
}

/// Whether a fingerprint is of such a tensor of four-bit integers, from a cotan that gave each of them a byte.
bool had_a_byte_each(std::string_view fingerprint, const TensorType& type) {
  if (!is_integer(type.dtype) || size_of(type.dtype) != 1 || type.shape.rank() == 0) return false;
  const Shape shape = type.dtype == DType::U8 ? type.shape.with(-1, 2 * type.shape[-1]) : type.shape;
  return std::ranges::any_of(std::array{DType::I8, DType::U8}, [&](DType dtype) {
    const TensorType then{shape, dtype};
    return then != type && fingerprint.starts_with(to_string(then));
  });
}

void require_same_model(const Saved& saved, const TensorFile& file, const Trainer::State& state) {
  Identity params = saved.params;
  const Identity own = identity_of(*state.survey);
  // What such a run never changed may be a constant today. The response covers its values.
  if (saved.pinned) {
    for (const std::string& name : saved.pinned->all) {
      if (!saved.pinned->changed.contains(name) && !own.contains(subject_of(name))) params.erase(subject_of(name));
    }
  }
  // It also covers the values of what is held in another form today.
  for (const auto& [name, value] : state.survey->params) {
    const auto entry = params.find(subject_of(name));
    if (entry != params.end() && had_a_byte_each(entry->second, value.type())) entry->second = own.at(entry->first);
  }
  require_same(params, own, "it");
  require_same_graph(saved.graph, probe_of(state, saved.batch));
  for (const auto& [name, type] : state.variables) {
    const auto tensor = file.tensors.find(name);
    if (tensor == file.tensors.end()) fail(ErrorKind::BadFile, "it lacks \"{}\"", name);
    if (tensor->second.type() != type)
      fail(ErrorKind::BadFile, "its \"{}\" is {}, not {}", name, tensor->second.type(), type);
  }
}

/// The same on a trainer of its own, for a checkpoint that would change which parameters `state` has.
void require_same_model_apart(const Saved& saved, const TensorFile& file, const Trainer::State& state) {
  TrainerOptions alone = state.options;
  alone.device = state.session().device();
  alone.devices = {};
  alone.shares = {};
  alone.across_ranks = false;
  Trainer::State trial(state.model, state.loss, state.optimizer, alone);
  trial.pinned = saved.pinned;
  survey_with(trial, saved);
  require_same_model(saved, file, trial);
}

void check_and_load(Trainer::State& state, TensorFile& file, const Identity* data) {
  Saved saved(file);
  Position& position = saved.position;
  if (saved.is_from_first_release()) allow_for_new_defaults(saved, state, data);
  require_same(saved.settings, state.settings(), "it");
  if (data && position.run) require_same(position.run->data, *data, "it");
  const bool keeps_params = has_same_survey(state, saved);
  keeps_params ? require_same_model(saved, file, state) : require_same_model_apart(saved, file, state);
  std::vector<double> shares = shares_after_loading(state, saved);

  if (data && state.position.batches > 0 && state.position.batches >= position.batches) {
    std::optional<Run>& own = state.position.run;
    if (own && own->data == *data) return;
    own = std::move(position.run);
    state.position.ratings.forget();  // they may be of another run
    return;
  }
  leave_variables(file, position.ratings);
  if (!keeps_params) {
    state.start_over(std::move(saved.pinned));
    survey_with(state, saved);
  }
  // A view would keep the whole file in memory.
  for (const auto& [name, tensor] : file.tensors) state.set_variable(name, tensor.clone());
  state.position = std::move(position);
  state.shares = std::move(shares);
}

void load(Trainer::State& state, TensorFile file, const std::string& source, const Identity* data) {
  try {
    check_and_load(state, file, data);
  } catch (const Error& error) {
    fail(error.kind(), "cannot resume from {}: {}", source, error.what());
  }
}

}  // namespace

void Trainer::State::restore(const std::filesystem::path& path, const Identity* data) {
  if (job.size() == 1) return load(*this, load_tensors(path), path.string(), data);
  const Tensor bytes = job.from_first_rank(kLoading, [&] {  // the other machines need not see the file
    const auto [contents, owner] = read_file(path);
    return Tensor::wrap(static_cast<const void*>(contents.data()), {{std::ssize(contents)}, DType::U8}, owner);
  });
  job.agree(kLoading, {}, [&] {
    TensorFile file;
    try {
      file = load_tensors(std::as_bytes(bytes.data<uint8_t>()));
    } catch (const Error& error) {
      fail(error.kind(), "{}: {}", path.string(), error.what());
    }
    load(*this, std::move(file), path.string(), data);
  });
}

void Trainer::load_checkpoint(const std::filesystem::path& path) { state_->restore(path, nullptr); }
void Trainer::load_checkpoint(std::span<const std::byte> bytes) {
  const Job& job = state_->job;
  job.agree(kLoading, {{"checkpoint", job.size() > 1 ? fingerprint(text_of(bytes)) : ""}},
            [&] { load(*state_, load_tensors(bytes), "the checkpoint", nullptr); });
}

}  // namespace cotan
