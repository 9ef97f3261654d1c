// Sequences of tokens that grow by a step at a time, each in a row of one cache.
#pragma once

#include "models/cache.h"
#include "models/step.h"

namespace cotan::models {

/// A row that has several tokens to take in, as after a prompt, does so alone and in chunks. Then all go on together.
/// So a batch pads no prompt to another's length, and needs only one program of its own.
///
/// Whatever throws, each row's cache stays true to its tokens.
class Sequences {
 public:
  /// The programs must outlive it.
  Sequences(const StepPrograms& programs, const GeneratorOptions& options, int64_t rows);

  /// Gives each row a prompt, which is not empty, and keeps what it shares with the row's tokens so far.
  void start(std::span<const Tokens> prompts, const Sampling& sampling, uint64_t seed);
  /// Runs one program, which adds a token to some of the open rows or to none. Each must be shorter than the context.
  void advance(Plan* profile);
  /// The row takes no more part until the next start.
  void close(int64_t row) { rows_[row].is_open = false; }

  bool is_open(int64_t row) const { return rows_[row].is_open; }
  const Tokens& tokens(int64_t row) const { return rows_[row].tokens; }
  /// How many of those the cache holds.
  int64_t cached(int64_t row) const { return rows_[row].cached; }

 private:
  struct Row {
    Tokens tokens;
    int64_t cached = 0;
    bool is_rescaled = false;  ///< Whether they were cached for a length past `Decoder::rescales_past`.
    bool is_open = false;
    int64_t pending() const { return is_open ? std::ssize(tokens) - cached : 0; }
  };
  struct StepKey {
    int64_t first_row, rows, places;
    bool penalizes;
    auto operator<=>(const StepKey&) const = default;
  };

  void follow_rescaling(Row& row) const;
  void mark_seen_tokens();
  void make_room();
  Step& step_for(const StepKey& key);
  void run(int64_t first_row, int64_t count, int64_t places, Plan* profile);

  const StepPrograms& programs_;
  Session session_;
  Device device_;
  Cache cache_;
  Tensor seen_;  ///< Null until a penalty needs it.
  std::map<StepKey, Step> steps_;
  std::vector<Row> rows_;
  Sampling sampling_;
  uint64_t seed_ = 0;
};

}  // namespace cotan::models
