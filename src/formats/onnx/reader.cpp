// Decodes a ModelProto and the messages inside it.
#include "formats/onnx/reader.h"

#include <cstring>

#include "formats/onnx/fields.h"
#include "formats/onnx/schema.h"

namespace cotan::onnx {
namespace {

constexpr int kMaxNesting = 32;  // of subgraphs; real models reach three or four, and every walk over them recurses
constexpr size_t kMaxParts = 5000000;  // a part of two bytes takes hundreds in memory

std::string read_domain(std::string_view text) { return std::string(text == "ai.onnx" ? "" : text); }

void read_opset(std::string_view message, Opsets& opsets) {
  std::string domain;
  int64_t version = 0;
  for (Fields field(message); field.next();) {
    switch (field.number()) {
      case opset_field::kDomain: domain = read_domain(field.bytes()); break;
      case opset_field::kVersion: version = field.integer(); break;
      default: field.skip();
    }
  }
  opsets[domain] = std::max(opsets[domain], version);
}

/// Exporters mark an axis that has no name in several ways. Two such axes need not agree.
Dim read_dim(std::string_view message) {
  Dim dim("");
  for (Fields field(message); field.next();) {
    if (field.number() == dim_field::kSize) {
      if (const int64_t size = field.integer(); size >= 0) dim = size;
    } else if (field.number() == dim_field::kName) {
      const std::string_view name = field.bytes();
      if (name != "?" && name != "None" && name != "-1") dim = Dim(std::string(name));
    } else {
      field.skip();
    }
  }
  return dim;
}

/// The contents of each field of that number.
std::vector<std::string_view> children(std::string_view message, uint32_t number) {
  std::vector<std::string_view> found;
  for (Fields field(message); field.next();) {
    if (field.number() == number) {
      found.push_back(field.bytes());
    } else {
      field.skip();
    }
  }
  return found;
}

void read_tensor_type(std::string_view message, ValueInfo& info) {
  for (Fields field(message); field.next();) {
    if (field.number() == tensor_type_field::kElement) {
      info.type = static_cast<ElementType>(field.integer());
    } else if (field.number() == tensor_type_field::kShape) {
      info.shape.emplace();
      for (const std::string_view dim : children(field.bytes(), shape_field::kDim))
        info.shape->push_back(read_dim(dim));
    } else {
      field.skip();
    }
  }
}

/// If `type` is that kind of container, replaces it by the type of what it holds.
bool unwrap(std::string_view& type, uint32_t container) {
  const std::vector<std::string_view> found = children(type, container);
  if (found.empty()) return false;
  const std::vector<std::string_view> held = children(
      found.back(), container == type_field::kMap ? uint32_t{map_type_field::kValue} : container_type_field::kElement);
  type = held.empty() ? "" : held.back();
  return true;
}

void read_type(std::string_view message, ValueInfo& info) {
  using enum ValueInfo::Kind;
  if (!message.empty()) info.kind = Other;
  const bool is_optional = unwrap(message, type_field::kOptional), is_sequence = unwrap(message, type_field::kSequence);
  const bool is_map = unwrap(message, type_field::kMap);
  for (const std::string_view tensor : children(message, type_field::kTensor)) {
    read_tensor_type(tensor, info);
    if (is_map) {
      info.kind = is_optional ? Other : is_sequence ? SequenceOfMaps : Map;
    } else if (is_sequence) {
      info.kind = is_optional ? OptionalSequence : Sequence;
    } else {
      info.kind = is_optional ? OptionalTensor : Tensor;
    }
  }
}

ValueInfo read_value_info(std::string_view message) {
  ValueInfo info;
  for (Fields field(message); field.next();) {
    if (field.number() == value_info_field::kName) {
      info.name = field.bytes();
    } else if (field.number() == value_info_field::kType) {
      read_type(field.bytes(), info);
      field.copy_to(info.other_fields);
    } else {
      field.keep_in(info.other_fields);
    }
  }
  return info;
}

void append_floats(std::string_view bytes, std::vector<float>& values) {
  for (; bytes.size() >= sizeof(float); bytes.remove_prefix(sizeof(float))) {
    std::memcpy(&values.emplace_back(), bytes.data(), sizeof(float));
  }
}

/// Writers may leave out a value that is zero or empty, and the oldest leave out the type.
void complete(Attribute& attribute) {
  using Type = Attribute::Type;
  if (attribute.type == Type::Undefined) {
    if (!attribute.floats.empty()) attribute.type = attribute.floats.size() == 1 ? Type::Float : Type::Floats;
    if (!attribute.ints.empty()) attribute.type = attribute.ints.size() == 1 ? Type::Int : Type::Ints;
    if (!attribute.strings.empty()) attribute.type = attribute.strings.size() == 1 ? Type::String : Type::Strings;
    if (!attribute.tensors.empty()) attribute.type = Type::Tensor;
    if (!attribute.graphs.empty()) attribute.type = Type::Graph;
  }
  if (attribute.type == Type::Float) attribute.floats.resize(1);
  if (attribute.type == Type::Int) attribute.ints.resize(1);
  if (attribute.type == Type::String) attribute.strings.resize(1);
}

/// Checks the limits in a pass that allocates nothing, so that a refusal is quick.
class Census {
 public:
  void model(std::string_view message) {
    walk(message, [&](Fields& field) {
      if (field.number() == model_field::kGraph) return graph(field.bytes());
      if (field.number() != model_field::kFunction) return field.skip();
      walk(field.bytes(), [&](Fields& inner) {
        if (inner.number() == function_field::kNode) return node(inner.bytes());
        inner.number() == function_field::kDefault ? attribute(inner.bytes()) : inner.skip();
      });
    });
  }

 private:
  void walk(std::string_view message, const std::function<void(Fields&)>& visit) {
    for (Fields field(message); field.next(); visit(field)) {
      if (field.is_message() && ++parts_ > kMaxParts)
        fail(ErrorKind::Unsupported, "it has more than the limit, {} nodes, attributes, names and tensors", kMaxParts);
    }
  }
  void graph(std::string_view message) {
    if (++depth_ > kMaxNesting) fail(ErrorKind::Unsupported, "its graphs nest deeper than the limit, {}", kMaxNesting);
    walk(message, [&](Fields& field) { field.number() == graph_field::kNode ? node(field.bytes()) : field.skip(); });
    --depth_;
  }
  void node(std::string_view message) {
    if (++nodes_ > kMaxNodes) fail(ErrorKind::Unsupported, "it has more than the limit, {} nodes", kMaxNodes);
    walk(message,
         [&](Fields& field) { field.number() == node_field::kAttribute ? attribute(field.bytes()) : field.skip(); });
  }
  void attribute(std::string_view message) {
    walk(message,
         [&](Fields& field) { field.number() == attribute_field::kGraph ? graph(field.bytes()) : field.skip(); });
  }

  size_t parts_ = 0, nodes_ = 0;
  int depth_ = 0;
};

class Reader {
 public:
  explicit Reader(const ModelFile& file) : file_(file) {}

  Model model() {
    Model model;
    bool has_graph = false;
    for (Fields field(text_of(file_.contents.bytes)); field.next();) {
      switch (field.number()) {
        case model_field::kIrVersion: model.ir_version = field.integer(); break;
        case model_field::kProducerName: model.producer = field.bytes(); break;
        case model_field::kOpset: read_opset(field.bytes(), model.opsets); break;
        case model_field::kFunction: model.functions.push_back(function(field.bytes())); break;
        case model_field::kGraph:
          model.graph = graph(field.bytes());
          has_graph = true;
          break;
        default: field.keep_in(model.other_fields);
      }
    }
    if (!has_graph) fail(ErrorKind::BadFile, "it has no graph: it is truncated, or not an ONNX model");
    if (model.opsets.empty()) fail(ErrorKind::BadFile, "it names no opset: it is truncated, or not an ONNX model");
    return model;
  }

 private:
  StoredTensor tensor(std::string_view message) const { return read_tensor(message, file_); }

  Attribute attribute(std::string_view message) {
    Attribute attribute;
    for (Fields field(message); field.next();) {
      switch (field.number()) {
        case attribute_field::kName: attribute.name = field.bytes(); break;
        case attribute_field::kType: attribute.type = static_cast<Attribute::Type>(field.integer()); break;
        case attribute_field::kReference: attribute.reference = field.bytes(); break;
        case attribute_field::kFloat:
        case attribute_field::kFloats: append_floats(field.fixed_width(sizeof(float)), attribute.floats); break;
        case attribute_field::kInt:
        case attribute_field::kInts: field.append_integers(attribute.ints); break;
        case attribute_field::kString:
        case attribute_field::kStrings: attribute.strings.emplace_back(field.bytes()); break;
        case attribute_field::kTensor: attribute.tensors.push_back(tensor(field.bytes())); break;
        case attribute_field::kGraph: attribute.graphs.push_back(graph(field.bytes())); break;
        default: field.keep_in(attribute.other_fields);
      }
    }
    complete(attribute);
    return attribute;
  }

  NodeDef node(std::string_view message) {
    NodeDef node;
    for (Fields field(message); field.next();) {
      switch (field.number()) {
        case node_field::kInput: node.inputs.emplace_back(field.bytes()); break;
        case node_field::kOutput: node.outputs.emplace_back(field.bytes()); break;
        case node_field::kName: node.name = field.bytes(); break;
        case node_field::kOpType: node.op_type = field.bytes(); break;
        case node_field::kDomain: node.domain = read_domain(field.bytes()); break;
        case node_field::kOverload: node.overload = field.bytes(); break;
        case node_field::kAttribute: node.attributes.push_back(attribute(field.bytes())); break;
        case node_field::kMetadata:
          if (const auto [key, value] = read_entry(field.bytes()); key == "pkg.torch.onnx.name_scopes") {
            node.name_scopes = value;
          }
          field.copy_to(node.other_fields);
          break;
        default: field.keep_in(node.other_fields);
      }
    }
    return node;
  }

  GraphDef graph(std::string_view message) {
    GraphDef graph;
    for (Fields field(message); field.next();) {
      switch (field.number()) {
        case graph_field::kName: graph.name = field.bytes(); break;
        case graph_field::kNode: graph.nodes.push_back(node(field.bytes())); break;
        case graph_field::kInitializer: graph.initializers.push_back(tensor(field.bytes())); break;
        case graph_field::kInput: graph.inputs.push_back(read_value_info(field.bytes())); break;
        case graph_field::kOutput: graph.outputs.push_back(read_value_info(field.bytes())); break;
        case graph_field::kValueInfo: graph.value_infos.push_back(read_value_info(field.bytes())); break;
        case graph_field::kSparseInitializer: fail(ErrorKind::Unsupported, "sparse initializers are not supported");
        default: field.keep_in(graph.other_fields);
      }
    }
    return graph;
  }

  FunctionDef function(std::string_view message) {
    FunctionDef function{.encoded = std::string(message)};
    for (Fields field(message); field.next();) {
      switch (field.number()) {
        case function_field::kName: function.name = field.bytes(); break;
        case function_field::kDomain: function.domain = read_domain(field.bytes()); break;
        case function_field::kOverload: function.overload = field.bytes(); break;
        case function_field::kInput: function.inputs.emplace_back(field.bytes()); break;
        case function_field::kOutput: function.outputs.emplace_back(field.bytes()); break;
        case function_field::kDefault: function.defaults.push_back(attribute(field.bytes())); break;
        case function_field::kNode: function.nodes.push_back(node(field.bytes())); break;
        case function_field::kOpset: read_opset(field.bytes(), function.opsets); break;
        default: field.skip();
      }
    }
    return function;
  }

  const ModelFile& file_;
};

}  // namespace

std::pair<std::string_view, std::string_view> read_entry(std::string_view message) {
  std::string_view key, value;
  for (Fields field(message); field.next();) {
    switch (field.number()) {
      case entry_field::kKey: key = field.bytes(); break;
      case entry_field::kValue: value = field.bytes(); break;
      default: field.skip();
    }
  }
  return {key, value};
}

Model read_model(const ModelFile& file) {
  try {
    Census().model(text_of(file.contents.bytes));
    return Reader(file).model();
  } catch (const protozero::end_of_buffer_exception&) {
    fail(ErrorKind::BadFile, "it ends inside a field: it is truncated, or not an ONNX model");
  } catch (const protozero::exception&) {
    fail(ErrorKind::BadFile, "it is not an ONNX model, or is damaged");
  }
}

}  // namespace cotan::onnx
