// Encodes an ML Program as Core ML's Model message. Fields are numbered as in its Model.proto and MIL.proto.
#include <protozero/pbf_writer.hpp>

#include "backends/coreml/package.h"

namespace cotan::coreml {
namespace {

using Message = protozero::pbf_writer;
using Operation = MlProgram::Operation;

constexpr int kSpecification = 8;
constexpr const char* kOpset = "CoreML7";
constexpr int64_t kFewestInWeightFile = 10;  // as Apple's converter has it; this specification puts only floats there

// clang-format off
namespace model { enum { kVersion = 1, kDescription = 2, kProgram = 502 }; }
namespace description { enum { kInput = 1, kOutput = 10, kMetadata = 100, kSummary = 1 }; }
namespace feature { enum { kName = 1, kSummary = 2, kType = 3, kArray = 5, kIsOptional = 1000 }; }
namespace array { enum { kShape = 1, kDataType = 2, kIntDefault = 41, kFloatDefault = 51 }; }
namespace program { enum { kVersion = 1, kFunctions = 2 }; }
namespace function { enum { kInputs = 1, kOpset = 2, kBlocks = 3 }; }
namespace block { enum { kOutputs = 2, kOperations = 3 }; }
namespace operation { enum { kType = 1, kInputs = 2, kOutputs = 3, kAttributes = 5, kBindings = 1, kBindingName = 1 }; }
namespace variable { enum { kName = 1, kType = 2 }; }
namespace type { enum { kTensor = 1, kDataType = 1, kRank = 2, kDimensions = 3, kConstant = 1, kSize = 1 }; }
namespace value { enum { kType = 2, kImmediate = 3, kBlob = 5, kTensor = 1, kFileName = 1, kOffset = 2 }; }
namespace elements { enum { kFloats = 1, kInts = 2, kBools = 3, kStrings = 4, kBytes = 7, kValues = 1 }; }
namespace entry { enum { kKey = 1, kValue = 2 }; }

namespace data_type { enum { kBool = 1, kString = 2, kF16 = 10, kF32 = 11, kI32 = 23 }; }
namespace array_type { enum { kF16 = 0x10010, kF32 = 0x10020, kI32 = 0x20020 }; }
// clang-format on

/// Fills a message that lies down a path of fields, each within the one before.
void nest(Message& outer, std::initializer_list<uint32_t> path, const std::function<void(Message&)>& fill,
          size_t depth = 0) {
  Message inner(outer, path.begin()[depth]);
  depth + 1 == path.size() ? fill(inner) : nest(inner, path, fill, depth + 1);
}

void add_entry(Message& outer, uint32_t map, const char* key, const std::function<void(Message&)>& fill) {
  Message pair(outer, map);
  pair.add_string(entry::kKey, key);
  nest(pair, {entry::kValue}, fill);
}

/// A reader refuses text that is not UTF-8, which a model's names need not be. So it is escaped as in a URL.
std::string escaped(std::string_view text) {
  std::string result;
  for (const unsigned char c : text)
    result += c < 0x80 && c != '%' ? std::string(1, char(c)) : fmt::format("%{:02X}", c);
  return result;
}

void add_type(Message& outer, uint32_t field, const Operation& source) {
  nest(outer, {field, type::kTensor}, [&](Message& tensor) {
    const auto& [shape, dtype] = source.result;
    const int floats = dtype == DType::F32 ? data_type::kF32 : data_type::kF16;
    const int others = dtype == DType::I32 ? data_type::kI32 : data_type::kBool;
    tensor.add_enum(type::kDataType, !source.text.empty() ? data_type::kString : (is_float(dtype) ? floats : others));
    tensor.add_int64(type::kRank, shape.rank());
    for (const int64_t size : shape) {
      nest(tensor, {type::kDimensions, type::kConstant}, [&](Message& axis) { axis.add_uint64(type::kSize, size); });
    }
  });
}

void add_variable(Message& outer, uint32_t field, const Operation& source) {
  Message named(outer, field);
  named.add_string(variable::kName, source.name);
  add_type(named, variable::kType, source);
}

void add_elements(Message& tensor, const Operation& constant) {
  if (!constant.value) return Message(tensor, elements::kStrings).add_string(elements::kValues, constant.text);
  const Tensor& data = constant.value;
  if (data.dtype() == DType::I32) {
    const std::span<const int32_t> numbers = data.data<int32_t>();
    return Message(tensor, elements::kInts).add_packed_int32(elements::kValues, numbers.begin(), numbers.end());
  }
  // Packed floats and packed bools are encoded as their bytes.
  const int floats = data.dtype() == DType::F32 ? elements::kFloats : elements::kBytes;
  Message(tensor, data.dtype() == DType::Bool ? elements::kBools : floats)
      .add_bytes(elements::kValues, static_cast<const char*>(data.raw()), data.byte_count());
}

void add_attribute(Message& outer, const char* key, const Operation& constant, WeightFile& weights) {
  add_entry(outer, operation::kAttributes, key, [&](Message& attribute) {
    add_type(attribute, value::kType, constant);
    if (constant.value && is_float(constant.value.dtype()) && constant.value.element_count() >= kFewestInWeightFile) {
      Message blob(attribute, value::kBlob);
      blob.add_string(value::kFileName, "@model_path/weights/weight.bin");
      blob.add_uint64(value::kOffset, weights.add(constant.value));
    } else {
      nest(attribute, {value::kImmediate, value::kTensor}, [&](Message& tensor) { add_elements(tensor, constant); });
    }
  });
}

void add_operation(Message& body, const MlProgram& source, const Operation& op, WeightFile& weights) {
  Message message(body, block::kOperations);
  message.add_string(operation::kType, op.type.data(), op.type.size());
  for (const MlProgram::Argument& argument : op.arguments) {
    add_entry(message, operation::kInputs, argument.parameter, [&](Message& bindings) {
      for (const size_t place : argument.values) {
        Message(bindings, operation::kBindings).add_string(operation::kBindingName, source.operations[place].name);
      }
    });
  }
  add_variable(message, operation::kOutputs, op);
  add_attribute(message, "name", {.text = op.name}, weights);
  if (op.type == "const") add_attribute(message, "val", op, weights);
}

void add_function(Message& main, const MlProgram& source, WeightFile& weights) {
  for (const MlProgram::Port& input : source.inputs)
    add_variable(main, function::kInputs, source.operations[input.operation]);
  main.add_string(function::kOpset, kOpset);
  add_entry(main, function::kBlocks, kOpset, [&](Message& body) {
    for (const MlProgram::Port& output : source.outputs)
      body.add_string(block::kOutputs, source.operations[output.operation].name);
    for (const Operation& op : source.operations) {
      if (!op.type.empty() && !op.name.empty()) add_operation(body, source, op, weights);
    }
  });
}

void add_feature(Message& interface, uint32_t field, const MlProgram& source, const MlProgram::Port& port) {
  const Operation& op = source.operations[port.operation];
  const DType dtype = op.result.dtype;
  Message message(interface, field);
  message.add_string(feature::kName, op.name);
  message.add_string(feature::kSummary, escaped(port.source));
  Message kind(message, feature::kType);
  if (port.fill) kind.add_bool(feature::kIsOptional, true);
  Message elements(kind, feature::kArray);
  elements.add_packed_int64(array::kShape, op.result.shape.begin(), op.result.shape.end());
  const int floats = dtype == DType::F32 ? array_type::kF32 : array_type::kF16;
  elements.add_enum(array::kDataType, is_float(dtype) ? floats : array_type::kI32);
  if (port.fill && is_float(dtype)) elements.add_float(array::kFloatDefault, port.fill->as<float>());
  if (port.fill && !is_float(dtype)) elements.add_int32(array::kIntDefault, port.fill->as<int32_t>());
}

}  // namespace

Package encode(const MlProgram& source) {
  Package package;
  Message root(package.model);
  root.add_int32(model::kVersion, kSpecification);
  nest(root, {model::kDescription}, [&](Message& interface) {
    for (const MlProgram::Port& port : source.inputs) add_feature(interface, description::kInput, source, port);
    for (const MlProgram::Port& port : source.outputs) add_feature(interface, description::kOutput, source, port);
    Message(interface, description::kMetadata).add_string(description::kSummary, escaped(source.name));
  });
  nest(root, {model::kProgram}, [&](Message& whole) {
    whole.add_int64(program::kVersion, 1);
    add_entry(whole, program::kFunctions, "main", [&](Message& main) { add_function(main, source, package.weights); });
  });
  return package;
}

}  // namespace cotan::coreml
