// Small models and data for the training tests.
#pragma once

#include <gtest/gtest.h>

#include <cmath>

#include "cotan/layers.h"
#include "cotan/nn.h"
#include "cotan/trainer.h"

namespace cotan::training_test {

inline Value weight(Graph& g, const std::string& name, const Shape& shape, const ParamOptions& options = {}) {
  return g.param(name, Tensor::normal(shape, std::hash<std::string>()(name), 0.4), options);
}

inline Value dense(const Value& x, const std::string& name, int64_t size) {
  const NameScope scope(x.graph(), name);
  return matmul(x, weight(x.graph(), name + ".w", {x.shape()[-1], size})) + weight(x.graph(), name + ".b", {size});
}

/// From "x" [batch, 5] to three classes, with `between` after the first layer and `finish` at the end.
inline Func mlp(const Dim& batch = Dim("batch"), const std::function<Value(const Value&)>& between = nullptr,
                const std::function<Value(const Value&)>& finish = nullptr) {
  return {"mlp", [=](Graph& g) {
            const Value hidden = tanh(dense(g.input("x", {batch, 5}), "first", 8));
            const Value logits = dense(tanh(dense(between ? between(hidden) : hidden, "second", 6)), "head", 3);
            g.add_output("scores", finish ? finish(logits) : logits);
          }};
}

/// "x" and "y", where the class is the largest of the first three features.
inline Feeds samples(int64_t rows, uint64_t seed = 1) {
  const Tensor x = Tensor::normal({rows, 5}, seed);
  Ints y;
  for (int64_t row = 0; row < rows; ++row) {
    const float* features = x.data<float>().data() + row * 5;
    y.push_back(std::max_element(features, features + 3) - features);
  }
  return {{"x", x}, {"y", Tensor(y, {rows})}};
}

inline Feeds rows_of(Feeds data, int64_t begin, int64_t end) {
  for (Feed& feed : data) feed.value = feed.value.tensor.rows(begin, end);
  return data;
}

using Weights = std::map<std::string, std::vector<double>>;

inline Weights weights_of(const Trainer& trainer) {
  Weights weights;
  for (const auto& [name, value] : trainer.weights()) weights[name] = value.tensor.to_vector<double>();
  return weights;
}

inline std::vector<std::string> trained_names(const Trainer& trainer) {
  std::vector<std::string> names;
  for (const TrainedParam& param : trainer.trained()) names.push_back(param.name);
  return names;
}

inline void expect_near(const std::vector<double>& actual, const std::vector<double>& expected,
                        double tolerance = 1e-5) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t i = 0; i < actual.size(); ++i) ASSERT_NEAR(actual[i], expected[i], tolerance) << "element " << i;
}

inline void expect_same_weights(const Trainer& actual, const Trainer& expected, double tolerance = 1e-5) {
  Weights a = weights_of(actual);
  ASSERT_FALSE(a.empty());
  ASSERT_EQ(a.size(), expected.weights().size());
  for (const auto& [name, values] : weights_of(expected)) {
    SCOPED_TRACE(name);
    expect_near(a[name], values, tolerance);
  }
}

inline void expect_refusal(const std::function<void()>& action, const std::string& part) {
  try {
    action();
    ADD_FAILURE() << "nothing was thrown; expected: " << part;
  } catch (const Error& error) {
    EXPECT_NE(std::string(error.what()).find(part), std::string::npos) << error.what() << "\nlacks: " << part;
  }
}

}  // namespace cotan::training_test
