// The inputs that once failed. Each is kept in found/ as TARGET-WHAT.
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>

#include "fuzz/targets.h"

namespace cotan::fuzz {
namespace {

TEST(Fuzz, InputsThatOnceFailedRunOrAreRefused) {
  int count = 0;
  for (const auto& file : std::filesystem::directory_iterator(COTAN_SOURCE_DIR "/tests/fuzz/found")) {
    const std::string name = file.path().filename();
    std::ifstream stream(file.path(), std::ios::binary);
    const std::string input(std::istreambuf_iterator<char>(stream), {});
    EXPECT_NO_THROW(feed(name.substr(0, name.find('-')), std::as_bytes(std::span(input)))) << name;
    ++count;
  }
  EXPECT_GT(count, 0);
}

}  // namespace
}  // namespace cotan::fuzz
