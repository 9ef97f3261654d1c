// Kernels for cards that are not at hand: within their limits, in their instructions, and right.
#include <atomic>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <future>

#include "backends/cuda/dialect.h"
#include "backends/cuda/nvrtc.h"
#include "backends/cuda/on_a_card.h"
#include "ops/cached_attention.h"
#include "ops/linear_cross_entropy.h"
#include "ops/recurrent.h"
#include "support/cuda.h"

namespace cotan::cuda {
namespace {

using namespace cotan::testing;
using In = const Values&;
using conformance::Data;

const CardFacts kT4{"T4", 75, 40, 64 << 10}, kA10{"A10", 86, 72, 99 << 10}, kH100{"H100", 90, 132, 227 << 10},
    kB200{"B200", 100, 148, 227 << 10};
const CardFacts kCards[] = {
    {"V100", 70, 80, 96 << 10},     kT4, {"A100", 80, 108, 163 << 10}, kA10, {"L4", 89, 58, 99 << 10}, kH100, kB200,
    {"RTX5090", 120, 170, 99 << 10}};
constexpr int kMostThreads = 1024;
constexpr size_t kMostParameterBytes = 4096;

/// A kernel, and the most that any of its launches asks for.
struct Use {
  std::string source, where;
  int shared_bytes = 0;
};

/// Sources that end alike are one hand-written kernel, under other constants.
std::string_view family_of(std::string_view source) {
  constexpr size_t kTellingLength = 400;
  return can_bundle(source) ? "generated" : source.substr(source.size() - std::min(source.size(), kTellingLength));
}

/// Of all but the first operand, which some kernels take only as frozen weights.
Graph with_weights(const Case& row, DType floats) {
  Graph graph;
  Values operands;
  for (const Data& data : row.operands) {
    const std::string name = std::to_string(operands.size());
    const DType dtype = data.dtype == DType::F32 ? floats : data.dtype;
    operands.push_back(operands.empty() ? graph.input(name, data.shape, dtype) : graph.param(name, data.shape, dtype));
  }
  graph.set_outputs({row.build(operands)});
  return graph;
}

Value product(In x) { return matmul(x[0], x[1]); }

Case recurrent_case(RecurrentCell cell, int64_t rows, int64_t width) {
  const int64_t gates = gate_count(cell) * width;
  return {fmt::format("recurrent_{}x{}", rows, gates),
          {{{5, rows, 1, gates}}, {{1, gates, width}, DType::F32, -0.05, 0.05}},
          [=](In x) { return recurrent({x[0], x[1], {}, Values(state_count(cell))}, {cell}).hidden; }};
}

/// Small enough to run, and at the most shared memory that their kernels take.
std::vector<Case> demanding_cases() {
  return {recurrent_case(RecurrentCell::Lstm, 9, 200),
          attention_case("attention", {1, 70, 2, 128}, {1, 70, 2, 128}),
          attention_case("attention_240", {1, 70, 1, 240}, {1, 70, 1, 240}),
          attention_case("attention_256", {1, 70, 1, 256}, {1, 70, 1, 256}, {.causal = true}),
          {"narrow_product", {{{16, 2048}}, {{2048, 48}}}, product},
          {"wide_product", {{{700, 160}}, {{160, 900}}}, product}};
}

/// The layers of large models, whose kernels the conformance table is too small for.
std::vector<Case> large_cases() {
  const auto adapted_gate = [](In x) {
    const auto update = [&](const Value& input, size_t first) {
      return matmul(matmul(input, transpose(x[first])), transpose(x[first + 1]));
    };
    return update(silu(update(x[0], 1)) * update(x[0], 3), 5);
  };
  const auto output_layer = [](In x) {
    return emit_all(OpKind::LinearCrossEntropy, x, make_attributes(LinearCrossEntropyAttributes{}))[0];
  };
  const Data a{{8, 128}}, b{{8192, 8}};
  return {{"adapted_gate", {{{4096, 128}}, a, b, a, b, {{8, 8192}}, {{128, 8}}}, adapted_gate},
          {"layer", {{{4096, 768}}, {{768, 3072}}, {{3072}}}, [](In x) { return gelu(product(x) + x[2]); }},
          {"output_layer", {{{64, 32}}, {{64}, DType::I64}, {{128000, 32}}}, output_layer},
          {"long_norm", {{{70, 16384}}, {{16384}}, {{16384}}}, [](In x) { return layer_norm(x[0], x[1], x[2]); }},
          recurrent_case(RecurrentCell::Lstm, 64, 1024),
          recurrent_case(RecurrentCell::Gru, 256, 512),
          recurrent_case(RecurrentCell::Tanh, 8, 8192),
          attention_case("short_attention", {8, 49, 4, 32}, {8, 49, 4, 32}),
          conv_case("stem", {8, 3, 224, 224}, {64, 3, 7, 7}, {.stride = {2}, .padding = {3}}),
          conv_case("depthwise", {8, 96, 56, 56}, {96, 1, 7, 7}, {.padding = {3}, .groups = 96}),
          conv_case("depthwise_31", {8, 128, 56, 56}, {128, 1, 31, 31}, {.padding = {15}, .groups = 128}),
          conv_case("grouped", {8, 256, 56, 56}, {256, 8, 3, 3}, {.padding = {1}, .groups = 32}),
          conv_case("dense", {1, 512, 14, 14}, {512, 512, 3, 3}, {.padding = {1}})};
}

Case cached_attention_case(int64_t places, int64_t heads, int64_t depth) {
  const auto attend = [](In x) { return cached_attention({x[0], x[1], x[2], x[3], x[4], x[5]}, {.scale = 1}).y; };
  const Data q{{1, places, heads, depth}}, k{{1, places, 2, depth}}, lengths{{1}, DType::I32};
  return {fmt::format("cached_attention_{}x{}", heads, depth),
          {{{1, 2, 2, 4096, depth}}, q, k, k, lengths, lengths},
          attend};
}

/// The steps of decoders, up to the widest.
std::vector<Case> generating_cases() {
  std::vector<Case> cases;
  const auto floats = [](In x) { return matmul(x[0], transpose(x[1])); };
  const auto blocks = [](In x) { return quantized_matmul(x[0], x[1], BlockFormat::Q8_0); };
  for (const int64_t depth : {512, 4096, 14336, 32768}) {
    for (const int64_t rows : {1, 8}) {
      const std::string sizes = fmt::format("_{}x{}", rows, depth);
      cases.push_back({"projection" + sizes, {{{rows, depth}}, {{128000, depth}}}, floats});
      cases.push_back({"blocks" + sizes, {{{rows, depth}}, {{128000, depth / 32 * 34}, DType::U8}}, blocks});
    }
  }
  for (const int64_t places : {1, 64}) cases.push_back(cached_attention_case(places, 8, 256));
  for (const int64_t depth : {64, 80, 128})
    for (const int64_t heads : {2, 14}) cases.push_back(cached_attention_case(1, heads, depth));
  return cases;
}

/// The first rows of the conformance table that need each hand-written kernel, on a small card or a large one.
const std::vector<Case>& telling_rows() {
  static const std::vector<Case> rows = [] {
    std::vector<Case> found;
    std::set<std::string> families;
    for (const Case& row : conformance::table()) {
      const size_t before = families.size();
      const Graph graph = with_gradients(row, DType::BF16);
      for (const CardFacts& card : {kT4, kH100})
        for (const std::string& source : sources_of(lowered(graph, PrecisionPolicy::AlwaysF32, card)))
          families.emplace(family_of(source));
      if (families.size() > before) found.push_back(row);
    }
    return found;
  }();
  return rows;
}

/// Collects the kernels of graphs for one card, and checks what can be told from their launches alone.
class Uses {
 public:
  explicit Uses(const CardFacts& card) : card_(card) {}

  void add(const std::vector<Case>& rows, DType floats, Graph (*build)(const Case&, DType) = with_gradients) {
    for (const Case& row : rows) {
      const LoweredGraph graph = lowered(build(row, floats), PrecisionPolicy::AlwaysF32, card_);
      for (size_t step = 0; step < graph.steps.size(); ++step)
        for (const Operation& operation : graph.steps[step].operations)
          add(operation, fmt::format("{} of {} in {}", graph.plan.steps[step].kernel, row.name, floats));
    }
  }

  void add_large(DType floats) {
    add(large_cases(), floats);
    add(demanding_cases(), floats);
    add(generating_cases(), floats, with_weights);
  }

  std::vector<Use> all;  ///< In the order that they came.

 private:
  void add(const Operation& operation, const std::string& where) {
    if (operation.call) return;
    EXPECT_LE(operation.launch.shared_bytes, card_.shared_bytes) << where;
    EXPECT_LE(operation.launch.threads, kMostThreads) << where;
    EXPECT_LE(operation.arguments.size() * sizeof(int64_t), kMostParameterBytes) << where;
    const auto [place, is_new] = places_.try_emplace(operation.source, all.size());
    if (is_new) all.push_back({operation.source, where});
    all[place->second].shared_bytes = std::max(all[place->second].shared_bytes, operation.launch.shared_bytes);
  }

  const CardFacts& card_;
  std::map<std::string, size_t> places_;
};

std::vector<Use> one_of_each(const CardFacts& card, DType half) {
  Uses uses(card);
  uses.add(telling_rows(), half);
  for (const DType floats : {half, DType::F32}) uses.add_large(floats);
  std::set<std::string> families;
  std::erase_if(uses.all, [&](const Use& use) { return !families.emplace(family_of(use.source)).second; });
  return uses.all;
}

/// From the sections of machine code, which is an ELF file.
int static_shared_bytes(const std::string& image) {
  const auto read = [&](size_t offset, size_t bytes) {
    size_t value = 0;
    std::memcpy(&value, &image.at(offset), bytes);
    return value;
  };
  const auto section = [&](size_t index) { return read(/*e_shoff*/ 40, 8) + index * read(/*e_shentsize*/ 58, 2); };
  const size_t names = read(section(read(/*e_shstrndx*/ 62, 2)) + /*sh_offset*/ 24, 8);
  for (size_t index = 0; index < read(/*e_shnum*/ 60, 2); ++index)
    if (&image.at(names + read(section(index), 4)) == fmt::format(".nv.shared.{}", kKernelName))
      return static_cast<int>(read(section(index) + /*sh_size*/ 32, 8));
  return 0;
}

/// Only assembling finds an instruction that a card lacks, too few registers, or the static shared memory.
void expect_to_assemble_and_fit(const std::vector<Use>& uses, const CardFacts& card) {
  const int reserved = card.architecture >= kHopperArchitecture ? 1024 : 0;  // in the section, but beside the limit
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t index = next++; index < uses.size(); index = next++) {
      const auto& [source, where, shared_bytes] = uses[index];
      try {
        const std::string image = compile(source, *nvrtc_target(card.architecture));
        EXPECT_LE(std::max(static_shared_bytes(image) - reserved, 0) + shared_bytes, card.shared_bytes) << where;
        EXPECT_EQ(image.find("__cuda_syscall"), std::string::npos) << where << " has the driver stand in for the card";
      } catch (const Error& error) {
        ADD_FAILURE() << where << ": " << error.what();
      }
    }
  };
  std::vector<std::future<void>> workers(std::max(std::thread::hardware_concurrency(), 1U));
  for (std::future<void>& worker : workers) worker = std::async(std::launch::async, work);
}

class CudaKernelsFor : public ::testing::TestWithParam<size_t> {
 protected:
  void SetUp() override {
    if (const auto problem = nvrtc_problem()) GTEST_SKIP() << "NVRTC " << *problem;
    if (!nvrtc_target(card.architecture).value_or("").starts_with("sm_"))
      GTEST_SKIP() << "NVRTC " << nvrtc_version() << " has no machine code for this card";
  }

  const CardFacts& card = kCards[GetParam()];
};

TEST_P(CudaKernelsFor, EachHandWrittenOneAssemblesAndFits) {
  const DType half = GetParam() % 2 ? DType::BF16 : DType::F16;  // the cards take turns
  expect_to_assemble_and_fit(one_of_each(card, half), card);
}

// These take minutes, so they are for `make test-cards`.
TEST_P(CudaKernelsFor, DISABLED_AllOfLargeLayersAssembleAndFit) {
  Uses uses(card);
  for (const DType floats : {DType::F16, DType::F32}) uses.add_large(floats);
  expect_to_assemble_and_fit(uses.all, card);
}

TEST_P(CudaKernelsFor, DISABLED_AllOfTheTableAssembleAndFit) {
  Uses uses(card);
  for (const DType floats : {DType::BF16, DType::F32}) uses.add(conformance::table(), floats);
  expect_to_assemble_and_fit(uses.all, card);
}

INSTANTIATE_TEST_SUITE_P(Cards, CudaKernelsFor, ::testing::Range(size_t{0}, std::size(kCards)),
                         [](const auto& info) { return kCards[info.param].name; });

TEST(CudaOtherCards, DISABLED_TheCasesReachEveryKernelInTheSources) {
  std::string reached;
  for (const CardFacts& card : {kT4, kH100})
    for (const Use& use : one_of_each(card, DType::BF16)) reached += use.source;
  // These are made only with a card, and are the same for every card.
  const std::set<std::string> plain{"queue.cpp", "cudnn_attention.cpp", "dialect.cpp"};
  for (const auto& entry : std::filesystem::recursive_directory_iterator(COTAN_SOURCE_DIR "/src/backends/cuda")) {
    if (entry.is_directory() || plain.contains(entry.path().filename())) continue;
    std::ifstream file(entry.path());
    for (std::string line, next; std::getline(file, line);) {
      if (!line.starts_with("KERNEL(") && !line.starts_with("extern \"C\" __global__")) continue;
      if (std::getline(file, next) && !next.starts_with(")\"")) line += "\n" + next;
      EXPECT_NE(reached.find(line), std::string::npos) << entry.path() << " needs a case for " << line;
    }
  }
}

// NVRTC 13.0 crashes on this kernel if it chooses among references into its parameter, for Blackwell alone.
TEST(CudaOtherCards, ATokenWithDeepHeadsAssemblesForBlackwell) {
  if (const auto problem = nvrtc_problem()) GTEST_SKIP() << "NVRTC " << *problem;
  if (nvrtc_target(kB200.architecture) != "sm_100") GTEST_SKIP() << "NVRTC " << nvrtc_version() << " lacks the card";
  Uses uses(kB200);
  uses.add({cached_attention_case(1, 8, 256)}, DType::F16, with_weights);
  expect_to_assemble_and_fit(uses.all, kB200);
}

TEST(CudaOtherCards, StaticSharedMemoryIsReadFromMachineCode) {
  if (const auto problem = nvrtc_problem()) GTEST_SKIP() << "NVRTC " << *problem;
  const std::string source =
      "KERNEL(32)(f32* x) { __shared__ f32 all[100]; all[threadIdx.x] = *x; *x = all[int(*x)]; }";
  EXPECT_EQ(static_shared_bytes(compile(source, "sm_80")), 400);
}

TEST(CudaOtherCards, ACardThatTheNewestToolkitHasDroppedGetsTheOneBefore) {
  using Majors = std::vector<int>;
  EXPECT_EQ(rank_toolkits(13000, {90}), (Majors{13, 12}));
  EXPECT_EQ(rank_toolkits(13000, {90, 70}), (Majors{12, 13}));
  EXPECT_EQ(rank_toolkits(14020, {61, 86}), (Majors{13, 12}));
  EXPECT_EQ(rank_toolkits(12080, {70}), (Majors{12}));
  EXPECT_EQ(rank_toolkits(11080, {70}), Majors());
}

/// Runs the code that a lesser card would get, within its limits.
class LesserCardOnACard : public OnACard, public ::testing::WithParamInterface<std::tuple<CardFacts, DType>> {
 protected:
  void expect_like_cpu(const std::vector<Case>& rows) const {
    const auto& [card, floats] = GetParam();
    const CardFacts& own = Card::at(0).facts();
    if (card.architecture > own.architecture || card.shared_bytes > own.shared_bytes) GTEST_SKIP() << "it is no lesser";
    const double tolerance = floats == DType::F32 ? 1e-5 : floats == DType::F16 ? 0x1p-9 : 0x1p-6;
    for (const Case& row : rows) {
      const Graph graph = with_gradients(row, floats);
      const Feeds feeds = feeds_for(row, graph, floats);
      const std::vector<Tensor> expected = run(Device::Cpu, graph, feeds);
      const Libraries libraries = needs_libraries(graph) ? Libraries::Installed : Libraries::None;
      const std::vector<Tensor> results = run_as_on(card, libraries, graph, feeds);
      for (size_t i = 0; i < results.size(); ++i) {
        if (results[i].to_vector<double>() == expected[i].to_vector<double>()) continue;  // which may be all zeros
        EXPECT_LT(relative_error(results[i], expected[i]), tolerance) << "output " << i << " of " << row.name;
      }
    }
  }
};

TEST_P(LesserCardOnACard, DemandingKernelsMatchCpu) { expect_like_cpu(demanding_cases()); }
TEST_P(LesserCardOnACard, EachHandWrittenKernelMatchesCpu) { expect_like_cpu(telling_rows()); }

INSTANTIATE_TEST_SUITE_P(Cards, LesserCardOnACard,
                         ::testing::Combine(::testing::Values(kT4, kA10),
                                            ::testing::Values(DType::F32, DType::F16, DType::BF16)),
                         [](const auto& info) {
                           return std::get<0>(info.param).name + "_" + to_string(std::get<1>(info.param));
                         });

TEST_F(OnACard, ClearingTheCacheGivesMemoryBackAndLeavesLivePrograms) {
  const auto filled = [](int64_t count) {
    return Func("filled", [=](Graph& graph) { return cumsum(broadcast_to(graph.input("x", {}), {count, 1024}), 1); });
  };
  const Feeds feeds{{"x", {1.F}}};
  const CompiledGraph kept = Session(Device::Cuda).compile(filled(1).graph());
  for (int round = 0; round < 2; ++round) kept.run(feeds);
  const Func large = filled(1 << 16);
  large.run_on(Device::Cuda, feeds);
  const size_t before = per_card<Queue>(Card::at(0)).idle_bytes();
  clear_cache();
  EXPECT_GE(before, 256 << 20);
  EXPECT_LT(per_card<Queue>(Card::at(0)).idle_bytes(), 256 << 20);
  for (const Tensor& sums : {kept.run(feeds)[0], large.run_on(Device::Cuda, feeds)[0].rows(7, 8)})
    EXPECT_EQ(sums.to_vector<float>().back(), 1024);
}

}  // namespace
}  // namespace cotan::cuda
