// Decides which rows and how many tokens each step takes, and keeps track of what the cache holds.
#include "models/sequences.h"

#include "ir/fail.h"
#include "runtime/registry.h"

namespace cotan::models {
namespace {

/// The numbers of tokens that a step may take. Each is a program to compile, and padding costs as much as tokens do.
/// The largest bounds the working memory, and how long a request to stop waits.
struct Chunks {
  std::span<const int64_t> sizes;
  int64_t step_cost;  ///< Reading all the weights once more takes about as long as computing so many tokens.

  /// The least that holds them all, unless a further step costs less than its padding.
  int64_t size_for(int64_t tokens) const {
    const auto enough = std::ranges::lower_bound(sizes, tokens);
    return enough != sizes.end() && *enough - tokens < step_cost ? *enough : *std::prev(enough);
  }
};

constexpr int64_t kCpuSizes[] = {1, 8, 16, 32, 48, 64, 96, 128};
constexpr int64_t kGpuSizes[] = {1, 16, 128, 512, 2048};

Chunks chunks_on(Device device) {
  if (device == Device::Cpu || device == Device::Reference) return {.sizes = kCpuSizes, .step_cost = 16};
  return {.sizes = kGpuSizes, .step_cost = 128};
}

/// The output function of SplitMix64.
uint64_t scramble(uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

/// Uniform in [0, 1).
float draw_at(uint64_t seed, uint64_t position) {
  return static_cast<float>(scramble(scramble(seed) + position * 0x9e3779b97f4a7c15) >> 40) * 0x1p-24F;
}

}  // namespace

Sequences::Sequences(const StepPrograms& programs, const GeneratorOptions& options, int64_t rows)
    : programs_(programs),
      session_(options.device),
      device_(session_.device()),
      cache_(programs.decoder(), options, rows),
      rows_(rows) {}

void Sequences::start(std::span<const Tokens> prompts, const Sampling& sampling, uint64_t seed) {
  sampling_ = sampling;
  seed_ = seed;
  for (size_t index = 0; index < rows_.size(); ++index) {
    Row& row = rows_[index];
    const Tokens& prompt = prompts[index];
    const int64_t shared = std::ranges::mismatch(prompt, row.tokens).in1 - prompt.begin();
    row.cached = std::min({row.cached, shared, std::ssize(prompt) - 1});  // the last token must give its logits
    row.tokens = prompt;
    row.is_open = true;
    follow_rescaling(row);
  }
  if (sampling.repetition_penalty != 1) mark_seen_tokens();
}

void Sequences::follow_rescaling(Row& row) const {
  const std::optional<int64_t> limit = programs_.decoder().rescales_past;
  const bool is_rescaled = limit && std::ssize(row.tokens) > *limit;
  if (is_rescaled != row.is_rescaled) row.cached = 0;
  row.is_rescaled = is_rescaled;
}

void Sequences::mark_seen_tokens() {
  const int64_t width = (programs_.decoder().vocabulary + kRowAlignment - 1) / kRowAlignment * kRowAlignment;
  const Tensor marks = Tensor::zeros({std::ssize(rows_), width}, DType::Bool);
  for (int64_t index = 0; index < std::ssize(rows_); ++index) {
    for (const int32_t token : rows_[index].tokens) marks.mutable_data<bool>()[index * width + token] = true;
  }
  const Backend& backend = available_backend(device_);
  if (!seen_) seen_ = backend.allocate(marks.type(), device_);
  backend.copy(marks, seen_);
}

void Sequences::make_room() {
  int64_t needed = 0, kept = 0;
  for (const Row& row : rows_) {
    needed = std::max(needed, row.cached + row.pending());
    kept = std::max(kept, row.cached);
  }
  if (cache_.has_room_for(needed)) return;
  steps_.clear();  // they hold the old tensors
  cache_.grow(needed, kept);
}

void Sequences::advance(Plan* profile) {
  for (Row& row : rows_) follow_rescaling(row);
  make_room();
  const auto furthest_behind = std::ranges::max_element(rows_, {}, &Row::pending);
  const int64_t pending = furthest_behind->pending();
  if (pending == 1 && std::ranges::count(rows_, true, &Row::is_open) > 1) return run(0, std::ssize(rows_), 1, profile);
  run(furthest_behind - rows_.begin(), 1, chunks_on(device_).size_for(pending), profile);
}

Step& Sequences::step_for(const StepKey& key) {
  if (const auto found = steps_.find(key); found != steps_.end()) return found->second;
  std::map<std::string, Tensor> own = cache_.rows(key.first_row, key.rows);
  if (key.penalizes) own[kSeenTokens] = seen_.rows(key.first_row, key.first_row + key.rows);
  return steps_.emplace(key, programs_.make_step(session_, key.places, own)).first->second;
}

void Sequences::run(int64_t first_row, int64_t count, int64_t places, Plan* profile) {
  Step& step = step_for({first_row, count, places, sampling_.repetition_penalty != 1});
  const std::span<Row> rows = std::span(rows_).subspan(first_row, count);
  for (int64_t index = 0; index < count; ++index) {
    const Row& row = rows[index];
    const Step::Row given{.tokens = std::span(row.tokens).subspan(row.cached, std::min(row.pending(), places)),
                          .start = row.cached,
                          .total = std::ssize(row.tokens),
                          .draw = draw_at(seed_, row.tokens.size())};
    step.set_row(index, row.is_open ? given : Step::Row(), sampling_);
  }
  const std::span<const int32_t> next = step.run(profile);
  for (int64_t index = 0; index < count; ++index) {
    Row& row = rows[index];
    row.cached += std::min(row.pending(), places);
    if (!row.is_open || row.pending() > 0) continue;
    require(
        next[index] >= 0,
        "\"{}\" gave NaN or infinite logits after {} tokens: its weights are damaged, or it needs a wider precision "
        "or cache",
        programs_.decoder().whole.name(), row.tokens.size());
    row.tokens.push_back(next[index]);
  }
}

}  // namespace cotan::models
