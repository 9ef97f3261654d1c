// Tells an adapter's format, and checks what both formats hold.
#include "models/adapters/adapter_file.h"

#include <cmath>

#include "formats/gguf/format.h"

namespace cotan::models {

namespace fs = std::filesystem;

void AdapterFile::add_factor(const std::string& module, Tensor Update::* factor, const Tensor& numbers) {
  expect(is_float(numbers.dtype()) && numbers.shape().rank() == 2 && numbers.element_count() > 0,
         "a factor of \"{}\" should be a matrix of floats, but is {}", module, numbers.type());
  Tensor& place = updates[module].*factor;
  gguf::check_limit(updates.size(), kMostUpdates, "updates");
  expect(!place, "it has two updates for \"{}\"", module);
  place = numbers.cast(DType::F32);
  expect(std::ranges::all_of(place.data<float>(), [](float number) { return std::isfinite(number); }),
         "the update of \"{}\" is not finite", module);
}

void AdapterFile::check_pairs() const {
  expect(!updates.empty(), "it has no low-rank updates");
  for (const auto& [module, update] : updates) {
    expect(update.a && update.b, "the update of \"{}\" lacks its {}", module, update.a ? "B" : "A");
    expect(update.a.shape()[0] == update.b.shape()[1], "the update of \"{}\" has A {} and B {}, whose ranks differ",
           module, update.a.shape(), update.b.shape());
  }
}

AdapterFile read_adapter(const fs::path& path, std::span<const std::string> ignored_settings) {
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) return read_peft(path, ignored_settings);
  expect(stamp_of(path).has_value(), "{}: there is no such adapter{}", path.string(),
         path.native().starts_with("hf:") ? "; the C++ library takes only paths" : "");
  expect(read_watched(path, [](const FileContents& file) { return gguf::is_gguf(file.bytes); }),
         "{}: an adapter is a GGUF file, or a folder with adapter_config.json{}", path.string(),
         path.filename().native().starts_with("adapter_") ? "; name this file's folder" : "");
  const GgufFile file = load_gguf(path, {.map_files = true});  // which may turn out to be a whole model
  try {
    AdapterFile adapter = read_gguf_adapter(file);
    adapter.origin = path;
    return adapter;
  } catch (const Error& error) {
    blame(path.string(), error);
  }
}

}  // namespace cotan::models
