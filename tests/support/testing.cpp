// What the tests share: the devices to run on, seeded data, and comparisons.
#include "support/testing.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <iostream>

#include "backends/cpu/platform.h"

namespace cotan::testing {

using ::testing::AssertionFailure;
using ::testing::AssertionResult;
using ::testing::AssertionSuccess;

namespace {

std::optional<Device> named_device() {
  const char* name = std::getenv("COTAN_TEST_DEVICE");  // NOLINT(concurrency-mt-unsafe)
  return name && *name ? std::optional(parse_device(name)) : std::nullopt;
}

std::vector<Device> targets() {
  if (const std::optional<Device> named = named_device()) return {*named};
  std::vector<Device> all;
  for (const DeviceStatus& status : devices()) {
    if (status.available && status.device != Device::Reference && status.device.index == 0) {
      all.push_back(status.device);
    }
  }
  return all;
}

}  // namespace

bool is_named(Device device) { return named_device() && named_device()->kind == device.kind; }

bool is_affordable(Device device) {
  const auto is_emulation = [&](const DeviceStatus& status) { return status.device == device && status.emulated; };
  if (is_named(device) || std::ranges::none_of(devices(), is_emulation)) return true;
  const ::testing::TestInfo& test = *::testing::UnitTest::GetInstance()->current_test_info();
  std::cout << "[  SKIPPED ] " << test.test_suite_name() << '.' << test.name() << " on " << to_string(device)
            << ", which is emulated here: `make test DEVICE=" << to_string(device) << "` runs it\n";
  return false;
}

void for_each_target(const std::function<void(Device)>& body) {
  for (const Device device : targets()) {
    SCOPED_TRACE("on " + to_string(device));
    ASSERT_TRUE(is_available(device));
    if (device != Device::Cpu) {
      body(device);
      continue;
    }
    for (const cpu::Isa isa : cpu::supported_isas()) {
      SCOPED_TRACE(cpu::isa_name(isa));
      const cpu::ScopedIsa forced(isa);
      clear_cache();
      body(Device::Cpu);
    }
  }
}

void for_each_device(const std::function<void(Device)>& body) {
  {
    SCOPED_TRACE("on reference");
    body(Device::Reference);
  }
  for_each_target(body);
}

double cosine(const Tensor& a, const Tensor& b) {
  const std::vector<double> first = a.to_vector<double>(), second = b.to_vector<double>();
  double product = 0, first_square = 0, second_square = 0;
  for (size_t i = 0; i < first.size(); ++i) {
    product += first[i] * second[i];
    first_square += first[i] * first[i];
    second_square += second[i] * second[i];
  }
  return product / std::sqrt(first_square) / std::sqrt(second_square);
}

AssertionResult close(const Tensor& actual, const Tensor& expected, double tolerance) {
  if (actual.type() != expected.type()) {
    return AssertionFailure() << to_string(actual.type()) << ", expected " << to_string(expected.type());
  }
  if (!is_float(actual.dtype())) {
    if (actual.to_vector<uint64_t>() == expected.to_vector<uint64_t>()) return AssertionSuccess();
    return AssertionFailure() << to_string(actual) << ", expected " << to_string(expected);
  }
  const std::vector<double> got = actual.to_vector<double>(), wanted = expected.to_vector<double>();
  if (wanted.empty()) return AssertionSuccess();
  for (size_t i = 0; i < got.size(); ++i) {
    if (std::abs(got[i] - wanted[i]) / (1 + std::abs(wanted[i])) < tolerance) continue;
    return AssertionFailure() << got[i] << " at " << i << " of " << to_string(actual.type()) << ", expected "
                              << wanted[i];
  }
  if (wanted == std::vector<double>(wanted.size())) return AssertionFailure() << "the expected tensor is all zeros";
  const double similarity = cosine(actual, expected);
  if (similarity > (tolerance > 1e-3 ? 1 - tolerance : 0.99999)) return AssertionSuccess();
  return AssertionFailure() << "the cosine is " << similarity;
}

AssertionResult close(const std::vector<Tensor>& actual, const std::vector<Tensor>& expected, double tolerance) {
  if (actual.size() != expected.size())
    return AssertionFailure() << actual.size() << " tensors, expected " << expected.size();
  for (size_t i = 0; i < actual.size(); ++i) {
    if (AssertionResult result = close(actual[i], expected[i], tolerance); !result) return result << " in tensor " << i;
  }
  return AssertionSuccess();
}

AssertionResult holds(const Tensor& actual, const std::vector<double>& expected, double tolerance) {
  const std::vector<double> got = actual.to_vector<double>();
  if (got.size() != expected.size()) return AssertionFailure() << to_string(actual) << ", expected " << expected.size();
  for (size_t i = 0; i < got.size(); ++i) {
    const bool is_same = got[i] == expected[i] || (std::isnan(got[i]) && std::isnan(expected[i]));
    if (is_same || std::abs(got[i] - expected[i]) <= tolerance) continue;
    return AssertionFailure() << got[i] << " at " << i << " of " << to_string(actual) << ", expected " << expected[i];
  }
  return AssertionSuccess();
}

AssertionResult fails_with(std::string_view words, const std::function<void()>& body, ErrorKind kind) {
  try {
    body();
  } catch (const Error& error) {
    if (error.kind() == kind && std::string_view(error.what()).find(words) != std::string_view::npos)
      return AssertionSuccess();
    return AssertionFailure() << "the error, of kind " << static_cast<int>(error.kind()) << ", was: " << error.what();
  }
  return AssertionFailure() << "nothing was thrown";
}

Feeds seed_graph(Graph& graph, uint64_t seed) {
  const auto seeded = [&](const std::string& name, ValueId id) {
    uint64_t mixed = seed;
    for (const char letter : name) mixed = mixed * 131 + letter;
    return Tensor::normal(graph.type(id).shape, mixed, 1, graph.type(id).dtype);
  };
  for (const auto& param : graph.params()) {
    if (!param.value) graph.bind(param.name, seeded(param.name, param.id));
  }
  Feeds feeds;
  for (const auto& input : graph.inputs()) {
    if (is_float(graph.type(input.id).dtype)) feeds.push_back({input.name, seeded(input.name, input.id)});
  }
  return feeds;
}

std::vector<Tensor> run(const Session& session, const Graph& graph, const Feeds& feeds) {
  return session.compile(graph).run(feeds);
}

int count_nodes(const Graph& graph, OpKind kind) {
  return static_cast<int>(
      std::count_if(graph.nodes().begin(), graph.nodes().end(), [&](const Node& node) { return node.kind == kind; }));
}

}  // namespace cotan::testing
