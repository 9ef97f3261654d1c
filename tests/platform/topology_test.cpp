// Made-up machines, as Linux would describe them.
#include "platform/topology.h"

#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <numeric>

#include "formats/file.h"
#include "platform/system.h"

namespace cotan {
namespace {

std::string range(int first, int count) { return std::to_string(first) + "-" + std::to_string(first + count - 1); }

class MadeUpMachine : public ::testing::Test {
 protected:
  void write(const std::string& file, const std::string& text) const {
    std::filesystem::create_directories((folder_ / file).parent_path());
    std::ofstream(folder_ / file) << text << "\n";
  }
  void write(int processor, const std::string& file, const std::string& text) const {
    write("system/cpu/cpu" + std::to_string(processor) + "/" + file, text);
  }

  Topology read(const std::vector<int>& permitted) const { return read_topology(folder_ / ".", permitted); }
  Topology read_first(int processors) const {
    std::vector<int> permitted(processors);
    std::iota(permitted.begin(), permitted.end(), 0);
    return read(permitted);
  }

 private:
  ScratchFolder folder_{std::filesystem::temp_directory_path()};
};

TEST_F(MadeUpMachine, WithTwoThreadsToACoreAndTwoClusters) {
  for (int processor = 0; processor < 16; ++processor) {
    const int core = processor % 8, cluster = core / 4 * 4;
    const std::string siblings = std::to_string(core) + "," + std::to_string(core + 8);
    write(processor, "topology/thread_siblings_list", siblings);
    write(processor, "cache/index2/shared_cpu_list", siblings);
    write(processor, "cache/index3/shared_cpu_list", range(cluster, 4) + "," + range(cluster + 8, 4));
  }
  write(0, "cache/index0/size", "32K");
  write(0, "cache/index2/size", "1024K");

  const Topology all = read_first(16);
  EXPECT_EQ(all.threads_per_core, 2);
  EXPECT_EQ(all.clusters, (std::vector{0, 0, 0, 0, 4, 4, 4, 4, 0, 0, 0, 0, 4, 4, 4, 4}));
  EXPECT_EQ(all.l1_bytes, 32 << 10);
  EXPECT_EQ(all.l2_bytes, 1 << 20);
  EXPECT_EQ(best_thread_count(all, 16), 8);
  EXPECT_EQ(best_thread_count(all, 3), 3);
  EXPECT_EQ(best_thread_count(read({1, 2, 9, 10, 15}), 5), 3);
  EXPECT_EQ(best_thread_count(read({3, 11}), 2), 2);
  EXPECT_EQ(best_thread_count(read({3}), 1), 1);
}

TEST_F(MadeUpMachine, CountsEfficiencyCoresOnlyIfThereAreMany) {
  for (int processor = 0; processor < 32; ++processor)
    write(processor, "topology/thread_siblings_list",
          processor < 16 ? range(processor / 2 * 2, 2) : range(processor, 1));
  write("cpu_atom/cpus", "16-31");
  EXPECT_EQ(best_thread_count(read_first(20), 20), 8);
  EXPECT_EQ(best_thread_count(read_first(32), 32), 24);
  EXPECT_EQ(best_thread_count(read_first(32), 12), 8);
  EXPECT_EQ(read({16, 17, 18}).core_speeds, (std::vector<double>{1, 1, 1}));
}

TEST_F(MadeUpMachine, WithLittleCoresThatShareTheirSecondCache) {
  for (int processor = 0; processor < 8; ++processor) {
    write(processor, "cpu_capacity", processor < 4 ? "400" : processor < 7 ? "870" : "1024");
    write(processor, "cache/index2/shared_cpu_list", range(processor / 4 * 4, 4));
  }
  write(0, "cache/index2/size", "2048K");
  const Topology topology = read_first(8);
  EXPECT_EQ(best_thread_count(topology, 8), 4);
  EXPECT_EQ(topology.clusters, (std::vector{0, 0, 0, 0, 4, 4, 4, 4}));
  EXPECT_EQ(topology.l2_bytes, 512 << 10);
}

TEST_F(MadeUpMachine, ThatSaysAllCoresShareEveryCacheHasTheWholeSizes) {
  for (const std::string cache : {"cache/index0/", "cache/index2/"}) write(0, cache + "shared_cpu_list", range(0, 32));
  write(0, "cache/index0/size", "32K");
  write(0, "cache/index2/size", "512K");
  const Topology topology = read_first(32);
  EXPECT_EQ(topology.l1_bytes, 32 << 10);
  EXPECT_EQ(topology.l2_bytes, 512 << 10);
}

TEST_F(MadeUpMachine, ThatSaysNothingOrNonsenseHasACoreForEachProcessor) {
  write(1, "topology/thread_siblings_list", "none");
  write(2, "cpu_capacity", "-5");
  write(3, "cache/index3/shared_cpu_list", "0-2000000000");
  const Topology topology = read_first(6);
  EXPECT_EQ(best_thread_count(topology, 6), 6);
  EXPECT_EQ(topology.clusters, std::vector(6, 0));
  EXPECT_EQ(topology.l2_bytes, 0);
  EXPECT_EQ(best_thread_count(Topology(), 5), 5);
}

TEST(ThisMachine, DefaultsToNoMoreThreadsThanItMayRun) {
  EXPECT_GE(default_thread_count(), std::min(2, permitted_cores()));
  EXPECT_LE(default_thread_count(), std::max(1, permitted_cores()));
}

}  // namespace
}  // namespace cotan
