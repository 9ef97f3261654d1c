// Loads the driver, and turns its results into errors.
#include "backends/cuda/driver.h"

#include "ir/fail.h"

namespace cotan::cuda {
namespace {

constexpr int kOldestToolkit = 12, kNewestToolkit = 13;  // whose interfaces agree with the declarations here
constexpr unsigned kNonBlockingStream = 1, kUntimedEvent = 2;

}  // namespace

const Driver& driver() {
  static const Driver& loaded = *new Driver;  // never destroyed, since tensors may outlive any static
  return loaded;
}

std::string explain(Result result) {
  const char* text = nullptr;
  if (driver().get_error_text(result, &text) == Result::Success && text) return text;
  return fmt::format("error {}", static_cast<int>(result));
}

void check(Result result, const char* action) {
  if (result == Result::Success) return;
  fail(result == Result::OutOfMemory ? ErrorKind::OutOfMemory : ErrorKind::Device, "CUDA failed to {}: {}", action,
       explain(result));
}

Owned<Stream> make_side_stream() {
  Stream stream = nullptr;
  check(driver().create_stream(&stream, kNonBlockingStream), "create a stream");
  return Owned<Stream>(stream);
}

Owned<Event> make_event(bool is_timed) {
  Event event = nullptr;
  check(driver().create_event(&event, is_timed ? 0 : kUntimedEvent), "create an event");
  return Owned<Event>(event);
}

int toolkit_version() {
  int version = 0;
  if (!driver().library || driver().get_version(&version) != Result::Success) return kNewestToolkit;
  return std::min(version / 1000, kNewestToolkit);
}

std::vector<std::string> toolkit_files(const std::string& stem) {
  std::vector<std::string> files;
  for (int major = toolkit_version(); major >= kOldestToolkit; --major)
    files.push_back(fmt::format("{}.so.{}", stem, major));
  return files;
}

}  // namespace cotan::cuda
