// Loads the driver, and turns its results into errors.
#include "backends/cuda/driver.h"

#include <algorithm>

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

int read_architecture(int card) {
  int major = 0, minor = 0;
  check(driver().get_card_attribute(&major, CardAttribute::MajorVersion, card), "describe the card");
  check(driver().get_card_attribute(&minor, CardAttribute::MinorVersion, card), "describe the card");
  return 10 * major + minor;
}

std::vector<int> rank_toolkits(int driver_version, const std::vector<int>& architectures) {
  std::vector<int> majors;
  for (int major = std::min(driver_version / 1000, kNewestToolkit); major >= kOldestToolkit; --major)
    majors.push_back(major);
  const auto is_dropped = [](int each) { return each >= kOldestArchitecture && each < kOldestCurrentArchitecture; };
  if (std::ranges::any_of(architectures, is_dropped)) std::ranges::reverse(majors);
  return majors;
}

std::vector<int> toolkits_here() {
  int version = 0, count = 0;
  if (!driver().library || driver().get_version(&version) != Result::Success) version = 1000 * kNewestToolkit;
  std::vector<int> architectures;
  if (driver().library && driver().initialize(0) == Result::Success && driver().count_cards(&count) == Result::Success)
    for (int card = 0; card < count; ++card) architectures.push_back(read_architecture(card));
  return rank_toolkits(version, architectures);
}

Library find_toolkit_library(const std::string& stem, const std::string& companions) {
  const std::vector<int> majors = toolkits_here();
  const int lag = stem == "libcufft" || stem == "libcusolver" ? 1 : 0;  // their numbers are behind the toolkit's
  std::vector<std::string> files;
  for (const int major : majors) files.push_back(fmt::format("{}.so.{}", stem, major - lag));
  // A copy that the process already has would come first, even one that has dropped a card.
  if (majors.size() > 1 && majors.front() < majors.back())
    if (Library older = find_nvidia_library({files.front()}, companions)) return older;
  return find_nvidia_library(files, companions);
}

}  // namespace cotan::cuda
