// The part of the CUDA driver's interface that cotan uses. It is declared here so that building needs no toolkit.
#pragma once

#include <cstdint>
#include <memory>

#include "backends/cuda/libraries.h"

namespace cotan::cuda {

using Context = struct OpaqueContext*;
using Stream = struct OpaqueStream*;
using Event = struct OpaqueEvent*;
using MemoryPool = struct OpaqueMemoryPool*;
using Module = struct OpaqueModule*;
using Function = struct OpaqueFunction*;
using CapturedGraph = struct OpaqueGraph*;
using GraphNode = struct OpaqueGraphNode*;
using ReadyGraph = struct OpaqueGraphExec*;

enum class [[nodiscard]] Result : int { Success = 0, OutOfMemory = 2, NotReady = 600 };
/// Throws unless it is `Success`. `action` finishes "CUDA failed to".
void check(Result result, const char* action);
std::string explain(Result result);

/// Kernels take their parameters as `__grid_constant__`, which older cards lack.
inline constexpr int kOldestArchitecture = 70;
/// CUDA 13 and cuDNN 9.11 have dropped the cards before this.
inline constexpr int kOldestCurrentArchitecture = 75;
/// Its warpgroup products are in no earlier card, and in no later one.
inline constexpr int kHopperArchitecture = 90;

enum class CardAttribute : int {
  Processors = 16,
  MajorVersion = 75,
  MinorVersion = 76,
  SharedBytes = 97,
  HasMemoryPools = 115,
};

struct PoolProperties {
  int allocation_type = 1;  // pinned
  int handle_types = 0;
  int location_type = 1;  // a card
  int card = 0;
  uint64_t reserved[9] = {};
};

struct LaunchAttribute {
  int id = 0;
  alignas(8) int value[16] = {};
};

struct LaunchConfig {
  unsigned blocks[3], threads[3], shared_bytes;
  Stream stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

/// How the copy engine of a processor finds the boxes of a tensor.
struct alignas(128) TileMap {
  uint64_t opaque[16] = {};
};

struct Driver {
  Library library = Library::from_system("libcuda.so.1");

  Result (*initialize)(unsigned) = library["cuInit"];
  Result (*get_version)(int*) = library["cuDriverGetVersion"];
  Result (*get_error_text)(Result, const char**) = library["cuGetErrorString"];

  Result (*count_cards)(int*) = library["cuDeviceGetCount"];
  Result (*get_card_name)(char*, int size, int card) = library["cuDeviceGetName"];
  Result (*get_card_bytes)(size_t*, int card) = library["cuDeviceTotalMem_v2"];
  Result (*get_card_attribute)(int*, CardAttribute, int card) = library["cuDeviceGetAttribute"];
  Result (*retain_context)(Context*, int card) = library["cuDevicePrimaryCtxRetain"];
  Result (*release_context)(int card) = library["cuDevicePrimaryCtxRelease_v2"];
  Result (*get_context_state)(int card, unsigned* flags, int* is_active) = library["cuDevicePrimaryCtxGetState"];
  Result (*push_context)(Context) = library["cuCtxPushCurrent_v2"];
  Result (*pop_context)(Context*) = library["cuCtxPopCurrent_v2"];

  Result (*create_stream)(Stream*, unsigned flags) = library["cuStreamCreate"];
  Result (*destroy_stream)(Stream) = library["cuStreamDestroy_v2"];
  Result (*wait_for_stream)(Stream) = library["cuStreamSynchronize"];
  Result (*make_stream_wait)(Stream, Event, unsigned flags) = library["cuStreamWaitEvent"];
  Result (*create_event)(Event*, unsigned flags) = library["cuEventCreate"];
  Result (*destroy_event)(Event) = library["cuEventDestroy_v2"];
  Result (*record_event)(Event, Stream, unsigned flags) = library["cuEventRecordWithFlags"];
  Result (*query_event)(Event) = library["cuEventQuery"];
  Result (*wait_for_event)(Event) = library["cuEventSynchronize"];
  Result (*milliseconds_between)(float*, Event, Event) = library["cuEventElapsedTime"];

  Result (*get_memory)(size_t* free, size_t* total) = library["cuMemGetInfo_v2"];
  Result (*allocate)(void**, size_t) = library["cuMemAlloc_v2"];
  Result (*free)(void*) = library["cuMemFree_v2"];
  Result (*allocate_pinned)(void**, size_t) = library["cuMemAllocHost_v2"];
  Result (*free_pinned)(void*) = library["cuMemFreeHost"];
  Result (*create_pool)(MemoryPool*, const PoolProperties*) = library["cuMemPoolCreate"];
  Result (*set_pool_attribute)(MemoryPool, int attribute, const void*) = library["cuMemPoolSetAttribute"];
  Result (*get_pool_attribute)(MemoryPool, int attribute, void*) = library["cuMemPoolGetAttribute"];
  Result (*trim_pool)(MemoryPool, size_t kept) = library["cuMemPoolTrimTo"];
  Result (*allocate_in_order)(void**, size_t, MemoryPool, Stream) = library["cuMemAllocFromPoolAsync"];
  Result (*free_in_order)(void*, Stream) = library["cuMemFreeAsync"];
  Result (*copy)(void* to, const void* from, size_t, Stream) = library["cuMemcpyAsync"];
  Result (*fill)(void*, unsigned char, size_t, Stream) = library["cuMemsetD8Async"];
  Result (*map_tiles)(TileMap*, int type, uint32_t rank, void* data, const uint64_t* sizes,
                      const uint64_t* byte_strides, const uint32_t* box, const uint32_t* steps, int interleaving,
                      int swizzle, int fetch, int filling) = library["cuTensorMapEncodeTiled"];

  Result (*load_module)(Module*, const void* image) = library["cuModuleLoadData"];
  Result (*unload_module)(Module) = library["cuModuleUnload"];
  Result (*get_function)(Function*, Module, const char* name) = library["cuModuleGetFunction"];
  Result (*get_function_attribute)(int*, int attribute, Function) = library["cuFuncGetAttribute"];
  Result (*set_function_attribute)(Function, int attribute, int value) = library["cuFuncSetAttribute"];
  Result (*launch)(const LaunchConfig*, Function, void** arguments,
                   const void* const* packed) = library["cuLaunchKernelEx"];

  Result (*begin_capture)(Stream, int mode) = library["cuStreamBeginCapture_v2"];
  Result (*end_capture)(Stream, CapturedGraph*) = library["cuStreamEndCapture"];
  Result (*get_capture)(Stream, int* status, uint64_t* id, CapturedGraph*, const GraphNode** last,
                        size_t* count) = library["cuStreamGetCaptureInfo_v2"];
  Result (*set_capture_dependencies)(Stream, const GraphNode*, size_t count,
                                     unsigned flags) = library["cuStreamUpdateCaptureDependencies"];
  Result (*destroy_graph)(CapturedGraph) = library["cuGraphDestroy"];
  Result (*instantiate)(ReadyGraph*, CapturedGraph, uint64_t flags) = library["cuGraphInstantiateWithFlags"];
  Result (*destroy_ready_graph)(ReadyGraph) = library["cuGraphExecDestroy"];
  Result (*launch_graph)(ReadyGraph, Stream) = library["cuGraphLaunch"];
};

/// Its functions are null unless its library is true.
const Driver& driver();

/// Gives back what the driver made. Failures are ignored, since the driver may have shut down first.
struct Release {
  void operator()(Stream stream) const { (void)driver().destroy_stream(stream); }
  void operator()(Event event) const { (void)driver().destroy_event(event); }
  void operator()(Module module) const { (void)driver().unload_module(module); }
  void operator()(CapturedGraph graph) const { (void)driver().destroy_graph(graph); }
  void operator()(ReadyGraph graph) const { (void)driver().destroy_ready_graph(graph); }
};
template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Release>;

/// One that does not wait for the default stream.
Owned<Stream> make_side_stream();
Owned<Event> make_event(bool is_timed);

/// Ten times the card's compute capability.
int read_architecture(int card);

/// The toolkit's major versions that a driver can run, best first: the newest, unless that has dropped one of the
/// cards.
std::vector<int> rank_toolkits(int driver_version, const std::vector<int>& architectures);
/// Those of this machine. Without a driver, kernels can still be compiled, and all count.
std::vector<int> toolkits_here();
/// The best version that is installed of one of the toolkit's libraries, such as "libnvrtc".
Library find_toolkit_library(const std::string& stem, const std::string& companions = "");

}  // namespace cotan::cuda
