// GGUF's numbers for types, and the entries of its metadata that describe the file itself.
#include "formats/gguf/format.h"

namespace cotan::gguf {
namespace {

constexpr uint64_t kDefaultAlignment = 32;

constexpr std::pair<uint32_t, DType> kNumberTypes[] = {
    {0, DType::U8},  {1, DType::I8},   {2, DType::U16},  {3, DType::I16},  {4, DType::U32},  {5, DType::I32},
    {6, DType::F32}, {7, DType::Bool}, {10, DType::U64}, {11, DType::I64}, {12, DType::F64},
};

constexpr Storage in_blocks(BlockFormat format) { return {DType::U8, format}; }

constexpr std::pair<uint32_t, Storage> kTensorTypes[] = {
    {0, {DType::F32}},
    {1, {DType::F16}},
    {2, in_blocks(BlockFormat::Q4_0)},
    {3, in_blocks(BlockFormat::Q4_1)},
    {6, in_blocks(BlockFormat::Q5_0)},
    {7, in_blocks(BlockFormat::Q5_1)},
    {8, in_blocks(BlockFormat::Q8_0)},
    {10, in_blocks(BlockFormat::Q2_K)},
    {11, in_blocks(BlockFormat::Q3_K)},
    {12, in_blocks(BlockFormat::Q4_K)},
    {13, in_blocks(BlockFormat::Q5_K)},
    {14, in_blocks(BlockFormat::Q6_K)},
    {20, in_blocks(BlockFormat::IQ4_NL)},
    {23, in_blocks(BlockFormat::IQ4_XS)},
    {24, {DType::I8}},
    {25, {DType::I16}},
    {26, {DType::I32}},
    {27, {DType::I64}},
    {28, {DType::F64}},
    {30, {DType::BF16}},
};

/// Those that cotan lacks, some of which GGUF has dropped.
constexpr std::pair<uint32_t, std::string_view> kOtherTensorTypes[] = {
    {4, "Q4_2"},        {5, "Q4_3"},      {9, "Q8_1"},   {15, "Q8_K"},  {16, "IQ2_XXS"},    {17, "IQ2_XS"},
    {18, "IQ3_XXS"},    {19, "IQ1_S"},    {21, "IQ3_S"}, {22, "IQ2_S"}, {29, "IQ1_M"},      {31, "Q4_0_4_4"},
    {32, "Q4_0_4_8"},   {33, "Q4_0_8_8"}, {34, "TQ1_0"}, {35, "TQ2_0"}, {36, "IQ4_NL_4_4"}, {37, "IQ4_NL_4_8"},
    {38, "IQ4_NL_8_8"}, {39, "MXFP4"},    {40, "NVFP4"}, {41, "Q1_0"},
};

}  // namespace

void check_limit(uint64_t count, uint64_t limit, std::string_view what) {
  if (count > limit) fail(ErrorKind::Unsupported, "it has {} {}, and the limit is {}", count, what, limit);
}

uint32_t value_type_of(DType dtype) {
  for (const auto& [number, known] : kNumberTypes)
    if (known == dtype) return number;
  fail(ErrorKind::InvalidArgument, "GGUF's metadata cannot hold {}", dtype);
}

DType number_type(uint32_t value_type) {
  for (const auto& [number, dtype] : kNumberTypes)
    if (number == value_type) return dtype;
  fail(ErrorKind::BadFile, "its type is number {}, which GGUF does not have", value_type);
}

uint32_t tensor_type_of(const Storage& storage) {
  for (const auto& [number, known] : kTensorTypes)
    if (known == storage) return number;
  fail(ErrorKind::InvalidArgument, "GGUF has no tensors of {}, only floats, signed integers and block formats",
       storage.dtype);
}

Storage storage_of(uint32_t tensor_type) {
  for (const auto& [number, storage] : kTensorTypes)
    if (number == tensor_type) return storage;
  for (const auto& [number, name] : kOtherTensorTypes)
    if (number == tensor_type) fail(ErrorKind::Unsupported, "its type is {}, which cotan does not have", name);
  fail(ErrorKind::Unsupported, "its type is number {}, which cotan does not know", tensor_type);
}

uint64_t alignment_of(const GgufMetadata& metadata) {
  const GgufValue* value = metadata.find(kAlignmentKey);
  if (!value) return kDefaultAlignment;
  require(value->type() == "u32", "\"{}\" must be a u32, but is {}", kAlignmentKey, value->type());
  const uint64_t alignment = metadata.integer(kAlignmentKey);
  require(std::has_single_bit(alignment), "\"{}\" must be a power of two, but is {}", kAlignmentKey, alignment);
  check_limit(alignment, kLargestAlignment, "bytes of alignment");
  return alignment;
}

std::optional<Place> place_of(const GgufMetadata& metadata) {
  // Parts that llama.cpp has merged keep their keys, with a count of 0.
  if (!metadata.find(kPartCountKey) || metadata.integer(kPartCountKey) <= 1) return std::nullopt;
  const Place place{metadata.integer(kPartKey), metadata.integer(kPartCountKey), metadata.integer(kTensorCountKey)};
  expect(place.part >= 0 && place.part < place.part_count, "its \"{}\" is {}, but there are {} parts", kPartKey,
         place.part, place.part_count);
  return place;
}

bool is_adapter(const GgufMetadata& metadata) {
  const GgufValue* type = metadata.find("general.type");
  return type && to_string(*type) == "adapter";
}

FileKind kind_of(const GgufMetadata& metadata) {
  if (metadata.find(kArchitectureKey) && !is_adapter(metadata)) return FileKind::GgufModel;
  const GgufValue* mark = metadata.find(kContentsKey);
  return mark ? cotan::kind_of({{kContentsKey, to_string(*mark)}}) : FileKind::Tensors;
}

}  // namespace cotan::gguf
