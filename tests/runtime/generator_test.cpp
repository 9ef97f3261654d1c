// What only C++ can see of generating: threads, memory and allocations. tests/python/test_generator.py has the rest.
#include <fstream>
#include <thread>

#include "cotan/language_model.h"
#include "cotan/tensor_files.h"
#include "formats/file.h"
#include "ir/host_memory.h"
#include "support/allocations.h"
#include "support/testing.h"

namespace cotan::testing {
namespace {

constexpr int64_t kWidth = 128, kVocabulary = 512;

/// A Llama of one layer.
LanguageModel seeded_model() {
  const ScratchFolder folder(std::filesystem::temp_directory_path());
  std::ofstream(folder / "config.json") << R"({"model_type": "llama", "vocab_size": 512, "hidden_size": 128,
      "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4, "max_position_embeddings": 256})";
  TensorFile file;
  const auto add = [&](const std::string& name, const Shape& shape) {
    const uint64_t seed = file.tensors.size();
    file.tensors[name + ".weight"] = Tensor::normal(shape, seed, shape.rank() == 1 ? 1 : 0.1);
  };
  for (const char* name : {"model.embed_tokens", "lm_head"}) add(name, {kVocabulary, kWidth});
  add("model.norm", {kWidth});
  const std::string layer = "model.layers.0.";
  for (const char* name : {"input_layernorm", "post_attention_layernorm"}) add(layer + name, {kWidth});
  for (const char* name :
       {"self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"})
    add(layer + name + "_proj", {kWidth, kWidth});
  save_tensors(file, folder / "model.safetensors");
  return load_language_model(folder / "");
}

Tokens continuation(const LanguageModel& model, int32_t first) {
  Generator generator(model, {.device = Device::Cpu, .cache_tokens = 64});
  return generator.generate(Tokens(60, first), {.max_tokens = 12, .temperature = 1, .ignore_end_tokens = true}).tokens;
}

TEST(Generator, ANameOnTheHubIsExplained) {
  EXPECT_TRUE(fails_with("takes only paths", [] { load_language_model("hf:own/net"); }, ErrorKind::Unsupported));
}

TEST(Generator, ThreadsShareAModelFromItsFirstCompile) {
  const LanguageModel model = seeded_model();
  std::vector<Tokens> results(4);
  std::vector<std::thread> threads;
  for (int32_t index = 0; index < std::ssize(results); ++index)
    threads.emplace_back([&, index] { results[index] = continuation(model, index); });
  clear_cache();
  for (std::thread& thread : threads) thread.join();
  for (int32_t index = 0; index < std::ssize(results); ++index) EXPECT_EQ(results[index], continuation(model, index));
  EXPECT_NE(results[0], results[1]);
}

TEST(Generator, ASecondOneAddsOnlyItsCache) {
  const LanguageModel model = seeded_model();
  const Tokens prompt{1, 2, 3};
  Generator(model, {.device = Device::Cpu}).generate(prompt, {.max_tokens = 2});
  const size_t programs = cache_bytes(), memory = held_host_bytes();
  Generator second(model, {.device = Device::Cpu});
  second.generate(prompt, {.max_tokens = 2});
  EXPECT_EQ(cache_bytes(), programs);
  EXPECT_NEAR(held_host_bytes() - memory, 2 * model.context() * kWidth * sizeof(float), 1024);
}

TEST(Generator, AWarmTokenAllocatesNothingButItsPlaceInTheReply) {
  Generator generator(seeded_model(), {.device = Device::Cpu});
  const auto allocations_for = [&](int64_t tokens) {
    const int64_t before = allocation_count();
    generator.generate(Tokens{1}, {.max_tokens = tokens, .repetition_penalty = 2, .ignore_end_tokens = true});
    return allocation_count() - before;
  };
  allocations_for(128);
  EXPECT_EQ(allocations_for(128), allocations_for(65));  // a vector of either length has doubled as often
}

}  // namespace
}  // namespace cotan::testing
