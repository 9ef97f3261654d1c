// NVRTC's interface, and the options that kernels are compiled with.
#include "backends/cuda/nvrtc.h"

#include "backends/cuda/dialect.h"
#include "backends/cuda/disk_cache.h"
#include "backends/cuda/driver.h"
#include "ir/fail.h"

namespace cotan::cuda {
namespace {

using Program = struct OpaqueProgram*;

struct Nvrtc {
  Library library = find_toolkit_library("libnvrtc", "libnvrtc-builtins.so.*");

  int (*get_version)(int* major, int* minor) = library["nvrtcVersion"];
  int (*count_architectures)(int*) = library["nvrtcGetNumSupportedArchs"];
  int (*get_architectures)(int*) = library["nvrtcGetSupportedArchs"];
  int (*create)(Program*, const char* source, const char* name, int header_count, const char* const* headers,
                const char* const* header_names) = library["nvrtcCreateProgram"];
  int (*destroy)(Program*) = library["nvrtcDestroyProgram"];
  int (*compile)(Program, int count, const char* const* options) = library["nvrtcCompileProgram"];

  struct Product {
    int (*get_size)(Program, size_t*);
    int (*get)(Program, char*);

    std::string of(Program program) const {
      size_t size = 0;
      get_size(program, &size);
      std::string bytes(size, 0);
      if (size > 0) get(program, bytes.data());
      return bytes;
    }
  };
  Product log{library["nvrtcGetProgramLogSize"], library["nvrtcGetProgramLog"]};
  Product ptx{library["nvrtcGetPTXSize"], library["nvrtcGetPTX"]};
  Product machine_code{library["nvrtcGetCUBINSize"], library["nvrtcGetCUBIN"]};
};

const Nvrtc& nvrtc() {
  static const Nvrtc& loaded = *new Nvrtc;
  return loaded;
}

// Fusing a product into a sum would let s - max(s) differ from zero where s is the maximum, and overflow a softmax.
constexpr const char* kOptions[] = {"--std=c++17", "--device-as-default-execution-space", "--fmad=false"};

}  // namespace

std::optional<std::string> nvrtc_problem() {
  return nvrtc().library ? std::nullopt : std::optional(nvrtc().library.problem());
}

std::string nvrtc_version() {
  int major = 0, minor = 0;
  nvrtc().get_version(&major, &minor);
  return fmt::format("{}.{}", major, minor);
}

std::optional<std::string> nvrtc_target(int architecture) {
  int count = 0;
  nvrtc().count_architectures(&count);
  std::vector<int> known(count);  // ascending
  nvrtc().get_architectures(known.data());
  std::erase_if(known, [&](int other) { return other > architecture; });
  if (known.empty()) return std::nullopt;
  if (known.back() != architecture) return fmt::format("compute_{}", known.back());
  return fmt::format("sm_{}{}", architecture, architecture == kHopperArchitecture ? "a" : "");
}

std::string nvrtc_settings(const std::string& target) {
  std::string settings = fmt::format("nvrtc {} {} {}", nvrtc_version(), target, digest(prelude()));
  for (const char* option : kOptions) settings += option;
  return settings;
}

std::string compile(const std::string& source, const std::string& target) {
  const std::string text = std::string(prelude()) + source, architecture = "--gpu-architecture=" + target;
  std::vector<const char*> options(std::begin(kOptions), std::end(kOptions));
  options.push_back(architecture.c_str());
  Program program = nullptr;
  if (const int status = nvrtc().create(&program, text.c_str(), "kernel.cu", 0, nullptr, nullptr))
    fail(ErrorKind::Device, "NVRTC could not start, with status {}", status);
  const std::unique_ptr<Program, int (*)(Program*)> owner(&program, nvrtc().destroy);
  if (nvrtc().compile(program, static_cast<int>(options.size()), options.data()) != 0)
    fail(ErrorKind::Internal, "NVRTC refused a generated kernel: {}", nvrtc().log.of(program).c_str());
  return (target.starts_with("sm_") ? nvrtc().machine_code : nvrtc().ptx).of(program);
}

}  // namespace cotan::cuda
