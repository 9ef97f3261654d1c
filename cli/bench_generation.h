// cotan bench --prompt N --generate N: a language model's tokens per second.
#pragma once

#include "generation_flags.h"
#include "measure.h"

namespace cotan::cli {

struct TokenBenchFlags {
  int64_t prompt = 0, generate = 0, context = 0;
  GenerationFlags generation;

  /// `flags`, followed by --prompt, --generate, --context and those for generating.
  std::vector<Flag> after(std::vector<Flag> flags);
  bool is_wanted() const { return prompt > 0 || generate > 0; }
  void check() const;
};

/// On seeded tokens, so the model needs no tokenizer. End tokens end nothing.
void bench_generation(const std::string& path, const TokenBenchFlags& flags, const MeasureFlags& measure);

}  // namespace cotan::cli
