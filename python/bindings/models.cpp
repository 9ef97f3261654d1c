// Sessions, compiled graphs and Funcs.
#include "boundary.h"
#include "callbacks.h"

COTAN_RECORD(cotan::InputSpec, InputSpec, it.name, bindings::to_tuple(it.shape), it.dtype, it.is_optional);
COTAN_RECORD(cotan::ParamSpec, ParamSpec, it.name, it.type, it.trainable, it.aliases, it.note);
COTAN_RECORD(cotan::DeviceStatus, DeviceStatus, it.device, it.available, it.detail, it.emulated);
COTAN_RECORD(cotan::UnsupportedOp, UnsupportedOp, it.node, it.kind, it.name, it.reason);

namespace bindings {
namespace {

using Tensors = std::vector<Tensor>;
using OutputArrays = COTAN_TYPED("collections.abc.Sequence[numpy.typing.ArrayLike]");
using Builder = COTAN_TYPED(
    "collections.abc.Callable[[cotan._core.Graph], cotan._core.Value | collections.abc.Sequence[cotan._core.Value] | "
    "dict[str, cotan._core.Value] | None]");

/// Runs a model without the GIL. `run` takes the feeds, and then the caller's outputs if there are any.
Results run_model(const auto& run, const Feeds& feeds, const OutputArrays& out) {
  if (out.object.is_none()) return without_gil(run, feeds);
  if (!nb::isinstance<nb::list>(out.object) && !nb::isinstance<nb::tuple>(out.object)) {
    refuse(out.object, "a list with an array for each output");
  }
  const auto borrow_outputs = [&] {
    Tensors outputs;
    for (const nb::handle array : out.object) outputs.push_back(to_output_tensor(array));
    return outputs;
  };
  without_gil(run, feeds, borrow_outputs());
  return borrow_outputs();  // anew, since an array's own CUDA stream waits for the run only once it is given back
}

ModelResults run_func(const Func& func, const Session& session, const ModelFeeds& feeds, const OutputArrays& out) {
  const auto run = [&](const auto&... arguments) { return func.run_on(session, arguments...); };
  return from_results(func, run_model(run, to_feeds(func, feeds.object), out));
}

void bind_queries(nb::module_& module) {
  module.def("devices", &devices, ReleasesGil(), "Every kind of device: its hardware, or why it is unavailable.");
  module.def(
      "is_available", [](Like<Device> device) { return without_gil(is_available, *device); }, "device"_a,
      "Whether this machine can run on the device.");
  module.def(
      "supports", [](Like<Device> device, Like<OpKind> kind) { return supports(*device, *kind); }, "device"_a, "kind"_a,
      "Whether the device can run nodes of this kind, if need be by decomposing them. It needs no hardware.");
  const auto query = [&](const char* name, auto* function, const char* doc) {
    module.def(
        name,
        [function](Like<Device> device, const Graph& graph, Like<PrecisionPolicy> policy) {
          return without_gil(function, *device, graph, *policy);
        },
        "device"_a, "graph"_a, "policy"_a = PrecisionPolicy::AlwaysF32, doc);
  };
  query("supports_graph", supports_graph, "Whether compiling would succeed on a machine that has the device.");
  query("first_unsupported_op", first_unsupported_op, "The first node that the device cannot run and why, or None.");
}

void bind_compiled_graph(nb::module_& module) {
  nb::class_<CompiledGraph> compiled(module, "CompiledGraph",
                                     "A graph that is ready to run, with its parameters. Threads may call it at once.");
  compiled.def(
      "set_param",
      [](CompiledGraph& self, Like<Name> name, Like<TensorArg> value) {
        without_gil(&CompiledGraph::set_param, self, *name, *value);
      },
      "name"_a, "value"_a, "Gives a parameter a copy of `value`.");
  compiled.def(
      "param",
      [](const CompiledGraph& self, Like<Name> name) { return without_gil(&CompiledGraph::param, self, *name); },
      "name"_a, "A read-only snapshot of a parameter.");
  compiled.def(
      "run",
      [](const CompiledGraph& self, Like<Feeds> feeds, const OutputArrays& out) {
        return run_model([&](const auto&... arguments) { return self.run(arguments...); }, *feeds, out);
      },
      "feeds"_a = nb::none(), nb::kw_only(), "out"_a = nb::none(),
      "The outputs, in order and by name. With `out` they are written to those arrays, which must be dense and\n"
      "overlap nothing, and they have no names.");
  compiled.def_prop_ro("device", &CompiledGraph::device);
  compiled.def("output_names", &CompiledGraph::output_names, "The outputs' names, in order.");
  compiled.def("output_types", &CompiledGraph::output_types, "The outputs' shapes and types, in order.");
  compiled.def("plan", &CompiledGraph::plan, "What a run does, step by step.");
  compiled.def(
      "profile",
      [](const CompiledGraph& self, Like<Feeds> feeds) { return without_gil(&CompiledGraph::profile, self, *feeds); },
      "feeds"_a = nb::none(), "Runs once, and gives the plan with the time of each step.");
  compiled.def("__repr__", [](const CompiledGraph& self) {
    std::string outputs;
    for (size_t i = 0; i < self.output_names().size(); ++i) {
      outputs += (i ? ", " : "") + self.output_names()[i] + ": " + to_string(self.output_types()[i]);
    }
    return "<CompiledGraph on " + to_string(self.device()) + " -> (" + outputs + ")>";
  });
}

void bind_session(nb::module_& module) {
  nb::class_<Session> session(module, "Session", "A device and the options for compiling. Threads may share it.");
  session.def(
      "__init__",
      [](Session* self, Like<Device> device, Like<PrecisionPolicy> policy, int threads, Like<ComputeUnits> units) {
        new (self) Session(Session(*device).with_policy(*policy).with_threads(threads).with_compute_units(*units));
      },
      "device"_a = "auto", nb::kw_only(), "policy"_a = PrecisionPolicy::AlwaysF32, "threads"_a = 0,
      "compute_units"_a = ComputeUnits::Auto, "0 threads uses every core that the process may.");
  session.def(
      "with_policy", [](const Session& self, Like<PrecisionPolicy> policy) { return self.with_policy(*policy); },
      "policy"_a, "A copy with another precision policy.");
  session.def("with_threads", &Session::with_threads, "threads"_a, "A copy with another number of threads.");
  session.def(
      "with_compute_units",
      [](const Session& self, Like<ComputeUnits> units) { return self.with_compute_units(*units); }, "units"_a,
      "A copy with other compute units, which only `Ane` heeds.");
  session.def_prop_ro("device", &Session::device)
      .def_prop_ro("policy", &Session::policy)
      .def_prop_ro("threads", &Session::threads)
      .def_prop_ro("compute_units", &Session::compute_units);
  session.def("compile", &Session::compile, "graph"_a, ReleasesGil(),
              "Raises if the device is unavailable or cannot run the graph. It never falls back to another device.");
  session.def("__reduce__", [](const Session& self) {
    const nb::object make =
        nb::module_::import_("functools")
            .attr("partial")(nb::type<Session>(), "policy"_a = self.policy(), "threads"_a = self.threads(),
                             "compute_units"_a = self.compute_units());
    return nb::make_tuple(make, nb::make_tuple(self.device()));
  });
  session.def("__repr__", [](const Session& self) {
    return "Session('" + to_string(self.device()) + "', policy='" + to_string(self.policy()) +
           "', threads=" + std::to_string(self.threads()) + ")";
  });
}

void set_returned_outputs(Graph& graph, nb::handle outputs) {
  constexpr const char* kExpected = "a builder must return a Value, a list or dict of them, or None";
  if (outputs.is_none()) return;
  if (nb::isinstance<Value>(outputs)) return graph.set_outputs({nb::cast<Value>(outputs)});
  if (!nb::isinstance<nb::dict>(outputs)) return graph.set_outputs(returned<Values>(outputs, kExpected));
  graph.set_outputs({});
  for (const auto [name, value] : nb::borrow<nb::dict>(outputs)) {
    graph.add_output(returned<std::string>(name, kExpected), returned<Value>(value, kExpected));
  }
}

void define_func(Func* self, const std::string& name, const Builder& builder) {
  new (self) Func(name, [callback = Callback(nb::find(self), builder.object)](Graph& graph) {
    lend_graph(graph,
               [&](nb::handle lent) { set_returned_outputs(nb::cast<Graph&>(lent), callback.function()(lent)); });
  });
}

std::string describe_func(const Func& func) {
  std::string inputs;
  try {
    for (const InputSpec& input : func.inputs()) {
      inputs += (inputs.empty() ? "" : ", ") + input.name + ": " + to_string(input.dtype) + to_string(input.shape);
    }
  } catch (const Error&) {
    inputs = "?";  // a debugger must be able to show a Func whose builder is broken
  }
  return "<Func '" + func.name() + "' (" + inputs + ")>";
}

void bind_func_transforms(nb::class_<Func>& func) {
  const auto differentiating = [&](const char* name, decltype(&Func::grad) transform, const char* doc) {
    func.def(
        name,
        [transform](const Func& self, Like<Names> wrt, const std::string& output) {
          return (self.*transform)(*wrt, {output});
        },
        "wrt"_a, nb::kw_only(), "output"_a = "", KeepsCallbacks(), doc);
  };
  differentiating("grad", &Func::grad,
                  "The gradients of `output`, or of the first, for these inputs and parameters.\n"
                  "The input `d_output` is the cotangent, which is all ones when not fed.");
  differentiating("value_and_grad", &Func::value_and_grad, "The outputs, then the gradients that `grad` gives.");
  differentiating("hvp", &Func::hvp,
                  "The outputs of `value_and_grad`, then the Hessian times the inputs `tangent.NAME`.");
  differentiating("jacobian", &Func::jacobian, "The outputs, then a Jacobian for each of `wrt`.");
  const auto over_names = [&](const char* name, decltype(&Func::jvp) transform, const char* names, const char* doc) {
    func.def(
        name, [transform](const Func& self, Like<Names> given) { return (self.*transform)(*given); }, nb::arg(names),
        KeepsCallbacks(), doc);
  };
  over_names("jvp", &Func::jvp, "wrt", "The outputs, then their tangents for the inputs `tangent.NAME`.");
  over_names("vmap", &Func::vmap, "inputs", "Gives these inputs and every output a new first axis.");
}

void bind_func(nb::module_& module) {
  nb::class_<Func> func(module, "Func", nb::dynamic_attr(),
                        "A model: a graph for each input signature, and values for its parameters.\n"
                        "It is immutable and safe to share between threads, and compiles once for each signature.");
  func.def("__init__", define_func, "name"_a, "builder"_a,
           "`builder` takes a `Graph` and returns the outputs, or sets them itself.\n"
           "It is called for each new signature, later and on the thread that runs the model.");
  func.def(
      "with_param",
      [](const Func& self, const std::string& name, Like<TensorArg> value) {
        return without_gil(&Func::with_param, self, name, *value);
      },
      "name"_a, "value"_a, KeepsCallbacks(),
      "The model with a copy of `value`. It shares compiled code with this one.");
  func.def(
      "with_params",
      [](const Func& self, Like<Feeds> values) { return without_gil(&Func::with_params, self, *values); }, "values"_a,
      KeepsCallbacks(), "`with_param`, for several at once.");
  func.def(
      "with_outputs", [](const Func& self, Like<Strings> names) { return self.with_outputs(*names); }, "names"_a,
      KeepsCallbacks(), "Cuts the model at these outputs or labelled values. An ONNX model labels all its tensors.");
  func.def(
      "with_prefix", &Func::with_prefix, "prefix"_a, KeepsCallbacks(),
      "Puts this before each parameter's name, so that two models with the same names can be called in one graph.");
  func.def("with_supplied_inputs", &Func::with_supplied_inputs, KeepsCallbacks(),
           "For `graph` and `call`: supplies a language model's mask, positions and empty caches, as `run` does.");
  func.def_prop_ro("name", &Func::name);
  func.def("inputs", &Func::inputs, ReleasesGil(), "The inputs that the builder declares.");
  func.def("outputs", &Func::outputs, ReleasesGil(), "The names of its outputs, in order.");
  func.def("params", &Func::params, ReleasesGil(), "Its parameters' names and types.");
  func.def(
      "graph",
      [](const Func& self, const ModelFeeds& feeds, const std::map<std::string, int64_t>& axes) {
        return without_gil(&Func::graph, self, to_feeds(self, feeds.object), axes);
      },
      "feeds"_a = nb::none(), "axes"_a = nb::dict(),
      "The graph for these feeds, with the parameters bound. Inputs may be left out where `axes` sizes them.");
  func.def(
      "run",
      [](const Func& self, const ModelFeeds& feeds, const OutputArrays& out) {
        if (!out.object.is_none()) return run_func(self, {}, feeds, out);
        return from_results(self, without_gil(&Func::run, self, to_feeds(self, feeds.object)));
      },
      "feeds"_a = nb::none(), nb::kw_only(), "out"_a = nb::none(),
      "`run_on` the fastest available device. Without `out`, a model that this refuses runs on the CPU.");
  func.def(
      "run_on",
      [](const Func& self, Like<Session> session, const ModelFeeds& feeds, const OutputArrays& out) {
        return run_func(self, *session, feeds, out);
      },
      "session"_a, "feeds"_a = nb::none(), nb::kw_only(), "out"_a = nb::none(),
      "The outputs, in order and by name. With `out` they are written to those arrays, which must be dense and\n"
      "overlap nothing, and they have no names.");
  func.def(
      "run_sharded",
      [](const Func& self, const std::vector<Like<Session>>& workers, const ModelFeeds& feeds,
         const std::vector<double>& shares, Like<Strings> inputs) {
        std::vector<Session> sessions;
        for (const Like<Session>& worker : workers) sessions.push_back(*worker);
        const auto run = [&](const Feeds& batch, const ShardOptions& options) {
          return self.run_sharded(sessions, batch, options);
        };
        return from_results(self, without_gil(run, to_feeds(self, feeds.object), ShardOptions{shares, *inputs}));
      },
      "workers"_a, "feeds"_a, nb::kw_only(), "shares"_a = nb::tuple(), "inputs"_a = nb::tuple(),
      "Divides the rows among the workers, by `shares` or by speed, runs them at once and joins the outputs.\n"
      "It divides `inputs`, or else all whose first axis is the first dynamic one.");
  func.def(
      "call", &Func::call, "graph"_a, "arguments"_a = nb::dict(),
      "Builds the model inside `graph`, sharing parameters by name. An input with no argument becomes the graph's.");
  func.def("__repr__", describe_func);
  func.def("__copy__", [](const Func& self) { return self; }, KeepsCallbacks());
  func.def("__deepcopy__", [](const Func& self, nb::handle /*memo*/) { return self; }, KeepsCallbacks());
  bind_func_transforms(func);
}

}  // namespace

void bind_models(nb::module_& module) {
  bind_queries(module);
  bind_compiled_graph(module);
  bind_session(module);
  bind_func(module);
  module.def("clear_cache", &clear_cache, ReleasesGil(),
             "Forgets what every `Func` has compiled. Running calls finish.");
  module.def("set_cache_limit", &set_cache_limit, "bytes"_a, ReleasesGil(), "Bounds that cache, 1 GiB by default.");
  module.def("cache_bytes", &cache_bytes, "The size of that cache.");
}

}  // namespace bindings
