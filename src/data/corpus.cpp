// What every corpus takes from the model and the options, whatever it is read from.
#include "data/corpus.h"

#include "ir/fail.h"
#include "ir/seeds.h"

namespace cotan::data {

Corpus::Corpus(const Pipeline& model, const DataOptions& options)
    : inputs(model),
      preprocessing(model.preprocessing()),
      has_targets(options.has_targets),
      is_for_evaluation(options.is_for_evaluation || !options.has_targets) {
  if (inputs.kind != ModelInputs::Kind::Tokens) {
    require(options.text.empty() && !options.max_length,
            "{}, so text (--text) and max_length (--max-length) mean nothing to it", inputs.description());
    return;
  }
  require(options.features.empty(), "{}, so features (--features) mean nothing to it", inputs.description());
  require(preprocessing.tokenizer.has_value(), "{}, but {}", inputs.description(),
          preprocessing.unreadable.empty() ? "no tokenizer is in it or beside it" : preprocessing.unreadable);
  if (options.max_length) {
    require(*options.max_length >= 2, "max_length is {}, but must be 2 or more", *options.max_length);
    require(*options.max_length <= inputs.fixed_length().value_or(INT32_MAX),
            "max_length is {}, but the model takes at most {} tokens", *options.max_length,
            inputs.fixed_length().value_or(INT32_MAX));
    preprocessing.max_length = *options.max_length;
  }
  if (const auto fixed = inputs.fixed_length()) preprocessing.max_length = std::min(length_limit(), *fixed);
}

std::string counted(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

uint64_t hash_of(std::span<const int32_t> tokens, uint64_t seed) {
  return derive_seed(seed, {reinterpret_cast<const char*>(tokens.data()), tokens.size_bytes()});
}

}  // namespace cotan::data
