// Matches each node against the forms of a linear layer, and then keeps the weights that nothing else reads.
#include "formats/onnx/import/linear_layers.h"

#include <set>

#include "formats/onnx/import/flow.h"
#include "formats/onnx/nodes.h"
#include "formats/onnx/number_formats.h"

namespace cotan::onnx {
namespace {

/// Whether it is a plain product, with no factor and with its first operand as it is.
bool only_multiplies(const NodeDef& node) {
  return integer_of(node, "transA", 0) == 0 && integer_of(node, "transBatchA", 0) == 0 &&
         real_of(node, "alpha", 1) == 1;
}

/// One layer, with its weight as far as that layer shows it.
struct Match {
  LinearLayer layer;
  std::string codes, scales, zeros;       ///< Float weights are codes without scales.
  std::vector<Use> path;                  ///< The reads on the way from the codes to the result.
  int output_axis = 1;                    ///< Of the codes, where they are a matrix of weights.
  bool has_scale_for_each_output = true;  ///< Or one for all.
};

/// Where an op on 8-bit codes has its inputs. A result's zero point follows its scale.
struct OperatorForm {
  std::string_view op_type;
  size_t codes, scales, zeros;
  std::optional<size_t> input_scale, input_zero, result_scale;
};
// clang-format off
constexpr OperatorForm kOperatorForms[] = {
    {.op_type = "DynamicQuantizeMatMul", .codes = 1, .scales = 2, .zeros = 3},
    {.op_type = "MatMulIntegerToFloat", .codes = 1, .scales = 3, .zeros = 5, .input_scale = 2, .input_zero = 4},
    {.op_type = "QGemm", .codes = 3, .scales = 4, .zeros = 5, .input_scale = 1, .input_zero = 2, .result_scale = 7},
    {.op_type = "QLinearMatMul", .codes = 3, .scales = 4, .zeros = 5, .input_scale = 1, .input_zero = 2, .result_scale = 6},
};
// clang-format on

class Finder {
 public:
  explicit Finder(Source& source) : source_(source), flow_(source.file.graph) {
    for_each_stored(source.file.graph, [&](const std::string& name, StoredTensor& tensor) {
      const auto [entry, is_new] = stored_.emplace(name, &tensor);
      if (!is_new) entry->second = nullptr;  // subgraphs may each have one of that name
    });
  }

  std::vector<WeightWithLayers> run() && {
    std::map<std::string, std::vector<Match>> by_codes;
    for_each_graph(source_.file.graph, [&](const GraphDef& graph) {
      producers_.clear();
      for (const NodeDef& node : graph.nodes) {
        if (node.outputs.empty() || node.inputs.empty()) continue;
        producers_[node.outputs[0]] = &node;
        std::optional<Match> found = match(node);
        if (!found || !is_parameter(found->codes) || !(stored(found->scales) || has_floats(*found))) continue;
        if (found->layer.floats == ElementType::Undefined)
          found->layer.floats = stored(has_floats(*found) ? found->codes : found->scales)->type;
        by_codes[found->codes].push_back(std::move(*found));
      }
    });
    std::vector<WeightWithLayers> weights;
    for (const auto& [codes, matches] : by_codes) {
      const std::optional<Shape> shape = shape_of(matches[0]);
      const auto agrees = [&](const Match& each) { return shape_of(each) == shape && is_alike(each, matches[0]); };
      if (!shape || !std::ranges::all_of(matches, agrees) || !are_only_readers(matches)) continue;
      if (stored_.contains(codes + kUpdateA) || codes.ends_with(kUpdateA) || codes.ends_with(kUpdateB)) continue;
      WeightWithLayers& weight = weights.emplace_back(describe(matches, *shape));
      for (const Match& each : matches) weight.layers.push_back(each.layer);
    }
    return weights;
  }

 private:
  const StoredTensor* stored(std::string_view name) const {
    const auto found = stored_.find(name);
    return found == stored_.end() ? nullptr : found->second;
  }
  bool is_parameter(const std::string& name) const {
    return stored(name) && stored(name)->parameter == name && source_.parameters.contains(name);
  }
  /// A tied weight's other side would change with it.
  bool has_floats(const Match& found) const {
    const auto is_copy = [&](const TiedCopy& copy) { return copy.tie.original == found.codes; };
    return found.scales.empty() && is_any(*found.layer.product, {"MatMul", "Gemm"}) &&
           is_float(stored(found.codes)->value.dtype()) && std::ranges::none_of(source_.tied, is_copy);
  }
  /// The node of the graph that is being searched whose first output that is, if it is of that type.
  const NodeDef* produced_by(std::string_view op_type, std::string_view name) const {
    const auto found = producers_.find(name);
    return found != producers_.end() && found->second->op_type == op_type ? found->second : nullptr;
  }
  /// The node that gives a product's first input as codes, and a scale for them. Null if there is none.
  const NodeDef* dynamic_quantizer_of(const NodeDef& product) const {
    const NodeDef* quantize = produced_by("DynamicQuantizeLinear", product.inputs[0]);
    return quantize && quantize->outputs.size() > 1 ? quantize : nullptr;
  }

  // The forms.

  std::optional<Match> match(const NodeDef& node) const {
    if (is_any(node, {"MatMulNBits", "MatMulBnb4"})) return match_blocks(node);
    if (is_any(node, {"MatMul", "Gemm", "FusedMatMul"})) return match_product(node);
    if (node.op_type == "Mul") return match_scaled_sums(node);
    const auto* form = std::ranges::find(kOperatorForms, node.op_type, &OperatorForm::op_type);
    return form == std::end(kOperatorForms) ? std::nullopt : match_operator(node, *form);
  }

  static Match from_floats_to_floats(const NodeDef& node, size_t codes) {
    return {.layer = {&node, &node, {node.inputs[0]}, {node.outputs[0]}},
            .codes = input_of(node, codes),
            .path = {{&node, codes}},
            .output_axis = integer_of(node, "transB", 0) == 0};
  }

  static Match match_blocks(const NodeDef& node) {
    Match found = from_floats_to_floats(node, 1);
    found.scales = input_of(node, 2);
    found.zeros = input_of(node, 3);
    return found;
  }

  /// MatMul(x, W), where W is floats, a Cast of them or DequantizeLinear(codes), with transposes on either side.
  std::optional<Match> match_product(const NodeDef& node) const {
    if (!only_multiplies(node)) return {};
    Match found = from_floats_to_floats(node, 1);
    step_over_transposes(found);
    if (const NodeDef* cast = produced_by("Cast", found.codes)) {
      found.layer.floats = static_cast<ElementType>(integer_of(*cast, "to", 0));
      step_over(*cast, found);
      step_over_transposes(found);
      return found;
    }
    const NodeDef* dequantize = produced_by("DequantizeLinear", found.codes);
    if (!dequantize) return found;
    if (integer_of(*dequantize, "output_dtype", 0) != 0) return {};
    found.scales = input_of(*dequantize, 1);
    found.zeros = input_of(*dequantize, 2);
    const bool is_along_outputs = (integer_of(*dequantize, "axis", 1) & 1) == found.output_axis;
    found.has_scale_for_each_output = is_along_outputs && integer_of(*dequantize, "block_size", 0) == 0;
    step_over(*dequantize, found);
    step_over_transposes(found);
    return found;
  }

  /// Cast(MatMulInteger(DynamicQuantizeLinear(x), codes)) * (x's scale * the scales).
  std::optional<Match> match_scaled_sums(const NodeDef& node) const {
    for (const size_t side : {0, 1}) {
      const NodeDef* cast = produced_by("Cast", input_of(node, side));
      const NodeDef* factors = produced_by("Mul", input_of(node, 1 - side));
      const NodeDef* product = cast ? produced_by("MatMulInteger", cast->inputs[0]) : nullptr;
      const NodeDef* quantize = product ? dynamic_quantizer_of(*product) : nullptr;
      if (!quantize || !factors || factors->inputs.size() != 2) continue;
      const size_t own = factors->inputs[0] == quantize->outputs[1] ? 1 : 0;
      if (factors->inputs[1 - own] != quantize->outputs[1]) continue;
      Match found = from_floats_to_floats(*product, 1);
      found.layer = {product, &node, {quantize->inputs[0]}, {node.outputs[0]}};
      found.scales = factors->inputs[own];
      found.zeros = input_of(*product, 3);
      found.path.insert(found.path.end(), {{cast, 0}, {&node, side}});
      step_over_transposes(found);
      return found;
    }
    return {};
  }

  std::optional<Match> match_operator(const NodeDef& node, const OperatorForm& form) const {
    Match found = from_floats_to_floats(node, form.codes);
    found.scales = input_of(node, form.scales);
    found.zeros = input_of(node, form.zeros);
    step_over_transposes(found);
    Activations &input = found.layer.input, &result = found.layer.result;
    const NodeDef* quantize = dynamic_quantizer_of(node);
    if (quantize && form.input_scale && input_of(node, *form.input_scale) == quantize->outputs[1]) {
      input.name = quantize->inputs[0];
    } else if (form.input_scale && form.input_zero) {
      input.quantization = {input_of(node, *form.input_scale), input_of(node, *form.input_zero)};
    }
    if (form.result_scale && !input_of(node, *form.result_scale).empty())
      result.quantization = {input_of(node, *form.result_scale), input_of(node, *form.result_scale + 1)};
    const auto has_one_scale = [&](const Activations& each) {
      const StoredTensor* scale = each.quantization.empty() ? nullptr : stored(each.quantization[0]);
      return each.quantization.empty() || (scale && scale->value.element_count() == 1);
    };
    return only_multiplies(node) && has_one_scale(input) && has_one_scale(result) ? std::optional(found) : std::nullopt;
  }

  static void step_over(const NodeDef& node, Match& found) {
    found.path.push_back({&node, 0});
    found.codes = node.inputs[0];
  }

  void step_over_transposes(Match& found) const {
    while (const NodeDef* transpose = produced_by("Transpose", found.codes)) {
      const Attribute* order = transpose->find("perm");
      if (order && order->ints != Ints{1, 0}) return;
      step_over(*transpose, found);
      found.output_axis = 1 - found.output_axis;
    }
  }

  // The weights.

  static bool is_in_blocks(const Match& found) { return is_any(*found.layer.product, {"MatMulNBits", "MatMulBnb4"}); }

  static bool is_alike(const Match& a, const Match& b) {
    return a.scales == b.scales && a.zeros == b.zeros && a.output_axis == b.output_axis &&
           a.layer.product->op_type == b.layer.product->op_type;
  }

  /// [out, in], unless the file is at fault or the codes are no matrix.
  std::optional<Shape> shape_of(const Match& found) const {
    const NodeDef& node = *found.layer.product;
    Ints sizes = stated_shape(*stored(found.codes)).to_vector();
    if (is_in_blocks(found)) sizes = {integer_of(node, "N", 0), integer_of(node, "K", 0)};
    if (is_in_blocks(found) ? integer_of(node, "transB", 1) == 0 : found.output_axis == 1) std::ranges::reverse(sizes);
    const auto is_sensible = [](int64_t size) { return size > 0 && size < (1 << 28); };
    return sizes.size() == 2 && std::ranges::all_of(sizes, is_sensible) ? std::optional(Shape(sizes)) : std::nullopt;
  }

  bool are_only_readers(const std::vector<Match>& matches) const {
    std::set<std::pair<const NodeDef*, size_t>> known;
    std::set<std::string_view> names;
    for (const Match& each : matches) {
      for (const Use& use : each.path) {
        known.emplace(use.node, use.input);
        names.insert(use.operand());
      }
    }
    const auto is_known = [&](const Use& use) { return known.contains({use.node, use.input}); };
    return std::ranges::all_of(names, [&](std::string_view name) {
      return !flow_.is_output(name) && std::ranges::all_of(flow_.uses(name), is_known);
    });
  }

  UpdatableWeight describe(const std::vector<Match>& matches, const Shape& shape) const {
    const Match& first = matches[0];
    const NodeDef& node = *first.layer.product;
    UpdatableWeight weight{.name = first.codes, .shape = shape};
    if (has_floats(first)) {
      weight.coding = FloatCoding{.is_transposed = first.output_axis == 1, .is_imported = true};
      return weight;
    }
    const Tensor& scales = stored(first.scales)->value;
    if (is_parameter(first.scales)) weight.scales = first.scales;
    const auto is_own = [&](const std::string& name) {
      return name.empty() || (is_parameter(name) && flow_.uses(name).size() == matches.size());
    };
    if (node.op_type == "MatMulNBits" && input_of(node, 4).empty() && is_own(first.scales) && is_own(first.zeros)) {
      const int bits = static_cast<int>(std::clamp<int64_t>(integer_of(node, "bits", 4), 2, 8));
      const std::optional<int> zero = first.zeros.empty() ? std::optional(1 << (bits - 1)) : std::nullopt;
      weight.coding = GroupCoding{.bits = bits, .group = integer_of(node, "block_size", 0), .zero = zero};
      weight.zeros = first.zeros;
    } else if (!is_in_blocks(first) && !is_narrow(stored(first.codes)->type) &&
               (first.has_scale_for_each_output || scales.element_count() == 1)) {
      weight.coding = ByteCoding{.is_transposed = first.output_axis == 1,
                                 .constant_scales = weight.scales.empty() ? scales : Tensor()};
      // A static Gemm's bias is stored in terms of the scales.
      if (!is_any(node, {"Gemm", "QGemm"}) && is_own(first.scales) && is_parameter(first.zeros))
        weight.zeros = first.zeros;
    }
    return weight;
  }

  const Source& source_;
  const Flow flow_;
  std::unordered_map<std::string_view, const StoredTensor*> stored_;
  std::unordered_map<std::string_view, const NodeDef*> producers_;
};

}  // namespace

std::vector<WeightWithLayers> find_linear_layers(Source& source) { return Finder(source).run(); }

}  // namespace cotan::onnx
