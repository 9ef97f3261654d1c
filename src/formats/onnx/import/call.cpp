// Checked access to a node's inputs and attributes, and finding its importer.
#include "formats/onnx/import/call.h"

#include "cotan/transforms.h"
#include "formats/onnx/import/ops/block_quantization.h"
#include "formats/onnx/import/scope.h"
#include "formats/onnx/import/strings.h"
#include "formats/onnx/nodes.h"
#include "transforms/known_values.h"

namespace cotan::onnx {
namespace {

Items to_items(const Value& value) { return {value}; }
Items to_items(const Values& values) { return {values.begin(), values.end()}; }
Items to_items(Items items) { return items; }

const char* describe_other(const Item& item) {
  if (item.strings) return "strings, not numbers";
  if (item.maps) return "maps, not a tensor";
  return item ? "a sequence, not a tensor" : "missing";
}

}  // namespace

Call::Call(Scope& scope, const NodeDef& definition, Items inputs)
    : graph(scope.graph()),
      node(definition),
      opset(definition.opset),
      check(definition.op_type, definition.display_name()),
      scope_(scope),
      inputs_(std::move(inputs)) {}

Items Call::build() const {
  if (is_on_strings(*this)) return build_on_strings(*this);
  return std::visit([&](auto build) { return to_items(build(*this)); },
                    find_importer(node.domain, node.op_type)->build);
}

const Item& Call::item(size_t input) const {
  static const Item& kAbsent = *new Item;
  return input < inputs_.size() ? inputs_[input] : kAbsent;
}

const Value& Call::operator[](size_t input) const {
  const Item& given = item(input);
  check(static_cast<bool>(given.tensor), "input {} is {}", input, describe_other(given));
  return given.tensor;
}

const Value& Call::of_rank(size_t input, int rank) const {
  const Value& value = operator[](input);
  check(value.rank() == rank, "\"{}\" must have rank {}, but is {}", node.inputs[input], rank, value.shape());
  return value;
}

Values Call::tensors() const {
  Values values = {operator[](0)};
  for (size_t i = 1; i < inputs_.size(); ++i) values.push_back(operator[](i));
  return values;
}

const Values& Call::sequence(size_t input) const {
  check(item(input).sequence != nullptr, "input {} must be a sequence", input);
  return *item(input).sequence;
}

Tensor Call::known(size_t input) const {
  const Value& value = operator[](input);
  return known(value, '"' + node.inputs[input] + '"');
}

Tensor Call::known(const Value& value, std::string_view role) const {
  if (UndecidedBranch::is_open(graph) && knowledge_of(value) == Knowledge::Computed)
    refuse(fmt::format("{} decides a shape in a branch that may not be taken", role));
  try {
    return known_value(value);
  } catch (const Error& error) {
    fail(error.kind(), "{}: {} decides a shape or a branch, so it must be known before the model runs: {}",
         describe_node(node.op_type, node.display_name()), role, error.what());
  }
}

int64_t Call::known_int(size_t input) const {
  const Ints values = known_ints(input);
  check(values.size() == 1, "\"{}\" must be one number, but has {}", node.inputs[input], values.size());
  return values[0];
}

std::optional<Ints> Call::attribute_or_input(std::string_view attribute, int64_t moved_in, size_t input) const {
  check_spelling(attribute, moved_in, input);
  if (opset < moved_in) return has(attribute) ? std::optional(ints(attribute)) : std::nullopt;
  return has_input(input) ? std::optional(known_ints(input)) : std::nullopt;
}

void Call::check_spelling(std::string_view attribute, int64_t moved_in, size_t input) const {
  check(opset < moved_in ? !has_input(input) : !has(attribute),
        "\"{}\" is an attribute before opset {} and an input from then on, and the model has opset {}", attribute,
        moved_in, opset);
}

const Attribute* Call::find(std::string_view attribute, bool is_required) const {
  const Attribute* found = node.find(attribute);
  check(found || !is_required, "the attribute \"{}\" is missing", attribute);
  return found;
}

int64_t Call::integer(std::string_view attribute, std::optional<int64_t> fallback) const {
  const Attribute* found = find(attribute, !fallback);
  if (!found) return *fallback;
  check(found->ints.size() == 1, "the attribute \"{}\" must be an integer", attribute);
  return found->ints[0];
}

bool Call::flag(std::string_view attribute, bool fallback) const {
  const int64_t value = integer(attribute, fallback);
  if (value != 0 && value != 1) refuse(fmt::format("{} {} is not supported, only 0 and 1", attribute, value));
  return value == 1;
}

double Call::real(std::string_view attribute, std::optional<double> fallback) const {
  const Attribute* found = find(attribute, !fallback);
  if (!found) return *fallback;
  check(found->floats.size() == 1, "the attribute \"{}\" must be a float", attribute);
  return found->floats[0];
}

std::string Call::text(std::string_view attribute, const char* fallback) const {
  const Attribute* found = find(attribute, !fallback);
  if (!found) return fallback;
  check(found->strings.size() == 1, "the attribute \"{}\" must be a string", attribute);
  return found->strings[0];
}

size_t Call::choice(std::string_view attribute, std::initializer_list<std::string_view> choices) const {
  if (!has(attribute)) return 0;
  const std::string given = text(attribute);
  const auto* found = std::find(choices.begin(), choices.end(), given);
  if (found == choices.end()) refuse(fmt::format("{} \"{}\" is not supported", attribute, given));
  return found - choices.begin();
}

int64_t Call::axis(int rank, std::optional<int64_t> fallback) const {
  return check.axis(integer("axis", fallback), rank);
}

DType Call::dtype(std::string_view attribute, std::optional<DType> fallback) const {
  if (fallback && integer(attribute, 0) == 0) return *fallback;
  const auto type = static_cast<ElementType>(integer(attribute));
  if (!to_dtype(type)) refuse(fmt::format("the type {} is not supported", type_name(type)));
  return *to_dtype(type);
}

template <class T>
std::vector<T> Call::list(std::string_view attribute, std::vector<T> Attribute::* values, std::string_view kind) const {
  const Attribute* found = node.find(attribute);
  if (!found) return {};
  const size_t count = found->ints.size() + found->floats.size() + found->strings.size() + found->tensors.size();
  check((found->*values).size() == count, "the attribute \"{}\" must be a list of {}", attribute, kind);
  return found->*values;
}

Ints Call::ints(std::string_view attribute) const { return list(attribute, &Attribute::ints, "integers"); }
std::vector<float> Call::reals(std::string_view attribute) const {
  return list(attribute, &Attribute::floats, "floats");
}
Strings Call::texts(std::string_view attribute) const { return list(attribute, &Attribute::strings, "strings"); }

const GraphDef& Call::subgraph(std::string_view attribute) const {
  const Attribute* found = find(attribute, true);
  check(found->graphs.size() == 1, "the attribute \"{}\" must be a graph", attribute);
  return found->graphs[0];
}

const Source& Call::source() const { return scope_.source(); }

Value Call::stored(const StoredTensor& tensor) const { return scope_.stored(tensor); }

ElementType Call::element_type(size_t input) const {
  const Value& value = operator[](input);
  const Scope::Narrow* narrow = scope_.find_narrow(input_of(node, input));
  return narrow ? narrow->type : to_element_type(value.dtype());
}

Value Call::packed(size_t input) const {
  const Scope::Narrow* narrow = scope_.find_narrow(input_of(node, input));
  return narrow && narrow->form == Scope::Narrow::Form::Stored ? scope_.find(node.inputs[input])->tensor : Value();
}

Value Call::constant(const Ints& values) const { return graph.constant(Tensor(values, {std::ssize(values)})); }

Value Call::constant(const std::vector<double>& values, DType dtype) const {
  return graph.constant(Tensor(values, {std::ssize(values)}).cast(dtype));
}

Items Call::run(const GraphDef& body, const Items& arguments) const {
  check(arguments.size() == body.inputs.size(), "the graph \"{}\" takes {} inputs, but is given {}", body.name,
        body.inputs.size(), arguments.size());
  for (const std::string& input : node.inputs) {
    const Scope::Narrow* narrow = scope_.find_narrow(input);
    if (narrow && std::ranges::count(body.inputs, narrow->type, &ValueInfo::type) == 0)
      refuse(fmt::format("its graph must declare that it takes {}", type_name(narrow->type)));
  }
  Scope inner = scope_.nested(body);
  for (size_t i = 0; i < arguments.size(); ++i) inner.define(body.inputs[i].name, arguments[i]);
  return inner.run();
}

Value Call::unrounded(const Value& quantized) const { return scope_.unrounded(quantized); }
void Call::set_unrounded(const Value& quantized, const Value& source) const { scope_.set_unrounded(quantized, source); }

void Call::refuse(std::string_view reason) const {
  fail(ErrorKind::Unsupported, "{}: {}", describe_node(node.op_type, node.display_name()), reason);
}

}  // namespace cotan::onnx
