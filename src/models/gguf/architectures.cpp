// The table of architectures, and the names of tensors, for reading and for writing.
#include "models/gguf/architectures.h"

#include <cstring>

#include "ir/fail.h"
#include "ir/stowage.h"

namespace cotan::models {
namespace {

constexpr Architecture kArchitectures[] = {
    {.name = "llama",
     .family = "llama",
     .sibling = "mistral",
     .permutes_rows = true,
     .takes_any_bias = true,
     .sizes_heads = true,
     .takes_divisors = true,
     .takes_long_divisors = true},
    {.name = "qwen2", .family = "qwen2"},
    {.name = "qwen3", .family = "qwen3", .sizes_heads = true},
    {.name = "gemma2",
     .family = "gemma2",
     .sizes_heads = true,
     .is_always_tied = true,
     .scales_embedding = true,
     .layers_of_odd_scale = 46,
     .attention_cap = 50,
     .logit_cap = 30,
     .takes_logit_cap = true,
     .period = 2,
     .window = 4096},
    {.name = "gemma3",
     .family = "gemma3_text",
     .sibling = "gemma3",
     .sizes_heads = true,
     .scales_embedding = true,
     .layers_of_odd_scale = 62,
     .takes_logit_cap = true,
     .period = 6,
     .windowed_base = 10000},
    {.name = "phi3", .family = "phi3", .rotates_part = true, .takes_long_divisors = true},
    {.name = "gpt2", .family = "gpt2", .takes_any_bias = true, .rotates = false},
};

/// Lists a design's tensors, a module at a time. A module whose name is empty is not in the design.
class Lister {
 public:
  Lister(const DecoderDesign& design, const Architecture& architecture)
      : design_(design), names_(design.names), permutes_rows_(architecture.permutes_rows) {}

  std::vector<TensorPlace> list() && {
    const std::string& prefix = names_.prefixes[0];
    enter("", prefix);
    add("token_embd", names_.embedding, {.shape = {design_.vocabulary, design_.width}});
    add("position_embd", names_.position_embedding, {.shape = {design_.context, design_.width}, .stays_f32 = true});
    for (int64_t layer = 0; layer < design_.layers; ++layer) {
      enter(fmt::format("blk.{}.", layer), fmt::format("{}{}.{}.", prefix, names_.layers, layer));
      add_attention(layer);
      add_mlp();
    }
    enter("", prefix);
    add_norm("output_norm", names_.final_norm, {.shape = {design_.width}});
    enter("", "");
    if (!design_.has_tied_head) add("output", names_.head, {.shape = {design_.vocabulary, design_.width}});
    return std::move(places_);
  }

 private:
  void add_attention(int64_t layer) {
    const int64_t width = design_.width, size = design_.head_size;
    const int64_t queries = design_.heads * size, keys = design_.key_heads * size;
    const int64_t query_rows = names_.query_norm.empty() ? queries : 0;  // a norm would undo a factor before it
    const bool has_bias = design_.has_query_key_value_bias;
    add_norm("attn_norm", names_.attention_norm, {.shape = {width}});
    if (names_.query_key_value.empty()) {
      const auto permuted = [&](int64_t heads) { return permutes_rows_ ? heads : 0; };
      add_linear("attn_q", names_.query, has_bias,
                 {.shape = {queries, width},
                  .permuted_heads = permuted(design_.heads),
                  .query_rows = query_rows,
                  .layer = layer});
      add_linear("attn_k", names_.key, has_bias,
                 {.shape = {keys, width}, .permuted_heads = permuted(design_.key_heads)});
      add_linear("attn_v", names_.value, has_bias, {.shape = {keys, width}});
    } else {
      add_linear("attn_qkv", names_.query_key_value, has_bias,
                 {.shape = {queries + 2 * keys, width}, .query_rows = query_rows, .layer = layer});
    }
    add_norm("attn_q_norm", names_.query_norm, {.shape = {size}, .query_rows = size, .layer = layer});
    add_norm("attn_k_norm", names_.key_norm, {.shape = {size}});
    add_linear("attn_output", names_.output, design_.has_output_bias, {.shape = {width, queries}});
    add_norm("post_attention_norm", names_.attention_result_norm, {.shape = {width}});
  }

  void add_mlp() {
    const int64_t width = design_.width, inner = design_.mlp_width;
    const bool has_bias = design_.has_mlp_bias;
    add_norm("ffn_norm", names_.mlp_norm, {.shape = {width}});
    if (names_.gate_up.empty()) {
      add_linear("ffn_gate", names_.gate, has_bias, {.shape = {inner, width}});
      add_linear("ffn_up", names_.up, has_bias, {.shape = {inner, width}});
    } else {
      add_linear("ffn_up", names_.gate_up, has_bias, {.shape = {2 * inner, width}});
    }
    add_linear("ffn_down", names_.down, has_bias, {.shape = {width, inner}});
    add_norm("post_ffw_norm", names_.mlp_result_norm, {.shape = {width}});
  }

  void add_linear(std::string_view name, const std::string& module, bool has_bias, TensorPlace weight) {
    TensorPlace bias = weight;
    weight.is_transposed = design_.has_transposed_matrices;
    bias.shape = {weight.shape[0]};
    add(name, module, std::move(weight));
    if (has_bias) add(name, module, std::move(bias), "bias");
  }

  void add_norm(std::string_view name, const std::string& module, TensorPlace weight) {
    const TensorPlace bias = weight;
    weight.has_one_added = design_.norm.adds_one;
    add(name, module, std::move(weight));
    if (design_.norm.kind == NormDesign::Kind::Layer) add(name, module, bias, "bias");
  }

  void add(std::string_view name, const std::string& module, TensorPlace place, std::string_view part = "weight") {
    if (module.empty()) return;
    place.name = fmt::format("{}{}.{}", file_scope_, name, part);
    place.parameter = fmt::format("{}{}.{}", parameter_scope_, module, part);
    place.stays_f32 |= place.shape.rank() == 1;
    places_.push_back(std::move(place));
  }

  void enter(std::string file_scope, std::string parameter_scope) {
    file_scope_ = std::move(file_scope);
    parameter_scope_ = std::move(parameter_scope);
  }

  const DecoderDesign& design_;
  const DecoderNames& names_;
  bool permutes_rows_;
  std::string file_scope_, parameter_scope_;
  std::vector<TensorPlace> places_;
};

template <class Bits>
void transpose_into(const Tensor& result, const Tensor& matrix) {
  constexpr int64_t kBand = 32;  // rows that are read together, so that writes fill whole cache lines
  const int64_t rows = matrix.shape()[0], columns = matrix.shape()[1];
  const auto* from = static_cast<const Bits*>(matrix.raw());
  auto* to = static_cast<Bits*>(result.mutable_raw());
  for (int64_t first = 0; first < rows; first += kBand) {
    const int64_t end = std::min(first + kBand, rows);
    for (int64_t column = 0; column < columns; ++column) {
      for (int64_t row = first; row < end; ++row) to[column * rows + row] = from[row * columns + column];
    }
  }
}

}  // namespace

const Architecture& architecture_named(std::string_view name) {
  std::string known;
  for (const Architecture& architecture : kArchitectures) {
    if (architecture.name == name) return architecture;
    known += fmt::format("{}{}", known.empty() ? "" : ", ", architecture.name);
  }
  fail(ErrorKind::Unsupported, "cotan lacks the architecture \"{}\"; it has {}", name, known);
}

const Architecture& architecture_of_family(std::string_view family) {
  for (const Architecture& architecture : kArchitectures) {
    if (architecture.family == family || architecture.sibling == family) return architecture;
  }
  fail(ErrorKind::Unsupported, "cotan knows no GGUF architecture for the family \"{}\"", family);
}

std::vector<TensorPlace> places_of(const DecoderDesign& design, const Architecture& architecture) {
  return Lister(design, architecture).list();
}

Tensor with_row_order(const Tensor& rows, int64_t heads, RowOrder order, Tensor result) {
  const Tensor source = Stowage::lease(rows);
  if (!result) result = Tensor::empty(rows.shape(), rows.dtype());
  const int64_t count = rows.shape()[0], size = count / heads;
  const size_t row_bytes = rows.byte_count() / count;
  const auto* from = static_cast<const std::byte*>(source.raw());
  auto* to = static_cast<std::byte*>(result.mutable_raw());
  for (int64_t row = 0; row < count; ++row) {
    const int64_t place = row % size, in_halves = row - place + place / 2 + place % 2 * (size / 2);
    const auto [target, origin] = order == RowOrder::Halves ? std::pair(in_halves, row) : std::pair(row, in_halves);
    std::memcpy(to + target * row_bytes, from + origin * row_bytes, row_bytes);
  }
  return result;
}

Tensor transposed(const Tensor& matrix) {
  const bool is_narrow = size_of(matrix.dtype()) == sizeof(uint16_t);
  const Tensor source = Stowage::lease(matrix).cast(is_narrow ? matrix.dtype() : DType::F32);
  Tensor result = Tensor::empty({source.shape()[1], source.shape()[0]}, source.dtype());
  is_narrow ? transpose_into<uint16_t>(result, source) : transpose_into<float>(result, source);
  return result;
}

}  // namespace cotan::models
