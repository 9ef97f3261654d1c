// Static quantization of the main graph, in the QDQ form: each op that is to run on bytes stays a float op, between a
// DequantizeLinear for each input and a QuantizeLinear for its result. A runtime fuses the three.
#pragma once

#include "formats/onnx/quantize/storage.h"
#include "formats/onnx/quantize/trials.h"

namespace cotan::onnx {

/// Convolutions give bytes, and so do the sums, joins, pools and reshapes of those. Products take bytes and give
/// floats, since a transformer's residual stream has outliers that 8 bits cannot hold beside the rest.
class Calibrated {
 public:
  /// Only plans, and adds nothing to `out` or `storage`.
  Calibrated(const GraphDef& graph, const Layers& layers, Emitter& out, Storage& storage);

  /// The values whose ranges `set_ranges` needs, before the first `rewrite`.
  const Strings& observed() const { return observed_; }
  void set_ranges(Ranges ranges);
  /// Those that are rounded for the layer: its input, and perhaps its result.
  Strings rounded_for(const Layer& layer) const;

  /// Adds the nodes that take this one's place to `out`, in the graph's order. False for a node that it has no plan
  /// for.
  bool rewrite(const NodeDef& node);

 private:
  struct Step {
    const Layer* layer = nullptr;
    Strings inputs;  ///< The first of the node's, which are bytes.
    std::string output;
    DType dtype;
    bool gives_bytes = true;
  };
  /// value = (code - zero) * scale
  struct Coding {
    float scale;
    int zero;
  };

  void plan(const NodeDef& node, const Layer* layer);
  void plan_result(Step& step);
  void observe(const std::string& value);
  Coding coding_of(const std::string& value) const;
  void make_room_for_bias(const Layer& layer);

  std::string add_coder(const std::string& op_type, Strings inputs, AttributeList attributes = {});
  std::string round_trip(const std::string& value, const std::string& floats);
  std::string rounded_input(const std::string& value, DType dtype);
  std::string dequantized(const std::string& name, const std::string& codes, const Tensor& scales, DType dtype,
                          int axis);
  void add_weights(const Layer& layer, NodeDef& node);

  Wiring wiring_;
  Emitter& out_;
  Storage& storage_;
  std::unordered_map<const NodeDef*, Step> steps_;
  std::unordered_set<const NodeDef*> absorbed_;
  std::unordered_map<std::string, DType> results_;  ///< The values that are computed as bytes.
  std::map<std::string, std::string> ranged_by_;    ///< Every value with bytes, and whose range it has.
  Strings observed_;                                ///< Those that have their own, in the graph's order.
  Ranges ranges_;
  std::unordered_map<std::string, std::string> rounded_;  ///< The f32 value that each one's bytes stand for.
};

}  // namespace cotan::onnx
