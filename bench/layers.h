// What the benchmarks' networks are built from.
#pragma once

#include <cotan/cotan.h>

#include <cmath>

namespace cotan::cli {

/// Layers that declare their own parameters. A parameter's first value is the file's, or else seeded.
class Layers {
 public:
  Layers(Graph& graph, const TensorFile& data) : graph_(graph), data_(data) {}

  Value weight(const std::string& name, const Shape& shape, int64_t fan_in) {
    if (data_.tensors.contains(name)) return graph_.param(name, data_.tensors.at(name));
    return graph_.param(name, Tensor::normal(shape, graph_.params().size(), 1 / std::sqrt(fan_in)));
  }
  Value filled(const std::string& name, int64_t size, float value) {
    return graph_.param(name, Tensor::full({size}, value));
  }

  Value linear(const Value& x, const std::string& name, int64_t width) {
    const int64_t depth = x.shape()[-1];
    return matmul(x, transpose(weight(name + ".weight", {width, depth}, depth))) + filled(name + ".bias", width, 0);
  }
  Value conv(const Value& x, const std::string& name, int64_t channels, int64_t side, int64_t stride, bool has_bias) {
    const Value w = weight(name + ".weight", {channels, x.shape()[1], side, side}, x.shape()[1] * side * side);
    return conv2d(x, w, has_bias ? filled(name + ".bias", channels, 0) : Value(),
                  {.stride = {stride}, .padding = {side / 2}});
  }
  Value depthwise(const Value& x, const std::string& name, int64_t side, int64_t stride) {
    const Value w = weight(name + ".weight", {x.shape()[1], 1, side, side}, side * side);
    return conv2d(x, w, {.stride = {stride}, .padding = {side / 2}, .groups = x.shape()[1]});
  }
  Value normed_conv(const Value& x, const std::string& name, int64_t channels, int64_t side, int64_t stride) {
    return batch_norm_layer(conv(x, name, channels, side, stride, false), name + ".norm");
  }
  Value norm(const Value& x, const std::string& name) {
    return layer_norm(x, filled(name + ".weight", x.shape()[-1], 1), filled(name + ".bias", x.shape()[-1], 0));
  }
  Value grouped_norm(const Value& x, const std::string& name, int64_t groups) {
    const int64_t channels = x.shape()[1];
    return group_norm(x, filled(name + ".weight", channels, 1), filled(name + ".bias", channels, 0), {groups});
  }
  Value bidirectional_lstm(const Value& x, const std::string& name, int64_t width) {
    const auto weights = [&](const std::string& way) -> Values {
      return {weight(way + ".input", {4 * width, x.shape()[-1]}, x.shape()[-1]),
              weight(way + ".hidden", {4 * width, width}, width), filled(way + ".input.bias", 4 * width, 0),
              filled(way + ".hidden.bias", 4 * width, 0)};
    };
    const Values forward = weights(name + ".forward");
    return lstm(x, forward, {.reverse_weights = weights(name + ".reverse"), .batch_first = true}).y;
  }

 private:
  Graph& graph_;
  const TensorFile& data_;
};

}  // namespace cotan::cli
