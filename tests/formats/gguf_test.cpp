// GGUF's metadata through the C++ interface. tests/python/test_gguf.py holds the files against PyPI's `gguf`.
#include "cotan/gguf.h"

#include "support/testing.h"

namespace cotan::testing {
namespace {

GgufMetadata some_metadata() {
  return {{"layers", uint32_t{30}},
          {"epsilon", 0.25F},
          {"tied", true},
          {"name", "smol"},
          {"tokens", GgufValue::Texts{"a", "b"}},
          {"kinds", std::vector<int32_t>{1, 3}},
          {"empty", GgufValue::Lists{}},
          {"seed", UINT64_MAX}};
}

TEST(Gguf, MetadataKeepsItsTypesAndOrder) {
  const GgufMetadata metadata = load_gguf(to_gguf({some_metadata()})).metadata;
  EXPECT_TRUE(metadata == some_metadata());
  EXPECT_FALSE(*metadata.find("layers") == GgufValue(30));
  EXPECT_EQ(metadata.integer("layers"), 30);
  EXPECT_EQ(metadata.integer("tied"), 1);
  EXPECT_EQ(metadata.real("epsilon"), 0.25);
  EXPECT_EQ(metadata.text("name"), "smol");
  EXPECT_EQ(metadata.texts("tokens")[1], "b");
  EXPECT_TRUE(holds(metadata.numbers("kinds"), {1, 3}));
}

TEST(Gguf, AValueThatIsSetAgainKeepsItsPlace) {
  GgufMetadata metadata = some_metadata();
  metadata.remove("layers");
  metadata.set("epsilon", 0.5);
  metadata.set("new", "last");
  EXPECT_EQ(metadata.front().second.type(), "f64");
  EXPECT_EQ(metadata.back().first, "new");
  EXPECT_EQ(metadata.find("layers"), nullptr);
}

TEST(Gguf, AMissingOrMistypedValueIsAnErrorThatNamesItsKey) {
  const GgufMetadata metadata = some_metadata();
  constexpr ErrorKind kBad = ErrorKind::BadFile;
  EXPECT_TRUE(fails_with("has no \"heads\"", [&] { metadata.integer("heads"); }, kBad));
  EXPECT_TRUE(fails_with("\"epsilon\" should be an integer, but is f32", [&] { metadata.integer("epsilon"); }, kBad));
  EXPECT_TRUE(fails_with("should be a number, but is i32[2]", [&] { metadata.real("kinds"); }, kBad));
  EXPECT_TRUE(fails_with("too large", [&] { metadata.integer("seed"); }, kBad));
}

TEST(Gguf, ANameThatRepeatsIsNotWritten) {
  const GgufTensor tensor{"w", Tensor::zeros({2})};
  EXPECT_TRUE(fails_with("tensor \"w\": it appears twice", [&] { to_gguf({.tensors = {tensor, tensor}}); }));
}

}  // namespace
}  // namespace cotan::testing
