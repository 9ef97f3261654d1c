// Which backend serves which device, and the questions about devices that users can ask.
#include "runtime/registry.h"

#include <charconv>

#include "backends/coreml/backend.h"
#include "backends/cpu/backend.h"
#include "backends/cuda/backend.h"
#include "backends/mlx/backend.h"
#include "backends/reference/backend.h"
#include "backends/webgpu/backend.h"
#include "compiler/pipeline.h"
#include "cotan/parallel.h"
#include "ir/graph_state.h"
#include "ops/bodies.h"
#include "ops/linear_algebra.h"
#include "platform/graphics.h"

namespace cotan {
namespace {

const Backend& backend_of(Device device) {
  switch (device.kind) {
    case DeviceKind::Auto: return backend_of(best_device());
    case DeviceKind::Cpu: return cpu_backend();
    case DeviceKind::Reference: return reference_backend();
    case DeviceKind::Cuda: return cuda_backend();
    case DeviceKind::Gpu: return webgpu_backend();
    case DeviceKind::Metal: return metal_backend();
    case DeviceKind::Mlx: return mlx_backend();
    case DeviceKind::Ane: return coreml_backend();
  }
  fail(ErrorKind::InvalidArgument, "{} is no kind of device", static_cast<int>(device.kind));
}

DeviceStatus status_of(Device device) {
  if (device.kind == DeviceKind::Auto)
    device = device.index == 0 ? best_device() : best_device().with_index(device.index);
  const std::vector<DeviceStatus> all = backend_of(device).status();
  if (device.index >= 0 && device.index < all.size()) return all[device.index];
  if (!all[0].available) return all[0];
  return {device, false, fmt::format("this machine has {} of that kind, counted from 0", all.size())};
}

/// Whether it can be opened and has memory to spare: other programs may have filled it, or hold it for themselves.
bool has_room(Device device) try {
  constexpr int64_t kSpareBytes = 16 << 20;
  backend_of(device).allocate({{kSpareBytes}, DType::U8}, device);
  return true;
} catch (const Error&) {
  return false;
}

void rename(Node& node, const std::string& name) {
  if (node.kind == OpKind::Input || node.kind == OpKind::Parameter) return;
  node.name = name;
  node = with_bodies(std::move(node), [&](Graph body) {
    for (Node& inner : state_of(body).nodes) rename(inner, name);
    return body;
  });
}

/// A copy whose computing nodes are named by their positions, which every pass then carries along. Those in a body
/// have its node's.
Graph numbered(Graph graph) {
  size_t index = 0;
  for (Node& node : state_of(graph).nodes) rename(node, std::to_string(index++));
  return graph;
}

}  // namespace

const Backend& available_backend(Device device) {
  const DeviceStatus status = status_of(device);
  if (!status.available) fail(ErrorKind::Device, "device {} is not available: {}", device, status.detail);
  return backend_of(device);
}

std::optional<size_t> free_device_bytes(Device device) {
  if (device.kind != DeviceKind::Cuda) return std::nullopt;
  available_backend(device);  // which starts the driver, or says what is missing
  return cuda_free_bytes(device.index);
}

void release_idle_devices() { release_idle_cuda(); }

Device best_device() {
  static const Device best = [] {
    // Ranks must all choose alike, and will not all use the first card.
    const bool is_one_of_ranks = rank_count() > 1;
    if (is_one_of_ranks && is_available(Device::Cuda)) return Device::Cuda;
    if (const std::optional<Device> card = is_one_of_ranks ? std::nullopt : best_cuda_card()) return *card;
    for (const Device device : {Device::Mlx, Device::Gpu}) {
      if (device == Device::Gpu && !system_may_have_gpu()) continue;  // spares the loading of its drivers
      const DeviceStatus status = status_of(device);
      if (status.available && !status.emulated && (is_one_of_ranks || has_room(device))) return device;
    }
    return Device::Cpu;
  }();
  return best;
}

std::vector<DeviceStatus> devices() {
  std::vector<DeviceStatus> all;
  for (int kind = 0; kind < static_cast<int>(DeviceKind::Auto); ++kind) {
    const std::vector<DeviceStatus> some = backend_of({static_cast<DeviceKind>(kind)}).status();
    all.insert(all.end(), some.begin(), some.end());
  }
  return all;
}

bool is_available(Device device) { return status_of(device).available; }

bool supports(Device device, OpKind kind) {
  const Backend& backend = backend_of(device);
  if (kind == OpKind::BackendOp) return false;
  // `StopGradient` and `Guard` never reach a backend, and sources need no lowering.
  const auto is_covered = [&](const Op& op) {
    const bool is_free = op.kind == OpKind::StopGradient || op.kind == OpKind::Guard || op.kind == OpKind::Input ||
                         op.kind == OpKind::Parameter;
    return is_free || backend.lowers(op.kind);
  };
  if (is_covered(op_of(kind))) return true;
  const bool is_spelled_out = op_of(kind).is_composite() || kind == OpKind::Scan || kind == OpKind::Cond;
  return is_spelled_out && std::all_of(op_table().begin(), op_table().end(), [&](const Op& op) {
           return !op.evaluate || is_linear_algebra(op.kind) || is_covered(op);
         });
}

std::optional<UnsupportedOp> first_unsupported_op(Device device, const Graph& graph, PrecisionPolicy policy) {
  const Backend& backend = backend_of(device);
  const std::optional<UnsupportedOp> refused = first_refusal(lower(numbered(graph), backend, policy), backend);
  if (!refused) return std::nullopt;
  UnsupportedOp found{.kind = OpKind::Input, .reason = refused->reason};
  if (refused->kind == OpKind::Input || refused->kind == OpKind::Parameter) {
    found.node = find_source(graph, refused->name).id().node;
  } else {
    std::from_chars(refused->name.data(), refused->name.data() + refused->name.size(), found.node);
  }
  if (found.node < graph.nodes().size()) {
    found.kind = graph.nodes()[found.node].kind;
    found.name = graph.nodes()[found.node].name;
  }
  return found;
}

bool supports_graph(Device device, const Graph& graph, PrecisionPolicy policy) {
  return !first_unsupported_op(device, graph, policy);
}

}  // namespace cotan
