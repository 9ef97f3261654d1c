// The public builders. Beside the user's carries, a loop carries what its body takes from the graph's own state: the
// parameters that it updates, and the count of its steps if it draws random numbers.
#include <map>
#include <utility>

#include "cotan/loops.h"
#include "ir/bare.h"
#include "ir/graph_state.h"
#include "ops/bodies.h"
#include "ops/building.h"
#include "ops/open_sizes.h"
#include "transforms/loops/reshaping.h"
#include "transforms/loops/steps.h"
#include "transforms/training_mode.h"

namespace cotan {
namespace {

/// Sets aside what a body does to its graph's updates. They are as before once it is gone.
class Effects {
 public:
  explicit Effects(Graph& graph) : graph_(graph), before_(graph.updates()) {}
  Effects(const Effects&) = delete;
  Effects& operator=(const Effects&) = delete;
  ~Effects() {
    GraphState& state = state_of(graph_);
    for (const Graph::Update& update : std::span(state.updates).subspan(before_.size()))
      state.updated.erase(update.param);
    state.updates = std::move(before_);
  }

  /// The new value of each parameter that has been updated since.
  std::map<ValueId, Value> updates() const {
    std::map<ValueId, Value> values;
    for (size_t i = 0; i < graph_.updates().size(); ++i) {
      const auto [param, value] = graph_.updates()[i];
      if (i >= before_.size() || value != before_[i].value) values[param] = graph_.value(value);
    }
    return values;
  }

 private:
  Graph& graph_;
  std::vector<Graph::Update> before_;
};

/// The number of a loop's step, which becomes a carry only if somebody reads it while this lives.
class StepCounter {
 public:
  explicit StepCounter(Graph& graph)
      : graph_(graph),
        number_(add_placeholder(graph, {{}, DType::U32})),
        outer_(std::exchange(innermost(graph), this)) {}
  StepCounter(const StepCounter&) = delete;
  StepCounter& operator=(const StepCounter&) = delete;
  ~StepCounter() { innermost(graph_) = outer_; }

  static StepCounter*& innermost(Graph& graph) { return annotation<StepCounter*>(graph); }
  StepCounter* outer() const { return outer_; }
  bool is_read() const { return is_read_; }

  Value read() {
    is_read_ = true;
    return number_;
  }

  /// Gives its next value, if it is needed.
  Values carry(LoopBuilder& builder) const {
    return is_read_ ? Values{builder.add_carry(full_like(number_, 0), number_) + 1} : Values();
  }

 private:
  Graph& graph_;
  Value number_;
  StepCounter* outer_;
  bool is_read_ = false;
};

/// What a function gave when it was called, and the updates that it would have made.
struct Trace {
  Values outputs;
  std::map<ValueId, Value> updates;
};

Trace trace(Graph& graph, const Check& check, const std::function<Values()>& function) {
  const Effects effects(graph);
  Values outputs = function();
  for (const Value& output : outputs) check(bool(output), "was given back a null Value");
  return {std::move(outputs), effects.updates()};
}

/// `results` are those of a node with bodies, if there are any.
void refuse_waiting_batch_norms(const Values& results) {
  if (results.empty()) return;
  const auto waits = [](const Body& body) { return has_waiting_batch_norms(*body); };
  if (std::ranges::none_of(bodies_of(results[0].node()), waits)) return;
  fail(ErrorKind::Unsupported,
       "a batch norm in a loop or a branch cannot follow the batches of a model that is mapped over them; give the "
       "model a dynamic batch axis, or freeze the norm");
}

/// What a parameter would be left with, by the updates so far.
Value updated_value(const Graph& graph, ValueId param) {
  const auto found = std::ranges::find(graph.updates(), param, &Graph::Update::param);
  return graph.value(found == graph.updates().end() ? param : found->value);
}

void set_update(Graph& graph, ValueId param, const Value& value) {
  auto& updates = state_of(graph).updates;
  const auto found = std::ranges::find(updates, param, &Graph::Update::param);
  if (found == updates.end()) return graph.update(graph.value(param), value);
  found->value = value.id();
}

/// Makes each update a carry, so that every step moves the parameter on from where the last one left it. Gives the
/// next values of those. The body's other readers go on seeing the old value.
Values carry_updates(Graph& graph, size_t first, const Trace& traced, LoopBuilder& builder) {
  std::map<ValueId, Value> carries;
  std::vector<ValueId> wanted;
  for (const auto& [param, value] : traced.updates) {
    const Value before = updated_value(graph, param);
    carries[before.id()] = builder.add_carry(before);
    wanted.push_back(value.id());
  }
  return Excerpt(graph, wanted, [&](ValueId id) { return id.node < first; }).copy_to(graph, [&](ValueId id) {
    return carries.contains(id) ? carries[id] : graph.value(id);
  });
}

/// Thrown out of a trace which has shown that a bare carry takes another type. The loop is then built anew from these.
struct RetypedCarries {
  Values init;
};

Values with_retyped_carries(Values init, const std::function<Values(const Values& init)>& build) {
  while (true) {
    try {
      return build(init);
    } catch (RetypedCarries& retyped) {
      init = std::move(retyped.init);
    }
  }
}

/// What a loop or a branch has made of a `held` value. If that was bare and is f64 only for safe keeping, so is this.
Value bare_again(const Value& given, const Value& made) {
  return is_bare(given) && given.dtype() != made.dtype() ? as_bare(made) : made;
}

Values bare_again(const Values& given, Values made) {
  for (size_t i = 0; i < given.size(); ++i) made[i] = bare_again(given[i], made[i]);
  return made;
}

Values all_held(Values values) {
  for (Value& value : values) value = held(value);
  return values;
}

/// A loop's carries. One that starts bare stays so within a step, and takes the type that the step gives it.
class Carries {
 public:
  explicit Carries(const Values& init) : given_(init), held_(all_held(init)) {}

  const Values& first() const { return held_; }

  /// What a body is given for these placeholders.
  Values arguments(const Values& placeholders) const {
    Values values = bare_again(given_, placeholders);
    for (size_t i = 0; i < given_.size(); ++i) {
      if (is_bare(given_[i])) mark_bare(values[i], {});
    }
    return values;
  }

  /// Throws `RetypedCarries` if one needs another type.
  void retype(const Values& arguments, const Values& next) const {
    Values retyped = given_;
    bool has_changed = false;
    for (size_t i = 0; i < std::min(given_.size(), next.size()); ++i) {
      if (!is_bare(given_[i]) || !next[i]) continue;
      retyped[i] = start_for(i, arguments[i], next[i]);
      has_changed |= retyped[i].id() != given_[i].id();
    }
    if (has_changed) throw RetypedCarries{std::move(retyped)};
  }

  /// What a step gave, in the types of the carries.
  Values checked(const Values& arguments, Values next, const Check& check) const {
    retype(arguments, next);
    check(next.size() == held_.size(), "the carry has {} values, but a step gives {}", held_.size(), next.size());
    for (size_t i = 0; i < held_.size(); ++i) {
      check(bool(next[i]), "a step gives a null Value as carry {}", i);
      next[i] = meet(next[i], held_[i].dtype(), "a loop's carry");
      check(next[i].type() == held_[i].type(), "carry {} starts as {}, but a step makes it {}", i, held_[i].type(),
            next[i].type());
    }
    return next;
  }

 private:
  /// What a bare carry should have started as, now that a step has been seen.
  Value start_for(size_t i, const Value& argument, const Value& next) const {
    const Value& start = given_[i];
    const bool is_held_wide = held_[i].dtype() != start.dtype();
    if (!is_bare(next)) {
      if (next.dtype() != start.dtype()) return meet(start, next.dtype(), "a loop's carry");
      return is_held_wide ? cast(start, next.dtype()) : start;
    }
    if (is_integer(start.dtype())) return unified({start, next}, "a loop's carry")[0];
    return !is_held_wide && has_met_f64(argument) ? meet(start, DType::F64, "a loop's carry") : start;
  }

  Values given_, held_;
};

struct LoopCall {
  OpKind kind;
  Values init, xs;
  LoopAttributes like;
  int64_t checkpoint_every;
  /// From the carries and the xs to the next carries and the ys.
  std::function<Values(const Values& carries, const Values& xs)> step;
};

Values build_loop(Graph& graph, const LoopCall& call, const Check& check) {
  const int64_t every = call.checkpoint_every;
  check(every >= 0, "checkpoint_every is {}, but must not be negative", every);
  const size_t first = graph.nodes().size(), own = call.init.size();
  LoopBuilder builder(graph);
  Values carries, xs;
  for (const Value& init : call.init) carries.push_back(builder.add_carry(init));
  for (const Value& stack : call.xs) xs.push_back(builder.add_x(stack));
  StepCounter counter(graph);
  const Trace traced = trace(graph, check, [&] { return call.step(carries, xs); });
  Values hidden = counter.carry(builder);
  size_t update = own + hidden.size();
  hidden = joined(std::move(hidden), carry_updates(graph, first, traced, builder));

  Values results = builder.finish(
      call.kind, call.like, joined(joined(part_of(traced.outputs, 0, own), hidden), part_of(traced.outputs, own)));
  refuse_waiting_batch_norms(results);
  // A file with dynamic axes gets the plain loop, which is the same at every length.
  if (!results.empty() && every > 0 && every < call.like.length && !sizes_are_open()) {
    const Node& loop = results[0].node();
    results = with_checkpoints({graph, loop, values_of(loop.operands, graph)}, every);
  }
  for (const auto& [param, value] : traced.updates) set_update(graph, param, results[update++]);
  return joined(part_of(results, 0, own), part_of(results, own + hidden.size()));
}

Check check_for(std::string_view op, const Values& operands) {
  require(!operands.empty(), "{}: needs a carry{}", op, op == "scan" ? " or xs" : "");
  const Check check(op, operands[0]);
  for (const Value& operand : operands) {
    check(bool(operand), "an operand is a null Value");
    check(&operand.graph() == &operands[0].graph(), "its operands belong to different graphs");
  }
  return check;
}

Value as_predicate(const Value& predicate, const Check& check) {
  check(bool(predicate), "the condition is a null Value");
  check(predicate.dtype() == DType::Bool && predicate.shape().element_count() == 1,
        "the condition must be a bool of one element, but is {}", predicate.type());
  return reshape_to(find_bare(predicate) ? meet(predicate, model_float(predicate.graph()), "a condition") : predicate,
                    {});
}

int64_t length_of(const Values& xs, std::optional<int64_t> length, const Check& check) {
  for (const Value& x : xs) {
    check(x.rank() > 0, "xs needs an axis to go along, but is {}", x.type());
    if (!length) length = x.shape()[0];
    check(x.shape()[0] == *length, "there are {} steps, but xs is {}", *length, x.type());
  }
  check(length.has_value(), "needs xs or a length");
  check(*length >= 0, "the length is {}, but must not be negative", *length);
  return *length;
}

Values build_scan(const ScanStep<Values, Values>& step, const Values& init, const Values& xs,
                  const ScanOptions& options) {
  const Values operands = joined(init, xs);
  const Check check = check_for("scan", operands);
  const Carries carries(init);
  Values ys;
  const LoopCall call{.kind = OpKind::Scan,
                      .init = carries.first(),
                      .xs = all_held(xs),
                      .like = {.length = length_of(xs, options.length, check), .reverse = options.reverse},
                      .checkpoint_every = options.checkpoint_every,
                      .step = [&](const Values& placeholders, const Values& x) {
                        const Values arguments = carries.arguments(placeholders);
                        Values next;
                        std::tie(next, ys) = step(arguments, bare_again(xs, x));
                        next = carries.checked(arguments, std::move(next), check);
                        return joined(next, all_held(ys));
                      }};
  const Values results = build_loop(operands[0].graph(), call, check);
  return bare_again(joined(init, ys), results);
}

Values build_while(const std::function<Value(const Values&)>& condition,
                   const std::function<Values(const Values&)>& body, const Values& init, const WhileOptions& options) {
  const Check check = check_for("while_loop", init);
  check(options.max_steps.value_or(0) >= 0, "max_steps must not be negative");
  check(options.max_steps || options.checkpoint_every == 0, "checkpoint_every needs max_steps");
  Graph& graph = init[0].graph();

  // The condition is traced once, and copied to where it is needed: before the loop, and at the end of its body.
  // If it draws random numbers, the count of its tests is one more carry, whose placeholder follows the others.
  const Carries carries(init);
  const size_t first = graph.nodes().size(), own = init.size();
  Values placeholders, tested, start = carries.first();
  for (const Value& carry : start) placeholders.push_back(add_placeholder(graph, carry.type()));
  const Trace traced = trace(graph, check, [&] {
    StepCounter tests(graph);
    tested = carries.arguments(placeholders);
    const Value predicate = as_predicate(condition(tested), check);
    if (tests.is_read()) start.push_back(graph.full({}, 0, DType::U32));
    return Values{predicate};
  });
  carries.retype(tested, tested);
  check(traced.updates.empty(), "its condition cannot update a parameter");
  const Excerpt test(graph, ids_of(traced.outputs, graph), [&](ValueId id) { return id.node < first; });
  const auto with_predicate = [&](const Values& state) {
    const auto argument = [&](ValueId id) {
      const bool is_carry = id.node >= first && id.node < first + state.size();
      return is_carry ? state[id.node - first] : graph.value(id);
    };
    return joined(test.copy_to(graph, argument), state);
  };

  const LoopCall call{.kind = OpKind::While,
                      .init = with_predicate(start),
                      .like = {.length = options.max_steps},
                      .checkpoint_every = options.checkpoint_every,
                      .step = [&](const Values& state, const Values& /*xs*/) {
                        const Values arguments = carries.arguments(part_of(state, 1, 1 + own));
                        Values next = carries.checked(arguments, body(arguments), check);
                        if (start.size() > own) next.push_back(state.back() + 1);
                        return with_predicate(next);
                      }};
  return bare_again(init, part_of(build_loop(graph, call, check), 1, 1 + own));
}

// One `Value` stands for a list of one, and a null one for an empty list.

Values listed(const Value& value) { return value ? Values{value} : Values(); }
Values listed(Values values) { return values; }

template <class T>
T unlisted(const Values& values) {
  if constexpr (std::is_same_v<T, Values>) {
    return values;
  } else {
    return values.empty() ? Value() : values[0];
  }
}

template <class Carry, class Slice>
std::pair<Carry, Slice> scan_listed(const ScanStep<Carry, Slice>& step, const Carry& init, const Slice& xs,
                                    const ScanOptions& options) {
  const ScanStep<Values, Values> on_lists = [&](const Values& carry, const Values& x) {
    const auto [next, y] = step(unlisted<Carry>(carry), unlisted<Slice>(x));
    return std::pair<Values, Values>(listed(next), listed(y));
  };
  const auto [last, ys] = scan(on_lists, listed(init), listed(xs), options);
  return {unlisted<Carry>(last), unlisted<Slice>(ys)};
}

}  // namespace

Value with_steps_folded_in(Value key) {
  StepCounter* const* innermost = find_annotation<StepCounter*>(key.graph());
  for (StepCounter* loop = innermost ? *innermost : nullptr; loop; loop = loop->outer())
    key = fold_in(key, loop->read());
  return key;
}

std::pair<Values, Values> scan(const ScanStep<Values, Values>& step, const Values& init, const Values& xs,
                               const ScanOptions& options) {
  const Values results =
      with_retyped_carries(init, [&](const Values& typed) { return build_scan(step, typed, xs, options); });
  return {part_of(results, 0, init.size()), part_of(results, init.size())};
}

std::pair<Values, Value> scan(const ScanStep<Values, Value>& step, const Values& init, const Value& xs,
                              const ScanOptions& options) {
  return scan_listed(step, init, xs, options);
}

std::pair<Value, Values> scan(const ScanStep<Value, Values>& step, const Value& init, const Values& xs,
                              const ScanOptions& options) {
  return scan_listed(step, init, xs, options);
}

std::pair<Value, Value> scan(const ScanStep<Value, Value>& step, const Value& init, const Value& xs,
                             const ScanOptions& options) {
  return scan_listed(step, init, xs, options);
}

Values while_loop(const std::function<Value(const Values&)>& condition,
                  const std::function<Values(const Values&)>& body, const Values& init, const WhileOptions& options) {
  return with_retyped_carries(init, [&](const Values& typed) { return build_while(condition, body, typed, options); });
}

Value while_loop(const std::function<Value(const Value&)>& condition, const std::function<Value(const Value&)>& body,
                 const Value& init, const WhileOptions& options) {
  return while_loop([&](const Values& carry) { return condition(carry[0]); },
                    [&](const Values& carry) { return Values{body(carry[0])}; }, Values{init}, options)[0];
}

Values cond(const Value& predicate, const std::function<Values()>& if_true, const std::function<Values()>& if_false) {
  const Check check("cond", predicate);
  Graph& graph = predicate.graph();
  const Value scalar = as_predicate(predicate, check);
  const size_t first = graph.nodes().size();
  Trace branches[] = {trace(graph, check, if_true), trace(graph, check, if_false)};
  const size_t own = branches[0].outputs.size();
  check(branches[1].outputs.size() == own, "one branch gives {} values, and the other {}", own,
        branches[1].outputs.size());
  Values given;
  for (size_t i = 0; i < own; ++i) {
    const Values alike = unified({branches[0].outputs[i], branches[1].outputs[i]}, "cond");
    const bool are_bare = is_bare(alike[0]) && is_bare(alike[1]);
    given.push_back(alike[0]);
    for (const size_t side : {0, 1}) branches[side].outputs[i] = are_bare ? held(alike[side]) : alike[side];
  }

  std::set<ValueId> updated;
  for (const Trace& branch : branches)
    for (const auto& [param, value] : branch.updates) updated.insert(param);
  for (auto& [outputs, updates] : branches)
    for (const ValueId param : updated)
      outputs.push_back(updates.contains(param) ? updates[param] : updated_value(graph, param));
  const Values results = emit_cond(scalar, first, branches[0].outputs, branches[1].outputs);
  refuse_waiting_batch_norms(results);
  size_t update = own;
  for (const ValueId param : updated) set_update(graph, param, results[update++]);
  return bare_again(given, part_of(results, 0, own));
}

Value cond(const Value& predicate, const std::function<Value()>& if_true, const std::function<Value()>& if_false) {
  return cond(predicate, [&] { return Values{if_true()}; }, [&] { return Values{if_false()}; })[0];
}

}  // namespace cotan
