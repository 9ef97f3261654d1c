// A folder's decoder keeps its files and its tensors' names. One from a GGUF file gets those of its family.
#include "models/decoder_folder.h"

#include "ir/fail.h"
#include "models/config_writer.h"
#include "models/decoder_layers.h"
#include "models/gguf/architectures.h"
#include "models/language_model_state.h"
#include "models/snapshot.h"
#include "models/tokenizer_writer.h"
#include "text/gguf_tokenizer.h"

namespace cotan::models {
namespace {

using Remarks = std::vector<std::string>;
using Tensors = std::map<std::string, Tensor>;

const DecoderNetwork& network_of(const LanguageModel& model) { return network_of(model.state().programs.decoder()); }

bool is_from_folder(const LanguageModel& model) { return !model.state().text.is_from_file; }

/// The roles that Transformers' configurations name, where a null keeps the family's default away.
JsonEntries special_tokens(const LanguageModel& model) {
  const std::optional<Tokenizer>& tokenizer = model.state().text.tokenizer;
  const std::optional<int32_t> first = tokenizer ? tokenizer->special("bos") : std::nullopt;
  std::vector<std::string> ends;
  for (const int32_t token : model.end_tokens()) ends.push_back(std::to_string(token));
  return {{"bos_token_id", first ? std::to_string(*first) : "null"},
          {"eos_token_id", ends.size() > 1 ? json_list(ends) : (ends.empty() ? "null" : ends[0])},
          {"pad_token_id", "null"}};
}

std::string generation_config(const LanguageModel& model) {
  JsonEntries entries = special_tokens(model);
  const Sampling& sampling = model.sampling();
  if (sampling.repetition_penalty != 1) entries["repetition_penalty"] = json_real(sampling.repetition_penalty);
  if (sampling.temperature == 0) return json_object(entries);
  entries.insert({{"do_sample", "true"},
                  {"temperature", json_real(sampling.temperature)},
                  {"top_k", std::to_string(sampling.top_k)},
                  {"top_p", json_real(sampling.top_p)},
                  {"min_p", json_real(sampling.min_p)}});
  return json_object(entries);
}

FolderContents new_files(const LanguageModel& model, Remarks& remarks) {
  FolderContents contents{
      .files = {{"config.json", json_object(special_tokens(model), config_of(network_of(model).design))},
                {"generation_config.json", generation_config(model)}}};
  try {
    contents.files.merge(tokenizer_files(model.tokenizer()));
  } catch (const Error& missing) {
    if (std::string_view(missing.what()).find(kNoTokenizer) == std::string_view::npos) throw;
    remarks.push_back(fmt::format("The folder can continue tokens, but not text: {}", missing.what()));
  }
  return contents;
}

/// Such as a tower for pictures, which Transformers expects though cotan never reads it.
void add_unread_tensors(const LanguageModel& model, Tensors& tensors) {
  const Weights stored = Weights::open(model.state().text.origin, {.map_files = true});
  const std::string tied_copy = network_of(model).head.name + ".weight";
  for (const std::string& name : stored.names())
    if (name != tied_copy) tensors.try_emplace(name, stored.find(name)->data);
}

/// A quantized GGUF file has GPT-2's matrices as [outputs, inputs].
void turn_matrices(const DecoderNetwork& network, Tensors& tensors) {
  if (network.design.family != "gpt2" || network.design.has_transposed_matrices) return;
  for (const DecoderLayer& layer : network.layers) {
    for (const Linear* linear : {&layer.query_key_value, &layer.output, &layer.up, &layer.down}) {
      Tensor& matrix = tensors.at(linear->weight.name);
      const TensorType turned{{matrix.shape()[1], matrix.shape()[0]}, matrix.dtype()};
      matrix = deferred(turned, [source = matrix] { return transposed(source); });
    }
  }
}

}  // namespace

FolderContents folder_without_weights(const LanguageModel& model, Remarks& remarks) {
  network_of(model);  // throws for an ONNX file
  return is_from_folder(model) ? model_folder(model.state().text.origin, {}) : new_files(model, remarks);
}

FolderContents folder_of(const LanguageModel& model, const SaveOptions& options, Remarks& remarks) {
  const DecoderNetwork& network = network_of(model);
  FolderContents contents = folder_without_weights(model, remarks);
  const MergeTarget target{.asked = options, .holds_blocks = false};
  Tensors tensors = as_numbers(merged_parameters(model.func(), formats_in(network), target, remarks), options.dtype);
  turn_matrices(network, tensors);
  set_weights(contents, std::move(tensors));
  if (is_from_folder(model)) add_unread_tensors(model, contents.weights.tensors);
  return contents;
}

}  // namespace cotan::models
