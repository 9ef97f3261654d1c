// Loads MLX and the module that links it, or says why that cannot be done.
#include "backends/mlx/loader.h"

#include <unistd.h>

#include "platform/library.h"

namespace cotan::mlx {
namespace {

/// The MLX that the module is written for. No two of its releases promise the same C++ ABI.
constexpr std::string_view kVersion = COTAN_MLX_VERSION;

struct Loaded {
  DeviceStatus status;
  Module* module = nullptr;
  pid_t process = getpid();
};

std::string pip_advice() { return fmt::format("`pip install 'mlx[cpu]=={}'`", kVersion); }

Loaded unavailable(std::string reason) { return {{Device::Mlx, false, std::move(reason)}}; }

/// Loads MLX, where the module will then find it.
std::optional<std::string> library_problem() {
  Library library = Library::find({.files = {library_file("mlx")}, .wheel_folder = "mlx/lib"});
  if (!library) return fmt::format("MLX ({}) {}; {}", library_file("mlx"), library.problem(), pip_advice());

  const char* (*version)() = library["_ZN3mlx4core7versionEv"];
  // Early releases, which lack `clear_streams`, gave a std::string under the same symbol.
  const std::string found = version && library["_ZN3mlx4core13clear_streamsEv"].address ? version() : "";
  if (found == kVersion) return std::nullopt;
  return fmt::format("{} is {}, but cotan was built for MLX {}; {}", library.path(),
                     found.empty() ? "an older MLX" : "MLX " + found, kVersion, pip_advice());
}

Loaded load() try {
  if (const auto reason = missing_from_build()) return unavailable(*reason);
  if (const auto problem = library_problem()) return unavailable(*problem);

  Library plugin = Library::plugin(COTAN_MLX_MODULE);
  OpenModule* open = plugin["cotan_mlx_module"];
  Module* module = open ? open(COTAN_MLX_BUILD) : nullptr;
  if (!module) {
    return unavailable(fmt::format("{}, which belongs beside cotan's library, {}; install cotan again",
                                   COTAN_MLX_MODULE, plugin ? "is from another build" : plugin.problem()));
  }
  const bool is_emulated = !module->has_gpu();
  const std::string detail =
      fmt::format("{}; MLX {}{}", module->hardware(), kVersion, is_emulated ? " on the CPU, which is slow" : "");
  return {{Device::Mlx, true, detail, is_emulated}, module};
} catch (const std::exception& error) {
  return unavailable(fmt::format("MLX did not start: {}", error.what()));
}

const Loaded& loaded() {
  static const Loaded& once = *new Loaded(load());
  return once;
}

}  // namespace

std::optional<std::string> missing_from_build() {
  if (COTAN_HAS_MLX) return std::nullopt;
  return fmt::format("this build of cotan has no mlx backend; {} and build it again", pip_advice());
}

const DeviceStatus& device_status() { return loaded().status; }

void with_module(const std::function<void(Module&)>& body) {
  const Loaded& mlx = loaded();
  if (!mlx.module) fail(ErrorKind::Device, "device mlx is not available: {}", mlx.status.detail);
  if (mlx.process != getpid())  // it would wait for good on threads that stayed with the parent
    fail(ErrorKind::Device, "device mlx was opened before this process was forked; spawn processes instead");
  try {
    body(*mlx.module);
  } catch (const std::bad_alloc&) {
    fail(ErrorKind::OutOfMemory, "out of memory on mlx");
  } catch (const std::exception& error) {
    const std::string_view message = error.what();
    if (message.find("malloc") != std::string_view::npos)
      fail(ErrorKind::OutOfMemory, "out of memory on mlx: {}", message);
    fail(ErrorKind::Device, "MLX failed: {}", message);
  }
}

}  // namespace cotan::mlx
