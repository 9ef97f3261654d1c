// Making terms, with the identities that remove what padding and stacking leave behind.
#include "backends/cpu/small_loops/terms.h"

#include <bit>

#include "ir/elements.h"

namespace cotan::cpu::small_loops {
namespace {

template <class Value>
uint32_t find_or_append(const Value& value, std::map<Value, uint32_t>& entries, std::vector<Value>& table) {
  const auto [found, is_new] = entries.try_emplace(value, table.size());
  if (is_new) table.push_back(value);
  return found->second;
}

constexpr DType kMask = register_type(DType::Bool);

}  // namespace

TermId Terms::add(Term term) {
  for (const TermId operand : term.operands()) {
    insist(!is_lane_sum(operand));
    term.varies_by_step |= terms_[operand].varies_by_step;
    term.varies_by_lane |= terms_[operand].varies_by_lane;
  }
  const auto [found, is_new] = ids_.try_emplace(term, size());
  if (is_new) terms_.push_back(term);
  return found->second;
}

TermId Terms::constant(Scalar value, DType dtype) {
  if (dtype == DType::Bool) return constant(value.as<double>() != 0 ? UINT32_MAX : 0, kMask);
  const uint64_t given =
      value.dtype() == DType::F64 ? std::bit_cast<uint64_t>(value.as<double>()) : value.as<uint64_t>();
  uint64_t bits = 0;
  convert(&given, value.dtype(), &bits, dtype, 1);
  return add({.operation = {.code = Code::Constant, .from = dtype, .to = dtype},
              .entry = find_or_append(bits, constant_entries_, tables_.constants)});
}

std::optional<double> Terms::value_of(TermId id) const {
  const Term& term = terms_[id];
  if (term.operation.code != Code::Constant) return std::nullopt;
  double value = 0;
  convert(&tables_.constants[term.entry], term.dtype(), &value, DType::F64, 1);
  return value;
}

TermId Terms::carry(DType dtype, bool varies_by_lane) {
  return add({.operation = {.code = Code::Carry, .from = dtype, .to = register_type(dtype)},
              .entry = static_cast<uint32_t>(size()),
              .varies_by_step = true,
              .varies_by_lane = varies_by_lane});
}

TermId Terms::lane_number() {
  return add({.operation = {.code = Code::LaneNumber, .from = DType::I64, .to = DType::I64}, .varies_by_lane = true});
}

TermId Terms::plain(OpKind kind, DType to, TermId a, TermId b, TermId c) {
  return add({{Code::Compute, kind, terms_[kind == OpKind::Select ? b : a].dtype(), to}, {a, b, c}});
}

TermId Terms::compute(OpKind kind, TermId a, TermId b, TermId c) {
  using enum OpKind;
  if (is_lane_sum(a) || is_lane_sum(b) || is_lane_sum(c)) return on_lane_sums(kind, a, b, c);
  const DType dtype = terms_[kind == Select ? b : a].dtype();
  const auto number = [&](Scalar value) { return constant(value, dtype); };
  switch (kind) {
    case Neg: return compute(Mul, a, number(-1));
    case Not: return compute(Xor, a, number(-1));
    case Sign: return sign(a);
    case Rsqrt: return compute(Div, number(1), compute(Sqrt, a));
    case Abs:
      if (is_float(dtype)) break;
      return is_signed_integer(dtype) ? compute(Max, a, compute(Neg, a)) : a;
    case Add:
    case Mul: {
      const double neutral = kind == Mul;
      if (value_of(a) == neutral) return b;
      return value_of(b) == neutral ? a : plain(kind, dtype, std::min(a, b), std::max(a, b));
    }
    case Sub: return value_of(b) == 0 ? a : plain(kind, dtype, a, b);
    case Equal:
    case Less:
    case LessEqual: return plain(kind, kMask, a, b);
    case Select:
      if (const std::optional<double> known = value_of(a)) return *known != 0 ? b : c;
      if (b == c) return b;
      break;
    default: break;
  }
  return plain(kind, dtype, a, b, c);
}

TermId Terms::sign(TermId x) {
  using enum OpKind;
  const DType dtype = terms_[x].dtype();
  const TermId zero = constant(0, dtype);
  const TermId unless_positive = compute(Select, compute(Less, x, zero), constant(-1, dtype), x);
  return compute(Select, compute(Less, zero, x), constant(1, dtype), unless_positive);
}

TermId Terms::cast(TermId x, DType from, DType to) {
  using enum OpKind;
  if (from == to) return x;
  if (is_lane_sum(x) && is_float(to)) return lane_sum(cast(share_of(x), from, to));
  if (from == DType::Bool) return compute(Select, x, constant(1, to), constant(0, to));
  if (to == DType::Bool) return compute(Not, compute(Equal, x, constant(0, from)));
  return plain(Cast, to, x);
}

TermId Terms::lane_sum(TermId x) {
  const DType dtype = terms_[x].dtype();
  insist(is_float(dtype));
  return add({{.code = Code::LaneSum, .from = dtype, .to = dtype}, {x, kNoTerm, kNoTerm}});
}

TermId Terms::share_of(TermId total) {
  if (is_lane_sum(total)) return terms_[total].inputs[0];
  insist(!terms_[total].varies_by_lane);
  const TermId is_first = compute(OpKind::Equal, lane_number(), constant(0, DType::I64));
  return compute(OpKind::Select, is_first, total, constant(0, terms_[total].dtype()));
}

TermId Terms::on_lane_sums(OpKind kind, TermId a, TermId b, TermId c) {
  using enum OpKind;
  const auto common = [&](TermId id) {
    insist(!is_lane_sum(id) && !terms_[id].varies_by_lane);
    return id;
  };
  if (kind == Mul && is_lane_sum(b)) std::swap(a, b);
  switch (kind) {
    case Neg: return lane_sum(compute(kind, share_of(a)));
    case Add:
    case Sub: return lane_sum(compute(kind, share_of(a), share_of(b)));
    case Mul:
    case Div: return lane_sum(compute(kind, share_of(a), common(b)));
    case Select: return lane_sum(compute(kind, common(a), share_of(b), share_of(c)));
    default: throw Unsuitable();
  }
}

uint32_t Terms::entry_of(const Access& access) { return find_or_append(access, access_entries_, tables_.accesses); }

TermId Terms::load(const Access& access, DType stored, TermId position) {
  const Code code = position == kNoTerm ? Code::Load : Code::LookUp;
  return add({.operation = {.code = code, .from = stored, .to = register_type(stored)},
              .inputs = {position, kNoTerm, kNoTerm},
              .entry = entry_of(access),
              .varies_by_step = access.per_step != 0,
              .varies_by_lane = access.per_lane != 0});
}

TermId Terms::position(TermId index, Bound bound) {
  tables_.bounds.push_back(std::move(bound));
  return add({.operation = {.code = Code::Position, .from = DType::I64, .to = DType::I64},
              .inputs = {cast(index, terms_[index].dtype(), DType::I64), kNoTerm, kNoTerm},
              .entry = static_cast<uint32_t>(tables_.bounds.size() - 1),
              .varies_by_step = true});  // a loop that takes no step must not fault
}

TermId Terms::store(Code code, const Access& access, DType stored, TermId x) {
  return add({.operation = {.code = code, .from = register_type(stored), .to = stored},
              .inputs = {x, kNoTerm, kNoTerm},
              .entry = entry_of(access),
              .varies_by_step = true});
}

std::vector<int> LoopTerms::count_uses() const {
  std::vector<int> uses(terms.size());
  for (const TermId id : each_step) ++uses[id];
  for (const Carry& carry : carries) {
    ++uses[carry.first];
    ++uses[carry.next];
  }
  for (TermId id = terms.size(); id-- > 0;) {
    if (uses[id] == 0) continue;
    for (const TermId operand : terms[id].operands()) ++uses[operand];
  }
  return uses;
}

}  // namespace cotan::cpu::small_loops
