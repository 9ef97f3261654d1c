// The roles that a stored tensor can have besides that of a weight.
#include "formats/onnx/import/roles.h"

#include <array>

#include "formats/onnx/import/tensor_patterns.h"

namespace cotan::onnx {
namespace {

struct FixedRole {
  std::string_view op_type;
  size_t first_input, last_input;
  std::string_view reason;
};
// clang-format off
constexpr FixedRole kFixedRoles[] = {
    {"BatchNormalization", 3, 4, kStatistics}, {"RotaryEmbedding", 1, 3, kRotary}, {"GroupQueryAttention", 7, 8, kRotary},
    {"MRotaryEmbedding", 2, 3, kRotary},
    {"QuantizeLinear", 1, 2, kQuantization}, {"DequantizeLinear", 1, 2, kQuantization},
    {"MatMulNBits", 2, 3, kQuantization}, {"GatherBlockQuantized", 2, 3, kQuantization}, {"MatMulBnb4", 2, 2, kQuantization},
    {"DynamicQuantizeMatMul", 2, 2, kQuantization}, {"MatMulIntegerToFloat", 2, 3, kQuantization},
    {"QAttention", 3, 4, kQuantization}, {"QEmbedLayerNormalization", 8, 12, kQuantization},
    {"DynamicQuantizeLSTM", 8, 10, kQuantization}, {"DynamicQuantizeLSTM", 5, 6, kInitialState},
    {"LSTM", 5, 6, kInitialState}, {"GRU", 5, 5, kInitialState}, {"RNN", 5, 5, kInitialState},
    {"LinearAttention", 3, 3, kInitialState}, {"CausalConvWithState", 3, 3, kInitialState},
    {"Resize", 1, 3, kSetting}, {"Upsample", 1, 1, kSetting}, {"Range", 0, 2, kSetting}, {"Clip", 1, 2, kSetting},
    {"Pow", 1, 1, kSetting}, {"Pad", 2, 2, kSetting}, {"Dropout", 1, 1, kSetting}, {"OneHot", 1, 2, kSetting},
    {"NegativeLogLikelihoodLoss", 2, 2, kSetting}, {"SoftmaxCrossEntropyLoss", 2, 2, kSetting},
    {"GridSample", 1, 1, kSetting}, {"STFT", 2, 2, kSetting},
};
// clang-format on

bool is_comparison(const NodeDef& node) {
  return is_any(node, {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"});
}

/// The role that an op gives whatever it reads at this input.
std::string_view fixed_role(const Use& use) {
  const std::string& op_type = use.node->op_type;
  if (op_type.starts_with("QLinear") || op_type == "QGemm") return kQuantization;
  for (const FixedRole& role : kFixedRoles) {
    if (role.op_type == op_type && use.input >= role.first_input && use.input <= role.last_input) return role.reason;
  }
  return {};
}

bool rearranges(const Use& use) { return use.input == 0 && is_rearrangement(*use.node); }
bool rescales(const Use& use) { return rearranges(use) || is_scaling(*use.node); }
bool subtracts(const Use& use) { return use.node->op_type == "Sub" && use.input == 1; }
bool divides_by(const Use& use) { return use.node->op_type == "Div" && use.input == 1; }
bool is_wave(const Use& use) { return is_any(*use.node, {"Sin", "Cos"}); }

bool is_power(const Flow& flow, const Use& use, double exponent) {
  const Tensor* stored = use.node->op_type == "Pow" && use.input == 0 ? flow.stored(use.partner()) : nullptr;
  return stored && is_all(*stored, exponent);
}

/// GeM pooling learns the power of features that it has made positive. Elsewhere the gradient would not be finite.
bool is_power_of_clamped(const Flow& flow, const Use& use) {
  const NodeDef* base = use.node->op_type == "Pow" && use.input == 1 ? flow.source(use.partner()) : nullptr;
  return base && is_any(*base, {"Clip", "Max"});
}

/// Whether the value is a matrix product of two activations, as scores are, perhaps scaled.
bool is_product_of_data(const Flow& flow, std::string_view name) {
  const NodeDef* node = flow.source(name);
  if (node && is_scaling(*node) && !node->inputs.empty()) node = flow.source(node->inputs[0]);
  return node && is_any(*node, {"MatMul", "FusedMatMul", "Einsum"}) &&
         std::ranges::all_of(node->inputs, [&](const std::string& input) { return flow.is_data(input); });
}

bool is_named_as_statistic(std::string_view name) {
  return has_word(name, {"mean", "means", "mu", "avg", "average", "median", "std", "stds", "stddev", "stdev", "sigma",
                         "deviation", "var", "variance", "min", "max", "running", "moving"});
}

bool is_named_as_weight(std::string_view name) {
  return has_word(name, {"weight", "weights", "bias", "gain", "gamma", "beta"}) && !is_named_as_statistic(name);
}

/// Whether the use is a step of x * a + b, and the other of a and b is named as a weight.
bool is_paired_with_weight(const Flow& flow, const Use& use) {
  const auto is_weight = [&](std::string_view name) {
    return flow.stored(name) && is_named_as_weight(flow.behind_rearrangements(name));
  };
  const NodeDef* before = flow.source(use.partner());
  if (use.node->op_type == "Add")
    return before && before->op_type == "Mul" && std::ranges::any_of(before->inputs, is_weight);
  // A factor that follows a shift belongs to that.
  if (use.node->op_type != "Mul" || (before && is_any(*before, {"Add", "Sub"}))) return false;
  return flow.feeds(use.result(),
                    [&](const Use& next) { return next.node->op_type == "Add" && is_weight(next.partner()); });
}

/// Zeros and one other value that sum rows of the data, as a graph's adjacency does. Of such matrices, only an identity
/// is a way to start a weight. One that an exporter computed may have weights folded into it.
bool is_adjacency(const Subject& subject) {
  const auto sums_rows = [](const Use& use) { return is_any(*use.node, {"MatMul", "Gemm"}) && use.input == 0; };
  return subject.provenance >= Provenance::Named && std::ranges::all_of(subject.meetings, sums_rows) &&
         long_axes(subject.value) > 1 && value_beside_zeros(subject.value) && !is_diagonal(subject.value);
}

/// The role that an op gives the tensor, unless that is one which a learned tensor can have, and this one is learned.
std::string_view role_at(const Subject& subject, const Use& use) {
  const std::string_view role = fixed_role(use);
  if (subject.provenance == Provenance::Parameter) return role == kQuantization ? role : "";
  return role == kInitialState && !is_uniform(subject.value) ? "" : role;
}

}  // namespace

bool shapes_attention(const Flow& flow, std::string_view name) {
  const auto multiplies_data = [&](const Use& use) {
    return is_any(*use.node, {"MatMul", "FusedMatMul", "Einsum"}) && flow.is_data(use.partner());
  };
  const auto stays_weights = [](const Use& use) {
    return is_selection(*use.node) || is_any(*use.node, {"Dropout", "Mul"});
  };
  const auto attends = [&](const Use& use) {
    if (use.node->op_type == "LinearAttention") return false;  // its decay is learned, and may start as a series
    if (use.node->op_type.ends_with("Attention")) return use.input > 2;
    return use.node->op_type == "Softmax" && flow.reaches(use.result(), multiplies_data, stays_weights);
  };
  return flow.reaches(name, attends, [&](const Use& use) {
    return is_selection(*use.node) || is_arithmetic(*use.node) ||
           is_any(*use.node, {"Neg", "Sum", "Max", "Sqrt", "Tanh"}) ||
           (multiplies_data(use) && flow.is_data(use.operand()));
  });
}

Roles::Roles(GraphDef& graph, const Flow& flow, const Provenances& provenances)
    : flow_(flow), provenances_(provenances) {
  for_each_stored(graph, [&](const std::string& name, StoredTensor& tensor) {
    if (!tensor.value || !is_float(tensor.value.dtype()) || !is_variance(name, tensor.value)) return;
    variances_.insert(name);
    flow.walk(name,
              [&](const Use& use) { return !flow.is_data(use.result()) && deviations_.insert(use.result()).second; });
  });
}

std::vector<Use> Roles::meetings(std::string_view name) const {
  std::vector<Use> found;
  flow_.walk(name, [&](const Use& use) {
    const bool meets = !fixed_role(use).empty() || is_comparison(*use.node) || flow_.is_data(use.result());
    if (meets) found.push_back(use);
    return !meets;
  });
  return found;
}

/// Something is divided by its root, with at most an epsilon added.
bool Roles::is_variance(std::string_view name, const Tensor& value) const {
  const auto inverts = [](const Use& use) { return divides_by(use) || use.node->op_type == "Reciprocal"; };
  const auto adds_epsilon = [&](const Use& use) {
    const Tensor* other = is_any(*use.node, {"Add", "Max"}) ? flow_.stored(use.partner()) : nullptr;
    return rearranges(use) || (other && other->element_count() == 1 && element_at(*other, 0) < 0.1);
  };
  const auto divides_by_root = [&](const Use& use) {
    const bool is_root = use.node->op_type == "Sqrt" || is_power(flow_, use, 0.5);
    return is_power(flow_, use, -0.5) || (is_root && flow_.reaches(use.result(), inverts, adds_epsilon));
  };
  // A lone number under a root is the width of an attention head.
  const bool is_vector = value.element_count() > 1 || has_word(name, {"var", "variance"});
  return is_vector && flow_.reaches(name, divides_by_root, adds_epsilon) && is_nowhere_negative(value);
}

/// (x - mean) / deviation, or the same multiplied out, as in x * scale + (beta - mean * scale).
bool Roles::is_mean(const Subject& subject) const {
  const auto meets_deviation = [&](const Use& use) {
    return is_scaling(*use.node) && deviations_.contains(use.partner());
  };
  const auto centres = [&](const Use& use) {
    const bool is_negated = use.node->op_type == "Neg";
    const auto goes_on = [&](const Use& next) { return rescales(next) || (is_negated && next.node->op_type == "Add"); };
    return (subtracts(use) || is_negated) && flow_.reaches(use.result(), meets_deviation, goes_on);
  };
  if (flow_.feeds(subject.name, centres)) return true;
  const auto only_shifts = [](const Use& use) { return is_any(*use.node, {"Add", "Sub"}); };
  const auto stays_stored = [&](const Use& use) { return rescales(use) && !flow_.is_data(use.result()); };
  return std::ranges::all_of(subject.meetings, only_shifts) &&
         flow_.reaches(subject.name, meets_deviation, stays_stored);
}

/// Whether it shifts or scales a raw input on its way to the first real layer.
bool Roles::standardises_input(const Subject& subject, const Use& use) const {
  if (!flow_.is_raw(use.result()) || deviations_.contains(use.operand())) return false;
  if (!subtracts(use) && !divides_by(use)) {
    // A mean may be a whole image, but a table that is added or multiplied is more likely a position embedding.
    if (long_axes(subject.value) > 1) return false;
    if (is_all(subject.value, is_scaling(*use.node) ? 1 : 0)) return false;  // it does nothing until it is trained
  }
  const auto is_first_layer = [](const Use& next) {
    return is_linear(*next.node) || is_any(*next.node, {"Einsum", "LSTM", "GRU", "RNN", "BatchNormalization"});
  };
  return flow_.reaches(use.result(), is_first_layer, [&](const Use& next) {
    return is_selection(*next.node) || (is_arithmetic(*next.node) && !flow_.is_data(next.partner()));
  });
}

/// (h - centre) / spread is a layer of its own where it stands between two others, under names that its author gave
/// and that are no statistics'. A norm's would be followed by a gain.
bool Roles::is_learned_pair(std::string_view centre, const Use& scaling) const {
  const auto may_be_learned = [&](std::string_view operand) {
    const std::string_view name = flow_.behind_rearrangements(operand);
    return provenances_.of(name, /*is_initializer=*/true) >= Provenance::Named && !is_named_as_statistic(name);
  };
  const auto is_gain = [&](const Use& next) {
    const Tensor* gain = next.node->op_type == "Mul" ? flow_.stored(next.partner()) : nullptr;
    return gain && gain->element_count() > 1;
  };
  const std::string& result = scaling.result();
  return !flow_.is_raw(result) && std::ranges::all_of(std::array{centre, scaling.partner()}, may_be_learned) &&
         !flow_.feeds(result, is_gain) &&
         flow_.reaches(result, [](const Use& next) { return is_layer(*next.node); }, [](const Use&) { return true; });
}

/// (x - mean) / std anywhere in a model, with both stored, or the same with a stored 1 / std.
bool Roles::standardises_features(const Subject& subject, const Use& use) const {
  const auto is_like_subject = [&](std::string_view name) {
    const Tensor* other = flow_.stored(name);
    return other && (other->element_count() > 1) == (subject.value.element_count() > 1) ? other : nullptr;
  };
  const auto is_spread = [&](const Use& next) {
    const bool scales = is_any(*next.node, {"Mul"}) || (next.node->op_type == "Div" && next.input == 0);
    const Tensor* spread = scales ? is_like_subject(next.partner()) : nullptr;
    return spread && is_nowhere_negative(*spread) && !is_learned_pair(subject.name, next);
  };
  // The centres and widths of radial basis functions are learned.
  const auto squares = [&](const Use& next) {
    return is_power(flow_, next, 2) || (next.node->op_type == "Mul" && next.partner() == next.operand());
  };
  if (flow_.reaches(use.result(), squares, rescales)) return false;
  if (subtracts(use)) return flow_.reaches(use.result(), is_spread, rescales);

  const NodeDef* before = is_scaling(*use.node) ? flow_.source(use.partner()) : nullptr;
  const bool is_centred =
      before && before->op_type == "Sub" && before->inputs.size() == 2 && is_like_subject(before->inputs[1]);
  if (!is_centred || !is_nowhere_negative(subject.value)) return false;
  if (is_learned_pair(before->inputs[1], {use.node, 1 - use.input})) return false;
  // A factor may have a learned gain folded into it, unless that gain follows.
  const auto is_gain = [&](const Use& next) { return next.node->op_type == "Mul" && is_like_subject(next.partner()); };
  return divides_by(use) || flow_.feeds(use.result(), is_gain);
}

bool Roles::standardises(const Subject& subject, const Use& use) const {
  // To standardise, or to undo that, has the graph and the values of any affine layer, so names have to tell.
  if (!is_arithmetic(*use.node) || is_named_as_weight(subject.name)) return false;
  if (standardises_input(subject, use))
    return is_named_as_statistic(subject.name) || !is_paired_with_weight(flow_, use);
  if (flow_.stored(use.operand()) != &subject.value) return false;
  return standardises_features(subject, use) || has_word(subject.name, {"mean", "std", "stddev", "stdev"});
}

bool Roles::is_quantization_scale(const Subject& subject) const {
  const auto is_rounded = [](const Use& use) { return is_any(*use.node, {"Round", "Floor"}); };
  const auto is_offset = [](const Use& use) { return is_any(*use.node, {"Add", "Clip"}); };
  return std::ranges::any_of(subject.meetings, [&](const Use& use) {
    if (!is_scaling(*use.node)) return false;
    const NodeDef* other = flow_.source(use.partner());
    if (other && is_any(*other, {"DynamicQuantizeLinear", "MatMulInteger", "ConvInteger"})) return true;
    return subject.value.element_count() == 1 && flow_.reaches(use.result(), is_rounded, is_offset);
  });
}

/// Exporters give a norm that has no weights ones and zeros, and spell group norm as a reshaped instance norm.
bool Roles::is_filler(const Subject& subject, const NodeDef& reader) const {
  const NodeDef* before = reader.inputs.empty() ? nullptr : flow_.producer(reader.inputs[0]);
  const bool is_group_norm = reader.op_type == "InstanceNormalization" && before && before->op_type == "Reshape";
  const bool is_suspect = subject.provenance == Provenance::Literal || (is_folded(subject.name) && is_norm(reader));
  return (is_suspect || is_group_norm) && is_uniform(subject.value);
}

/// Zeros and ones that multiply stored weights, or choose among them. A layer that is not pruned yet has only ones.
bool Roles::masks_weights(const Subject& subject) const {
  const bool has_gaps = value_beside_zeros(subject.value).value_or(0) > 0;
  if (!has_gaps && !(long_axes(subject.value) > 1 && is_all(subject.value, 1))) return false;
  return flow_.feeds(subject.name, [&](const Use& use) {
    if (flow_.is_data(use.result())) return false;
    if (use.node->op_type == "Where") return use.input == 0;
    const Tensor* weights = use.node->op_type == "Mul" ? flow_.stored(use.partner()) : nullptr;
    if (!weights || weights->element_count() < subject.value.element_count() || is_mask(*weights)) return false;
    return has_gaps || (weights->shape() == subject.value.shape() && !is_uniform(*weights));
  });
}

bool Roles::multiplies_positions(const Subject& subject) const {
  return flow_.feeds(subject.name, [&](const Use& use) {
    return (is_scaling(*use.node) || is_any(*use.node, {"MatMul", "Einsum"})) && flow_.is_position(use.partner());
  });
}

/// Frequencies that are to be learned may start evenly spaced, as Time2Vec's do. They multiply the data, and the fixed
/// ones that do so are geometric or harmonic.
bool Roles::starts_learned_frequencies(const Subject& subject) const {
  const auto multiplies_data = [&](const Use& use) {
    return is_any(*use.node, {"Mul", "MatMul", "Gemm"}) && flow_.stored(use.operand()) == &subject.value;
  };
  return subject.provenance >= Provenance::Named && is_evenly_spaced(subject.value) && !are_harmonics(subject.value) &&
         std::ranges::all_of(subject.meetings, multiplies_data) && !multiplies_positions(subject);
}

/// Frequencies, positions or angles that go into a sine or a cosine. Trained ones are no series, and their waves are
/// features for a layer; those of a rotary or sinusoidal encoding are multiplied or added.
bool Roles::is_frequencies(const Subject& subject) const {
  const auto makes_angles = [&](const Use& use) {
    return is_selection(*use.node) || is_arithmetic(*use.node) ||
           is_any(*use.node, {"MatMul", "Einsum", "Exp", "Neg", "Reciprocal", "Pow"});
  };
  const auto is_encoding = [&](const Use& use) {
    const auto is_linear_use = [](const Use& next) { return is_linear(*next.node); };
    return is_wave(use) &&
           !flow_.reaches(use.result(), is_linear_use, [](const Use& next) { return is_selection(*next.node); });
  };
  if (starts_learned_frequencies(subject)) return false;
  if (is_series(subject.value)) return flow_.reaches(subject.name, is_wave, makes_angles);
  return long_axes(subject.value) <= 1 && multiplies_positions(subject) &&
         flow_.reaches(subject.name, is_encoding, makes_angles);
}

std::string_view Roles::objection_to_table(const Subject& subject) const {
  const Tensor& value = subject.value;
  const auto any_meeting = [&](const UseTest& test) { return std::ranges::any_of(subject.meetings, test); };
  if (any_meeting([&](const Use& use) { return is_filler(subject, *use.node); })) return kFiller;
  if (masks_weights(subject)) return kPruningMask;
  if (is_sinusoid_table(value) || is_frequencies(subject)) return kRotary;
  if (is_adjacency(subject)) return kMask;

  // What a layer reads is its weight however it was initialised, as an identity or as a ramp.
  if (!any_meeting([](const Use& use) { return !is_layer(*use.node); })) return {};
  const auto is_bias = [&](const Use& use) {  // an LSTM's starts as ones for one gate and zeros for the rest
    return use.node->op_type == "Add" && flow_.stored(use.operand()) == &value && long_axes(value) == 1 &&
           is_nowhere_negative(value);
  };
  if (is_mask(value) && !std::ranges::all_of(subject.meetings, is_bias)) return kMask;
  if (value_beside_zeros(value) && any_meeting([](const Use& use) { return use.node->op_type == "Mul"; })) return kMask;
  if (is_distance_table(value) || is_grid(value)) return kPositions;
  const auto meets_scores = [&](const Use& use) { return is_product_of_data(flow_, use.partner()); };
  const bool is_on_positions = is_series(value) && (multiplies_positions(subject) || any_meeting(meets_scores) ||
                                                    shapes_attention(flow_, subject.name));
  return is_on_positions ? kPositions : "";
}

std::string_view Roles::objection(const Subject& subject) const {
  const std::vector<Use>& meetings = subject.meetings;
  const auto any_meeting = [&](const UseTest& test) { return std::ranges::any_of(meetings, test); };
  if (meetings.empty()) return flow_.is_output(subject.name) && subject.value.element_count() > 1 ? "" : kUnused;
  if (any_meeting([](const Use& use) { return fixed_role(use) == kStatistics; })) return kStatistics;

  const bool is_scalar = subject.value.element_count() == 1;
  const bool is_learned_power = is_scalar && subject.provenance == Provenance::Attribute &&
                                any_meeting([&](const Use& use) { return is_power_of_clamped(flow_, use); });
  if (is_learned_power) return {};
  for (const Use& use : meetings) {
    if (const std::string_view role = role_at(subject, use); !role.empty()) return role;
  }
  // A weight may be compared as well as used, as when its small elements are pruned.
  const size_t comparisons = std::ranges::count_if(meetings, [](const Use& use) { return is_comparison(*use.node); });
  if (comparisons == meetings.size() || (is_scalar && flow_.decides_shape(subject.name))) return kSetting;
  if (subject.provenance == Provenance::Parameter) {
    // The list does not say which parameters are frozen, and many models hold their position table as one.
    const bool is_read_by_layer = any_meeting([](const Use& use) { return is_layer(*use.node); });
    return !is_read_by_layer && is_sinusoid_table(subject.value) ? kRotary : "";
  }
  if (is_scalar && comparisons > 0) return kSetting;

  if (variances_.contains(subject.name) || is_mean(subject)) return kStatistics;
  if (is_quantization_scale(subject)) return kQuantization;
  if (is_scalar && !is_learned_scalar(flow_, subject)) return kScalar;
  if (const std::string_view reason = is_scalar ? "" : objection_to_table(subject); !reason.empty()) return reason;
  if (any_meeting([&](const Use& use) { return standardises(subject, use); })) return kStandardises;
  return subject.provenance == Provenance::Buffer ? kBuffer : "";
}

}  // namespace cotan::onnx
