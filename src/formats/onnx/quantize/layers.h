// The nodes of a model that have a matrix of weights, in one form whatever the op and however the file stores it.
#pragma once

#include <deque>
#include <unordered_set>

#include "cotan/onnx_quantization.h"
#include "formats/onnx/nodes.h"
#include "formats/onnx/source.h"

namespace cotan::onnx {

/// Who reads each value of one graph, and which values are stored.
class Wiring {
 public:
  /// A stored tensor, as a value that comes from it by nodes that only rename, convert or transpose.
  struct Constant {
    const StoredTensor* stored;
    std::string name;
    DType dtype;
    bool is_transposed = false;
  };

  /// `outer` is that of the graph around it.
  Wiring(const GraphDef& graph, const Wiring* outer);

  /// Null for a value that is not constant.
  const Constant* constant(const std::string& name) const;
  /// Empty unless the value is constant, with a float for each channel.
  std::vector<float> channel_values(const std::string& name, int64_t channels) const;
  bool is_output(const std::string& name) const { return outputs_.contains(name); }
  /// Null unless one node of the standard's domain reads the value, once, and it is no output.
  const NodeDef* only_reader(const std::string& name) const;

 private:
  void follow(const NodeDef& node);

  const Wiring* outer_;
  std::unordered_map<std::string, Constant> constants_;
  std::unordered_map<std::string, std::vector<const NodeDef*>> readers_;
  std::unordered_set<std::string> outputs_;
};

/// Weights with a row for each output channel, or for each entry of a table. Layers that share weights share this.
struct Matrix {
  std::string name;
  Tensor stored;
  bool is_transposed = false;  ///< Whether `stored` is [K, N].
  std::vector<float> factors;  ///< For the rows, from a folded batch norm. May be empty.
  bool is_multiplied = false, is_gathered = false;

  int64_t rows() const { return stored.shape()[is_transposed ? 1 : 0]; }
  int64_t depth() const { return stored.element_count() / rows(); }
  /// f32 [N, K]. Throws if one is not finite.
  Tensor weights() const;
};

struct Layer {
  enum class Kind { Product, Convolution, Table };

  const NodeDef* node;
  Kind kind = Kind::Product;
  Shape shape;            ///< Of the weights, as the node reads them.
  std::string objection;  ///< Why it stays as it is. What follows is only for the others.

  DType dtype = DType::F32;
  Matrix* matrix = nullptr;
  std::string input, output;
  /// f32 [N], in place of the node's last input. Without it any such input stays, as do Gemm's factors.
  Tensor bias;
  const NodeDef* norm = nullptr;  ///< A batch norm that has been folded in.
  bool is_sensitive = false;      ///< Whether one range for all of its input would cost too much accuracy.
};

/// It points into the source.
class Layers {
 public:
  Layers(const Source& source, Quantization quantization, bool is_calibrated);

  /// In the file's order.
  const std::deque<Layer>& all() const { return layers_; }
  /// Null unless the node is to be quantized.
  const Layer* of(const NodeDef& node) const;
  bool is_folded(const NodeDef& node) const { return folded_.contains(&node); }

  /// Keeps a layer from being rounded by fixed ranges: a product goes in groups, and a convolution stays as it is.
  void spare(const Layer& layer);

 private:
  void search(const GraphDef& graph, const Wiring* outer, bool is_calibrated);
  void consider(const NodeDef& node, const Wiring& wiring, bool is_calibrated);
  std::string objection(const Layer& layer, const Wiring::Constant& weights, bool is_calibrated) const;
  Matrix& matrix_for(const Wiring::Constant& weights, bool is_transposed, std::vector<float> factors);
  void tie_copies();

  const Source& source_;
  Quantization quantization_;
  std::deque<Layer> layers_;
  std::deque<Matrix> matrices_;
  std::map<std::pair<const StoredTensor*, bool>, Matrix*> shared_;
  std::unordered_map<const NodeDef*, Layer*> quantized_;
  std::unordered_set<const NodeDef*> folded_;
};

}  // namespace cotan::onnx
