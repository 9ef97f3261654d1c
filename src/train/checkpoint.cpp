// Checkpoints: safetensors files of all that a step writes, with the position and the run's identity as metadata.
#include "train/checkpoint.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "cotan/output_files.h"
#include "formats/file.h"
#include "ir/node.h"
#include "train/finite.h"
#include "train/selection.h"

namespace cotan {
namespace {

using nlohmann::json;

constexpr const char* kFormat = "cotan-checkpoint";
constexpr const char* kVersion = "1";
constexpr const char* kFirstRelease = "0.1";
constexpr const char* kExamplePrefix = "training/example/";
constexpr const char* kBestPrefix = "training/best/";
constexpr std::array<std::string_view, 4> kPlacesOfBest{"none", "latest", "aside", "shown"};  // by `Ratings::Best`
constexpr std::string_view kParamSubject = "model's parameter \"";
constexpr int64_t kLargestExampleBytes = int64_t{1} << 36;  // more than any batch, so only damage can ask for it

std::string describe(const Schedule& schedule) {
  constexpr const char* kDecays[] = {"none", "cosine", "linear", "step"};
  return fmt::format("warm-up {}, decay {} over {} steps to {}", schedule.warmup_steps,
                     kDecays[static_cast<int>(schedule.decay)], schedule.decay_steps, schedule.decay_to);
}

json write_position(const Position& position) {
  json fields{
      {"lr", position.lr}, {"step", position.steps}, {"batches", position.batches}, {"pending", position.pending}};
  if (const std::optional<Run>& run = position.run) {
    fields["run"] = {{"data", run->data}, {"first_step", run->first_step}, {"epoch", run->epoch}, {"row", run->row}};
    if (run->first_epoch > 0) fields["run"]["first_epoch"] = run->first_epoch;
  }
  if (const Ratings& ratings = position.ratings; !ratings.values.empty() || ratings.best != Ratings::Best::None) {
    fields["ratings"] = ratings.values;  // NaN is written as null
    fields["best"] = kPlacesOfBest[static_cast<int>(ratings.best)];
  }
  return fields;
}

Ratings read_ratings(const json& fields) {
  Ratings ratings;
  if (!fields.contains("ratings")) return ratings;
  for (const json& rating : fields.at("ratings"))
    ratings.values.push_back(rating.is_null() ? NAN : rating.get<double>());
  const auto place = std::ranges::find(kPlacesOfBest, fields.at("best").get<std::string>());
  if (place == kPlacesOfBest.end()) fail(ErrorKind::BadFile, "it does not say where its best weights are");
  ratings.best = static_cast<Ratings::Best>(place - kPlacesOfBest.begin());
  return ratings;
}

/// A file has the latest weights under their own names, whichever the stores have.
void add_best_weights(const Ratings& ratings, TensorFile& file) {
  for (const auto& [name, other] : ratings.others) {
    Tensor& best = file.tensors[kBestPrefix + name] = other;
    if (ratings.best == Ratings::Best::Shown) std::swap(best, file.tensors.at(name));
  }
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
    if (position.run->first_epoch > position.run->epoch) fail(ErrorKind::BadFile, "its run began after its epoch");
  }
  position.ratings = read_ratings(fields);
  return position;
}

std::string answer_name(const std::string& prefix, size_t turn) { return fmt::format("{}#answer{}", prefix, turn); }
/// For the tensors of a batch in `Survey::later`.
std::string later_prefix(size_t place) { return fmt::format("{}#later{}/", kExamplePrefix, place); }

/// The signature of a batch lets a new Trainer build its step, and so check a checkpoint, before it has seen any data.
json write_signature(const BatchSignature& signature, TensorFile& file, const std::string& prefix = kExamplePrefix) {
  json entries = json::object();
  for (const BatchSignature::Entry& entry : signature.entries) {
    entries[entry.name] = {
        {"dtype", to_string(entry.type.dtype)}, {"shape", entry.type.shape.to_vector()}, {"flat", entry.is_flat}};
    if (entry.value) file.tensors[prefix + entry.name] = entry.value;
  }
  for (size_t turn = 0; turn < signature.answers.size(); ++turn)
    file.tensors[answer_name(prefix, turn)] = signature.answers[turn];
  return entries;
}

DType parse_dtype(const std::string& name) {
  for (int i = 0; i <= static_cast<int>(DType::U64); ++i) {
    if (to_string(static_cast<DType>(i)) == name) return static_cast<DType>(i);
  }
  fail(ErrorKind::BadFile, "it names the unknown type \"{}\"", name);
}

BatchSignature read_signature(const json& entries, const TensorFile& file, const std::string& prefix = kExamplePrefix) {
  BatchSignature signature;
  for (const auto& [name, entry] : entries.items()) {
    const TensorType type{entry.at("shape").get<Ints>(), parse_dtype(entry.at("dtype"))};
    if (type.byte_count() > kLargestExampleBytes) fail(ErrorKind::BadFile, "its batch has \"{}\" as {}", name, type);
    const auto value = file.tensors.find(prefix + name);
    signature.entries.push_back({name, type, entry.at("flat"), value == file.tensors.end() ? Tensor() : value->second});
  }
  for (size_t turn = 0; file.tensors.contains(answer_name(prefix, turn)); ++turn)
    signature.answers.push_back(file.tensors.at(answer_name(prefix, turn)));
  return signature;
}

/// It refers to the store's own memory, since a run that only just fits has no room for a copy.
TensorFile to_checkpoint(const Trainer::State& state) {
  require(state.has_step(), "there is nothing to save in a checkpoint before the first batch");
  TensorFile file;
  for (const auto& [name, type] : state.variables) file.tensors[name] = state.store().peek(name);
  for (const auto& [name, value] : file.tensors) {
    if (is_weight(name)) require_still_finite(name, value, state.survey->original(name));
  }
  add_best_weights(state.position.ratings, file);
  if (!state.survey->graph) state.survey->graph = identify_graph(probe_of(state, state.survey->signature));
  const auto& [hash, library, responses] = *state.survey->graph;
  // Names from a model need not be UTF-8, and JSON must be.
  const auto text = [](const json& value) { return value.dump(-1, ' ', false, json::error_handler_t::replace); };
  file.metadata = {{"format", kFormat},
                   {"version", kVersion},
                   {"settings", text(state.settings())},
                   {"model", text(identity_of(*state.survey))},
                   {"response", text(responses[0])},
                   {"graph", text({{"hash", hash}, {"library", library}, {"responses", responses}})},
                   {"batch", text(write_signature(state.survey->signature, file))},
                   {"position", text(write_position(state.position))}};
  json later = json::array();
  for (const BatchSignature& batch : state.survey->later)
    later.push_back(write_signature(batch, file, later_prefix(later.size())));
  if (!later.empty()) file.metadata["later_batches"] = text(later);
  if (state.pinned) file.metadata["begun_by"] = kFirstRelease;
  if (!state.shares.empty())
    file.metadata["workers"] = text({{"devices", devices_of(state)}, {"shares", state.shares}});
  return file;
}

PinnedParams pinned_params(const Identity& params, const TensorFile& file) {
  PinnedParams found;
  for (const auto& [subject, hash] : params) {
    if (subject.size() <= kParamSubject.size()) fail(ErrorKind::BadFile, "its list of parameters is damaged");
    const std::string name = subject.substr(kParamSubject.size(), subject.size() - kParamSubject.size() - 1);
    found.all.insert(name);
    if (file.tensors.contains(name) || file.tensors.contains(name + kLoraA)) found.changed.insert(name);
  }
  return found;
}

}  // namespace

Saved::Saved(TensorFile& file) try {
  if (file.metadata["format"] != kFormat) fail(ErrorKind::BadFile, "it is not a cotan checkpoint");
  if (file.metadata["version"] != kVersion)
    fail(ErrorKind::BadFile, "its format has version {}, and this cotan reads {}", file.metadata["version"], kVersion);
  const auto field = [&](const char* key) { return json::parse(file.metadata[key]); };
  settings = field("settings").get<Identity>();
  params = field("model").get<Identity>();
  position = read_position(field("position"));
  batch = read_signature(field("batch"), file);
  for (const json& each : file.metadata.contains("later_batches") ? field("later_batches") : json::array())
    later.push_back(read_signature(each, file, later_prefix(later.size())));
  if (file.metadata.contains("graph")) {
    const json fields = field("graph");
    graph = {fields.at("hash"), fields.at("library"), fields.at("responses")};
  } else {
    graph.responses = {field("response").get<Response>()};
  }
  if (file.metadata.contains("workers")) {
    const json workers = field("workers");
    workers.at("devices").get_to(devices);
    workers.at("shares").get_to(shares);
  }
  if (is_from_first_release() || file.metadata["begun_by"] == kFirstRelease) pinned = pinned_params(params, file);
} catch (const json::exception& error) {
  fail(ErrorKind::BadFile, "its metadata is damaged: {}", error.what());
}

void leave_variables(TensorFile& file, Ratings& ratings) {
  const bool is_apart = ratings.best == Ratings::Best::Aside || ratings.best == Ratings::Best::Shown;
  for (auto& [name, latest] : file.tensors) {
    if (!is_apart || !is_weight(name)) continue;
    const auto best = file.tensors.find(kBestPrefix + name);
    if (best == file.tensors.end() || best->second.type() != latest.type())
      fail(ErrorKind::BadFile, "it lacks the best epoch's \"{}\", of {}", name, latest.type());
    if (ratings.best == Ratings::Best::Shown) std::swap(best->second, latest);
    ratings.others[name] = best->second.clone().frozen();
  }
  std::erase_if(file.tensors, [](const auto& entry) {
    return entry.first.starts_with(kBestPrefix) || entry.first.starts_with(kExamplePrefix);
  });
}

std::string subject_of(const std::string& param) { return fmt::format("{}{}\"", kParamSubject, param); }

std::vector<std::string> devices_of(const Trainer::State& state) {
  std::vector<std::string> devices;
  for (const Worker& worker : state.workers()) devices.push_back(to_string(worker.device));
  return devices;
}

ModelProbe probe_of(const Trainer::State& state, BatchSignature batch) {
  return {state.model_for_run(), std::move(batch), state.options, state.session()};
}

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
  for (const auto& [name, value] : survey.params) {
    const std::string subject = subject_of(name);
    if (!survey.fingerprints.contains(subject)) survey.fingerprints[subject] = fingerprint(value.to(Device::Cpu));
  }
  return survey.fingerprints;
}

void Trainer::save_checkpoint(const std::filesystem::path& path) const {
  if (state_->job.rank() > 0) return;
  check_output(path, {FileKind::Checkpoint});
  if (path.extension() == ".safetensors") return save_tensors(to_checkpoint(*state_), path);  // without a second copy
  write_file(path, save_checkpoint());
}
std::vector<std::byte> Trainer::save_checkpoint() const { return to_safetensors(to_checkpoint(*state_)); }

}  // namespace cotan
