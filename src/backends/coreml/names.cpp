// Names that Core ML accepts: unique identifiers that are none of its language's words.
#include <unordered_set>

#include "backends/coreml/ml_program.h"

namespace cotan::coreml {
namespace {

bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }

std::string as_identifier(std::string name) {
  std::ranges::replace_if(name, [](char c) { return !is_letter(c) && (c < '0' || c > '9'); }, '_');
  return !name.empty() && is_letter(name[0]) ? name : "var_" + name;
}

}  // namespace

void assign_names(MlProgram& program) {
  std::unordered_set<std::string> taken{"any",    "bf16",   "bool",  "dict",  "false",  "fp16",   "fp32",    "fp64",
                                        "func",   "int16",  "int32", "int64", "int8",   "list",   "program", "state",
                                        "string", "tensor", "true",  "tuple", "uint16", "uint32", "uint64",  "uint8"};
  const auto claim = [&](const std::string& wanted) {
    std::string name = wanted;
    for (int number = 2; !taken.insert(name).second; ++number) name = fmt::format("{}_{}", wanted, number);
    return name;
  };
  // A name that needs no change comes first, so that it never loses to one that was changed to look like it.
  for (const bool is_changed : {false, true}) {
    for (const auto* ports : {&program.inputs, &program.outputs}) {
      for (const MlProgram::Port& port : *ports) {
        const std::string identifier = as_identifier(port.source);
        if ((identifier != port.source) == is_changed) program.operations[port.operation].name = claim(identifier);
      }
    }
  }
  for (size_t index = program.operations.size(); index-- > 0;) {
    if (program.operations[index].name.empty()) continue;
    for (const MlProgram::Argument& argument : program.operations[index].arguments) {
      for (const size_t place : argument.values) {
        MlProgram::Operation& operand = program.operations[place];
        if (!operand.name.empty()) continue;
        const std::string stem = operand.node.empty() ? std::string(operand.type) : as_identifier(operand.node);
        operand.name = claim(fmt::format("{}_{}", stem, place));
      }
    }
  }
}

}  // namespace cotan::coreml
