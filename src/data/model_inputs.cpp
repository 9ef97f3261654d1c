// Finds a model's main input.
#include "data/model_inputs.h"

#include "ir/fail.h"
#include "ir/format.h"

namespace cotan::data {
namespace {

bool accompanies_tokens(const InputSpec& input) {
  return input.name == kMaskInput || input.name == kTypesInput || input.name == kPositionsInput;
}

std::optional<ModelInputs::Kind> kind_of(const InputSpec& input) {
  using enum ModelInputs::Kind;
  if (input.shape.size() == 2) return is_float(input.dtype) ? Numbers : Tokens;
  return input.shape.size() == 4 && is_float(input.dtype) ? std::optional(Pictures) : std::nullopt;
}

}  // namespace

ModelInputs::ModelInputs(const Pipeline& model)
    : model_name(model.func().name()), all(model.func().inputs()), takes_packed_texts(model.takes_packed_texts()) {
  std::vector<InputSpec> candidates = all;
  const bool has_usual_name = find("input_ids") != nullptr;
  std::erase_if(candidates, [&](const InputSpec& input) {
    return has_usual_name ? input.name != "input_ids" : input.is_optional || accompanies_tokens(input);
  });
  if (candidates.size() != 1 || !kind_of(candidates[0])) {
    std::string listed;
    for (const InputSpec& input : all)
      listed += fmt::format("{}\"{}\" {}{}", listed.empty() ? "" : ", ", input.name, input.dtype, input.shape);
    fail(ErrorKind::Unsupported,
         "\"{}\" takes {}, and not tokens, pictures or one matrix of numbers; give it tensors, as in an npz file",
         model_name, listed.empty() ? "no inputs" : listed);
  }
  main = candidates[0];
  kind = *kind_of(main);
}

std::string ModelInputs::description() const {
  constexpr const char* kNames[] = {"texts", "rows of numbers", "pictures"};
  return fmt::format("\"{}\" takes {}", model_name, kNames[static_cast<int>(kind)]);
}

const InputSpec* ModelInputs::find(std::string_view name) const {
  const auto found = std::ranges::find(all, name, &InputSpec::name);
  return found == all.end() ? nullptr : &*found;
}

std::optional<int64_t> ModelInputs::fixed_length() const {
  return main.shape[1].is_dynamic ? std::nullopt : std::optional(main.shape[1].size);
}

void require_takes_length(const Pipeline& model, const ModelInputs& inputs, int64_t length) {
  const int64_t rows = inputs.main.shape[0].is_dynamic ? 1 : inputs.main.shape[0].size;
  Feeds feeds;
  for (const InputSpec& input : inputs.all) {
    if (input.is_optional) continue;
    if (input.name != inputs.main.name && !accompanies_tokens(input)) return;  // it cannot be built from these alone
    feeds.push_back({input.name, Tensor::zeros({rows, length}, input.dtype)});
  }
  try {
    model.func().graph(feeds);
  } catch (const Error& error) {
    fail(error.kind(), "max_length (--max-length) lets a text have {} tokens, which is too many: {}", length,
         error.what());
  }
}

}  // namespace cotan::data
