// Graphs, their values, and the transforms from graph to graph.
#include "callbacks.h"
#include "operands.h"

namespace bindings {
namespace {

/// The enumerator's spelling, from the op's name.
std::string member_name(OpKind kind) {
  nb::object name = nb::module_::import_("string").attr("capwords")(to_string(kind), "_").attr("replace")("_", "");
  for (const char* joined : {"ArgMax", "ArgMin", "ArgSort", "CumSum", "MatMul", "MaxPool"}) {
    name = name.attr("replace")(nb::str(joined).attr("capitalize")(), joined);
  }
  return nb::cast<std::string>(name);
}

template <class Entries>
std::string describe(const Graph& graph, const Entries& entries) {
  std::string text;
  for (const auto& entry : entries) {
    text += (text.empty() ? "" : ", ") + entry.name + ": " + to_string(graph.type(entry.id));
  }
  return "(" + text + ")";
}

template <class Entries>
COTAN_TYPED("dict[str, cotan._core.Value]")
values_by_name(const Graph& graph, const Entries& entries) {
  nb::dict values;
  for (const auto& entry : entries) values[nb::cast(entry.name)] = graph.value(entry.id);
  return {values};
}

COTAN_TYPED("dict[str, cotan._core.Value]") updates_of(const Graph& graph) {
  nb::dict values;
  for (const auto& [param, value] : graph.updates())
    values[nb::cast(graph.nodes()[param.node].name.text())] = graph.value(value);
  return {values};
}

COTAN_TYPED("dict[str, cotan.records.Param]") params_of(const Graph& graph) {
  nb::dict params;
  for (const Graph::Param& param : graph.params()) {
    params[nb::cast(param.name)] =
        make_record("Param", graph.value(param.id), or_none(param.value), param.trainable, param.aliases, param.note);
  }
  return {params};
}

COTAN_TYPED("list[cotan.records.Node]") nodes_of(const Graph& graph) {
  nb::list nodes;
  for (uint32_t index = 0; index < graph.nodes().size(); ++index) {
    const Node& node = graph.nodes()[index];
    Values operands, results;
    for (const ValueId operand : node.operands) operands.push_back(graph.value(operand));
    for (uint32_t result = 0; result < node.results.size(); ++result) results.push_back(graph.value({index, result}));
    nodes.append(make_record("Node", node.kind, node.name.text(), operands, results));
  }
  return {nodes};
}

Value declare_param(Graph& graph, const std::string& name,
                    const COTAN_TYPED("collections.abc.Sequence[int] | numpy.typing.ArrayLike") & shape_or_value,
                    Like<DType> dtype, bool trainable, Like<Strings> aliases, const std::string& note) {
  const ParamOptions options{trainable, *aliases, note};
  const nb::handle given = shape_or_value.object;
  const bool has_dtype = !dtype.object.is_none();
  if (nb::isinstance<nb::tuple>(given) || nb::isinstance<nb::list>(given) || nb::isinstance<nb::int_>(given)) {
    return graph.param(name, *Like<Ints>{given}, has_dtype ? *dtype : DType::F32, options);
  }
  return graph.param(name, has_dtype ? to_tensor(given, DType::F64).cast(*dtype) : to_tensor(given), options);
}

/// NumPy's basic indexing.
Value index_value(Value x, nb::handle index) {
  const nb::tuple keys = nb::isinstance<nb::tuple>(index) ? nb::borrow<nb::tuple>(index) : nb::make_tuple(index);
  int64_t spare_axes = x.rank();
  for (const nb::handle key : keys) spare_axes -= !key.is_none() && !key.is(nb::ellipsis());
  if (spare_axes < 0) throw nb::index_error(("too many indices for " + to_string(x.type())).c_str());

  int64_t axis = 0;
  for (const nb::handle key : keys) {
    if (key.is_none()) {
      x = unsqueeze(x, {axis++});
    } else if (key.is(nb::ellipsis())) {
      axis += std::exchange(spare_axes, 0);
    } else if (nb::isinstance<nb::slice>(key)) {
      const auto bound = [&](const char* name) {
        const nb::object given = key.attr(name);
        return given.is_none() ? std::nullopt : std::optional((*Like<Ints>{given}).at(0));
      };
      x = slice(x, axis++, {bound("start"), bound("stop"), bound("step").value_or(1)});
    } else if (int64_t position = 0; !nb::isinstance<nb::bool_>(key) && nb::try_cast(key, position)) {
      const int64_t size = x.shape()[axis];
      if (position < -size || position >= size) {
        throw nb::index_error(nb::str("index {} is outside an axis of size {}").format(position, size).c_str());
      }
      if (position < 0) position += size;
      x = squeeze(slice(x, axis, {position, position + 1}), {axis});
    } else {
      refuse(key, "an int, a slice, None or ... (`gather` takes a Value of indices)");
    }
  }
  return x;
}

Value with_axes_reversed(const Value& x) {
  Ints order;
  for (int axis = x.rank(); axis-- > 0;) order.push_back(axis);
  return transpose(x, order);
}

void bind_value(nb::class_<Value>& value) {
  value
      .def_prop_ro("shape",
                   [](const Value& self) -> COTAN_TYPED("tuple[int, ...]") { return {to_tuple(self.shape())}; })
      .def_prop_ro("dtype", &Value::dtype)
      .def_prop_ro("rank", &Value::rank)
      .def_prop_ro("T", with_axes_reversed, "The value with its axes in reverse order.")
      .def_prop_ro(
          "mT", [](const Value& self) { return transpose(self); }, "The value with its last two axes swapped.")
      .def_prop_ro(
          "kind", [](const Value& self) { return self.node().kind; }, "The op that computes it.")
      .def_prop_ro(
          "name", [](const Value& self) { return self.node().name.text(); }, "Its node's name, which may be empty.")
      .def_prop_ro("graph", [](const Value& self) -> COTAN_TYPED("cotan._core.Graph") {
        const nb::object owner = nb::find(self.graph());
        if (!owner.is_valid()) throw Error(ErrorKind::InvalidArgument, "a Value has outlived its builder");
        return {owner};
      });
  value.def("__getitem__", index_value, "index"_a.none());
  value.def("__bool__", [](const Value& /*self*/) -> bool {
    throw nb::type_error("a Value has no truth until its graph runs; use cotan.where, cotan.cond or cotan.known_value");
  });
  // By identity, so that a dict never calls `==`, which is an op.
  value.def("__hash__", [](const Value& self) { return reinterpret_cast<intptr_t>(&self); });
  value.def("__repr__", [](const Value& self) {
    const Node& node = self.node();
    return "<Value " + to_string(node.kind) + (node.name.empty() ? " " : " '" + node.name.text() + "' ") +
           to_string(self.type()) + ">";
  });
}

void bind_building(nb::class_<Graph>& graph) {
  graph.def(nb::init<std::string>(), "name"_a = "graph");
  graph.def(
      "input",
      [](Graph& self, const std::string& name, Like<Dims> shape, Like<DType> dtype, std::optional<Scalar> fill) {
        return self.input(name, *shape, *dtype, {fill});
      },
      "name"_a, "shape"_a, "dtype"_a = DType::F32, nb::kw_only(), "fill"_a = nb::none(),
      "In a `Func`'s builder, an axis that is a name or None takes its size from the call.\n"
      "With `fill` the input is optional: every element has that value when it is not fed.");
  graph.def("param", declare_param, "name"_a, "shape_or_value"_a, "dtype"_a = nb::none(), nb::kw_only(),
            "trainable"_a = true, "aliases"_a = nb::tuple(), "note"_a = "",
            "Declares a parameter by its shape, a tuple or list, or by an array that is copied as its first value.");
  graph.def(
      "constant", [](Graph& self, Like<Tensor> value) { return to_constant(self, value.object); }, "value"_a,
      "A copy of the array, as part of the graph. A Python number or list is bare: it takes the type of the\n"
      "tensor that it meets, or is cast to.");
  graph.def(
      "full",
      [](Graph& self, const Ints& shape, Scalar value, Like<DType> dtype) { return self.full(shape, value, *dtype); },
      "shape"_a, "value"_a, "dtype"_a = DType::F32, "Every element is `value`.");
  graph.def(
      "iota",
      [](Graph& self, const Ints& shape, int64_t axis, Like<DType> dtype) { return self.iota(shape, axis, *dtype); },
      "shape"_a, "axis"_a = 0, "dtype"_a = DType::I64, "Each element is its position along `axis`.");
  graph.def("set_outputs", &Graph::set_outputs, "values"_a, "Replaces the outputs. They are called `output0` and on.");
  graph.def("add_output", &Graph::add_output, "name"_a, "value"_a, "Appends an output with a name of its own.");
  graph.def("update", &Graph::update, "param"_a, "value"_a,
            "Writes `value` to `param` at the end of each run. Within a run every reader sees the old value.");
  graph.def(
      "bind", [](Graph& self, Like<Name> param, Like<TensorArg> value) { self.bind(*param, *value); }, "param"_a,
      "value"_a, "Gives a parameter a copy of `value`.");
  graph.def("label", &Graph::label, "name"_a, "value"_a, "Lets `find` and `Func.with_outputs` reach an inner value.");
}

void bind_reading(nb::module_& module, nb::class_<Graph>& graph) {
  graph.def_prop_ro("name", &Graph::name);
  graph.def(
      "inputs", [](const Graph& self) { return values_by_name(self, self.inputs()); }, "The inputs by name, in order.");
  graph.def(
      "outputs", [](const Graph& self) { return values_by_name(self, self.outputs()); },
      "The outputs by name, in order.");
  graph.def("updates", updates_of, "The new value of each parameter that a run updates, by name.");
  graph.def("params", params_of, "The parameters by name, in order.");
  graph.def("nodes", nodes_of, "Every node, in dependency order.");
  graph.def(
      "find", [](const Graph& self, const std::string& name) { return or_none(self.find(name)); }, "name"_a,
      "The input, parameter, output or label of that name, or else None.");
  graph.def("__copy__", [](const Graph& self) { return self; });
  graph.def("__str__", [](const Graph& self) { return to_string(self); });
  graph.def("__repr__", [](const Graph& self) {
    return "<Graph '" + self.name() + "' " + describe(self, self.inputs()) + " -> " + describe(self, self.outputs()) +
           ", " + std::to_string(self.params().size()) + " params, " + std::to_string(self.nodes().size()) + " nodes>";
  });
  module.def("to_dot", &to_dot, "graph"_a, "The graph in Graphviz's language.");
  module.def("verify", &verify, "graph"_a, "Raises unless every node agrees with its op's rules.");
  module.def("count_flops", &count_flops, "graph"_a,
             "The operations in the matmuls, convolutions and attention that the outputs need.");
}

/// A `NameScope` that begins and ends with a `with` block.
struct NamedBlock {
  Graph& graph;
  std::string name;
  std::unique_ptr<NameScope> scope;
};

void bind_name_scope(nb::module_& module) {
  nb::class_<NamedBlock>(module, "NameScope",
                         "In its `with` block, new nodes get a name that errors and profiles show.")
      .def(nb::init<Graph&, std::string>(), "graph"_a, "name"_a, nb::keep_alive<1, 2>())
      .def("__enter__", [](NamedBlock& self) { self.scope = std::make_unique<NameScope>(self.graph, self.name); })
      .def(
          "__exit__", [](NamedBlock& self, const nb::args& /*raised*/) { self.scope.reset(); },
          nb::sig("def __exit__(self, *raised: object) -> None"));
}

using RuleArgument = COTAN_TYPED(
    "collections.abc.Callable[[list[cotan._core.Value], cotan._core.Value, cotan._core.Value], "
    "collections.abc.Sequence[cotan._core.Value | None]]");

Value with_custom_gradient(const Value& result, const Values& operands, const RuleArgument& rule) {
  return custom_gradient(result, operands, [&](const Values& inner, const Value& y, const Value& dy) {
    Values gradients;
    lend_graph(dy.graph(), [&](nb::handle /*graph*/) {
      const auto given = returned<std::vector<std::optional<Value>>>(
          rule.object(inner, y, dy), "a gradient rule must return a Value or None for each operand");
      for (const auto& gradient : given) gradients.push_back(gradient.value_or(Value()));
    });
    return gradients;
  });
}

void bind_transforms(nb::module_& module) {
  const auto differentiating = [&](const char* name, decltype(&hvp) transform, const char* doc) {
    module.def(
        name,
        [transform](const Graph& graph, Like<Names> wrt, const std::string& output) {
          return without_gil(transform, graph, *wrt, GradOptions{output});
        },
        "graph"_a, "wrt"_a, nb::kw_only(), "output"_a = "", doc);
  };
  differentiating("grad_with_loss", grad_with_loss,
                  "The graph's outputs, then `grad.NAME` for each of `wrt`. It differentiates `output`, or the first.\n"
                  "Adds the input `d_output`, the cotangent, which is all ones when not fed.");
  differentiating("hvp", hvp,
                  "The outputs of `grad_with_loss`, then `tangent.grad.NAME`: the Hessian times the inputs "
                  "`tangent.NAME`.");
  differentiating("jacobian", jacobian,
                  "The graph's outputs, then `grad.NAME` with the axes of the output followed by those of NAME.");
  module.def(
      "jvp", [](const Graph& graph, Like<Names> wrt) { return without_gil(jvp, graph, *wrt); }, "graph"_a, "wrt"_a,
      "The graph's outputs, then their tangents. Adds an input `tangent.NAME` for each of `wrt`.");
  module.def(
      "vmap",
      [](const Graph& graph, Like<Names> mapped, int64_t size) { return without_gil(vmap, graph, *mapped, size); },
      "graph"_a, "mapped"_a, "size"_a,
      "Gives the inputs and parameters in `mapped`, and every output, a new first axis.");
  module.def("decompose_backward_ops_except", &decompose_backward_ops_except, "graph"_a, "keep"_a = nb::tuple(),
             ReleasesGil(), "Rewrites every backward op whose kind is not in `keep` into primitives.");
  module.def("custom_gradient", with_custom_gradient, "result"_a, "operands"_a, "rule"_a,
             "`result`, but differentiated by `rule(operands, result, dy)`, which gives a gradient for each operand.");
  module.def("known_value", &known_value, "value"_a, ReleasesGil(),
             "Computes `value` now, for a builder that needs it as a shape or a branch.\n"
             "In a `Func`, inputs that hold sizes or flags join the signature. Any other data ends a stage here.");
}

}  // namespace

void bind_graphs(nb::module_& module) {
  nb::enum_<OpKind> kinds(module, "OpKind", "The kinds of node that a graph can hold.");
  for (int i = 0; i < static_cast<int>(OpKind::BackendOp); ++i) {
    kinds.value(member_name(static_cast<OpKind>(i)).c_str(), static_cast<OpKind>(i));
  }
  nb::class_<Value> value(module, "Value",
                          "A handle to one result in a graph. Its operators and indexing append ops to that graph.");
  nb::class_<Graph> graph(module, "Graph", "A program with static shapes. One thread may build it at a time.");
  bind_value(value);
  bind_building(graph);
  bind_reading(module, graph);
  bind_name_scope(module);
  bind_transforms(module);
}

}  // namespace bindings
