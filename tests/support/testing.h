// What the tests share: the devices to run on, seeded data, and comparisons.
#pragma once

#include <gtest/gtest.h>

#include "cotan/func.h"
#include "cotan/nn.h"

namespace cotan::testing {

/// Calls `body` for each available device but `Reference`, and on `Cpu` for each instruction set that the machine has.
/// If COTAN_TEST_DEVICE names a device, that one must be available, and is the only one.
void for_each_target(const std::function<void(Device)>& body);
/// The same, and `Reference`.
void for_each_device(const std::function<void(Device)>& body);
/// Whether COTAN_TEST_DEVICE names this kind of device.
bool is_named(Device device);
/// Whether a large case should run there: not on an emulated device, unless it is named. It prints what it declines.
bool is_affordable(Device device);

/// Equal types. Integers are equal. Floats are finite, each has |a - b| / (1 + |b|) < tolerance, and their cosine is
/// above 0.99999 (or 1 - tolerance, if that is less). An expected tensor of all zeros fails, since it checks nothing.
::testing::AssertionResult close(const Tensor& actual, const Tensor& expected, double tolerance = 1e-3);
::testing::AssertionResult close(const std::vector<Tensor>& actual, const std::vector<Tensor>& expected,
                                 double tolerance = 1e-3);
/// Each element is within `tolerance` of the expected one. NaN matches NaN, and an infinity itself.
::testing::AssertionResult holds(const Tensor& actual, const std::vector<double>& expected, double tolerance = 0);
double cosine(const Tensor& a, const Tensor& b);

/// `body` throws an `Error` whose message contains `words`.
::testing::AssertionResult fails_with(std::string_view words, const std::function<void()>& body,
                                      ErrorKind kind = ErrorKind::InvalidArgument);

/// Normally distributed data for each float input of the graph, by name and `seed`. It binds the unbound parameters
/// too.
Feeds seed_graph(Graph& graph, uint64_t seed = 0);
std::vector<Tensor> run(const Session& session, const Graph& graph, const Feeds& feeds = {});
/// How many nodes of that kind the graph has.
int count_nodes(const Graph& graph, OpKind kind);

}  // namespace cotan::testing
