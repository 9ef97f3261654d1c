// Declares the flags for generating, and makes the library's options of them.
#include "generation_flags.h"

namespace cotan::cli {

std::vector<Flag> GenerationFlags::after(std::vector<Flag> flags) {
  flags.insert(
      flags.end(),
      {{"--temperature", &temperature, "X",
        "0 takes the likeliest token. This and the next four default to the model's"},
       {"--top-k", &top_k, "N", "Draw among so many of the likeliest tokens; 0 is all"},
       {"--top-p", &top_p, "X", "Draw among the fewest tokens that have this much of the probability"},
       {"--min-p", &min_p, "X", "Draw among the tokens that have this share of the likeliest's probability"},
       {"--repetition-penalty", &repetition_penalty, "X", "Above 1, tokens that are in the text become less likely"},
       {"--seed", &seed, "N", "For the draws (default 0)"},
       {.name = "--cache-type",
        .target = &cache_type,
        .help = "Of the cached keys and values (default f16 for quantized weights)",
        .choices = {"f32", "f16", "bf16"}}});
  return flags;
}

void GenerationFlags::check() const {
  require_usage(top_p <= 1, "--top-p takes a number from 0 to 1");
  require_usage(min_p <= 1, "--min-p takes a number from 0 to 1");
  require_usage(repetition_penalty != 0, "--repetition-penalty takes a number above 0, and 1 is none");
}

GeneratorOptions GenerationFlags::generator_options(const Session& session) const {
  GeneratorOptions options{.device = session};
  for (const DType dtype : {DType::F32, DType::F16, DType::BF16}) {
    if (cache_type == to_string(dtype)) options.cache_type = dtype;
  }
  return options;
}

ReplyOptions GenerationFlags::reply_options() const {
  return {.temperature = if_given(temperature),
          .top_k = if_given(top_k),
          .top_p = if_given(top_p),
          .min_p = if_given(min_p),
          .repetition_penalty = if_given(repetition_penalty),
          .seed = static_cast<uint64_t>(seed)};
}

}  // namespace cotan::cli
