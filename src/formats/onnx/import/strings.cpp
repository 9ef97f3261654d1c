// The ops that are the same for strings as for numbers, but for the axis of the bytes.
#include "formats/onnx/import/strings.h"

#include <charconv>
#include <cmath>

#include "cotan/boundary.h"
#include "formats/onnx/import/key_table.h"
#include "formats/onnx/stored_strings.h"

namespace cotan::onnx {
namespace {

bool holds_strings(const Item& item) { return static_cast<bool>(item.strings); }

int64_t greatest_width(const Call& op) {
  int64_t width = 0;
  for (const Item& input : op.items()) width = std::max(width, input.strings ? input.strings.shape()[-1] : 0);
  return width;
}

/// The op's results when each string is replaced by its row in a table of all of them.
struct Numbered {
  Items results;
  Value table;
};

Numbered run_numbered(const Call& op) {
  const int64_t width = greatest_width(op);
  Items inputs = op.items();
  Values tables;
  int64_t first = 0;
  const bool selects = op.node.op_type == "Where";
  for (size_t data = selects ? 1 : 0; data < (selects ? 3 : 1); ++data) {
    const Shape shape = shape_of_strings(strings_input(op, data));
    tables.push_back(reshape(with_width(strings_input(op, data), width), {shape.element_count(), width}));
    inputs[data] = reshape_to(op.graph.iota({shape.element_count()}) + first, shape);
    first += shape.element_count();
  }
  op.check(std::ranges::none_of(inputs, holds_strings), "only its data can be strings");
  return {op.with_inputs(std::move(inputs)).build(), concat(tables)};
}

/// For any op that only moves elements. The forms below are quicker, and show that rows stay apart.
Items rearrange(const Call& op) {
  auto [results, table] = run_numbered(op);
  for (Item& result : results) result = as_strings(gather(table, result.tensor));
  return results;
}

Items reshape_strings(const Call& op) {
  const Value& bytes = strings_input(op, 0);
  Ints sizes = run_numbered(op).results[0].tensor.shape().to_vector();
  sizes.push_back(bytes.shape()[-1]);
  return {as_strings(reshape(bytes, sizes))};
}

Items concat_strings(const Call& op) {
  const int64_t width = greatest_width(op);
  Values parts;
  for (size_t i = 0; i < op.input_count(); ++i) parts.push_back(with_width(strings_input(op, i), width));
  return {as_strings(concat(parts, op.axis(parts[0].rank() - 1)))};
}

Items gather_strings(const Call& op) {
  const Value& bytes = strings_input(op, 0);
  return {as_strings(gather(bytes, op[1], op.axis(bytes.rank() - 1, 0)))};
}

Items extract_strings(const Call& op) {
  const Value& bytes = strings_input(op, 0);
  return {as_strings(gather(with_rank(bytes, std::max(bytes.rank(), 3)), reshape(op[1], {-1}), -2))};
}

Items measure_strings(const Call& op) { return run_numbered(op).results; }
Items compare_strings(const Call& op) { return {equal_rows(strings_input(op, 0), strings_input(op, 1))}; }

Items constant_strings(const Call& op) {
  const Attribute& value = op.node.attributes[0];
  if (!value.tensors.empty()) return {as_strings(op.stored(value.tensors[0]))};
  const Shape shape = value.name == "value_string" ? Shape() : Shape{std::ssize(value.strings)};
  return {constant_item(op, stored_strings(value.strings, shape), true)};
}

std::string spell(double number) {
  if (std::isfinite(number)) return fmt::format("{:.8g}", number);
  return std::isnan(number) ? "NaN" : number > 0 ? "INF" : "-INF";
}

Item numbers_as_text(const Call& op) {
  const Tensor numbers = op.known(0);
  Strings texts;
  if (is_float(numbers.dtype())) {
    for (const double number : numbers.to_vector<double>()) texts.push_back(spell(number));
  } else {
    for (const int64_t number : numbers.to_vector<int64_t>())
      texts.push_back(numbers.dtype() == DType::U64 ? std::to_string(uint64_t(number)) : std::to_string(number));
  }
  return constant_item(op, from_strings(texts, numbers.shape()), true);
}

/// Whole numbers are read as such, since a double would round the large ones.
Value text_as_numbers(const Call& op, DType dtype) {
  std::vector<double> reals;
  Ints integers;
  for (const std::string& text : known_strings(op, 0)) {
    char* end = nullptr;
    if (is_integer(dtype)) {
      const char* start = text.c_str();
      integers.push_back(dtype == DType::U64 ? int64_t(std::strtoull(start, &end, 10)) : std::strtoll(start, &end, 10));
    }
    const size_t sign = text.starts_with('+') ? 1 : 0;
    const auto [last, error] = std::from_chars(text.data() + sign, text.data() + text.size(), reals.emplace_back());
    op.check(error == std::errc() && last == text.data() + text.size(), "\"{}\" is not a number", text);
    if (end && end != last) integers.back() = Scalar(reals.back()).as<int64_t>();
  }
  const Shape shape = shape_of_strings(strings_input(op, 0));
  return op.graph.constant((is_integer(dtype) ? Tensor(integers, shape) : Tensor(reals, shape)).cast(dtype));
}

bool casts_to_strings(const NodeDef& node) {
  const Attribute* to = node.op_type == "Cast" ? node.find("to") : nullptr;
  return to && to->ints == Ints{static_cast<int64_t>(ElementType::String)};
}

Items cast_strings(const Call& op) {
  const bool is_like = op.node.op_type == "CastLike";
  if (is_like ? bool(op.item(1).strings) : casts_to_strings(op.node))
    return {op.item(0).strings ? op.item(0) : numbers_as_text(op)};
  return {text_as_numbers(op, is_like ? op[1].dtype() : op.dtype("to"))};
}

bool is_constant_strings(const NodeDef& node) {
  if (node.op_type != "Constant" || node.attributes.size() != 1) return false;
  const Attribute& value = node.attributes[0];
  return value.tensors.empty() ? value.name.starts_with("value_string") : value.tensors[0].type == ElementType::String;
}

struct StringForm {
  std::string_view op_type;
  Items (*build)(const Call&);
  std::optional<size_t> gives_as = 0;  ///< The input whose type its results have.
};
// clang-format off
constexpr StringForm kStringForms[] = {
    {"Reshape", reshape_strings}, {"Flatten", reshape_strings}, {"Squeeze", reshape_strings},
    {"Unsqueeze", reshape_strings}, {"Concat", concat_strings}, {"Gather", gather_strings},
    {"ArrayFeatureExtractor", extract_strings},
    {"Transpose", rearrange}, {"Slice", rearrange}, {"Split", rearrange}, {"Expand", rearrange}, {"Tile", rearrange},
    {"GatherElements", rearrange}, {"GatherND", rearrange}, {"Compress", rearrange}, {"Where", rearrange, 1},
    {"Shape", measure_strings, std::nullopt}, {"Size", measure_strings, std::nullopt},
    {"Equal", compare_strings, std::nullopt}, {"Cast", cast_strings, std::nullopt}, {"CastLike", cast_strings, 1},
    {"Constant", constant_strings, std::nullopt},
};
// clang-format on

const StringForm* find_form(const NodeDef& node) {
  const auto* form = std::ranges::find(kStringForms, node.op_type, &StringForm::op_type);
  return form == std::end(kStringForms) ? nullptr : form;
}

bool has_string_values(const NodeDef& node) {
  const Attribute* values = node.find("values_tensor");
  if (values && !values->tensors.empty()) return values->tensors[0].type == ElementType::String;
  return node.find("values_strings") != nullptr;
}

}  // namespace

Item as_strings(Value bytes) {
  Item item;
  item.strings = std::move(bytes);
  return item;
}

Item constant_item(const Call& op, const Tensor& value, bool has_strings) {
  return has_strings ? as_strings(op.graph.constant(value)) : Item(op.graph.constant(value));
}

const Value& strings_input(const Call& op, size_t input) {
  op.check(static_cast<bool>(op.item(input).strings), "input {} must be strings", input);
  return op.item(input).strings;
}

Shape shape_of_strings(const Value& bytes) { return std::span(bytes.shape().begin(), bytes.shape().end() - 1); }

Strings known_strings(const Call& op, size_t input) {
  return to_strings(op.known(strings_input(op, input), "its text"));
}

bool is_on_strings(const Call& op) {
  if (std::ranges::none_of(op.items(), holds_strings)) return casts_to_strings(op.node) || is_constant_strings(op.node);
  return op.node.op_type != "Constant" && find_form(op.node);
}

Items build_on_strings(const Call& op) { return find_form(op.node)->build(op); }

bool gives_strings(const NodeDef& node, size_t output, const std::function<bool(const std::string&)>& is_strings) {
  const auto takes_strings = [&](size_t input) { return input < node.inputs.size() && is_strings(node.inputs[input]); };
  const std::string& op = node.op_type;
  if (casts_to_strings(node) || is_constant_strings(node)) return true;
  if (const StringForm* form = find_form(node)) return form->gives_as && takes_strings(*form->gives_as);
  if (output > 0) return false;
  if (op == "CategoryMapper") return !takes_strings(0);
  if (op == "LabelEncoder") return node.opset < 2 ? !takes_strings(0) : has_string_values(node);
  if (op.ends_with("Classifier")) {
    const Attribute* labels = node.find("classlabels_strings");
    return labels && !labels->strings.empty();
  }
  return op == "StringConcat" || op == "StringNormalizer" || op == "StringSplit" || op == "Tokenizer";
}

}  // namespace cotan::onnx
