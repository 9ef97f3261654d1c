// Loops and branches. Wherever one takes or gives Values, Python has a Value, None, or tuples, lists and dicts of
// those.
#include <cotan/loops.h>

#include "callbacks.h"
#include "operands.h"

namespace bindings {
namespace {

using Tree = COTAN_TYPED("typing.Any");
using Function = COTAN_TYPED("collections.abc.Callable[..., typing.Any]");

bool is_sequence(nb::handle tree) { return nb::isinstance<nb::tuple>(tree) || nb::isinstance<nb::list>(tree); }

/// Dicts go in the order of their keys, so that two with the same keys agree.
nb::object sorted_keys(nb::handle dict) { return nb::builtins()["sorted"](dict); }

/// The same nesting, with what `replace` gives for each leaf.
nb::object map_leaves(nb::handle tree, const std::function<nb::object(nb::handle leaf)>& replace) {
  if (tree.is_none()) return nb::none();
  if (nb::isinstance<nb::dict>(tree)) {
    nb::dict mapped;
    for (const nb::handle key : sorted_keys(tree)) mapped[key] = map_leaves(nb::object(tree[key]), replace);
    return mapped;
  }
  if (!is_sequence(tree)) return replace(tree);
  nb::list items;
  for (const nb::handle item : tree) items.append(map_leaves(item, replace));
  if (nb::isinstance<nb::list>(tree)) return items;
  return nb::hasattr(tree, "_make") ? tree.attr("_make")(items) : nb::tuple(items);
}

/// That of its first Value.
Graph& graph_of(nb::handle tree) {
  Graph* graph = nullptr;
  map_leaves(tree, [&](nb::handle leaf) {
    if (!graph && nb::isinstance<Value>(leaf)) graph = &nb::cast<const Value&>(leaf).graph();
    return nb::none();
  });
  if (!graph) throw nb::type_error("a loop needs a Value among its carries or xs; `graph.constant` makes one");
  return *graph;
}

/// The Values of a tree, and the way to nest others alike. Numbers and arrays become constants.
class Flattened {
 public:
  Flattened() = default;
  Flattened(nb::handle tree, Graph& graph)
      : tree_(map_leaves(tree, [&](nb::handle leaf) {
          if (!is_operand(leaf)) refuse(leaf, "a Value, a number, an array, None, or a tuple, list or dict of those");
          values_.push_back(nb::isinstance<Value>(leaf) ? nb::cast<Value>(leaf) : to_constant(graph, leaf));
          return nb::cast(nb::borrow(Py_Ellipsis));
        })) {}

  const Values& values() const { return values_; }

  nb::object nest(const Values& others) const {
    auto next = others.begin();
    return map_leaves(tree_, [&](nb::handle /*leaf*/) { return nb::cast(*next++, nb::rv_policy::copy); });
  }

  /// `what` begins a sentence that this one's nesting ends. A list may stand for a tuple.
  void require_like(const Flattened& other, const char* what) const {
    if (outline(tree_).equal(outline(other.tree_))) return;
    PyErr_Format(PyExc_TypeError, "%s %R, but is %R", what, other.tree_.ptr(), tree_.ptr());
    throw nb::python_error();
  }

 private:
  static nb::object outline(nb::handle tree) {
    const bool is_dict = nb::isinstance<nb::dict>(tree);
    if (!is_dict && !is_sequence(tree)) return nb::borrow(tree);
    nb::list parts;
    for (const nb::handle item : is_dict ? tree.attr("items")() : nb::borrow(tree)) parts.append(outline(item));
    return parts;
  }

  Values values_;
  nb::object tree_ = nb::none();  // with an ellipsis for each Value
};

Values next_carry(nb::handle given, const Flattened& init, Graph& graph) {
  const Flattened next(given, graph);
  next.require_like(init, "the next carry must be nested as");
  return next.values();
}

Tree scan_trees(const Function& step, const Tree& init, const Tree& xs, std::optional<int64_t> length, bool reverse,
                int64_t checkpoint_every) {
  Graph& graph = graph_of(nb::make_tuple(init.object, xs.object));
  const Flattened carries(init.object, graph), stacks(xs.object, graph);
  Flattened ys;
  const ScanStep<Values, Values> flat_step = [&](const Values& carry, const Values& x) {
    const nb::object given = step.object(carries.nest(carry), stacks.nest(x));
    if (!is_sequence(given) || nb::len(given) != 2) refuse(given, "a step that returns the pair (carry, y)");
    ys = Flattened(nb::object(given[1]), graph);
    return std::pair(next_carry(nb::object(given[0]), carries, graph), ys.values());
  };
  const auto [last, stacked] = scan(flat_step, carries.values(), stacks.values(), {length, reverse, checkpoint_every});
  return {nb::make_tuple(carries.nest(last), ys.nest(stacked))};
}

Tree while_trees(const Function& condition, const Function& body, const Tree& init, std::optional<int64_t> max_steps,
                 int64_t checkpoint_every) {
  Graph& graph = graph_of(init.object);
  const Flattened carries(init.object, graph);
  const auto flat_condition = [&](const Values& carry) {
    return returned<Value>(condition.object(carries.nest(carry)), "a loop's condition must return a Value");
  };
  const auto flat_body = [&](const Values& carry) {
    return next_carry(body.object(carries.nest(carry)), carries, graph);
  };
  return {carries.nest(while_loop(flat_condition, flat_body, carries.values(), {max_steps, checkpoint_every}))};
}

Tree cond_trees(const Value& predicate, const Function& if_true, const Function& if_false, const nb::args& operands) {
  Flattened results;
  const auto flat_true = [&] { return (results = Flattened(if_true.object(*operands), predicate.graph())).values(); };
  const auto flat_false = [&] {
    const Flattened others(if_false.object(*operands), predicate.graph());
    others.require_like(results, "what the false branch returns must be nested as");
    return others.values();
  };
  const Values chosen = cond(predicate, flat_true, flat_false);
  return {results.nest(chosen)};
}

}  // namespace

void bind_loops(nb::module_& module) {
  module.def("scan", scan_trees, "step"_a, "init"_a.none(), "xs"_a = nb::none(), "length"_a = nb::none(), nb::kw_only(),
             "reverse"_a = false, "checkpoint_every"_a = 0,
             "Calls `step(carry, x)`, which returns `(carry, y)`, for each place along the first axis of `xs`.\n"
             "Returns the last carry and the stacked `y`s. Each is a Value, None, or a tuple, list or dict of those.\n"
             "With `checkpoint_every`, a gradient keeps only one carry in so many, and computes the others again.");
  module.def("while_loop", while_trees, "condition"_a, "body"_a, "init"_a, nb::kw_only(), "max_steps"_a = nb::none(),
             "checkpoint_every"_a = 0,
             "Replaces the carry by `body(carry)` while `condition(carry)` holds, and returns the last.\n"
             "It ends after `max_steps` at the latest. A gradient needs that bound.");
  module.def("cond", cond_trees, "predicate"_a, "if_true"_a, "if_false"_a, "operands"_a,
             nb::sig("def cond(predicate: cotan._core.Value, if_true: collections.abc.Callable[..., typing.Any], "
                     "if_false: collections.abc.Callable[..., typing.Any], *operands: typing.Any) -> typing.Any"),
             "Runs only `if_true(*operands)` or `if_false(*operands)`, as the predicate says.");
}

}  // namespace bindings
