// Codes are moved four at a time, as the bytes of a word.
//
// Spans, runs and groups are powers of two. So all spans of a format have one pattern, and differ only in the byte and
// the bit at which it starts in each plane. Those two are computed by the thread, and the rest is spelled out here.
#include "codegen/span_reader.h"

#include <numeric>

namespace cotan {
namespace {

using Texts = std::vector<std::string>;

constexpr uint32_t kEachByte = 0x01010101;

int mask_of(const Plane& plane) { return (1 << plane.bits) - 1; }

// `Plane::byte_of` and `Plane::bit_of`, for a number that the thread computes.
std::string byte_of(const Plane& plane, std::string_view number) {
  return fmt::format("{1}u + {0} / {2}u * {3}u + {0} % {3}u", number, plane.offset, plane.run * plane.per_byte(),
                     plane.run);
}
std::string bit_of(const Plane& plane, std::string_view number) {
  return fmt::format("({}u + {} / {}u % {}u * {}u)", plane.shift, number, plane.run, plane.per_byte(), plane.bits);
}

int sign_bit_of(const Field& field) { return field.is_signed ? 1 << (field.bits() - 1) : 0; }

/// One number of a block's scales or minimums, as f32.
std::string print_factor(const Field& field, const std::string& group) {
  std::string sum = "0u";
  for (const Plane& plane : field.planes) {
    std::string own = group, mask = fmt::format("{}u", mask_of(plane));
    if (plane.count > 0) {
      own = fmt::format("(({} - {}u) % {}u)", group, plane.first, plane.count);
      mask = fmt::format("(u32({} - {}u == {}) * {})", group, plane.first, own, mask);
    }
    sum += fmt::format(" | (((byte_at(block + {}, 0u) >> {}) & {}) << {}u)", byte_of(plane, own), bit_of(plane, own),
                       mask, plane.to);
  }
  return fmt::format("byte_less(({}) ^ {}u, 0u, f32({}))", sum, sign_bit_of(field), sign_bit_of(field) + field.zero);
}

class Printer {
 public:
  Printer(int weights, int64_t spans, int64_t row_bytes, std::string_view let)
      : reader_{.weights = weights, .groups = 1, .spans = spans, .row_bytes = row_bytes}, let_(let) {}

  SpanReader print(const BlockLayout& layout) && {
    const int spans_in_block = layout.weights / reader_.weights;
    define("block", fmt::format("row * {}u + index / {}u * {}u", reader_.row_bytes, spans_in_block, layout.bytes));
    define("first", fmt::format("index % {}u * {}u", spans_in_block, reader_.weights));
    read_codes(layout.codes, layout.bytes);
    reader_.groups = std::max(reader_.weights / layout.group, 1);
    reader_.has_minimum = layout.has_minimum();
    for (int group = 0; group < reader_.groups; ++group) {
      const std::string number = keep(fmt::format("first / {}u + {}u", layout.group, group));
      const auto term = [&](int offset, const Field& factors) {
        return fmt::format("half_at(block, {}u){}", offset, factors ? " * " + print_factor(factors, number) : "");
      };
      assign(fmt::format("scales[{}]", group), term(layout.scale_at, layout.group_scales));
      if (!layout.has_minimum()) continue;
      assign(fmt::format("minimums[{}]", group),
             (layout.group_minimums ? "-" : "") + term(layout.minimum_at, layout.group_minimums));
    }
    assign("zero", fmt::format("f32({})", layout.codes.zero));
    return finish(layout.codes, layout.codebook, /*has_whole_zero=*/true);
  }

  /// A span is a block of its own here, whose one plane has the codes side by side.
  SpanReader print(const GroupCoding& coding, const Types& stored) && {
    const Field codes{.planes = {{.offset = 0, .bits = coding.bits, .run = 1}},
                      .is_signed = coding.is_signed && coding.codebook == Codebook::None};
    const int span_bytes = reader_.weights * coding.bits / 8;
    is_highest_first_ = coding.highest_first;
    define("block", fmt::format("row * {}u + index * {}u", reader_.row_bytes, span_bytes));
    define("first", "0u");
    define("group", fmt::format("row * {}u + index / {}u", stored[1].shape[1], coding.group / reader_.weights));
    read_codes(codes, span_bytes);
    assign("scales[0]", "scale_at(group)");
    assign("zero", coding.zero ? fmt::format("f32({})", *coding.zero) : "zero_at(group)");
    return finish(codes, coding.codebook, coding.zero || is_integer(stored[2].dtype));
  }

 private:
  std::string define(std::string_view name, const std::string& value) {
    reader_.read += fmt::format("  {} {} = {};\n", let_, name, value);
    return std::string(name);
  }
  std::string keep(const std::string& value) { return define(fmt::format("value{}", values_++), value); }
  void assign(std::string_view member, const std::string& value) {
    reader_.read += fmt::format("  span.{} = {};\n", member, value);
  }

  /// With the widest loads that the alignment allows.
  Texts read_aligned(const std::string& start, const std::string& bit, int bytes, int width) {
    constexpr std::string_view kLoads[] = {"byte_at", "short_at", "word_at", "pair_at", "quad_at"};
    const std::string_view load = kLoads[std::countr_zero(static_cast<unsigned>(width))];
    Texts words;
    for (int more = 0; more < bytes; more += width) {
      const std::string loaded = keep(fmt::format("{}({}, {}u)", load, start, more));
      if (width <= 4) words.push_back(keep(fmt::format("{} >> {}", loaded, bit)));
      for (int word = 0; width > 4 && word < width / 4; ++word)
        words.push_back(keep(fmt::format("{}.{} >> {}", loaded, "xyzw"[word], bit)));
    }
    return words;
  }

  /// Takes each word from the two aligned ones that hold it. The last load never passes the last byte's word.
  Texts read_skewed(const std::string& start, const std::string& bit, int bytes) {
    const std::string before = keep(start + " / 4u * 4u"), skew = keep(fmt::format("{} % 4u * 8u + {}", start, bit));
    Texts aligned, words;
    for (int more = 0; more < bytes; more += 4) aligned.push_back(keep(fmt::format("word_at({}, {}u)", before, more)));
    aligned.push_back(keep(fmt::format("word_at(({} + {}u) / 4u * 4u, 0u)", start, bytes - 1)));
    for (size_t word = 0; word + 1 < aligned.size(); ++word)
      words.push_back(keep(fmt::format("shifted({}, {}, {})", aligned[word], aligned[word + 1], skew)));
    return words;
  }

  /// The bytes in which the plane has the span, shifted so that its first number is at bit 0.
  Texts read_plane(const Plane& plane, int block_bytes) {
    const int bytes = plane.byte_of(reader_.weights - 1) - plane.offset + 1;
    const int alignment = 1 << std::countr_zero<unsigned>(kCodesAlignment | block_bytes | plane.offset | bytes);
    const std::string start = keep("block + " + byte_of(plane, "first")), bit = keep(bit_of(plane, "first"));
    return alignment >= std::min(bytes, 4) ? read_aligned(start, bit, bytes, alignment)
                                           : read_skewed(start, bit, bytes);
  }

  /// The plane's part of the four codes from `number` on. Those that share a byte are single bits.
  static std::string four_codes(const Plane& plane, const Texts& words, int number) {
    const int byte = plane.byte_of(number) - plane.offset;
    const std::string low =
        fmt::format("({} >> {}u)", words[byte / 4], byte % 4 * 8 + plane.bit_of(number) - plane.shift);
    const std::string apart = plane.run == 1 ? fmt::format("(({} & 15u) * 0x204081u)", low) : low;
    return fmt::format("(({} & {:#x}u) << {}u)", apart, mask_of(plane) * kEachByte, plane.to);
  }

  void read_codes(const Field& field, int block_bytes) {
    std::vector<Texts> planes;
    for (const Plane& plane : field.planes) planes.push_back(read_plane(plane, block_bytes));
    const Plane& lowest = field.planes[0];
    const int interleaved = reader_.interleaved = lowest.run == 1 ? lowest.per_byte() : 1;
    reader_.words = std::max(reader_.weights / 4, interleaved);
    for (int word = 0; word < reader_.words; ++word) {
      std::string codes;
      if (lowest.run == 1) {
        const int place = is_highest_first_ ? interleaved - 1 - word % interleaved : word % interleaved;
        codes = fmt::format("({} >> {}u) & {:#x}u", planes[0][word / interleaved], place * lowest.bits,
                            mask_of(lowest) * kEachByte);
      } else {
        for (size_t plane = 0; plane < planes.size(); ++plane)
          codes += (plane > 0 ? " | " : "") + four_codes(field.planes[plane], planes[plane], 4 * word);
      }
      assign(fmt::format("codes[{}]", word), fmt::format("({}) ^ {:#x}u", codes, sign_bit_of(field) * kEachByte));
    }
  }

  SpanReader finish(const Field& codes, Codebook codebook, bool has_whole_zero) {
    const std::string byte = fmt::format("span.codes[k / {0}u * {1}u + k % {1}u], k / {1}u % 4u",
                                         4 * reader_.interleaved, reader_.interleaved);
    reader_.bias = sign_bit_of(codes);
    reader_.levels = levels_of(codebook);
    if (codebook != Codebook::None) {
      reader_.step = fmt::format("level_of({}) - span.zero", byte);
    } else if (has_whole_zero) {
      reader_.step = fmt::format("byte_less({}, f32({}) + span.zero)", byte, reader_.bias);
    } else {
      reader_.step = fmt::format("byte_less({}, f32({})) - span.zero", byte, reader_.bias);
    }
    return std::move(reader_);
  }

  SpanReader reader_;
  std::string_view let_;
  int values_ = 0;
  bool is_highest_first_ = false;
};

}  // namespace

SpanReader print_span_reader(const QuantizedAttributes& quantized, const Types& stored, int most_weights,
                             std::string_view let) {
  const auto printer_for = [&](int64_t whole) {
    const auto weights = static_cast<int>(std::gcd(whole, most_weights));
    return Printer(weights, (quantized.depth + weights - 1) / weights, stored[0].shape[1], let);
  };
  if (const auto* groups = std::get_if<GroupCoding>(&quantized.coding))
    return printer_for(groups->group).print(*groups, stored);
  const BlockLayout& layout = layout_of(std::get<BlockFormat>(quantized.coding));
  return printer_for(layout.weights).print(layout);
}

}  // namespace cotan
