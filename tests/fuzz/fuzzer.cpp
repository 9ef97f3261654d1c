// libFuzzer's entry points, for the target that COTAN_FUZZ_TARGET names.
#include "fuzz/protobuf_mutator.h"
#include "fuzz/targets.h"
#include "platform/library.h"

namespace {

const std::string& target() {
  static const std::string name(cotan::environment_variable("COTAN_FUZZ_TARGET"));
  return name;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): libFuzzer's names

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  cotan::fuzz::feed(target(), std::as_bytes(std::span(data, size)));
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  if (target() != "onnx" && target() != "compile") return LLVMFuzzerMutate(data, size, most);
  const std::string mutant =
      cotan::fuzz::ProtobufMutator(seed, LLVMFuzzerMutate).mutate({reinterpret_cast<char*>(data), size});
  return mutant.copy(reinterpret_cast<char*>(data), most);
}

// NOLINTEND(readability-identifier-naming)
