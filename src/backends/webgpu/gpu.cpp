// Opens an adapter, and turns what wgpu-native reports into errors.
#include "backends/webgpu/gpu.h"

#include <cstring>
#include <future>
#include <thread>
#include <utility>

#include "ir/fail.h"
#include "ir/format.h"

namespace cotan::webgpu {
namespace {

using wgpu::api;
using wgpu::own;

constexpr size_t kMostInFlight = 3;  // submissions; enough to keep the GPU busy, and each holds its inputs' memory
// Clamping every index and counting every loop's turns would keep drivers from unrolling, and arrays out of registers.
// The kernels check each index that comes from data themselves.
constexpr uint64_t kNoRuntimeChecks = 0;

struct Complaint {
  wgpu::ErrorType type;
  std::string message;
};
thread_local std::optional<Complaint> first_complaint;  // errors are reported on the thread whose call failed

void note_error(const wgpu::Device* /*device*/, wgpu::ErrorType type, wgpu::Text message, void*, void*) {
  if (!first_complaint) first_complaint = {type, std::string(message.view())};
}

void note_loss(const wgpu::Device* /*device*/, uint32_t /*reason*/, wgpu::Text /*message*/, void* is_lost, void*) {
  *static_cast<std::atomic<bool>*>(is_lost) = true;
}

struct Answer {
  wgpu::Device device = nullptr;
  std::string refusal;
};

void note_answer(uint32_t status, wgpu::Device device, wgpu::Text message, void* answer, void*) {
  *static_cast<Answer*>(answer) = {status == wgpu::kSuccess ? device : nullptr, std::string(message.view())};
}

}  // namespace

Gpu::Gpu(const Adapter& adapter, const Abilities& abilities) : device_(adapter.status.device), abilities_(abilities) {
  wgpu::Limits limits{};
  api().get_limits(adapter.handle, &limits);
  limits.buffer_bytes = abilities.buffer_bytes;
  limits.storage_binding_bytes = abilities.binding_bytes;
  limits.storage_buffers = abilities.bindings;
  limits.groups_per_axis = abilities.groups_per_axis;
  limits.shared_bytes = abilities.shared_bytes;
  limits.group_size = kGroupSize;
  std::vector<wgpu::Feature> features;
  if (abilities.has_int64) features.push_back(wgpu::Feature::Int64);
  if (abilities.has_f16) features.push_back(wgpu::Feature::F16);
  if (abilities.has_timestamps) features.push_back(wgpu::Feature::Timestamps);

  const wgpu::DeviceDescriptor descriptor{.feature_count = features.size(),
                                          .features = features.data(),
                                          .limits = &limits,
                                          .on_loss = {.function = note_loss, .data = &is_lost_},
                                          .on_error = {.function = note_error}};
  Answer answer;  // which comes before the call returns
  api().request_device(adapter.handle, &descriptor, {.function = note_answer, .data = &answer});
  if (!answer.device) fail(ErrorKind::Device, "device {} did not open: {}", device_, answer.refusal);
  handle_ = answer.device;
  queue_ = api().get_queue(handle_);
}

void Gpu::check() const {
  const std::optional<Complaint> complaint = std::exchange(first_complaint, std::nullopt);
  // wgpu-native does not always call `note_loss` before the first call that fails for it.
  if (complaint && complaint->message.find("device is lost") != std::string::npos) is_lost_ = true;
  if (is_lost_) fail(ErrorKind::Device, "device {} was lost, with all that it held; start the process again", device_);
  if (!complaint) return;
  if (complaint->type == wgpu::ErrorType::OutOfMemory) fail(ErrorKind::OutOfMemory, "out of memory on {}", device_);
  fail(ErrorKind::Device, "wgpu-native failed on {}: {}", device_, complaint->message);
}

Owned<wgpu::Buffer> Gpu::make_buffer(size_t bytes, uint64_t usage) const {
  if (bytes > abilities_.buffer_bytes) {
    fail(ErrorKind::Unsupported, "a buffer on {} needs {} bytes, but the adapter's maxBufferSize is {}", device_, bytes,
         abilities_.buffer_bytes);
  }
  const wgpu::BufferDescriptor descriptor{.usage = usage, .bytes = bytes};
  Owned<wgpu::Buffer> buffer = own(api().create_buffer(handle_, &descriptor), api().release_buffer);
  if (first_complaint && first_complaint->type == wgpu::ErrorType::OutOfMemory) {
    first_complaint.reset();
    fail(ErrorKind::OutOfMemory, "out of memory on {}: a buffer needs {} bytes", device_, bytes);
  }
  check();
  return buffer;
}

Pipeline Gpu::compile_one(std::string_view source) const {
  const wgpu::Wgsl wgsl{.source = {source.data(), source.size()}};  // NOLINT(*-stringview-data-usage)
  const wgpu::Head head{&wgsl};
  const Owned<wgpu::Module> module = own(api().create_module(handle_, &head, kNoRuntimeChecks), api().release_module);
  check();
  const wgpu::PipelineDescriptor descriptor{.module = module.get(), .entry = {"main", 4}};
  Pipeline pipeline{own(api().create_pipeline(handle_, &descriptor), api().release_pipeline)};
  check();
  pipeline.layout = own(api().get_layout(pipeline.handle.get(), 0), api().release_layout);
  check();
  return pipeline;
}

std::vector<const Pipeline*> Gpu::compile(std::span<const std::string_view> sources) {
  std::vector<std::string_view> missing;
  std::unique_lock lock(pipelines_mutex_);
  for (const std::string_view source : sources)
    if (!pipelines_.contains(source) && std::ranges::find(missing, source) == missing.end()) missing.push_back(source);
  lock.unlock();

  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t index = next++; index < missing.size(); index = next++) {
      Pipeline pipeline = compile_one(missing[index]);
      const std::lock_guard adding(pipelines_mutex_);
      pipelines_.emplace(missing[index], std::move(pipeline));
    }
  };
  std::vector<std::future<void>> helpers;
  while (helpers.size() + 1 < std::min<size_t>(missing.size(), std::thread::hardware_concurrency()))
    helpers.push_back(std::async(std::launch::async, work));
  work();
  for (std::future<void>& helper : helpers) helper.get();

  lock.lock();
  std::vector<const Pipeline*> pipelines;
  for (const std::string_view source : sources) pipelines.push_back(&pipelines_.find(source)->second);
  return pipelines;
}

Owned<wgpu::BindGroup> Gpu::bind(const Pipeline& pipeline, std::span<const Range> ranges) const {
  std::vector<wgpu::Binding> bindings;
  for (const auto& [buffer, offset, bytes] : ranges) {
    bindings.push_back(
        {.number = static_cast<uint32_t>(bindings.size()), .buffer = buffer, .offset = offset, .bytes = bytes});
  }
  const wgpu::BindGroupDescriptor descriptor{{}, pipeline.layout.get(), bindings.size(), bindings.data()};
  Owned<wgpu::BindGroup> group = own(api().create_bind_group(handle_, &descriptor), api().release_bind_group);
  check();
  return group;
}

Owned<wgpu::Encoder> Gpu::begin() const {
  Owned<wgpu::Encoder> encoder = own(api().create_encoder(handle_, nullptr), api().release_encoder);
  check();
  return encoder;
}

void Gpu::write(const Range& range, const void* data) const {
  uint32_t last = 0;
  const size_t whole = range.bytes / sizeof last * sizeof last;
  if (whole > 0) api().write(queue_, range.buffer, range.offset, data, whole);
  if (whole < range.bytes) {
    std::memcpy(&last, static_cast<const char*>(data) + whole, range.bytes - whole);
    api().write(queue_, range.buffer, range.offset + whole, &last, sizeof last);
  }
  check();
}

void Gpu::submit(const Owned<wgpu::Encoder>& encoder) {
  const Owned<wgpu::Commands> commands = own(api().finish(encoder.get(), nullptr), api().release_commands);
  check();
  const wgpu::Commands handle = commands.get();
  in_flight_.push_back(api().submit(queue_, 1, &handle));
  ++submissions_;
  if (in_flight_.size() <= kMostInFlight) return;
  api().poll(handle_, 1, &in_flight_.front());
  in_flight_.pop_front();
}

void Gpu::wait() {
  check();
  api().poll(handle_, 1, nullptr);
  in_flight_.clear();
  check();
}

double Gpu::tick_seconds() const { return api().get_tick_nanoseconds(queue_) * 1e-9; }

Download::Download(const Gpu& gpu, size_t bytes)
    : gpu_(&gpu), buffer_(gpu.make_buffer(bytes, wgpu::kMapRead | wgpu::kCopyTo)), capacity_(bytes) {}

void Download::fetch(const Owned<wgpu::Encoder>& encoder, const Range& range) {
  api().copy(encoder.get(), range.buffer, range.offset, buffer_.get(), 0, range.bytes);
  fetched_ = range.bytes;
}

void Download::request() {
  using Status = decltype(status_);
  const auto note = [](uint32_t status, wgpu::Text /*message*/, void* data, void*) {
    const std::unique_ptr<Status> shared(static_cast<Status*>(data));  // since this object may be gone by then
    **shared = status;
  };
  status_ = std::make_shared<Status::element_type>(0);
  api().map(buffer_.get(), wgpu::kMapRead, 0, fetched_, {.function = note, .data = new Status(status_)});
  gpu_->check();
}

void Download::take(size_t offset, void* to, size_t bytes) {
  gpu_->check();
  if (*status_ != wgpu::kSuccess) fail(ErrorKind::Device, "device {} was lost before it gave a result", gpu_->device());
  std::memcpy(to, static_cast<const char*>(api().get_mapped(buffer_.get(), 0, fetched_)) + offset, bytes);
  api().unmap(buffer_.get());
}

}  // namespace cotan::webgpu
