// Importers for If, Loop and Scan. They become `cond`, `while_loop` and `scan` where shapes allow it. Otherwise the
// branch is picked, or the loop unrolled, while the graph is built.
#include <ranges>
#include <set>

#include "cotan/loops.h"
#include "formats/onnx/import/ops/selection.h"
#include "formats/onnx/import/scope.h"
#include "ops/bodies.h"
#include "transforms/differentiated.h"
#include "transforms/known_values.h"
#include "transforms/passes.h"

namespace cotan::onnx {
namespace {

constexpr int64_t kFewSteps = 4;                // unrolled, these fuse with their neighbours
constexpr int64_t kMostPeeled = 2;              // a carry often starts as a number, and has its shape a step later
constexpr int64_t kMostUnrolled = 32768;        // one that never ends is refused in well under a second
constexpr int64_t kMostCounted = 4096;          // steps that the host takes to find where a loop over sizes ends
constexpr int64_t kMostIdleSteps = 4096;        // a loop that may end early keeps room for so many
constexpr size_t kMostIdleBytes = 256UL << 20;  // and for so much

/// Gives what `trace` threw, if it is something that picking or unrolling may get around. It leaves only dead nodes.
std::optional<std::string> try_to(const std::function<void()>& trace) {
  try {
    trace();
    return std::nullopt;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::InvalidArgument && error.kind() != ErrorKind::Unsupported) throw;
    return error.what();
  }
}

Values tensors_of(std::span<const Item> items) {
  Values tensors;
  for (const Item& item : items) {
    require(static_cast<bool>(item.tensor), "it carries something that is no tensor");
    tensors.push_back(item.tensor);
  }
  return tensors;
}

bool has_computed_shapes(const GraphDef& branch) {
  bool found = false;
  for_each_graph(branch,
                 [&](const GraphDef& each) { found = found || std::ranges::any_of(each.nodes, counts_its_results); });
  return found;
}

Items branch(const Call& op) {
  const GraphDef &if_true = op.subgraph("then_branch"), &if_false = op.subgraph("else_branch");
  Values results;
  const auto keep_both = [&] {
    const UndecidedBranch undecided(op.graph);
    const auto trace = [&](const GraphDef& body) {
      return std::function([&] { return tensors_of(op.run(body, {})); });
    };
    results = cond(op[0], trace(if_true), trace(if_false));
  };
  const bool may_keep_both =
      knowledge_of(op[0]) == Knowledge::Computed && !has_computed_shapes(if_true) && !has_computed_shapes(if_false);
  if (may_keep_both && !try_to(keep_both)) return {results.begin(), results.end()};
  return op.run(op.known_int(0) != 0 ? if_true : if_false, {});
}

/// The steps of a loop so far: what they carry on, and what they gave for each of the body's other outputs.
class Steps {
 public:
  Steps(const Call& op, Items initial) : op_(op), body_(op.subgraph("body")), carried_(std::move(initial)) {
    op.check(body_.outputs.size() >= carried_.size(), "its body has too few outputs");
    collected_.resize(body_.outputs.size() - carried_.size());
  }

  const Items& carried() const { return carried_; }
  bool collects() const { return !collected_.empty(); }

  /// Builds the body, whose inputs are `before`, what is carried, and `after`.
  Items build(Items before, const Items& carried, const Items& after) const {
    before.insert(before.end(), carried.begin(), carried.end());
    before.insert(before.end(), after.begin(), after.end());
    return op_.run(body_, before);
  }
  /// The body's outputs as a scan's step gives them.
  std::pair<Values, Values> as_step(const Items& outputs) const {
    return {tensors_of(std::span(outputs).first(carried_.size())),
            tensors_of(std::span(outputs).subspan(carried_.size()))};
  }

  void add_one(const Items& outputs) {
    std::copy_n(outputs.begin(), carried_.size(), carried_.begin());
    for (size_t i = 0; i < collected_.size(); ++i) {
      const Value& y = outputs[carried_.size() + i].tensor;
      op_.check(static_cast<bool>(y), "the scan output \"{}\" is not a tensor", declared(i).name);
      collected_[i].push_back(unsqueeze(y, {0}));
    }
  }
  void add_many(std::span<const Value> carried, const Values& ys) {
    std::ranges::copy(carried, carried_.begin());
    for (size_t i = 0; i < ys.size(); ++i) collected_[i].push_back(ys[i]);
  }

  /// The carried values, and then the collected ones, with the steps on their first axis.
  Items results() const {
    Items results = carried_;
    for (size_t i = 0; i < collected_.size(); ++i)
      results.emplace_back(collected_[i].empty() ? no_steps(declared(i)) : concat(collected_[i]));
    return results;
  }

 private:
  const ValueInfo& declared(size_t collected) const { return body_.outputs[carried_.size() + collected]; }

  Value no_steps(const ValueInfo& output) const {
    Ints sizes = {0};
    for (const Dim& dim : output.shape.value_or(Dims())) sizes.push_back(dim.size);
    return op_.graph.full(sizes, 0, to_dtype(output.type).value_or(DType::F32));
  }

  const Call& op_;
  const GraphDef& body_;
  Items carried_;
  std::vector<Values> collected_;
};

/// For each value that a Loop carries, from its condition on, whether the condition of any step depends on it.
std::vector<bool> deciding_carries(const GraphDef& body, size_t carries) {
  std::vector<bool> decides(carries);
  std::set<std::string> needed;
  const auto is_needed = [&](const std::string& name) { return needed.contains(name); };
  for (size_t before = SIZE_MAX; before != needed.size();) {
    before = needed.size();
    for (size_t i = 0; i < carries; ++i) {
      decides[i] = i == 0 || is_needed(body.inputs[1 + i].name);
      if (decides[i]) needed.insert(body.outputs[i].name);
    }
    for (const NodeDef& node : body.nodes | std::views::reverse) {
      if (std::ranges::any_of(node.outputs, is_needed))
        for_each_read(node, [&](const std::string& name) { needed.insert(name); });
    }
  }
  return decides;
}

/// What the rest of a Loop becomes depends on what can be known of its count:
///
///   it follows from the signature                   a scan
///   it is computed, and no result depends on it     a while_loop
///   it is computed, with a modest bound             a scan that idles after the last step
///   it is computed                                  a while_loop that only counts, the end of a stage, and a scan
///
/// A gradient depends on the count as a scan output does. In all of these the step's number is the last carry.
class Loop {
 public:
  explicit Loop(const Call& op) : op_(op), steps_(op, initial_carries(op)) {
    op.check(op.subgraph("body").inputs.size() == 1 + steps_.carried().size(), "its body has the wrong inputs");
  }

  Items run() && {
    std::optional<std::string> obstacle;
    for (;; ++done_) {
      if (done_ == 0 || (obstacle && done_ <= kMostPeeled)) obstacle = try_to([&] { roll(); });
      if (is_finished_ || !goes_on()) break;
      if (done_ == kMostUnrolled) {
        op_.refuse(fmt::format("it runs longer than the limit, {} iterations, for a loop that must be unrolled: {}",
                               kMostUnrolled, obstacle.value_or("")));
      }
      steps_.add_one(steps_.build({number(done_)}, steps_.carried(), {}));
    }
    Items results = steps_.results();
    results.erase(results.begin());
    return results;
  }

 private:
  static Items initial_carries(const Call& op) {
    // Without a first condition the standard's text ignores the body's too, but its evaluator and ONNX Runtime do not.
    Items initial = {op.has_input(1) ? op[1] : op.graph.full({}, true, DType::Bool)};
    for (size_t i = 2; i < op.input_count(); ++i) initial.push_back(op.item(i));
    return initial;
  }

  Value number(int64_t value) const { return op_.graph.full({}, value, DType::I64); }
  Value limit() const { return op_.has_input(0) ? reshape(op_[0], {}) : number(INT64_MAX); }
  int64_t known(const Value& value, std::string_view role) const { return op_.known(value, role).item<int64_t>(); }

  Value condition_in(const Value& carried) const {
    op_.check(carried && carried.shape().element_count() == 1, "its condition is not one value");
    return reshape(carried, {});
  }
  bool goes_on() const {
    return done_ < known(limit(), "its count") && known(condition_in(steps_.carried()[0].tensor), "its condition") != 0;
  }

  Values carries() const {
    Values all = tensors_of(steps_.carried());
    all.push_back(number(done_));
    return all;
  }
  Value holds(const Values& carries) const { return condition_in(carries[0]) & (carries.back() < limit()); }

  std::pair<Values, Values> step(const Values& carries) const {
    mode_of(op_.graph).key_requests = draws_.key_requests;
    mode_of(op_.graph).noise_requests = draws_.noise_requests;
    Items carried(carries.begin(), carries.end() - 1);
    carried[0] = full_like(carries[0], true);  // or there would be no step
    auto [next, ys] = steps_.as_step(steps_.build({carries.back()}, carried, {}));
    next[0] = reshape_to(next[0], carries[0].shape());
    next.push_back(carries.back() + 1);
    return {next, ys};
  }

  /// The number of the step at which it ends, from a loop that carries only what decides that.
  Value find_end(std::optional<int64_t> max_steps = std::nullopt) const {
    const Values initial = carries();
    const Value if_always_true = where(holds(initial), limit(), initial.back());
    std::vector<size_t> places;
    for (size_t i = 0; const bool decides : deciding_carries(op_.subgraph("body"), steps_.carried().size())) {
      if (decides) places.push_back(i);
      ++i;
    }
    places.push_back(initial.size() - 1);
    const auto deciding = [&](const Values& all) {
      Values some;
      for (const size_t place : places) some.push_back(all[place]);
      return some;
    };
    bool stays_true = false;
    const auto count = [&](const Values& some) {
      Values all = initial;
      for (size_t i = 0; i < places.size(); ++i) all[places[i]] = some[i];
      const Values next = step(all).first;
      const Tensor condition = constant_value(next[0]);
      stays_true = condition && condition.item<bool>();
      return deciding(next);
    };
    const auto test = [&](const Values& some) { return holds(some); };
    const Value end = while_loop(test, count, deciding(initial), {.max_steps = max_steps}).back();
    return stays_true ? if_always_true : end;
  }

  /// The host runs no loop without a bound, so one that reads only constants and sizes is tried with one.
  Value counted_on_host(const Value& end) const {
    const auto is_free = [&](ValueId id) { return knowledge_of(op_.graph.value(id)) == Knowledge::Free; };
    if (end.node().kind != OpKind::While || !std::ranges::all_of(end.node().operands, is_free)) return end;
    const Value early = find_end(kMostCounted);
    return knowledge_of(early) == Knowledge::Free && known(early, "its count") < done_ + kMostCounted ? early : end;
  }

  /// Builds all the steps that are left, unless they are few.
  void roll() {
    draws_ = mode_of(op_.graph);
    const Value end = counted_on_host(find_end());
    const bool is_computed = knowledge_of(end) == Knowledge::Computed;
    if (is_computed && roll_without_count()) return;
    const int64_t count = known(end, "its count") - done_;
    if (!is_computed && count <= kFewSteps) return;
    const auto next = [&](const Values& carried, const Values&) { return step(carried); };
    const auto [last, ys] = scan(ScanStep<Values, Values>(next), carries(), {}, {.length = count});
    finish(last, ys);
  }

  bool roll_without_count() {
    std::optional<int64_t> bound;
    if (knowledge_of(limit()) == Knowledge::Free && known(limit(), "its count") - done_ <= kMostIdleSteps)
      bound = std::max<int64_t>(known(limit(), "its count") - done_, 0);
    if (steps_.collects()) return bound && roll_with_room_for(*bound);
    if (!bound && is_differentiated(op_.graph)) return false;
    const auto next = [&](const Values& carried) { return step(carried).first; };
    finish(while_loop([&](const Values& carried) { return holds(carried); }, next, carries(), {.max_steps = bound}),
           {});
    return true;
  }

  bool roll_with_room_for(int64_t bound) {
    const auto step_or_idle = [&](const Values& carried, const Values&) {
      Values ys;
      const std::function<Values()> take = [&] {
        Values next;
        std::tie(next, ys) = step(carried);
        return joined(next, ys);
      };
      const std::function<Values()> idle = [&] {
        Values same = carried;
        for (const Value& y : ys) same.push_back(zeros(op_.graph, y.type()));
        return same;
      };
      const Values results = cond(holds(carried), take, idle);
      return std::pair(part_of(results, 0, carried.size()), part_of(results, carried.size()));
    };
    auto [last, ys] = scan(ScanStep<Values, Values>(step_or_idle), carries(), {}, {.length = bound});
    if (std::ranges::any_of(ys, [](const Value& y) { return y.type().byte_count() > kMostIdleBytes; })) return false;
    const int64_t count = known(last.back(), "its count") - done_;
    for (Value& y : ys) y = slice(y, 0, {0, count});
    finish(last, ys);
    return true;
  }

  void finish(const Values& last, const Values& ys) {
    steps_.add_many(std::span(last).first(last.size() - 1), ys);
    is_finished_ = true;
  }

  const Call& op_;
  Steps steps_;
  int64_t done_ = 0;  ///< The steps that were unrolled.
  bool is_finished_ = false;
  Mode draws_;  ///< As before the first trace, so that the loop that counts draws the same numbers as the real one.
};

/// Entry `i` of a list that counts as zeros where it is too short.
int64_t setting(const Call& op, std::string_view attribute, size_t i) {
  const Ints list = op.ints(attribute);
  return i < list.size() ? list[i] : 0;
}

Items scan_sample(const Call& op, const Values& inputs) {
  const int64_t scanned = op.integer("num_scan_inputs"), states = std::ssize(inputs) - scanned;
  op.check(scanned > 0 && states >= 0, "it scans {} of {} inputs", scanned, inputs.size());
  Values xs(inputs.begin() + states, inputs.end());
  for (size_t i = 0; i < xs.size(); ++i) {
    xs[i] = move_axis(xs[i], op.check.axis(setting(op, "scan_input_axes", i), xs[i].rank()), 0);
    if (setting(op, op.has("directions") ? "directions" : "scan_input_directions", i) != 0) xs[i] = reverse(xs[i], {0});
    op.check(xs[i].shape()[0] == xs[0].shape()[0], "the inputs that it scans differ in length");
  }

  Steps steps(op, {inputs.begin(), inputs.begin() + states});
  const auto rows = [&](const Range& range) {
    Values parts;
    for (const Value& x : xs) parts.push_back(slice(x, 0, range));
    return parts;
  };
  const ScanStep<Values, Values> step = [&](const Values& carried, const Values& x) {
    return steps.as_step(steps.build({}, {carried.begin(), carried.end()}, {x.begin(), x.end()}));
  };
  for (int64_t done = 0, length = xs[0].shape()[0]; done < length; ++done) {
    const auto roll = [&] {
      const auto [last, ys] = scan(step, tensors_of(steps.carried()), done == 0 ? xs : rows({done}));
      steps.add_many(last, ys);
    };
    if (done <= kMostPeeled && length - done > kFewSteps && !try_to(roll)) break;
    Items x;
    for (const Value& row : rows({done, done + 1})) x.emplace_back(squeeze(row, {0}));
    steps.add_one(steps.build({}, steps.carried(), x));
  }

  Items results = steps.results();
  for (size_t i = 0; states + i < results.size(); ++i) {
    Value& y = results[states + i].tensor;
    if (setting(op, "scan_output_directions", i) != 0) y = reverse(y, {0});
    y = move_axis(y, 0, op.check.axis(setting(op, "scan_output_axes", i), y.rank()));
  }
  return results;
}

/// In opset 8 everything has a batch axis, and the first input gives the samples' lengths.
Items scan_node(const Call& op) {
  if (op.opset >= 9) return scan_sample(op, op.tensors());
  if (op.has_input(0)) op.refuse("sequence lengths are not supported");
  op.check(op[1].rank() > 0 && op[1].shape()[0] > 0, "its batch is empty");
  std::vector<Values> samples(op.subgraph("body").outputs.size());
  for (int64_t sample = 0; sample < op[1].shape()[0]; ++sample) {
    Values inputs;
    for (size_t i = 1; i < op.input_count(); ++i) inputs.push_back(squeeze(slice(op[i], 0, {sample, sample + 1}), {0}));
    const Values outputs = tensors_of(scan_sample(op, inputs));
    for (size_t i = 0; i < outputs.size(); ++i) samples[i].push_back(outputs[i]);
  }
  Items results;
  for (const Values& each : samples) results.emplace_back(stack(each));
  return results;
}

constexpr Importer kImporters[] = {
    {"If", branch, "condition", "else_branch then_branch"},
    {"Loop", [](const Call& op) { return Loop(op).run(); }, "...", "body"},
    {"Scan", scan_node, "...",
     "body directions num_scan_inputs scan_input_axes scan_input_directions scan_output_axes scan_output_directions"},
};

}  // namespace

Importers control_flow_importers() { return kImporters; }

}  // namespace cotan::onnx
