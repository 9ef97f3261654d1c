// Funcs, the caches and the pool under many threads, and while threads and the process end.
#include <atomic>
#include <cstdlib>
#include <latch>
#include <set>
#include <thread>

#include "backends/cpu/platform.h"
#include "backends/cpu/thread_pool.h"
#include "ir/host_memory.h"
#include "runtime/program_cache.h"
#include "runtime/sharding.h"
#include "support/testing.h"

namespace cotan::testing {
namespace {

constexpr int kThreads = 6;
constexpr int64_t kWidth = 96;  // enough for the pool to be used

Func make_layer() {
  return {"layer", [](Graph& g) {
            const Value w = g.param("w", Tensor::full({kWidth, kWidth}, 1));
            return relu(matmul(g.input("x", {Dim("batch"), kWidth}), w));
          }};
}

bool runs_rightly(const Func& layer, int64_t rows, float weight = 1) {
  const Tensor y = layer.run_on(Device::Cpu, {{"x", Tensor::full({rows, kWidth}, 1)}})[0];
  return std::ranges::count(y.data<float>(), kWidth * weight) == rows * kWidth;
}

TEST(Threads, ShareAFuncWhileItsCacheIsEmptiedAndTrimmed) {
  const Func layer = make_layer();
  run_at_once(kThreads, [&](size_t thread) {
    for (int round = 0; round < 30; ++round) {
      EXPECT_TRUE(runs_rightly(layer, 30 + round % 3));
      if (thread == 0) clear_cache();
      if (thread == 1) set_cache_limit(round % 2 == 0 ? 0 : size_t{1} << 30);
      if (thread == 2) {
        EXPECT_TRUE(runs_rightly(layer.with_param("w", Tensor::full({kWidth, kWidth}, round)), 30, round));
      }
      if (thread == 3) {
        EXPECT_TRUE(runs_rightly(make_layer(), 2));
      }
      if (thread == 4) layer.run_sharded({Device::Cpu, Device::Reference}, {{"x", Tensor::zeros({2, kWidth})}});
    }
  });
  clear_cache();
  EXPECT_EQ(cache_bytes(), 0);
}

TEST(Threads, ThatNeedTheSameProgramWaitForOneCompile) {
  const Func layer = make_layer();
  const Feeds feeds{{"x", Tensor::zeros({2, kWidth})}};
  std::latch all_have_missed(kThreads);
  std::vector<std::shared_ptr<const Program>> programs(kThreads);
  run_at_once(kThreads, [&](size_t thread) {
    programs[thread] = find_program(&layer, Device::Cpu, feeds, [&](Feeds&) {
      all_have_missed.arrive_and_wait();
      return layer.graph(feeds);
    });
  });
  EXPECT_EQ(std::set(programs.begin(), programs.end()).size(), 1);
  forget_programs(&layer);
}

TEST(Threads, WithProgramsOfTheirOwnPackTheWeightsOnce) {
  constexpr int64_t kSide = 1024;
  const Tensor w = Tensor::full({kSide, kSide}, 1).frozen();
  const Func layer("layer", [&](Graph& g) { return matmul(g.input("x", {Dim("batch"), kSide}), g.param("w", w)); });
  const size_t machine = exchange_memory_limit(0);
  for (size_t limit = 0; !has_room_for(w.byte_count() * 7 / 4); limit += 1 << 16) exchange_memory_limit(limit);
  std::latch all_are_ready(kThreads);
  run_at_once(kThreads, [&](size_t thread) {
    const Feeds feeds{{"x", Tensor::zeros({2 + static_cast<int64_t>(thread), kSide})}};
    all_are_ready.arrive_and_wait();
    EXPECT_NO_THROW(layer.run_on(Device::Cpu, feeds));
  });
  exchange_memory_limit(machine);
}

TEST(Threads, ShareACompiledGraphThatUpdatesAParameter) {
  Graph g;
  const Value count = g.param("count", Tensor::zeros({}));
  g.update(count, count + 1);
  const CompiledGraph counter = Session(Device::Cpu).compile(g);
  run_at_once(kThreads, [&](size_t) {
    for (int round = 0; round < 50; ++round) {
      counter.run();
      EXPECT_GT(counter.param("count").item<float>(), round);
    }
  });
  EXPECT_EQ(counter.param("count").item<float>(), kThreads * 50);
}

TEST(Threads, ShareThePoolWithoutOversubscribingIt) {
  std::mutex mutex;
  std::set<std::thread::id> helpers;
  run_at_once(kThreads, [&](size_t) {
    const std::thread::id caller = std::this_thread::get_id();
    for (int round = 0; round < 20; ++round) {
      cpu::parallel_for(64, 64, [&](int64_t, int) {
        const std::lock_guard lock(mutex);
        if (std::this_thread::get_id() != caller) helpers.insert(std::this_thread::get_id());
      });
    }
  });
  EXPECT_LT(std::ssize(helpers), cpu::available_cores());

  // Once there is a caller on every core, one more gets no help.
  const int cores = cpu::available_cores();
  std::latch are_busy(cores), is_done(1);
  run_at_once(cores + 1, [&](size_t thread) {
    if (thread > 0) {
      std::atomic<bool> is_first = true;
      return cpu::parallel_for(2, 2, [&](int64_t, int) {
        if (is_first.exchange(false)) are_busy.count_down(), is_done.wait();
      });
    }
    are_busy.wait();
    cpu::parallel_for(64, 1000, [](int64_t, int worker) { EXPECT_EQ(worker, 0); });
    is_done.count_down();
  });
}

/// Made before the library's own objects of the same kind of storage, and so destroyed after them.
struct RunsWhenDestroyed {
  std::optional<Func> layer;
  std::function<void(bool)> report;

  ~RunsWhenDestroyed() {
    const bool was_right = runs_rightly(*layer, 2);
    clear_cache();
    report(was_right && runs_rightly(*layer, 40) && to_string(parse_device("cuda:1")) == "cuda:1");
  }
};

TEST(Threads, MayUseAFuncWhileTheyEnd) {
  bool was_right = false;
  std::thread([&] {
    thread_local RunsWhenDestroyed last{make_layer(), [&](bool result) { was_right = result; }};
    runs_rightly(*last.layer, 2);
  }).join();
  EXPECT_TRUE(was_right);
}

[[noreturn]] void exit_while_busy() {
  static RunsWhenDestroyed last{std::nullopt, [](bool was_right) {
                                  std::this_thread::sleep_for(std::chrono::milliseconds(50));
                                  std::fputs(was_right ? "right to the end" : "wrong", stderr);
                                }};
  last.layer = make_layer();
  for (int thread = 0; thread < 2; ++thread) {
    std::thread([layer = *last.layer] {
      for (int round = 0;; ++round, clear_cache()) {
        if (!runs_rightly(layer, 30 + round % 3)) std::abort();
      }
    }).detach();
  }
  std::exit(runs_rightly(*last.layer, 2) ? 0 : 1);  // NOLINT(concurrency-mt-unsafe): that is what is tested
}

TEST(Threads, MayUseAFuncWhileTheProcessExits) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // a fresh process, whose statics are not made yet
  EXPECT_EXIT(exit_while_busy(), ::testing::ExitedWithCode(0), "right to the end");
}

}  // namespace
}  // namespace cotan::testing
