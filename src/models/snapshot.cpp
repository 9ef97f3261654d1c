// Gathers what both writers of a decoder start from.
#include "models/snapshot.h"

#include <cmath>
#include <cstring>

#include "ir/elements.h"
#include "ir/fail.h"
#include "ir/stowage.h"
#include "models/decoder_layers.h"

namespace cotan::models {

std::map<std::string, BlockFormat> formats_in(const DecoderNetwork& network) {
  std::map<std::string, BlockFormat> formats;
  const auto note = [&](const Weight& weight) {
    if (weight && weight.stored->format) formats[weight.name] = *weight.stored->format;
  };
  for (const Embedding* each : {&network.embedding, &network.position_embedding}) note(each->table);
  for (const DecoderLayer& layer : network.layers) {
    for (const Linear* each : {&layer.query_key_value, &layer.query, &layer.key, &layer.value, &layer.output,
                               &layer.gate_up, &layer.gate, &layer.up, &layer.down})
      note(each->weight);
  }
  note(network.head.weight);
  return formats;
}

const StoredTensor& Snapshot::parameter(const std::string& name) const {
  const auto found = parameters.find(name);
  require(found != parameters.end(), "it has no parameter \"{}\"", name);
  return found->second;
}

const DecoderNetwork& network_of(const Decoder& decoder) {
  if (!decoder.network)
    fail(ErrorKind::Unsupported,
         "it is an ONNX graph, which does not tell its family; start from the folder that it was exported from");
  return *decoder.network;
}

Snapshot snapshot_of(const Decoder& decoder, const MergeTarget& target, std::vector<std::string>& remarks) {
  const DecoderNetwork& network = network_of(decoder);
  Snapshot snapshot{network.design};
  DecoderNames& names = snapshot.design.names;
  const std::string& last = network.final_norm.name;
  names.prefixes = {last.substr(0, last.size() - names.final_norm.size())};
  const std::string embedding = names.prefixes[0] + names.embedding + ".weight", head = names.head + ".weight";

  const Parameters present = merged_parameters(decoder.whole, formats_in(network), target, remarks);
  for (const auto& [own, tensor] : present.tensors) {
    // A file may have its head behind a prefix, or a tied table under the head's name alone.
    const std::string& name = own == network.embedding.table.name ? embedding : (own.ends_with(head) ? head : own);
    snapshot.parameters[name] = tensor;
    if (present.settled.contains(own)) snapshot.settled.insert(name);
  }
  snapshot.design.has_tied_head = !snapshot.parameters.contains(head);
  return snapshot;
}

Tensor deferred(const TensorType& type, std::function<Tensor()> make) {
  if (type.byte_count() < Stowage::kLeastBytes) return make();
  const auto fill = [make = std::move(make), bytes = type.byte_count()](void* data) {
    std::memcpy(data, Stowage::lease(make()).raw(), bytes);
  };
  Tensor tensor = Tensor::empty(type.shape, type.dtype).frozen();
  Stowage::stow(tensor, {.recover = fill});
  return tensor;
}

Tensor checked_cast(const Tensor& floats, DType dtype, const std::string& name) {
  if (floats.dtype() == dtype) return floats;
  const Tensor source = Stowage::lease(floats);
  Tensor result = source.cast(dtype);
  if (dtype != DType::F16) return result;

  constexpr uint16_t kMagnitude = 0x7fff, kInfinity = 0x7c00;
  const auto* halves = static_cast<const uint16_t*>(result.raw());
  for (int64_t i = 0, count = result.element_count(); i < count; ++i) {
    if ((halves[i] & kMagnitude) != kInfinity) continue;
    fail(ErrorKind::InvalidArgument, "\"{}\" holds {}, which is too large for f16; choose the type bf16 or f32", name,
         element(source, i).as<double>());
  }
  return result;
}

}  // namespace cotan::models
