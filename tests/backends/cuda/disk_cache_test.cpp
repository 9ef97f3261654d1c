// The limit on the cache of compiled kernels.
#include "backends/cuda/disk_cache.h"

#include <gtest/gtest.h>

#include <fstream>

#include "formats/file.h"

namespace cotan::cuda {
namespace {

namespace fs = std::filesystem;

TEST(CudaDiskCache, DropsWhatWentUnusedForLongestAndNothingElse) {
  constexpr int kEntries = 8;
  const ScratchFolder scratch(fs::temp_directory_path());
  const fs::path folder = scratch / "cache";
  fs::create_directory(folder);
  const std::string value(10000, 'v');
  const DiskCache cache(folder, kEntries * (value.size() + digest("").size()));
  const auto backdate = [](const fs::path& file, int hours) {
    fs::last_write_time(file, fs::file_time_type::clock::now() - std::chrono::hours(hours));
  };
  const fs::path foreign = folder / "notes.txt", abandoned = folder / (digest("lost") + ".a1B2c3");
  for (const fs::path& file : {foreign, abandoned}) {
    std::ofstream(file) << value;
    backdate(file, 100);
  }
  for (int entry = 0; entry < kEntries; ++entry) {
    cache.keep(std::to_string(entry), value);
    backdate(folder / digest(std::to_string(entry)), kEntries - entry);
  }

  EXPECT_EQ(cache.find("0"), value);
  cache.keep("new", value);
  EXPECT_EQ(cache.find("1"), std::nullopt);
  for (const char* key : {"0", "2", "7", "new"}) EXPECT_EQ(cache.find(key), value) << key;
  EXPECT_TRUE(fs::exists(foreign));
  EXPECT_FALSE(fs::exists(abandoned));
}

}  // namespace
}  // namespace cotan::cuda
