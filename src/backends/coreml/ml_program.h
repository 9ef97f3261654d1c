// An ML Program, the list of ops that a Core ML package holds.
#pragma once

#include "backends/coreml/conversion.h"

namespace cotan::coreml {

/// Opset CoreML7, for macOS 14 and iOS 17. Every operation has one result, and is known by its place in the list.
struct MlProgram {
  struct Argument {
    const char* parameter;
    std::vector<size_t> values;
  };
  struct Operation {
    std::string_view type;  ///< Empty for an input of the program.
    TensorType result;
    std::vector<Argument> arguments;
    Tensor value;      ///< Of a `const`, unless it is text.
    std::string text;  ///< Of a `const`.
    std::string node;  ///< The name of the model's node that it comes from.
    std::string name;  ///< Unique, and an identifier.
  };
  struct Port : Feature {
    size_t operation = 0;
  };

  std::string name;
  /// In dependency order. One that no output needs has no name, and is not written.
  std::vector<Operation> operations;
  std::vector<Port> inputs, outputs;
};

/// Spells out every argument, since macOS fills in no defaults.
MlProgram make_ml_program(const Conversion& conversion);

/// Names the inputs and outputs after their sources, as far as Core ML allows, and then the other live operations.
void assign_names(MlProgram& program);

}  // namespace cotan::coreml
