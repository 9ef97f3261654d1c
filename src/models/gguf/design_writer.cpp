// Writes a decoder's design into a GGUF file, and reads it again to find what was lost.
#include <cmath>

#include "ir/fail.h"
#include "models/gguf/design.h"
#include "models/gguf/keys.h"

namespace cotan::models {
namespace {

using namespace keys;
using Scaling = RotaryDesign::Scaling;

class DesignWriter {
 public:
  DesignWriter(GgufFile& file, const DecoderDesign& design, const Architecture& architecture)
      : file_(file), design_(design), architecture_(architecture) {}

  void write() {
    set_size(kLayers, design_.layers);
    set_size(kContext, design_.context);
    set_size(kVocabulary, design_.vocabulary);
    set_size(kWidth, design_.width);
    set_size(kMlpWidth, design_.mlp_width);
    set_size(kHeads, design_.heads);
    set_size(kKeyHeads, design_.key_heads);
    set_size(kKeySize, design_.head_size);
    set_size(kValueSize, design_.head_size);
    set_real(design_.norm.kind == NormDesign::Kind::Rms ? kRmsEps : kLayerEps, design_.norm.eps);
    if (architecture_.attention_cap > 0 && design_.attention_cap > 0) set_real(kAttentionCap, design_.attention_cap);
    if (architecture_.takes_logit_cap && design_.logit_cap > 0) set_real(kLogitCap, design_.logit_cap);
    write_windows();
    if (design_.rotary) write_rotary(*design_.rotary);
    if (design_.windowed_rotary && architecture_.period > 0) set_real(kWindowedBase, design_.windowed_rotary->base);
  }

 private:
  void set(Key key, GgufValue value) {
    file_.metadata.set(fmt::format("{}.{}", architecture_.name, key), std::move(value));
  }
  void set_size(Key key, int64_t size) { set(key, static_cast<uint32_t>(size)); }
  void set_real(Key key, double number) { set(key, static_cast<float>(number)); }
  void add_tensor(const char* name, const std::vector<double>& numbers) {
    file_.tensors.push_back({name, Tensor(numbers, {std::ssize(numbers)}).cast(DType::F32)});
  }

  void write_windows() {
    const auto first = std::ranges::find_if(design_.windows, [](const auto& window) { return window.has_value(); });
    if (first == design_.windows.end()) {
      if (architecture_.window > 0) set_size(kWindow, design_.context);
      return;
    }
    set_size(kWindow, **first);

    std::vector<bool> pattern, usual;
    for (int64_t layer = 0; layer < design_.layers; ++layer) {
      pattern.push_back(design_.windows[layer].has_value());
      usual.push_back(has_window_in_period(layer, architecture_.period));
    }
    if (pattern != usual) set(kWindowPattern, pattern);
  }

  void write_rotary(const RotaryDesign& rotary) {
    set_size(kRotarySize, rotary.size);
    set_real(kBase, rotary.base);
    const RotaryDesign usual;
    const bool is_usual_yarn = rotary.scaling == Scaling::Yarn && rotary.few_turns == usual.few_turns &&
                               rotary.many_turns == usual.many_turns && rotary.rounds_ramp == usual.rounds_ramp;
    const bool has_own_keys = rotary.divisors.empty() && (is_usual_yarn || rotary.scaling == Scaling::Linear);
    const bool is_scaled =
        !rotary.divisors.empty() || (rotary.scaling != Scaling::None && rotary.scaling != Scaling::Dynamic);
    double amplitude = rotary.amplitude;
    if (has_own_keys) {
      set(kScaling, is_usual_yarn ? "yarn" : "linear");
      set_real(kFactor, rotary.factor);
      if (is_usual_yarn) set_size(kOriginalContext, rotary.original_context);
      if (is_usual_yarn) amplitude /= yarn_amplitude(rotary.factor);
    } else if (rotary.scaling == Scaling::LongRope && architecture_.takes_long_divisors) {
      set(kScaling, "longrope");
      set_size(kOriginalContext, rotary.original_context);
      add_tensor(kLongDivisorsTensor, rotary.long_divisors);
      add_tensor(kShortDivisorsTensor, rotary.divisors);
    } else if (is_scaled && architecture_.takes_divisors) {
      add_tensor(kDivisorsTensor, slowdowns_of(rotary));
    }
    if (static_cast<float>(amplitude) != 1) set_real(kAmplitude, amplitude);
  }

  GgufFile& file_;
  const DecoderDesign& design_;
  const Architecture& architecture_;
};

/// But for rounding to f32.
bool is_close(double a, double b) { return std::abs(a - b) <= 1e-6 * std::abs(a); }

bool turn_alike(const RotaryDesign& a, const RotaryDesign& b, int64_t context) {
  const auto changes_at = [&](const RotaryDesign& rotary) {
    const bool changes = rotary.scaling == Scaling::Dynamic || rotary.scaling == Scaling::LongRope;
    return changes ? std::min(rotary.original_context, context) : context;
  };
  return a.size == b.size && is_close(a.base, b.base) && is_close(a.amplitude, b.amplitude) &&
         changes_at(a) == changes_at(b) && std::ranges::equal(slowdowns_of(a), slowdowns_of(b), is_close);
}

std::optional<int64_t> window_of(const DecoderDesign& design, int64_t layer) {
  return design.windows.empty() ? std::nullopt : design.windows[layer];
}

const RotaryDesign& rotary_of(const DecoderDesign& design, int64_t layer) {
  return window_of(design, layer) && design.windowed_rotary ? *design.windowed_rotary : *design.rotary;
}

void require_held(bool is_held, const Architecture& architecture, std::string_view what) {
  if (!is_held) fail(ErrorKind::Unsupported, "the architecture \"{}\" cannot hold {}", architecture.name, what);
}

}  // namespace

std::string_view first_difference(const DecoderDesign& design, const DecoderDesign& read) {
  if (design.activation != read.activation)
    return "its activation (hidden_act, hidden_activation or activation_function)";
  if (design.has_output_bias != read.has_output_bias) return "a bias on the attention's output (attention_bias)";
  if (design.has_mlp_bias != read.has_mlp_bias) return "biases in the MLP (mlp_bias)";
  if (design.has_tied_head != read.has_tied_head) return "a head that is not tied (tie_word_embeddings)";
  if (!is_close(design.embedding_scale, read.embedding_scale)) return "its scale of the embedding";
  if (!is_close(design.attention_cap, read.attention_cap)) return "its attn_logit_softcapping";
  if (!is_close(design.logit_cap, read.logit_cap)) return "its final_logit_softcapping";
  for (int64_t layer = 0; layer < design.layers; ++layer) {
    const auto reach = [&](const DecoderDesign& of) {
      return std::min(window_of(of, layer).value_or(of.context), of.context);
    };
    if (reach(design) != reach(read)) return "windows of several sizes";
    if (design.rotary && !turn_alike(rotary_of(design, layer), rotary_of(read, layer), design.context))
      return "its rotary scaling (rope_scaling or rope_parameters)";
  }
  return {};
}

double query_factor(const DecoderDesign& design, const Architecture& architecture, int64_t layer) {
  double scale = design.attention_scale.value_or(1 / std::sqrt(design.head_size));
  if (design.divides_scale_by_depth) scale /= static_cast<double>(layer + 1);
  const double factor = scale / implied_attention_scale(design, architecture);
  return static_cast<float>(factor) == 1 ? 1 : factor;
}

bool scales_queries(const DecoderDesign& design, const Architecture& architecture) {
  return design.has_scaled_queries || design.divides_scale_by_depth || query_factor(design, architecture, 0) != 1;
}

void write_design(GgufFile& file, const DecoderDesign& design, const Architecture& architecture) {
  require_held(architecture.sizes_heads || design.heads * design.head_size == design.width, architecture,
               "heads that do not divide the width (head_dim)");
  require_held(architecture.rotates_part || !design.rotary || design.rotary->size == design.head_size, architecture,
               "a rotation of part of each head (partial_rotary_factor)");
  DesignWriter(file, design, architecture).write();
  if (scales_queries(design, architecture)) file.metadata.set(kScaledQueriesKey, true);
  const std::string_view lost = first_difference(design, read_design(file, architecture, "its metadata", {}));
  require_held(lost.empty(), architecture, lost);
}

}  // namespace cotan::models
