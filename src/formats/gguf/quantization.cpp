// Chooses which tensors of a GGUF file to quantize, and to what.
#include <charconv>
#include <utility>

#include "cotan/conversion.h"
#include "formats/gguf/format.h"
#include "ir/stowage.h"
#include "ops/block_formats.h"

namespace cotan {
namespace {

constexpr uint32_t kQuantizationVersion = 2;  // of the block layouts

struct Target {
  BlockFormat format;
  BlockFormat narrow;  ///< For rows that are whole blocks of 32 only.
  uint32_t file_type;  ///< What `general.file_type` calls a model that is mostly so.
};

using enum BlockFormat;
constexpr Target kTargets[] = {
    {Q8_0, Q8_0, 7},  {Q4_0, Q4_0, 2},    {Q4_1, Q4_1, 3},      {Q5_0, Q5_0, 8},
    {Q5_1, Q5_1, 9},  {Q2_K, IQ4_NL, 10}, {Q3_K, IQ4_NL, 11},   {Q4_K, Q5_0, 14},
    {Q5_K, Q5_1, 16}, {Q6_K, Q8_0, 18},   {IQ4_NL, IQ4_NL, 25}, {IQ4_XS, IQ4_NL, 30},
};

/// Matrices that a model adds, or multiplies by element, or convolves with, or whose small errors choose other experts.
constexpr std::string_view kFloatTables[] = {
    "norm",       "ffn_gate_inp", "position_embd", "pos_embd",    "token_types",    "conv",          "patch_embd",
    "rel_pos",    "attn_rel_b",   "altup",         "laurel",      "time_mix_first", "time_mix_lerp", "time_mix_decay_w",
    "time_mix_w", "time_mix_a",   "time_mix_v0",   "time_mix_v1", "time_mix_v2",    "time_mix_g1",   "time_mix_g2",
};

const Target& target_of(BlockFormat format) { return *std::ranges::find(kTargets, format, &Target::format); }

bool is_model_matrix(const std::string& name) {
  const auto is_named = [&](std::string_view word) { return name.find(word) != std::string::npos; };
  return name.ends_with("weight") && std::ranges::none_of(kFloatTables, is_named);
}

std::optional<BlockFormat> choose_format(const GgufTensor& tensor, const Target& target) {
  const Shape shape = tensor.shape();
  if (shape.rank() < 2 || !(tensor.format || is_float(tensor.data.dtype()))) return std::nullopt;
  for (const BlockFormat format : {target.format, target.narrow}) {
    const BlockLayout& layout = layout_of(format);
    if (shape[-1] % layout.weights != 0) continue;
    const bool is_smaller = shape.element_count() / layout.weights * layout.bytes < tensor.data.byte_count();
    return is_smaller ? std::optional(format) : std::nullopt;
  }
  return std::nullopt;
}

/// The mix q4_k_m is `Q4_K`, but for `Q6_K` where errors cost most: in the values and the MLP's last matrix, of the
/// first and last eighth of the layers and every third between.
constexpr std::string_view kMixName = "q4_k_m";
constexpr uint32_t kMixFileType = 15;

bool is_finer_in_mix(std::string_view name, int64_t layers) {
  constexpr std::string_view kBlock = "blk.";
  if (!name.starts_with(kBlock)) return false;
  int32_t layer = 0;
  const char* end = name.data() + name.size();
  const std::string_view module(std::from_chars(name.data() + kBlock.size(), end, layer).ptr, end);
  if (module != ".attn_v.weight" && module != ".attn_qkv.weight" && !module.starts_with(".ffn_down")) return false;
  return layer < layers / 8 || layer >= layers * 7 / 8 || (layer - layers / 8) % 3 == 2;
}

/// Gives the format that a tensor should have, by its name.
using Choice = std::function<BlockFormat(const std::string&)>;

GgufFile quantized(GgufFile file, const Choice& choice, uint32_t file_type) {
  const bool is_model = gguf::kind_of(file.metadata) == FileKind::GgufModel;
  // Errors in the last layer go straight to the logits, and its input has a few features that dwarf the others.
  const std::string last_layer = file.find("output.weight") ? "output.weight" : "token_embd.weight";
  bool has_changed = false;
  for (GgufTensor& tensor : file.tensors) {
    if (is_model && !is_model_matrix(tensor.name)) continue;
    BlockFormat wanted = choice(tensor.name);
    if (is_model && tensor.name == last_layer && wanted != Q8_0) wanted = Q6_K;
    gguf::for_named("tensor", tensor.name, [&] {
      const std::optional<BlockFormat> chosen = choose_format(tensor, target_of(wanted));
      if (!chosen) return;
      Stowage::drop_if_mapped(std::exchange(tensor.data, quantize(tensor.numbers(), *chosen).frozen()));
      tensor.format = chosen;
      has_changed = true;
    });
  }
  if (is_model && has_changed) {
    file.metadata.set("general.file_type", file_type);
    file.metadata.set("general.quantization_version", kQuantizationVersion);
  }
  return file;
}

}  // namespace

GgufFile quantize_gguf(GgufFile file, BlockFormat format) {
  return quantized(std::move(file), [&](const std::string&) { return format; }, target_of(format).file_type);
}

GgufFile quantize_gguf(GgufFile file, std::string_view name) {
  std::string known;
  for (const Target& target : kTargets) {
    if (to_string(target.format) == name) return quantize_gguf(std::move(file), target.format);
    known += to_string(target.format) + ", ";
  }
  require(name == kMixName, "a GGUF file is quantized to {}or {}, not to \"{}\"", known, kMixName, name);
  require(gguf::kind_of(file.metadata) == FileKind::GgufModel,
          "{} chooses formats by a model's layers, and these tensors are no model; q4_k takes any", kMixName);
  const int64_t layers = file.metadata.integer(file.metadata.text(gguf::kArchitectureKey) + ".block_count");
  expect(layers > 0 && layers <= std::ssize(file.tensors), "its block_count cannot be {}", layers);
  const Choice mix = [&](const std::string& tensor) { return is_finer_in_mix(tensor, layers) ? Q6_K : Q4_K; };
  return quantized(std::move(file), mix, kMixFileType);
}

}  // namespace cotan
