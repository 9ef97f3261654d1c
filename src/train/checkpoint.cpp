// Checkpoints: safetensors files of all that a step writes, with the position and the run's identity as metadata.
#include <cmath>
#include <nlohmann/json.hpp>

#include "cotan/ops.h"
#include "cotan/output_files.h"
#include "formats/file.h"
#include "ir/node.h"
#include "train/finite.h"
#include "train/selection.h"
#include "train/trainer_state.h"

namespace cotan {
namespace {

using nlohmann::json;

constexpr const char* kFormat = "cotan-checkpoint";
constexpr const char* kVersion = "1";
constexpr const char* kLoading = "loading a checkpoint";
constexpr const char* kExamplePrefix = "training/example/";
constexpr int64_t kLargestExampleBytes = int64_t{1} << 36;  // more than any batch, so only damage can ask for it

std::string describe(const Schedule& schedule) {
  constexpr const char* kDecays[] = {"none", "cosine", "linear", "step"};
  return fmt::format("warm-up {}, decay {} over {} steps to {}", schedule.warmup_steps,
                     kDecays[static_cast<int>(schedule.decay)], schedule.decay_steps, schedule.decay_to);
}

/// The devices that shares were measured for.
std::vector<std::string> devices_of(const Trainer::State& state) {
  std::vector<std::string> devices;
  for (const Worker& worker : state.workers()) devices.push_back(to_string(worker.device));
  return devices;
}

/// Those of the checkpoint, unless the options give some or the devices are others.
std::vector<double> shares_after_loading(const Trainer::State& state, const std::string& saved) {
  if (saved.empty() || !state.group || !state.options.shares.empty()) return state.shares;
  const json workers = json::parse(saved);
  if (workers.at("devices").get<std::vector<std::string>>() != devices_of(state)) return state.shares;
  std::vector<double> shares = workers.at("shares");
  check_shares(shares, state.workers().size());
  return shares;
}

/// How the untrained model answers a made-up batch: the norm of its first output, and two projections of that. This
/// tells apart models with equal weights, and unlike a hash of the graph it outlasts changes to the compiler.
/// Empty if the model has no finite answer.
std::vector<double> response_of(const Trainer::State& state, const BatchSignature& shapes) {
  Feeds batch = shapes.example();
  for (size_t i = 0; i < batch.size(); ++i) {
    Tensor& tensor = batch[i].value.tensor;
    if (shapes.entries[i].value || !is_float(tensor.dtype())) continue;
    const Tensor ramp = Tensor::empty(tensor.shape());  // inside (0, 1), where nearly every function is defined
    int64_t position = 0;
    for (float& element : ramp.mutable_data<float>()) element = static_cast<float>(position++ * 37 % 101 + 1) / 103;
    tensor = ramp.cast(tensor.dtype());
  }
  try {
    BatchSignature signature(batch);
    Graph graph = build_forward(state.model, batch, signature, state.options, false);
    const Value y = cast(flatten(graph.value(graph.outputs().at(0).id)), DType::F32);
    const Value angle = cast(fmod(graph.iota(y.shape()), 1009), DType::F32);
    graph.set_outputs({stack({sqrt(sum(y * y)), sum(y * sin(angle)), sum(y * cos(angle))})});
    std::erase_if(batch, [&](const Feed& feed) { return !graph.find(feed.name); });
    const bool is_wide = state.options.policy == PrecisionPolicy::F64;
    const Session session = is_wide ? state.session() : state.session().with_policy(PrecisionPolicy::AlwaysF32);
    std::vector<double> response = session.compile(graph).run(batch)[0].to_vector<double>();
    if (std::isfinite(response[0])) return response;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::InvalidArgument) throw;
  }
  return {};
}

void require_same_response(const std::vector<double>& saved, const std::vector<double>& current) {
  constexpr double kTolerance = 0.02;  // of the norm: another device may round a model in f16 otherwise
  if (saved.size() != current.size()) return;
  for (size_t i = 0; i < current.size(); ++i) {
    require(
        std::abs(saved[i] - current[i]) <= kTolerance * std::max(saved[0], current[0]),
        "the model differs: with the same weights it computes something else, as with another activation or pooling");
  }
}

json write_position(const Position& position) {
  json fields{
      {"lr", position.lr}, {"step", position.steps}, {"batches", position.batches}, {"pending", position.pending}};
  if (const std::optional<Run>& run = position.run) {
    fields["run"] = {{"data", run->data}, {"first_step", run->first_step}, {"epoch", run->epoch}, {"row", run->row}};
    if (run->first_epoch > 0) fields["run"]["first_epoch"] = run->first_epoch;
  }
  return fields;
}

Position read_position(const json& fields) {
  const auto count = [](const json& object, const char* key) {
    const auto value = object.at(key).get<int64_t>();
    if (value < 0) fail(ErrorKind::BadFile, "its {} is negative", key);
    return value;
  };
  Position position{fields.at("lr"), count(fields, "step"), count(fields, "batches"), count(fields, "pending")};
  if (const auto run = fields.find("run"); run != fields.end()) {
    position.run = {run->at("data").get<Identity>(), count(*run, "first_step"), count(*run, "epoch"),
                    count(*run, "row"), true};
    if (run->contains("first_epoch")) position.run->first_epoch = count(*run, "first_epoch");
  }
  return position;
}

/// The signature of a batch lets a new Trainer build its step, and so check a checkpoint, before it has seen any data.
json write_signature(const BatchSignature& signature, TensorFile& file) {
  json entries = json::object();
  for (const BatchSignature::Entry& entry : signature.entries) {
    entries[entry.name] = {
        {"dtype", to_string(entry.type.dtype)}, {"shape", entry.type.shape.to_vector()}, {"flat", entry.is_flat}};
    if (entry.value) file.tensors[kExamplePrefix + entry.name] = entry.value;
  }
  return entries;
}

DType parse_dtype(const std::string& name) {
  for (int i = 0; i <= static_cast<int>(DType::U64); ++i) {
    if (to_string(static_cast<DType>(i)) == name) return static_cast<DType>(i);
  }
  fail(ErrorKind::BadFile, "it names the unknown type \"{}\"", name);
}

BatchSignature read_signature(const json& entries, const TensorFile& file) {
  BatchSignature signature;
  for (const auto& [name, entry] : entries.items()) {
    const TensorType type{entry.at("shape").get<Ints>(), parse_dtype(entry.at("dtype"))};
    if (type.byte_count() > kLargestExampleBytes) fail(ErrorKind::BadFile, "its batch has \"{}\" as {}", name, type);
    const auto value = file.tensors.find(kExamplePrefix + name);
    signature.entries.push_back({name, type, entry.at("flat"), value == file.tensors.end() ? Tensor() : value->second});
  }
  return signature;
}

TensorFile to_checkpoint(const Trainer::State& state) {
  require(state.survey.has_value(), "there is nothing to save in a checkpoint before the first batch");
  TensorFile file;
  for (const auto& [name, type] : state.variables) file.tensors[name] = state.store().get(name);
  for (const auto& [name, value] : file.tensors) {
    if (!name.starts_with("training/")) require_still_finite(name, value, state.survey->original(name));
  }
  if (!state.survey->response) state.survey->response = response_of(state, state.survey->signature);
  // Names from a model need not be UTF-8, and JSON must be.
  const auto text = [](const json& value) { return value.dump(-1, ' ', false, json::error_handler_t::replace); };
  file.metadata = {{"format", kFormat},
                   {"version", kVersion},
                   {"settings", text(state.settings())},
                   {"model", text(identity_of(*state.survey))},
                   {"response", text(*state.survey->response)},
                   {"batch", text(write_signature(state.survey->signature, file))},
                   {"position", text(write_position(state.position))}};
  if (!state.shares.empty())
    file.metadata["workers"] = text({{"devices", devices_of(state)}, {"shares", state.shares}});
  return file;
}

void check_and_load(Trainer::State& state, TensorFile& file, const Identity* data) {
  if (file.metadata["format"] != kFormat) fail(ErrorKind::BadFile, "it is not a cotan checkpoint");
  if (file.metadata["version"] != kVersion) {
    fail(ErrorKind::BadFile, "its format has version {}, and this cotan reads {}", file.metadata["version"], kVersion);
  }
  const auto field = [&](const char* key) { return json::parse(file.metadata[key]); };
  require_same(field("settings").get<Identity>(), state.settings(), "it");
  Position position = read_position(field("position"));
  if (data && position.run) require_same(position.run->data, *data, "it");
  if (!state.survey) {
    const Feeds example = read_signature(field("batch"), file).example();
    try {
      BatchSignature signature(example);
      state.build(example, signature, Phase::Update);
    } catch (const Error& error) {
      fail(error.kind(), "its batches do not suit this model: {}", error.what());
    }
  }
  require_same(field("model").get<Identity>(), identity_of(*state.survey), "it");
  require_same_response(field("response"), response_of(state, read_signature(field("batch"), file)));
  for (const auto& [name, type] : state.variables) {
    const auto saved = file.tensors.find(name);
    if (saved == file.tensors.end()) fail(ErrorKind::BadFile, "it lacks \"{}\"", name);
    if (saved->second.type() != type)
      fail(ErrorKind::BadFile, "its \"{}\" is {}, not {}", name, saved->second.type(), type);
  }
  std::vector<double> shares = shares_after_loading(state, file.metadata["workers"]);

  if (data && state.position.batches > 0 && state.position.batches >= position.batches) {
    std::optional<Run>& own = state.position.run;
    if (!own || own->data != *data) own = std::move(position.run);
    return;
  }
  for (const auto& [name, tensor] : file.tensors) {
    // A view would keep the whole file in memory.
    if (!name.starts_with(kExamplePrefix)) state.set_variable(name, tensor.clone());
  }
  state.position = std::move(position);
  state.shares = std::move(shares);
}

void load(Trainer::State& state, TensorFile file, const std::string& source, const Identity* data) {
  try {
    check_and_load(state, file, data);
  } catch (const json::exception& error) {
    fail(ErrorKind::BadFile, "cannot resume from {}: its metadata is damaged: {}", source, error.what());
  } catch (const Error& error) {
    fail(error.kind(), "cannot resume from {}: {}", source, error.what());
  }
}

}  // namespace

/// The workers, the threads and recomputation are left out: they change no more than rounding.
Identity Trainer::State::settings() const {
  const LoraOptions& lora = options.lora;
  return {{"loss", loss.name},
          {"optimizer", optimizer.name},
          {"learning rate", fmt::format("{}", optimizer.lr)},
          {"schedule", describe(options.schedule)},
          {"precision", to_string(options.policy)},
          {"seed", std::to_string(options.seed)},
          {"clipping norm", fmt::format("{}", options.clip_norm)},
          {"accumulation", std::to_string(options.accumulate)},
          {"train-only", to_string(options.train_only)},
          {"freeze", to_string(options.freeze)},
          {"unfreeze", to_string(options.unfreeze)},
          {"LoRA", lora.rank > 0 ? fmt::format("rank {}, alpha {}", lora.rank, lora.alpha.value_or(lora.rank)) : "off"},
          {"updating of statistics", options.update_statistics ? "on" : "off"}};
}

Identity identity_of(const Survey& survey) {
  Identity identity;
  for (const auto& [name, value] : survey.params) {
    identity["model's parameter \"" + name + "\""] = fingerprint(value.to(Device::Cpu));
  }
  return identity;
}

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

void Trainer::save_checkpoint(const std::filesystem::path& path) const {
  if (state_->job.rank() > 0) return;
  check_output(path, {FileKind::Checkpoint});
  if (path.extension() == ".safetensors") return save_tensors(to_checkpoint(*state_), path);  // without a second copy
  write_file(path, save_checkpoint());
}
std::vector<std::byte> Trainer::save_checkpoint() const { return to_safetensors(to_checkpoint(*state_)); }

void Trainer::load_checkpoint(const std::filesystem::path& path) { state_->restore(path, nullptr); }
void Trainer::load_checkpoint(std::span<const std::byte> bytes) {
  const Job& job = state_->job;
  job.agree(kLoading, {{"checkpoint", job.size() > 1 ? fingerprint(text_of(bytes)) : ""}},
            [&] { load(*state_, load_tensors(bytes), "the checkpoint", nullptr); });
}

}  // namespace cotan
