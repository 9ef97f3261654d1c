// Checks a GGUF file's tensors against its design, and hands them to the decoder's builder as a folder would have them.
#include "models/gguf/loading.h"

#include <unordered_map>

#include "formats/gguf/format.h"
#include "ir/format.h"
#include "ir/stowage.h"
#include "models/gguf/design.h"
#include "models/gguf/end_tokens.h"
#include "runtime/slab.h"

namespace cotan::models {
namespace {

const Architecture& architecture_of(const GgufMetadata& metadata) {
  if (const char* key = "general.type"; metadata.find(key) && metadata.text(key) != "model")
    fail(ErrorKind::Unsupported, "its {} is \"{}\", so it is no model by itself{}", key, metadata.text(key),
         gguf::is_adapter(metadata) ? "; name its base model, and this as its adapter (--adapter)" : "");
  if (const char* key = "prism.hadamard.version"; metadata.find(key))
    fail(ErrorKind::Unsupported, "cotan lacks weights that are stored rotated, as its \"{}\" says they are", key);
  expect(metadata.find(gguf::kArchitectureKey), "it holds tensors but no model: its metadata has no \"{}\"",
         gguf::kArchitectureKey);
  return architecture_named(metadata.text(gguf::kArchitectureKey));
}

/// Those that `read_design` has read.
std::vector<std::string_view> rotary_tensors(const std::optional<RotaryDesign>& rotary) {
  if (!rotary || rotary->divisors.empty()) return {};
  if (rotary->long_divisors.empty()) return {kDivisorsTensor};
  return {kShortDivisorsTensor, kLongDivisorsTensor};
}

/// A file that has been found to be a whole decoder, and nothing more.
struct Survey {
  DecoderDesign design;
  std::vector<TensorPlace> places;
  std::vector<size_t> tensors;  ///< For each place, the number of its tensor.
};

void find_tensors(Survey& survey, const GgufFile& file) {
  std::unordered_map<std::string_view, size_t> left;
  for (size_t i = 0; i < file.tensors.size(); ++i) left[file.tensors[i].name] = i;
  for (const std::string_view name : rotary_tensors(survey.design.rotary)) left.erase(name);

  for (const TensorPlace& place : survey.places) {
    const auto found = left.extract(place.name);
    expect(!found.empty(), "tensor \"{}\" is missing", place.name);
    const GgufTensor& tensor = file.tensors[found.mapped()];
    expect(tensor.format || is_float(tensor.data.dtype()), "tensor \"{}\" should hold floats, but is {}", place.name,
           tensor.data.dtype());
    expect(tensor.shape() == place.shape, "tensor \"{}\" is {}, but the metadata implies {}", place.name,
           tensor.shape(), place.shape);
    survey.tensors.push_back(found.mapped());
  }
  for (const GgufTensor& tensor : file.tensors)
    expect(!left.contains(tensor.name), "no layer that the metadata describes reads tensor \"{}\"", tensor.name);
}

template <class Action>
auto blaming(const std::string& origin, const Action& action) {
  try {
    return action();
  } catch (const Error& error) {
    blame(origin, error);
  }
}

Survey survey_of(const GgufFile& file, const std::string& origin, const ModelOptions& options) {
  const Architecture& architecture = *blaming(origin, [&] { return &architecture_of(file.metadata); });
  Survey survey{read_design(file, architecture, origin, options.ignored_settings)};
  blaming(origin, [&] {
    survey.places = places_of(survey.design, architecture);
    find_tensors(survey, file);
    survey.design.end_tokens = end_tokens_of(file.metadata);
    for (const int32_t token : survey.design.end_tokens)
      expect(token < survey.design.vocabulary, "its end token {} has no row in \"{}\"", token, kEmbeddingTensor);
  });
  return survey;
}

StoredTensor as_parameter(GgufTensor tensor, const TensorPlace& place, Slab& reordered) {
  const Tensor stored = tensor.data;
  if (place.shape.rank() == 1 && tensor.format) tensor = {.data = tensor.numbers()};
  if (place.permuted_heads > 0) {
    tensor.data = Slab::frozen(
        with_row_order(tensor.data, place.permuted_heads, RowOrder::Halves, reordered.take(tensor.data.type())));
  }
  if (place.is_transposed) tensor.data = transposed(tensor.data);
  if (place.has_one_added) {
    tensor.data = tensor.data.cast(DType::F32).clone();
    for (float& scale : tensor.data.mutable_data<float>()) scale -= 1;
  }
  if (!Stowage::coincide(stored, tensor.data)) Stowage::drop_if_mapped(stored);
  return {std::move(tensor.data).frozen(), tensor.format, {place.name}};
}

}  // namespace

Decoder gguf_decoder(GgufFile file, const std::string& origin, const ModelOptions& options) {
  Survey survey = survey_of(file, origin, options);
  // These are a tenth of a model. Copying them to small pages would take a fifth of the time to its first token.
  std::vector<TensorType> permuted;
  for (size_t i = 0; i < survey.places.size(); ++i)
    if (survey.places[i].permuted_heads > 0) permuted.push_back(file.tensors[survey.tensors[i]].data.type());
  Slab reordered(permuted);
  std::map<std::string, StoredTensor> parameters;
  for (size_t i = 0; i < survey.places.size(); ++i) {
    const TensorPlace& place = survey.places[i];
    parameters[place.parameter] = as_parameter(std::move(file.tensors[survey.tensors[i]]), place, reordered);
  }
  reordered.keep_holes();
  Weights weights(std::move(parameters), origin);
  for (const std::string& name : options.trainable)  // all its floats are
    require(weights.has(name), "{} has no parameter \"{}\"; {}", origin, name, suggest(name, weights.names()));
  return build_decoder(std::move(survey.design), weights);
}

Decoder load_gguf_decoder(const std::filesystem::path& path, const ModelOptions& options) {
  const TensorFileOptions mapped{.map_files = true};
  if (!options.map_files) survey_of(load_gguf(path, mapped), path, options);  // before gigabytes are copied
  return gguf_decoder(load_gguf(path, {.map_files = options.map_files}), path, options);
}

}  // namespace cotan::models
