// The marks of bare values, and giving such a value a type.
#include "ir/bare.h"

#include <cmath>

#include "ir/elements.h"
#include "ir/graph_state.h"
#include "ir/node.h"

namespace cotan {
namespace {

using Origin = Bare::Origin;

struct Target {
  DType dtype;
  bool is_cast = false;  ///< A number that the type cannot hold is then converted, and not refused.
  auto operator<=>(const Target&) const = default;
};

struct Marks {
  std::unordered_map<uint32_t, Bare> by_node;
  /// What each has been made again as. A chain of values that each meet a tensor would otherwise take quadratic time.
  std::map<std::pair<uint32_t, Target>, ValueId> twins;
};

Value append_cast(const Value& x, DType dtype) {
  return append_first(x.graph(), {OpKind::Cast, {x.id()}, {{x.shape(), dtype}}, {}, {}});
}

/// Makes bare values again, without marks, for one type.
class Retyping {
 public:
  Retyping(Graph& graph, Target target, std::string_view op)
      : graph_(graph), marks_(annotation<Marks>(graph)), target_(target), op_(op) {}

  Value twin_of(const Value& root) {
    for (std::vector<uint32_t> pending{root.id().node}; !pending.empty();) {
      const uint32_t index = pending.back();
      const size_t waiting = pending.size();
      const Node::Operands& operands = graph_.nodes()[index].operands;
      for (size_t i = 0; !has_twin(index) && i < operands.size(); ++i) {
        if (needs_twin(index, i) && !has_twin(operands[i].node)) pending.push_back(operands[i].node);
      }
      if (pending.size() > waiting) continue;
      if (!has_twin(index)) marks_.twins.emplace(std::pair(index, target_), make_twin(index).id());
      pending.pop_back();
    }
    return graph_.value(twin(root.id().node));
  }

 private:
  bool has_twin(uint32_t index) const { return marks_.twins.contains({index, target_}); }
  ValueId twin(uint32_t index) const { return marks_.twins.at({index, target_}); }

  /// Whether its twin is the same op on the twins of its operands.
  bool is_rebuilt(uint32_t index) const {
    const Node& node = graph_.nodes()[index];
    const Origin origin = marks_.by_node.at(index).origin;
    if (origin != Origin::Computed) return origin == Origin::Moved;
    return target_.dtype == DType::F64 && !is_integer(node.results[0].dtype) && !node.operands.empty();
  }

  /// Indices stay as they are, and so do integers that are compared or cast.
  bool needs_twin(uint32_t index, size_t which) const {
    const Node& node = graph_.nodes()[index];
    const ValueId operand = node.operands[which];
    if (!is_rebuilt(index) || !marks_.by_node.contains(operand.node)) return false;
    if (node.kind == OpKind::Gather) return which == 0;
    return !is_integer(graph_.type(operand).dtype) || is_integer(node.results[0].dtype);
  }

  Value make_twin(uint32_t index) const {
    const Bare& bare = marks_.by_node.at(index);
    Node node = graph_.nodes()[index];
    TensorType& type = node.results[0];
    const bool is_flag = type.dtype == DType::Bool;
    if (!is_flag) type.dtype = target_.dtype;
    if (bare.table) return graph_.constant(converted(bare.table));
    if (bare.is_number()) return graph_.full(type.shape, is_flag ? bare.number : converted(bare.number), type.dtype);
    if (!is_rebuilt(index)) return is_flag ? graph_.value({index}) : append_cast(graph_.value({index}), type.dtype);
    for (size_t i = 0; i < node.operands.size(); ++i) {
      if (needs_twin(index, i)) node.operands[i] = twin(node.operands[i].node);
    }
    const bool is_idle_cast = node.kind == OpKind::Cast && graph_.type(node.operands[0]) == type;
    return is_idle_cast ? graph_.value(node.operands[0]) : append_first(graph_, std::move(node));
  }

  /// A float is left for its `Fill` to round, so that the F64 policy still finds it whole.
  Scalar converted(Scalar number) const {
    if (fits(number, target_.dtype)) return number;
    if (!target_.is_cast) refuse(number);
    return element(Tensor::full({}, number, number.dtype()).cast(target_.dtype), 0);
  }

  Tensor converted(const Tensor& table) const {
    Tensor result = table.cast(target_.dtype);
    for (int64_t i = 0; !target_.is_cast && i < table.element_count(); ++i) {
      const Scalar number = element(table, i);
      const bool overflows = std::isinf(element(result, i).as<double>()) && !std::isinf(number.as<double>());
      if (overflows || !fits(number, target_.dtype)) refuse(number);
    }
    return result;
  }

  [[noreturn]] void refuse(Scalar number) const {
    fail(ErrorKind::InvalidArgument, "{}: {} cannot hold {}", describe_node(op_, state_of(graph_).scope), target_.dtype,
         number);
  }

  Graph& graph_;
  Marks& marks_;
  Target target_;
  std::string_view op_;
};

/// Whether a value that was computed in one type keeps its meaning in the other.
bool can_become(DType from, DType to) {
  return is_float(to) || (is_signed_integer(from) && is_signed_integer(to) && size_of(from) < size_of(to));
}

/// The same numbers in a type that holds them, and still bare.
Value promoted(const Value& x, DType dtype) {
  if (x.dtype() == dtype) return x;
  const Bare& bare = *find_bare(x);
  return bare.is_number() ? bare_fill(x.graph(), {x.shape(), dtype}, bare.number)
                          : mark_bare(append_cast(x, dtype), {});
}

}  // namespace

bool has_bare_values(const Graph& graph) { return find_annotation<Marks>(graph) != nullptr; }

const Bare* find_bare(const Value& x) {
  const Marks* marks = x ? find_annotation<Marks>(x.graph()) : nullptr;
  if (!marks) return nullptr;
  const auto found = marks->by_node.find(x.id().node);
  return found == marks->by_node.end() ? nullptr : &found->second;
}

bool is_bare(const Value& x) { return find_bare(x) && x.dtype() != DType::Bool; }

Value mark_bare(Value x, Bare bare) {
  annotation<Marks>(x.graph()).by_node.emplace(x.id().node, std::move(bare));
  return x;
}

Value bare_fill(Graph& graph, const TensorType& type, Scalar number) {
  return mark_bare(graph.full(type.shape, number, type.dtype), {.origin = Origin::Given, .number = number});
}

Value Graph::bare_number(Scalar number, DType dtype) { return bare_fill(*this, {{}, dtype}, number); }

Value bare_constant(Graph& graph, const Tensor& numbers) {
  require(bool(numbers), "bare_constant: the tensor is null");
  Tensor table = numbers.to(Device::Cpu).frozen();
  const DType dtype = is_float(table.dtype()) ? DType::F32 : table.dtype() == DType::Bool ? DType::U8 : table.dtype();
  Value constant = graph.constant(table.cast(dtype));
  return mark_bare(std::move(constant), {.origin = Origin::Given, .table = std::move(table)});
}

void forget_bare_values(Graph& graph) {
  if (Marks* marks = find_annotation<Marks>(graph)) *marks = {};
}

Value meet(const Value& x, DType dtype, std::string_view op) {
  const Bare* bare = find_bare(x);
  if (!bare) return x;
  if (bare->origin == Origin::Computed && (x.dtype() == dtype || !can_become(x.dtype(), dtype))) return x;
  return Retyping(x.graph(), {dtype}, op).twin_of(x);
}

Values unified(Values operands, std::string_view op) {
  if (std::ranges::none_of(operands, is_bare)) return operands;
  if (const auto typed = std::ranges::find_if_not(operands, is_bare); typed != operands.end()) {
    if (!*typed) return operands;
    const DType dtype = typed->dtype();
    for (Value& operand : operands) operand = meet(operand, dtype, op);
    return operands;
  }
  DType common = operands[0].dtype();
  for (const Value& operand : operands) {
    if (operand.dtype() != common) common = is_float(common) || is_float(operand.dtype()) ? DType::F32 : DType::I64;
  }
  for (Value& operand : operands) operand = promoted(operand, common);
  return operands;
}

Value cast_bare(const Value& x, DType dtype) {
  return Retyping(x.graph(), {.dtype = dtype, .is_cast = true}, "cast").twin_of(x);
}

DType model_float(const Graph& graph) {
  const auto is_f64 = [&](const auto& source) { return graph.type(source.id).dtype == DType::F64; };
  const bool has_f64 = std::ranges::any_of(graph.inputs(), is_f64) || std::ranges::any_of(graph.params(), is_f64);
  return has_f64 ? DType::F64 : DType::F32;
}

Value held(const Value& x) {
  return is_bare(x) ? meet(x, is_float(x.dtype()) ? model_float(x.graph()) : x.dtype(), "a loop") : x;
}

Value as_bare(const Value& wide) { return mark_bare(append_cast(wide, DType::F32), {}); }

bool has_met_f64(const Value& x) {
  const Marks* marks = find_annotation<Marks>(x.graph());
  const auto has_twin = [&](bool is_cast) { return marks->twins.contains({x.id().node, {DType::F64, is_cast}}); };
  return marks && (has_twin(false) || has_twin(true));
}

}  // namespace cotan
