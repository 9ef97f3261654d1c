// Spells the printer's pieces as calls to the prelude and to a shader's accessors.
#include "backends/webgpu/dialect.h"

#include "backends/webgpu/prelude.h"
#include "ops/building.h"

namespace cotan::webgpu {
namespace {

std::string cast(DType to, DType from, const std::string& x) {
  if (to == from) return x;
  if (to == DType::Bool)
    return is_float(from) ? fmt::format("(size_bits({}) != 0u)", x) : fmt::format("({} != {}())", x, held_type(from));
  if (from == DType::Bool) return fmt::format("select({0}(), {0}(1), {1})", held_type(to), x);
  if (is_float(to)) return fmt::format("round_{}(f32({}))", to, x);
  if (is_float(from)) return fmt::format("truncate_{}({})", to, x);
  if (size_of(to) < 8) return fmt::format("round_{}({}({}))", to, held_type(to), x);
  if (is_signed_integer(from)) return fmt::format("{}(widened(I64({})))", held_type(to), x);
  return fmt::format("{}(U64({}))", to == DType::I64 ? "signed_u64" : "U64", x);
}

std::string combine(OpKind op, DType dtype, const std::string& variable, int count, int step) {
  if (count == 1) return "";
  return fmt::format("{0} = combine_{1}_{2}({0}, thread, {3}, {4});", variable, op, accumulator_type(dtype), count,
                     step);
}

class WgslDialect : public Dialect {
 public:
  std::string function(std::span<const KernelParameter> parameters, int /*group_size*/, Text body) const override {
    std::string locals;
    for (const KernelParameter& parameter : parameters)
      if (parameter.kind == KernelParameter::Kind::Number)
        locals += fmt::format("  let {0} = numbers.{0};\n", parameter.name);
    return fmt::format("fn kernel(thread: i32, group: i32) {{\n{}{}}}\n", locals, body);
  }

  std::string declare(DType dtype, Text name, const Ints& sizes) const override {
    std::string type = sizes.empty() ? held_type(dtype) : lanes_type(dtype, static_cast<int>(sizes.back()));
    if (sizes.size() > 1) type = fmt::format("array<{}, {}>", type, sizes[0]);
    return fmt::format("var {}: {};", name, type);
  }
  std::string define(DType dtype, Text name) const override {
    return fmt::format("var {}: {}", name, held_type(dtype));
  }
  std::string unroll(int64_t /*times*/) const override { return ""; }

  std::string literal(DType dtype, Scalar value) const override { return webgpu::literal(dtype, value); }
  std::string promote(DType dtype, Text index) const override { return fmt::format("{}({})", held_type(dtype), index); }

  std::string compute(OpKind op, DType dtype, DType from, const std::vector<std::string>& operands) const override {
    if (op == OpKind::Cast) return cast(dtype, from, operands[0]);
    if (op == OpKind::Select) return fmt::format("select({}, {}, {})", operands[2], operands[1], operands[0]);
    const std::string call =
        fmt::format("{}_{}({}{})", op == OpKind::Round ? "nearest" : to_string(op), accumulator_type(from), operands[0],
                    operands.size() > 1 ? ", " + operands[1] : "");
    return needs_rounding(op, dtype) ? fmt::format("round_{}({})", dtype, call) : call;
  }

  std::string load(DType /*dtype*/, Text memory, Text offset) const override {
    return fmt::format("{}_get({})", memory, offset);
  }
  std::string store(DType /*dtype*/, Text memory, Text offset, Text value) const override {
    return fmt::format("{}_put({}, {});", memory, offset, value);
  }
  std::string load_lanes(Text lanes, Text memory, Text offset) const override {
    return fmt::format("{} = {}_get_lanes({});", lanes, memory, offset);
  }
  std::string store_lanes(Text lanes, Text memory, Text offset) const override {
    return fmt::format("{}_put_lanes({}, {});", memory, offset, lanes);
  }
  std::string report(Text lookup, Text index) const override {
    return fmt::format("report_index(numbers.{}, I64({}));", lookup, index);
  }

  std::string combine_members(OpKind op, DType dtype, Text variable, const Tiling& tiling) const override {
    return combine(op, dtype, variable, tiling.team_size, 1);
  }
  std::string combine_teams(OpKind op, DType dtype, Text lanes, const Tiling& tiling) const override {
    return fmt::format("for (var lane = 0; lane < {}; lane++) {{ {} }}", tiling.lanes,
                       combine(op, dtype, lanes + "[lane]", tiling.teams, tiling.team_size));
  }
  std::string wait_for_team(const Tiling& /*tiling*/) const override { return "storageBarrier();"; }
};

}  // namespace

const Dialect& dialect() {
  static const WgslDialect instance;
  return instance;
}

}  // namespace cotan::webgpu
