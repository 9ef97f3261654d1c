// Puts a `SpanReader`'s text together with the loads that it calls.
#include "backends/cuda/calls/stored_matrix.h"

namespace cotan::cuda {
namespace {

// What a `SpanReader` calls. Its own text follows.
constexpr std::string_view kStored = R"(
struct Span { u32 codes[kWords]; f32 scales[kGroups], minimums[kGroups], zero; };

INLINE u32 shifted(u32 low, u32 high, u32 bits) { return __funnelshift_r(low, high, bits); }
// The byte becomes the lowest of the float 2^23. Converting it would take a unit that has a quarter of the speed.
INLINE f32 byte_less(u32 word, u32 byte, f32 number) {
  return __uint_as_float(__byte_perm(word, 0x4b000000, 0x7440 + byte)) - (8388608.f + number);
}
// Each thread of a warp holds a level, so all of them must call this. A shuffle looks only at the lowest five bits.
INLINE f32 level_of(u32 word, u32 byte) { return __shfl_sync(~0u, kLevels[threadIdx.x % 16], word >> 8 * byte); }

struct Stored {
  const u8* bytes;
  const Scale* scales;
  const Zero* zeros;

  // An even row starts on a word.
  INLINE Stored from(i64 row) const { return {bytes + row * kRowBytes, scales + row * kRowGroups, zeros + row * kRowGroups}; }
  INLINE Span read(u32 row, u32 index) const;

  template <class Part> INLINE Part part(u32 at, u32 more) const { return *reinterpret_cast<const Part*>(bytes + at + more); }
  INLINE u32 byte_at(u32 at, u32 more) const { return part<u8>(at, more); }
  INLINE u32 short_at(u32 at, u32 more) const { return part<u16>(at, more); }
  INLINE u32 word_at(u32 at, u32 more) const { return part<u32>(at, more); }
  INLINE uint2 pair_at(u32 at, u32 more) const { return part<uint2>(at, more); }
  INLINE uint4 quad_at(u32 at, u32 more) const { return part<uint4>(at, more); }
  INLINE f32 half_at(u32 at, u32 more) const { return held(part<f16>(at, more)); }
  INLINE f32 scale_at(u32 group) const { return held(scales[group]); }
  INLINE f32 zero_at(u32 group) const { return held(zeros[group]); }
};
)";

}  // namespace

StoredMatrix stored_matrix(const QuantizedAttributes& quantized, const Types& stored, DType result, int most_span) {
  StoredMatrix matrix{print_span_reader(quantized, stored, most_span, "const auto")};
  auto& [reader, definitions] = matrix;
  std::string levels;
  for (const float level : reader.levels) levels += fmt::format("{:.8e}f, ", level);
  definitions.type("T", result).number("kDepth", quantized.depth);
  definitions.type("Scale", stored[std::min<size_t>(1, stored.size() - 1)].dtype).type("Zero", stored.back().dtype);
  definitions.number("kRowBytes", reader.row_bytes).number("kRowGroups", stored.size() > 1 ? stored[1].shape[1] : 0);
  definitions.number("kSpan", reader.weights).number("kSpans", reader.spans).number("kWords", reader.words);
  definitions.number("kGroups", reader.groups).number("kHasMinimum", reader.has_minimum);
  definitions.line(fmt::format("__device__ const f32 kLevels[16] = {{{}}};", levels)).line(kStored);
  definitions.line(
      fmt::format("INLINE Span Stored::read(u32 row, u32 index) const {{\n  Span span;\n{}  return span;\n}}\n"
                  "INLINE f32 step(const Span& span, u32 k) {{ return {}; }}",
                  reader.read, reader.step));
  return matrix;
}

}  // namespace cotan::cuda
