// Writes a decoder's design as ONNX nodes. `save_onnx` would fit a file to hundreds of builds, which for a deep model
// with a cache takes long. But a design says outright how it depends on its sizes.
//
// B is the batch, S the new tokens, P those of the past, and T = P + S. Heads are [B, H, S, D].
#include "models/onnx_export.h"

#include <cmath>

#include "formats/onnx/import/call.h"
#include "ir/fail.h"
#include "models/onnx_layers.h"

namespace cotan::models {
namespace {

using onnx::integer_attribute;
using onnx::list_attribute;
using onnx::Strings;
using Name = std::string;

constexpr int64_t kOpset = 20, kIrVersion = 9;  // as for other saved models
constexpr const char *kTokens = "input_ids", *kMask = "attention_mask", *kPositions = "position_ids";

struct Turns {
  Name cos, sin;  ///< [B, 1, S, rotary size].
};

class DecoderWriter {
 public:
  DecoderWriter(const Snapshot& model, std::optional<DType> dtype)
      : design_(model.design), names_(design_.names), layers_(out_, model, dtype) {}

  onnx::Model write(Strings& remarks) && {
    const Name& prefix = names_.prefixes[0];
    const Dim batch("batch_size"), sequence("sequence_length");
    add_input(kTokens, DType::I64, {batch, sequence});
    add_input(kMask, DType::I64, {batch, Dim("total_sequence_length")});
    add_input(kPositions, DType::I64, {batch, sequence});

    Name x = times(layers_.embedding(prefix + names_.embedding, kTokens), design_.embedding_scale);
    if (!names_.position_embedding.empty())
      x = out_.add("Add", {x, layers_.embedding(prefix + names_.position_embedding, kPositions)});
    for (int64_t layer = 0; layer < design_.layers; ++layer) {
      scope_ = fmt::format("{}{}.{}.", prefix, names_.layers, layer);
      x = out_.add("Add", {x, norm(names_.attention_result_norm, attention(norm(names_.attention_norm, x), layer))});
      x = out_.add("Add", {x, norm(names_.mlp_result_norm, mlp(norm(names_.mlp_norm, x)))});
    }
    x = layers_.norm(prefix + names_.final_norm, x);
    x = layers_.linear(design_.has_tied_head ? prefix + names_.embedding : names_.head, x, false);
    add_output("logits", capped(x, design_.logit_cap), {batch, sequence, design_.vocabulary});
    std::ranges::rotate(file_.graph.outputs, file_.graph.outputs.end() - 1);
    out_.apply_output_names();

    if (layers_.has_kept_blocks()) file_.opsets.emplace(onnx::kMicrosoftDomain, 1);
    if (layers_.dequantized() > 0) {
      remarks.push_back(
          fmt::format("{} tensors are written as the numbers that they stand for: of GGUF's blocks, ONNX Runtime reads "
                      "only q4_0 and q8_0.",
                      layers_.dequantized()));
    }
    return std::move(file_);
  }

 private:
  void add_input(const Name& name, DType dtype, Dims shape) {
    file_.graph.inputs.push_back(
        {out_.claim(name), onnx::ValueInfo::Kind::Tensor, onnx::to_element_type(dtype), {}, std::move(shape)});
  }
  void add_output(const Name& name, const Name& value, Dims shape) {
    out_.name_output(value, out_.claim(name));
    file_.graph.outputs.push_back(
        {name, onnx::ValueInfo::Kind::Tensor, onnx::ElementType::Float, {}, std::move(shape)});
  }

  Name real(double number) { return out_.scalar(number, DType::F32); }
  Name integer(int64_t number) { return out_.scalar(number, DType::I64); }
  Name reals(const std::vector<double>& numbers) {
    return out_.constant(Tensor(numbers, {std::ssize(numbers)}).cast(DType::F32));
  }
  Name times(const Name& x, double factor) { return factor == 1 ? x : out_.add("Mul", {x, real(factor)}); }
  Name capped(const Name& x, double cap) {
    return cap > 0 ? times(out_.add("Tanh", {out_.add("Div", {x, real(cap)})}), cap) : x;
  }
  /// A 0 keeps the size of its axis.
  Name reshape(const Name& x, const Ints& shape) { return out_.add("Reshape", {x, out_.integers(shape)}); }
  Name transpose(const Name& x, Ints order) {
    return out_.add("Transpose", {x}, {list_attribute("perm", std::move(order))});
  }
  Name unsqueeze(const Name& x, const Ints& axes) { return out_.add("Unsqueeze", {x, out_.integers(axes)}); }
  Name concat(Strings parts, int64_t axis) {
    return out_.add("Concat", std::move(parts), {integer_attribute("axis", axis)});
  }
  /// Of the last axis.
  Name slice(const Name& x, int64_t begin, int64_t end) {
    return out_.add("Slice", {x, out_.integers({begin}), out_.integers({end}), out_.integers({-1})});
  }
  Name length_of(const Name& input) { return out_.add("Gather", {out_.add("Shape", {input}), integer(1)}); }

  Name norm(const Name& module, const Name& x) { return module.empty() ? x : layers_.norm(scope_ + module, x); }
  Name linear(const Name& module, const Name& x) {
    return layers_.linear(scope_ + module, x, design_.has_transposed_matrices);
  }

  /// [B, 1, S, T]: 0 where a query sees a key. Elsewhere the lowest float, so that a row of padding stays finite.
  const Name& bias_for(std::optional<int64_t> window) {
    const auto [entry, is_new] = biases_.try_emplace(window);
    if (!is_new) return entry->second;
    out_.set_prefix("mask/");
    const Name total = length_of(kMask), past = out_.add("Sub", {total, length_of(kTokens)});
    const Name keys = out_.add("Range", {integer(0), total, integer(1)});
    const Name queries = unsqueeze(out_.add("Range", {past, total, integer(1)}), {1});
    Name sees = out_.add("LessOrEqual", {keys, queries});
    if (window)
      sees = out_.add("And", {sees, out_.add("Greater", {keys, out_.add("Sub", {queries, integer(*window)})})});
    sees = out_.add("And", {sees, unsqueeze(out_.cast(kMask, DType::Bool), {1, 2})});
    return entry->second = out_.add("Where", {sees, real(0), real(std::numeric_limits<float>::lowest())});
  }

  /// What a scaling goes by: as in Transformers, the batch's last position. A batch within the original context is not
  /// scaled, and there its shape answers, so that the tokens of a prompt stay apart and cotan can generate with it.
  Name scaled_length(const Name& original) {
    const Name total = out_.cast(length_of(kMask), DType::F32);
    const Name last = out_.add("ReduceMax", {out_.cast(kPositions, DType::F32)}, {integer_attribute("keepdims", 0)});
    return out_.add("Where", {out_.add("Greater", {total, original}), out_.add("Add", {last, real(1)}), total});
  }

  /// The turn of each pair at a position, as f32[size / 2].
  Name speeds_of(const RotaryDesign& rotary) {
    const auto powers = [&](double base, const std::vector<double>& divisors) {
      std::vector<double> speeds;
      for (const double divisor : divisors)
        speeds.push_back(std::pow(base, -2.0 * speeds.size() / rotary.size) / divisor);
      return reals(speeds);
    };
    Name usual = powers(rotary.base, slowdowns_of(rotary));
    const bool is_dynamic = rotary.scaling == RotaryDesign::Scaling::Dynamic;
    if (!is_dynamic && rotary.scaling != RotaryDesign::Scaling::LongRope) return usual;

    const Name original = real(rotary.original_context), length = scaled_length(original);
    if (!is_dynamic)
      return out_.add("Where",
                      {out_.add("Greater", {length, original}), powers(rotary.base, rotary.long_divisors), usual});
    // The base grows by growth^(size / (size - 2)).
    const Name stretch = out_.add("Div", {out_.add("Max", {length, original}), original});
    const Name growth = out_.add("Sub", {times(stretch, rotary.factor), real(rotary.factor - 1)});
    std::vector<double> exponents{0};
    for (int64_t pair = 1; pair < rotary.size / 2; ++pair) exponents.push_back(-2.0 * pair / (rotary.size - 2));
    return out_.add("Mul", {usual, out_.add("Pow", {growth, reals(exponents)})});
  }

  const Turns& turns_for(const RotaryDesign& rotary) {
    const auto [entry, is_new] = turns_.try_emplace(&rotary);
    if (!is_new) return entry->second;
    out_.set_prefix("rotary/");
    const Name pairs = out_.add("Mul", {unsqueeze(out_.cast(kPositions, DType::F32), {2}), speeds_of(rotary)});
    const Name angles = unsqueeze(concat({pairs, pairs}, -1), {1});
    return entry->second = {times(out_.add("Cos", {angles}), rotary.amplitude),
                            times(out_.add("Sin", {angles}), rotary.amplitude)};
  }

  Name rotate(const Name& heads, const RotaryDesign& rotary) {
    const int64_t size = rotary.size;
    const Turns& turns = turns_for(rotary);
    const Name x = size == design_.head_size ? heads : slice(heads, 0, size);
    const Name swapped = concat({out_.add("Neg", {slice(x, size / 2, size)}), slice(x, 0, size / 2)}, -1);
    const Name turned = out_.add("Add", {out_.add("Mul", {x, turns.cos}), out_.add("Mul", {swapped, turns.sin})});
    return size == design_.head_size ? turned : concat({turned, slice(heads, size, design_.head_size)}, -1);
  }

  /// Joins keys or values to their past, gives those out, and repeats them for each head of a group.
  Name with_past(const Name& fresh, int64_t layer, std::string_view kind) {
    const auto shape = [&](const char* length) {
      return Dims{Dim("batch_size"), design_.key_heads, Dim(length), design_.head_size};
    };
    const Name past = fmt::format("past_key_values.{}.{}", layer, kind);
    add_input(past, DType::F32, shape("past_sequence_length"));
    Name all = concat({past, fresh}, 2);
    add_output(fmt::format("present.{}.{}", layer, kind), all, shape("total_sequence_length"));
    if (design_.key_heads == design_.heads) return all;
    const Name copies =
        out_.add("Expand", {unsqueeze(all, {2}), out_.integers({1, 1, design_.heads / design_.key_heads, 1, 1})});
    return reshape(copies, {0, design_.heads, -1, design_.head_size});
  }

  std::array<Name, 3> project(const Name& x) {
    if (names_.query_key_value.empty())
      return {linear(names_.query, x), linear(names_.key, x), linear(names_.value, x)};
    const int64_t queries = design_.heads * design_.head_size, keys = design_.key_heads * design_.head_size;
    const Name all = linear(names_.query_key_value, x);
    return {slice(all, 0, queries), slice(all, queries, queries + keys),
            slice(all, queries + keys, queries + 2 * keys)};
  }

  Name attention(const Name& x, int64_t layer) {
    const std::optional<int64_t> window = design_.windows[layer];
    const std::optional<RotaryDesign>& rotary =
        window && design_.windowed_rotary ? design_.windowed_rotary : design_.rotary;
    const auto heads_of = [&](const Name& rows, int64_t heads, const Name& head_norm) {
      return transpose(norm(head_norm, reshape(rows, {0, 0, heads, design_.head_size})), {0, 2, 1, 3});
    };
    auto [q, k, v] = project(x);
    q = heads_of(q, design_.heads, names_.query_norm);
    k = heads_of(k, design_.key_heads, names_.key_norm);
    v = heads_of(v, design_.key_heads, "");
    const Name& bias = bias_for(window);
    if (rotary) turns_for(*rotary);

    out_.set_prefix(scope_ + "attention/");
    if (rotary) q = rotate(q, *rotary), k = rotate(k, *rotary);
    k = with_past(k, layer, "key");
    v = with_past(v, layer, "value");
    double scale = design_.attention_scale.value_or(1 / std::sqrt(design_.head_size));
    if (design_.divides_scale_by_depth) scale /= static_cast<double>(layer + 1);
    const Name scores =
        capped(times(out_.add("MatMul", {q, transpose(k, {0, 1, 3, 2})}), scale), design_.attention_cap);
    const Name y = out_.add("MatMul", {out_.add("Softmax", {out_.add("Add", {scores, bias})}), v});
    return linear(names_.output, reshape(transpose(y, {0, 2, 1, 3}), {0, 0, design_.heads * design_.head_size}));
  }

  Name activate(const Name& x) {
    switch (design_.activation) {
      case Activation::Silu: return out_.add("Mul", {x, out_.add("Sigmoid", {x})});
      case Activation::Gelu: return out_.add("Gelu", {x});
      case Activation::GeluTanh: return out_.add("Gelu", {x}, {onnx::text_attribute("approximate", "tanh")});
      case Activation::Relu: return out_.add("Relu", {x});
      case Activation::Tanh: return out_.add("Tanh", {x});
      case Activation::Mish: return out_.add("Mish", {x});
      default: fail(ErrorKind::Unsupported, "cotan cannot write its activation (hidden_act)");
    }
  }

  Name mlp(const Name& x) {
    if (!names_.gate_up.empty()) {
      const int64_t width = design_.mlp_width;
      const Name both = linear(names_.gate_up, x);
      return linear(names_.down, out_.add("Mul", {activate(slice(both, 0, width)), slice(both, width, 2 * width)}));
    }
    if (names_.gate.empty()) return linear(names_.down, activate(linear(names_.up, x)));
    return linear(names_.down, out_.add("Mul", {activate(linear(names_.gate, x)), linear(names_.up, x)}));
  }

  const DecoderDesign& design_;
  const DecoderNames& names_;
  onnx::Model file_{
      .ir_version = kIrVersion, .producer = "cotan", .opsets = {{"", kOpset}}, .graph = {.name = design_.family}};
  onnx::Emitter out_{file_.graph, kOpset};
  OnnxLayers layers_;
  Name scope_;  ///< Of the layer that is being written.
  std::map<std::optional<int64_t>, Name> biases_;
  std::map<const RotaryDesign*, Turns> turns_;
};

}  // namespace

onnx::Model onnx_of(const Snapshot& model, std::optional<DType> dtype, std::vector<std::string>& remarks) {
  return DecoderWriter(model, dtype).write(remarks);
}

}  // namespace cotan::models
