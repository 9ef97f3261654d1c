// Importers for sequences and optional values. Both vanish at import: a sequence is a list of the graph's values.
#include "formats/onnx/import/call.h"

namespace cotan::onnx {
namespace {

/// The position that an input gives in the sequence, or else `last`, which is also the largest allowed.
int64_t position_in(const Call& op, size_t input, int64_t last) {
  const int64_t size = std::ssize(op.sequence(0)), given = op.has_input(input) ? op.known_int(input) : last;
  const int64_t position = given < 0 ? given + size : given;
  op.check(position >= 0 && position <= last, "position {} is outside a sequence of {}", given, size);
  return position;
}

Items sequence_insert(const Call& op) {
  Values tensors = op.sequence(0);
  tensors.insert(tensors.begin() + position_in(op, 2, std::ssize(tensors)), op[1]);
  return {Item(std::move(tensors))};
}

Items sequence_erase(const Call& op) {
  Values tensors = op.sequence(0);
  tensors.erase(tensors.begin() + position_in(op, 1, std::ssize(tensors) - 1));
  return {Item(std::move(tensors))};
}

Items split_to_sequence(const Call& op) {
  constexpr int64_t kMaxLength = 100000;  // each part is a node
  const int64_t axis = op.axis(op[0].rank(), 0), length = op[0].shape()[axis];
  if (op.has_input(1) && op[1].rank() > 0) return {Item(split(op[0], op.known_ints(1), axis))};
  const int64_t each = op.has_input(1) ? op.known_int(1) : 1;
  op.check(each > 0, "an axis of {} cannot be split into parts of {}", length, each);
  if (length / each > kMaxLength)
    fail(ErrorKind::Unsupported, "it gives {} parts, past the limit, {}", length / each, kMaxLength);
  Values parts;
  for (int64_t start = 0; start < length; start += std::min(each, length)) {
    const Value part = slice(op[0], axis, {start, start + std::min(each, length)});
    parts.push_back(op.has_input(1) || op.flag("keepdims", true) ? part : squeeze(part, {axis}));
  }
  return {Item(std::move(parts))};
}

Items sequence_map(const Call& op) {
  const GraphDef& body = op.subgraph("body");
  std::vector<Values> results(body.outputs.size());
  for (size_t position = 0; position < op.sequence(0).size(); ++position) {
    Items arguments = op.items();
    for (Item& argument : arguments) {
      if (!argument.sequence) continue;
      op.check(argument.sequence->size() == op.sequence(0).size(), "its sequences differ in length");
      argument = Item((*argument.sequence)[position]);
    }
    const Items outputs = op.run(body, arguments);
    for (size_t i = 0; i < outputs.size(); ++i) {
      op.check(static_cast<bool>(outputs[i].tensor), "its body must give tensors");
      results[i].push_back(outputs[i].tensor);
    }
  }
  return Items(results.begin(), results.end());
}

Value concat_from_sequence(const Call& op) {
  op.check(!op.sequence(0).empty(), "the sequence is empty");
  return (op.flag("new_axis") ? stack : concat)(op.sequence(0), op.integer("axis"));
}

Items pass_on(const Call& op) { return {op.item(0)}; }

constexpr Importer kImporters[] = {
    {"ConcatFromSequence", concat_from_sequence, "sequence", "axis new_axis"},
    {"Identity", pass_on},
    {"Optional", pass_on, "x", "type"},
    {"OptionalGetElement",
     [](const Call& op) {
       op.check(op.has_input(0), "the optional value is empty");
       return pass_on(op);
     }},
    {"OptionalHasElement", [](const Call& op) { return op.graph.full({}, op.has_input(0), DType::Bool); }},
    {"SequenceAt", [](const Call& op) { return op.sequence(0)[position_in(op, 1, std::ssize(op.sequence(0)) - 1)]; },
     "sequence position"},
    {"SequenceConstruct", [](const Call& op) { return Items{Item(op.tensors())}; }, "..."},
    {"SequenceEmpty", [](const Call&) { return Items{Item(Values())}; }, "", "dtype"},
    {"SequenceErase", sequence_erase, "sequence position"},
    {"SequenceInsert", sequence_insert, "sequence x position"},
    {"SequenceLength", [](const Call& op) { return op.graph.full({}, op.sequence(0).size(), DType::I64); }},
    {"SequenceMap", sequence_map, "...", "body"},
    {"SplitToSequence", split_to_sequence, "x split", "axis keepdims"},
};

}  // namespace

Importers sequence_importers() { return kImporters; }

}  // namespace cotan::onnx
