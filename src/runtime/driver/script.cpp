// From a graph to its script: compiling the segments, and finding a place for each value that passes between them.
#include "runtime/driver/script.h"

#include <map>
#include <numeric>

#include "compiler/segments.h"
#include "compiler/takes_loops.h"
#include "ops/bodies.h"

namespace cotan::driver {
namespace {

// Looking for a stop may read the clock, which a step that touches so little would notice.
constexpr size_t kLightStepBytes = 64 << 10;
constexpr int64_t kLightStepsBetweenChecks = 64;

using Places = std::vector<Place>;

/// Where a graph finds its inputs and parameters, and leaves its outputs.
struct Frame {
  Places inputs, params, outputs;
};

/// How a plan shows the steps within some loops and branches.
struct Context {
  std::string prefix;
  double turns = 1;
};

size_t bytes_touched(std::span<const Plan::Step> steps) {
  size_t bytes = 0;
  for (const Plan::Step& step : steps) {
    for (const TensorType& type : step.operands) bytes += type.byte_count();
    for (const TensorType& type : step.results) bytes += type.byte_count();
  }
  return bytes;
}

/// A body as a backend runs it. Its flagged inputs are parameters, which a device reads where they lie, and its first
/// `carries` outputs are their updates.
Graph with_params(const Graph& body, const std::vector<bool>& is_param, size_t carries) {
  Graph graph(body.name());
  Values sources;
  for (const ValueId input : input_ids(body))
    sources.push_back(is_param[sources.size()] ? add_param(graph, body.type(input))
                                               : add_input(graph, body.type(input)));
  const Values outputs = inline_graph(body, graph, sources);
  for (size_t i = 0; i < carries; ++i) graph.update(sources[i], outputs[i]);
  graph.set_outputs(part_of(outputs, carries));
  return graph;
}

class Writer {
 public:
  Writer(const Backend& backend, const CompileOptions& options) : backend_(backend), options_(options) {}

  Script write(const Graph& graph) && {
    Frame frame;
    frame.inputs = add_places(graph.inputs().size());
    frame.params = add_places(graph.params().size());
    frame.outputs = add_places(graph.outputs().size());
    script_.instructions = write_block(graph, frame, {}, /*awaits=*/options_.device != Device::Cpu);
    return std::move(script_);
  }

 private:
  /// The places of one graph's values. Those that took a buffer give it back after their last reader.
  class Scope {
   public:
    Scope(Writer& writer, const Graph& graph, const Frame& frame, const Segments& segments)
        : writer_(writer), graph_(graph) {
      for (size_t i = 0; i < frame.inputs.size(); ++i) places_[graph.inputs()[i].id] = frame.inputs[i];
      for (size_t i = 0; i < frame.params.size(); ++i) places_[graph.params()[i].id] = frame.params[i];
      for (size_t i = 0; i < frame.outputs.size(); ++i)
        if (segments.is_early[i]) places_[graph.outputs()[i].id] = frame.outputs[i];
      for (size_t i = 0; i < segments.all.size(); ++i) {
        for (const ValueId input : segments.all[i].inputs) last_read_[input] = 2 * i;
        for (const ValueId operand : segments.all[i].operands) last_read_[operand] = 2 * i + 1;
      }
    }

    const Graph& graph() const { return graph_; }
    bool has(ValueId id) const { return places_.contains(id); }

    /// It takes a buffer if it has no place yet.
    Place operator[](ValueId id) {
      if (has(id)) return places_[id];
      owners_.push_back(id);
      return places_[id] = writer_.take_buffer(graph_.type(id).byte_count());
    }

    Places operator[](const std::vector<ValueId>& ids) {
      Places places;
      for (const ValueId id : ids) places.push_back((*this)[id]);
      return places;
    }

    /// Segments and the nodes between them take turns.
    void end_turn() {
      std::erase_if(owners_, [&](ValueId id) {
        if (last_read_[id] <= turn_) writer_.give_back(places_[id], graph_.type(id).byte_count());
        return last_read_[id] <= turn_;
      });
      ++turn_;
    }

   private:
    Writer& writer_;
    const Graph& graph_;
    std::map<ValueId, Place> places_;
    std::map<ValueId, size_t> last_read_;
    std::vector<ValueId> owners_;
    size_t turn_ = 0;
  };

  Places add_places(size_t count) {
    Places places(count);
    std::iota(places.begin(), places.end(), script_.places);
    script_.places += count;
    return places;
  }

  Place take_buffer(size_t bytes) {
    if (auto idle = idle_.extract(bytes)) return idle.mapped();
    return script_.buffers.emplace_back(Script::Buffer{script_.places++, bytes}).place;
  }

  void give_back(Place buffer, size_t bytes) { idle_.emplace(bytes, buffer); }

  Block write_block(const Graph& graph, const Frame& frame, const Context& context, bool awaits = false) {
    const Segments segments = cut_into_segments(graph);
    Scope scope(*this, graph, frame, segments);
    Block block;
    for (const Segment& segment : segments.all) {
      Frame own{scope[segment.inputs], scope[segment.params], segment.control ? scope[segment.outputs] : Places()};
      if (!segment.control) {
        for (size_t i = 0; i < frame.outputs.size(); ++i)
          if (!segments.is_early[i]) own.outputs.push_back(frame.outputs[i]);
        if (awaits) block.emplace_back(Await{take_buffer(1)});
      }
      if (segment.has_work()) block.emplace_back(compile(segment.graph, own, context));
      scope.end_turn();
      if (segment.control) add_control(block, segment, scope, context);
      scope.end_turn();
    }
    return block;
  }

  Run compile(const Graph& graph, const Frame& frame, const Context& context) {
    Run run{
        .executable = backend_.compile(graph, options_), .inputs = frame.inputs.size(), .params = frame.params.size()};
    for (size_t i = 0; i < run.inputs; ++i) run.slots.push_back({frame.inputs[i], graph.type(graph.inputs()[i].id)});
    for (size_t i = 0; i < run.params; ++i) run.slots.push_back({frame.params[i], graph.type(graph.params()[i].id)});
    for (size_t i = 0; i < frame.outputs.size(); ++i)
      run.slots.push_back({frame.outputs[i], graph.type(graph.outputs()[i].id)});
    return enter(std::move(run), context);
  }

  /// Gives a run that has its executable and its slots a place in the script and the plan.
  Run enter(Run run, const Context& context) {
    run.borrower = dynamic_cast<const BorrowsArena*>(run.executable.get());
    run.first_slot = script_.slots;
    run.first_step = script_.plan.steps.size();
    script_.slots += run.slots.size();
    script_.resident_bytes += run.executable->resident_bytes();

    Plan plan = run.executable->plan();
    script_.plan.arena_bytes = std::max(script_.plan.arena_bytes, plan.arena_bytes);
    for (Plan::Step& step : plan.steps) {
      step.kernel.insert(0, context.prefix);
      step.flops *= context.turns;
      step.bytes = static_cast<size_t>(std::min(static_cast<double>(step.bytes) * context.turns, 0x1p62));
      script_.plan.steps.push_back(std::move(step));
    }
    return run;
  }

  void add_control(Block& block, const Segment& segment, Scope& scope, const Context& context) {
    const Graph& graph = scope.graph();
    const Node& node = graph.nodes()[*segment.control];
    if (node.kind == OpKind::Cond) return add_branch(block, segment, scope, context);
    Run whole{.executable = compile_whole_loop(backend_, graph, node, options_), .inputs = node.operands.size()};
    if (!whole.executable) return add_loop(block, segment, scope, context);
    for (size_t i = 0; i < whole.inputs; ++i)
      whole.slots.push_back({scope[segment.operands[i]], graph.type(node.operands[i])});
    for (uint32_t i = 0; i < node.results.size(); ++i)
      whole.slots.push_back({scope[ValueId{*segment.control, i}], node.results[i]});
    block.emplace_back(enter(std::move(whole), context));
  }

  void add_loop(Block& block, const Segment& segment, Scope& scope, const Context& outer) {
    const Node& node = scope.graph().nodes()[*segment.control];
    const auto& given = attributes<LoopAttributes>(node);
    const Graph& body = *given.body;
    const Places operands = scope[segment.operands];
    const auto result = [&](size_t i) { return ValueId{*segment.control, static_cast<uint32_t>(i)}; };
    Loop loop{.length = given.length.value_or(INT64_MAX), .reverse = given.reverse};
    const auto row_of = [&](Place whole, ValueId id) {
      return loop.rows.emplace_back(Loop::Row{script_.places++, whole, body.type(id).byte_count()}).place;
    };

    // A carry needs a buffer even if it is an output, since a device may update only what is well aligned.
    Frame frame;
    std::vector<Copy> to_outputs;
    for (size_t i = 0; i < given.carries; ++i) {
      const TensorType& type = node.results[i];
      const bool is_output = scope.has(result(i));
      const Place carry = frame.params.emplace_back(is_output ? take_buffer(type.byte_count()) : scope[result(i)]);
      block.emplace_back(Copy{operands[i], carry, type});
      if (is_output) to_outputs.push_back({carry, scope[result(i)], type});
    }
    for (size_t i = given.carries; i < given.first_invariant(); ++i)
      frame.inputs.push_back(row_of(operands[i], body.inputs()[i].id));
    frame.params = joined(std::move(frame.params), part_of(operands, given.first_invariant()));
    for (size_t i = given.carries; i < node.results.size(); ++i)
      frame.outputs.push_back(row_of(scope[result(i)], body.outputs()[i].id));

    std::vector<bool> is_param(operands.size(), true);
    std::fill_n(is_param.begin() + given.carries, given.xs, false);
    const bool is_scan = node.kind == OpKind::Scan;
    const Context context{outer.prefix + (is_scan ? fmt::format("scan[{}]: ", loop.length) : "while_loop: "),
                          outer.turns * (is_scan ? static_cast<double>(loop.length) : 1)};
    const size_t first_step = script_.plan.steps.size();
    loop.body = write_block(with_params(body, is_param, given.carries), frame, context);
    if (!is_scan) loop.predicate = frame.params[0];
    if (bytes_touched(std::span(script_.plan.steps).subspan(first_step)) < kLightStepBytes)
      loop.steps_between_checks = kLightStepsBetweenChecks;
    block.emplace_back(std::move(loop));
    for (const Copy& copy : to_outputs) {
      block.emplace_back(copy);
      give_back(copy.from, copy.type.byte_count());
    }
  }

  void add_branch(Block& block, const Segment& segment, Scope& scope, const Context& outer) {
    const Node& node = scope.graph().nodes()[*segment.control];
    Frame frame;
    std::vector<bool> is_param;
    for (const ValueId operand : std::span(segment.operands).subspan(1)) {
      is_param.push_back(scope.graph().nodes()[operand.node].kind == OpKind::Parameter);
      (is_param.back() ? frame.params : frame.inputs).push_back(scope[operand]);
    }
    for (uint32_t i = 0; i < node.results.size(); ++i) frame.outputs.push_back(scope[ValueId{*segment.control, i}]);
    const auto write = [&](const Body& body, const char* label) {
      return write_block(with_params(*body, is_param, 0), frame, {outer.prefix + label, outer.turns});
    };
    const auto& [if_true, if_false] = attributes<CondAttributes>(node);
    block.emplace_back(
        Branch{scope[segment.operands[0]], write(if_true, "cond[true]: "), write(if_false, "cond[false]: ")});
  }

  const Backend& backend_;
  const CompileOptions& options_;
  Script script_;
  std::multimap<size_t, Place> idle_;  // buffers, by their size
};

}  // namespace

Script write_script(const Graph& prepared, const Backend& backend, const CompileOptions& options) {
  return Writer(backend, options).write(prepared);
}

}  // namespace cotan::driver
