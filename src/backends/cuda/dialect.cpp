// Spells the printer's pieces as calls into the prelude.
#include "backends/cuda/dialect.h"

#include <cmath>

#include "ir/elements.h"
#include "ops/building.h"

namespace cotan::cuda {
namespace {

constexpr std::string_view kSingleEntry = R"(
KERNEL(kGroupSize)(Parameters parameters) {
  await_earlier();
  work(parameters, threadIdx.x, blockIdx.x);
}
)";

constexpr std::string_view kBundledEntry = R"(
struct Members { struct { i64 end; Parameters parameters; } all[kCapacity]; };
KERNEL(kGroupSize)(const __grid_constant__ Members members) {
  int member = 0, start = 0;
  while (blockIdx.x >= members.all[member].end) start = members.all[member++].end;
  await_earlier();
  work(members.all[member].parameters, threadIdx.x, blockIdx.x - start);
}
)";

std::string held_type(DType dtype) { return to_string(accumulator_type(dtype)); }

std::string joined(const std::vector<std::string>& parts) {
  std::string text;
  for (const std::string& part : parts) text += (text.empty() ? "" : ", ") + part;
  return text;
}

/// The function of CUDA's maths library that does a float op, if there is one.
std::optional<std::string> library_function(OpKind op) {
  using enum OpKind;
  constexpr OpKind kSameName[] = {Exp, Expm1, Log,  Log1p, Sqrt,  Rsqrt, Sin, Cos,
                                  Tan, Atan,  Tanh, Erf,   Floor, Ceil,  Pow};
  if (std::ranges::find(kSameName, op) != std::end(kSameName)) return to_string(op);
  if (op == Round) return "rint";
  if (op == Rem) return "fmod";
  return op == Abs ? std::optional("fabs") : std::nullopt;
}

std::string combiner(OpKind op) { return fmt::format("[](auto a, auto b) {{ return op_{}(a, b); }}", op); }

class CudaDialect : public Dialect {
 public:
  std::string function(std::span<const KernelParameter> parameters, int group_size, Text body) const override {
    std::string fields, locals;
    const auto add = [&](Text stored, Text held, Text name) {
      fields += fmt::format("  {} {};\n", stored, name);
      locals += fmt::format("  {0} {1} = parameters.{1};\n", held, name);
    };
    for (const auto& [kind, name, access, value] : parameters) {
      if (kind == KernelParameter::Kind::Number) {
        add("i64", held_type(access.dtype), name);
      } else if (kind == KernelParameter::Kind::Lookup) {
        add("Fault*", "auto", name);
        add("i64", "auto", name + "_check");
      } else {
        add(stored_type(access.dtype) + "*", "auto", name);
      }
    }
    return fmt::format(
        "constexpr int kGroupSize = {};\nstruct Parameters {{\n{}}};\n"
        "INLINE void work(const Parameters& parameters, {}) {{\n{}{}}}\n{}",
        group_size, fields, head(), locals, body, entry());
  }

  std::string declare(DType dtype, Text name, const Ints& sizes) const override {
    std::string text = define(dtype, name);
    for (const int64_t size : sizes) text += fmt::format("[{}]", size);
    return text + ";";
  }
  std::string define(DType dtype, Text name) const override { return held_type(dtype) + " " + name; }
  std::string unroll(int64_t times) const override { return fmt::format("#pragma unroll {}", times); }

  std::string literal(DType dtype, Scalar value) const override {
    const Scalar exact = element(Tensor::full({}, value, dtype), 0);
    const auto number = exact.as<double>();
    const std::string sign = std::signbit(number) ? "-" : "";
    std::string digits;
    if (!is_float(dtype)) {
      digits = fmt::format("{}ull", sign.empty() ? exact.as<uint64_t>() : 0 - exact.as<uint64_t>());
    } else if (std::isfinite(number)) {
      digits = fmt::format("{:.17e}", std::abs(number));
    } else {
      digits = std::isnan(number) ? "not_a_number()" : "infinity()";
    }
    return fmt::format("{}({}{})", held_type(dtype), sign, digits);
  }

  std::string compute(OpKind op, DType dtype, DType from, const std::vector<std::string>& operands) const override {
    std::string name = "op_" + to_string(op);
    if (op == OpKind::Cast) name += "<" + stored_type(dtype) + ">";
    if (const auto known = library_function(op); known && is_float(from))
      name = *known + (from == DType::F64 ? "" : "f");
    const std::string call = fmt::format("{}({})", name, joined(operands));
    return needs_rounding(op, dtype) ? compute(OpKind::Cast, dtype, DType::F32, {call}) : call;
  }

  std::string load(DType /*dtype*/, Text memory, Text offset) const override {
    return fmt::format("held({}[{}])", memory, offset);
  }
  std::string store(DType /*dtype*/, Text memory, Text offset, Text value) const override {
    return fmt::format("put_exact({}[{}], {});", memory, offset, value);
  }
  std::string load_lanes(Text lanes, Text memory, Text offset) const override {
    return fmt::format("load_lanes({}, {} + ({}));", lanes, memory, offset);
  }
  std::string store_lanes(Text lanes, Text memory, Text offset) const override {
    return fmt::format("store_lanes({}, {} + ({}));", lanes, memory, offset);
  }
  std::string report(Text lookup, Text index) const override {
    return fmt::format("report({0}, {0}_check, {1});", lookup, index);
  }

  std::string combine_members(OpKind op, DType /*dtype*/, Text variable, const Tiling& tiling) const override {
    return fmt::format("combine_members<{}>({}, {});", tiling.team_size, variable, combiner(op));
  }
  std::string combine_teams(OpKind op, DType /*dtype*/, Text lanes, const Tiling& tiling) const override {
    return fmt::format("combine_teams<{}, {}>({}, {});", tiling.team_size, tiling.teams, lanes, combiner(op));
  }
  std::string wait_for_team(const Tiling& tiling) const override {
    return tiling.team_size > GpuLimits().subgroup_size ? "__syncthreads();" : "__syncwarp();";
  }

 private:
  virtual std::string_view head() const { return "i32 thread, i32 group"; }
  virtual std::string_view entry() const { return kSingleEntry; }
};

/// Has the lanes of the kernel's first access in registers.
class EpilogueDialect : public CudaDialect {
 public:
  std::string load_lanes(Text lanes, Text memory, Text offset) const override {
    if (memory != kProduct) return CudaDialect::load_lanes(lanes, memory, offset);
    return fmt::format("for (int lane = 0; lane < kLanes; ++lane) {}[lane] = product[lane];", lanes);
  }
  std::string load(DType dtype, Text memory, Text offset) const override {
    return memory == kProduct ? "product[0]" : CudaDialect::load(dtype, memory, offset);
  }
  std::string store(DType /*dtype*/, Text memory, Text offset, Text value) const override {
    return fmt::format("put({}[{}], {});", memory, offset, value);
  }
  std::string store_lanes(Text lanes, Text memory, Text offset) const override {
    return fmt::format("store_rounded({}, {} + ({}));", lanes, memory, offset);
  }
  std::string compute(OpKind op, DType dtype, DType from, const std::vector<std::string>& operands) const override {
    if (op == OpKind::Sigmoid && dtype == DType::F32) return fmt::format("sigmoid_after<T>({})", operands[0]);
    return CudaDialect::compute(op, dtype, from, operands);
  }

 private:
  static constexpr std::string_view kProduct = "memory0";

  std::string_view head() const override { return "const Held<T> (&product)[kLanes], i32 thread, i32 group = 0"; }
  std::string_view entry() const override { return ""; }
};

}  // namespace

const Dialect& dialect() {
  static const Dialect& instance = *new CudaDialect;
  return instance;
}

const Dialect& epilogue_dialect() {
  static const EpilogueDialect instance;
  return instance;
}

bool can_start_early(std::string_view source) { return source.find("await_earlier();") != std::string_view::npos; }

bool can_bundle(std::string_view source) { return source.ends_with(kSingleEntry); }

std::string bundled(std::string_view source, size_t capacity) {
  source.remove_suffix(kSingleEntry.size());
  return fmt::format("{}constexpr int kCapacity = {};{}", source, capacity, kBundledEntry);
}

std::string stored_type(DType dtype) { return dtype == DType::Bool ? "truth" : to_string(dtype); }

}  // namespace cotan::cuda
