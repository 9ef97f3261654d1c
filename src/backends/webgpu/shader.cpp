// Follows names from the entry point, and then writes the bindings and accessors that were asked for.
#include "backends/webgpu/shader.h"

#include <set>

#include "ir/fail.h"
#include "ir/format.h"

namespace cotan::webgpu {
namespace {

constexpr std::string_view kMain = R"(@compute @workgroup_size({})
fn main(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) place: vec3<u32>) {{
  let group = i32(place.y) * numbers.groups_across + i32(place.x);
  if (group < numbers.groups) {{ {}(i32(thread), group); {}}}
}}
)";

constexpr std::string_view kFloatAdd = R"(  var seen = atomicLoad(&{0});
  loop {{
    let swap = atomicCompareExchangeWeak(&{0}, seen, bitcast<u32>(bitcast<f32>(seen) + value));
    if (swap.exchanged) {{ break; }}
    seen = swap.old_value;
  }}
)";

// One instruction in place of the prelude's eight. Encoding stays the prelude's, since drivers round as they like.
constexpr std::string_view kNativeDecoding = "fn decode_f16(word: u32) -> f32 { return unpack2x16float(word).x; }";

constexpr int kWordBytes = 4, kVectorWords = 4;

struct Binding {
  Region region;
  int words = kVectorWords;  // in each element of its array
  bool is_written = false, is_atomic = false;
};

/// One of the functions that reach a memory.
struct Accessor {
  enum class Verb : uint8_t { Get, Put, Add };

  std::string name, offset;
  Verb verb;
  DType dtype;
  int lanes;  // 0 for one plain value
  size_t binding;

  int count() const { return std::max(lanes, 1); }
  int element_bytes() const { return static_cast<int>(size_of(dtype)); }
  int bytes() const { return count() * element_bytes(); }
  int words() const { return std::max(bytes() / kWordBytes, 1); }
  /// Another thread may be writing the rest of the word.
  bool is_partial() const { return bytes() < kWordBytes; }
};

std::string joined(int count, const auto& part, std::string_view between = ", ") {
  std::string text;
  for (int index = 0; index < count; ++index) text.append(index > 0 ? between : "").append(part(index));
  return text;
}

std::string print_get(const Accessor& accessor, const Binding& binding) {
  std::string text;
  for (int piece = 0; piece < accessor.words() / binding.words; ++piece) {
    const std::string element = fmt::format("bound{}[first + {}u]", accessor.binding, piece);
    text += fmt::format("  let piece{} = {}{};\n", piece, binding.is_atomic ? "atomicLoad(&" + element + ")" : element,
                        accessor.is_partial() ? " >> shift" : "");
  }
  const auto word = [&](int index) {
    return binding.words == 1 ? fmt::format("piece{}", index)
                              : fmt::format("piece{}[{}]", index / binding.words, index % binding.words);
  };
  const std::string values = joined(accessor.count(), [&](int lane) {
    const int byte = lane * accessor.element_bytes(), index = byte / kWordBytes;
    if (accessor.element_bytes() > kWordBytes)
      return fmt::format("join_{}({}, {})", accessor.dtype, word(index), word(index + 1));
    return fmt::format("decode_{}({} >> {}u)", accessor.dtype, word(index), byte % kWordBytes * 8);
  });
  return text +
         fmt::format("  return {}({});\n", accessor.lanes ? lanes_type(accessor.dtype, accessor.lanes) : "", values);
}

std::string print_put(const Accessor& accessor, const Binding& binding) {
  const auto value = [&](int lane) { return accessor.lanes ? fmt::format("value[{}]", lane) : "value"; };
  const auto word = [&](int index) {
    if (accessor.element_bytes() > kWordBytes)
      return fmt::format("{}_{}({})", index % 2 ? "high" : "low", accessor.dtype, value(index / 2));
    const int each = accessor.count() / accessor.words();
    const auto part = [&](int lane) {
      return fmt::format("(encode_{}({}) << {}u)", accessor.dtype, value(index * each + lane),
                         lane * accessor.element_bytes() * 8);
    };
    return joined(each, part, " | ");
  };
  const std::string first = fmt::format("bound{}[first]", accessor.binding);
  if (accessor.verb == Accessor::Verb::Add) {
    return is_float(accessor.dtype) ? fmt::format(kFloatAdd, first)
                                    : fmt::format("  atomicAdd(&{}, {});\n", first, word(0));
  }
  if (accessor.is_partial()) {
    return fmt::format("  atomicAnd(&{0}, ~({1}u << shift));\n  atomicOr(&{0}, ({2}) << shift);\n", first,
                       (1 << accessor.bytes() * 8) - 1, word(0));
  }
  std::string text;
  for (int piece = 0; piece < accessor.words() / binding.words; ++piece) {
    const std::string element = fmt::format("bound{}[first + {}u]", accessor.binding, piece);
    const std::string words = joined(binding.words, [&](int index) { return word(piece * binding.words + index); });
    text += binding.is_atomic ? fmt::format("  atomicStore(&{}, {});\n", element, words)
                              : fmt::format("  {} = {}({});\n", element,
                                            binding.words > 1 ? fmt::format("vec{}", binding.words) : "", words);
  }
  return text;
}

std::string print(const Accessor& accessor, const Binding& binding) {
  const bool gets = accessor.verb == Accessor::Verb::Get;
  const std::string type = accessor.lanes ? lanes_type(accessor.dtype, accessor.lanes) : held_type(accessor.dtype);
  const int element = accessor.element_bytes(), piece = binding.words * kWordBytes;
  std::string text = fmt::format("fn {}(at: i32{} {{\n  let element = u32(at{});\n  let first = element {} {}u;\n",
                                 accessor.name, gets ? ") -> " + type : ", value: " + type + ")", accessor.offset,
                                 element < piece ? '/' : '*', std::max(piece / element, element / piece));
  if (accessor.is_partial()) text += fmt::format("  let shift = element % {}u * {}u;\n", piece / element, element * 8);
  return text + (gets ? print_get(accessor, binding) : print_put(accessor, binding)) + "}\n";
}

std::string declare(const Binding& binding, std::string_view name, size_t index) {
  // All of a buffer must be bound in one way, and some of the arena is written.
  const bool is_written = binding.is_written || binding.region.place.storage == Storage::Arena;
  const std::string words = binding.words > 1 ? fmt::format("vec{}<u32>", binding.words) : "u32";
  return fmt::format("@group(0) @binding({}) var<storage, {}> {}: array<{}>;\n", index + 1,
                     is_written ? "read_write" : "read", name, binding.is_atomic ? "atomic<u32>" : words);
}

bool is_in_name(char letter) { return std::isalnum(static_cast<unsigned char>(letter)) || letter == '_'; }

}  // namespace

class Linker {
 public:
  Linker(const Shader& shader, const Abilities& abilities) : shader_(shader), prelude_(prelude(abilities.has_int64)) {}

  Dispatch link(const std::string& main, const Region& fault) && {
    add(main);
    for (const Accessor& accessor : accessors_) add(print(accessor, bindings_[accessor.binding]));

    Dispatch dispatch{.source = seen_.contains("f16") ? "enable f16;\n" : ""};
    dispatch.source += "struct Numbers {\n";
    for (const auto& [name, value] : shader_.numbers_) {
      dispatch.source += fmt::format("  {}: i32,\n", name);
      dispatch.numbers.push_back(value);
    }
    dispatch.source += "}\n@group(0) @binding(0) var<uniform> numbers: Numbers;\n";
    const auto bind = [&](const Binding& binding, const std::string& name) {
      dispatch.source += declare(binding, name, dispatch.regions.size());
      dispatch.regions.push_back(binding.region);
    };
    for (const Binding& binding : bindings_) bind(binding, fmt::format("bound{}", dispatch.regions.size()));
    if (seen_.contains("fault")) bind({.region = fault, .is_atomic = true}, "fault");
    dispatch.source += text_;
    return dispatch;
  }

 private:
  /// With all that it uses.
  void add(std::string_view definition) {
    text_ += definition;
    for (auto start = definition.begin(); start != definition.end();) {
      start = std::find_if(start, definition.end(), is_in_name);
      const auto end = std::find_if_not(start, definition.end(), is_in_name);
      const std::string_view name(start, end);
      if (!seen_.contains(name)) resolve(*seen_.emplace(name).first);
      start = end;
    }
  }

  void resolve(const std::string& name) {
    for (const Definitions* definitions : {&shader_.definitions_, &prelude_})
      if (const auto found = definitions->find(name); found != definitions->end()) return add(found->second);

    std::string_view rest = name;
    const auto take = [&](std::string_view end) {
      return rest.ends_with(end) && (rest.remove_suffix(end.size()), true);
    };
    const bool has_lanes = take("_lanes"), gets = take("_get"), adds = !gets && take("_add");
    if (!gets && !adds && !take("_put")) return;
    const auto found = shader_.memories_.find(rest);
    if (found == shader_.memories_.end()) return;

    using enum Accessor::Verb;
    const auto& [memory, lanes] = found->second;
    const std::string offset = memory.offset == 0 ? "" : fmt::format(" + numbers.{}_offset", rest);
    const Accessor::Verb verb = gets ? Get : (adds ? Add : Put);
    const Accessor& accessor = accessors_.emplace_back(
        Accessor{name, offset, verb, memory.dtype, has_lanes ? lanes : 0, binding_for(memory.region)});
    Binding& binding = bindings_[accessor.binding];
    binding.is_written |= !gets;
    binding.is_atomic |= adds || (!gets && accessor.is_partial());
    binding.words = binding.is_atomic ? 1 : std::min(binding.words, accessor.words());
  }

  size_t binding_for(const Region& region) {
    const auto found =
        std::ranges::find(bindings_, region.place, [](const Binding& each) { return each.region.place; });
    const size_t index = found - bindings_.begin();
    if (found == bindings_.end()) bindings_.push_back({region});
    return index;
  }

  const Shader& shader_;
  const Definitions& prelude_;
  std::set<std::string, std::less<>> seen_;
  std::vector<Accessor> accessors_;
  std::vector<Binding> bindings_;
  std::string text_;
};

Shader& Shader::memory(std::string name, const Memory& memory, int lanes) {
  if (memory.offset != 0) number(name + "_offset", memory.offset);
  memories_.insert_or_assign(std::move(name), Named{memory, lanes});
  return *this;
}

Shader& Shader::number(std::string_view name, int64_t value) {
  if (value != static_cast<int32_t>(value))
    fail(ErrorKind::Unsupported, "a kernel would count to {}, but WebGPU's indices have 32 bits", value);
  numbers_.insert_or_assign(std::string(name), static_cast<int32_t>(value));
  return *this;
}

Shader& Shader::constant(std::string_view name, int64_t value) {
  return define(fmt::format("const {}: i32 = {};", name, value));
}

Shader& Shader::flag(std::string_view name, bool value) { return define(fmt::format("const {} = {};", name, value)); }

Shader& Shader::define(std::string_view text) {
  parse_definitions(text, definitions_);
  return *this;
}

Dispatch Shader::link(std::string_view entry, int64_t groups, int group_size, const Abilities& abilities,
                      const Region& fault) const {
  const int64_t down = divide_up(groups, abilities.groups_per_axis), across = divide_up(groups, down);
  if (down > abilities.groups_per_axis) {
    fail(ErrorKind::Unsupported,
         "a kernel needs {} workgroups, but the adapter's maxComputeWorkgroupsPerDimension is {}", groups,
         abilities.groups_per_axis);
  }
  Shader whole = *this;
  whole.number("groups", groups).number("groups_across", across).number("zero", 0);
  if (abilities.has_f16) whole.define(kNativeDecoding);
  const std::string main = fmt::format(kMain, group_size, entry, abilities.is_emulated ? "expect_whole_loops(); " : "");
  Dispatch dispatch = Linker(whole, abilities).link(main, fault);
  dispatch.groups_across = static_cast<uint32_t>(across);
  dispatch.groups_down = static_cast<uint32_t>(down);
  return dispatch;
}

std::string offset_in(const View& view, std::string_view position) {
  const View runs = coalesced(view);
  std::string sum = "0";
  int64_t span = 1;
  for (int axis = runs.shape.rank() - 1; axis >= 0; span *= runs.shape[axis--]) {
    if (runs.strides[axis] == 0) continue;
    const std::string within = axis > 0 ? fmt::format(" % {}u", runs.shape[axis]) : "";
    sum += fmt::format(" + i32(u32({}) / {}u{}) * {}", position, span, within, runs.strides[axis]);
  }
  return sum;
}

}  // namespace cotan::webgpu
