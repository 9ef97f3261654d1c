// Converts at a model's ports, to and from the forms that ONNX Runtime has.
#include "boundary.h"

#include <nanobind/stl/variant.h>

#include <unordered_map>
#include <utility>

#include "callbacks.h"

namespace bindings {
namespace {

nb::object numpy() { return nb::module_::import_("numpy"); }
bool is_list(nb::handle object) { return nb::isinstance<nb::list>(object) || nb::isinstance<nb::tuple>(object); }

Tensor strings_to_tensor(nb::handle given) {
  if (nb::isinstance<Tensor>(given)) return nb::cast<Tensor>(given);
  const nb::object array = numpy().attr("asarray")(given, "dtype"_a = "object");
  Strings strings;
  for (const nb::handle each : array.attr("ravel")().attr("tolist")()) {
    if (nb::isinstance<nb::bytes>(each)) {
      strings.emplace_back(PyBytes_AS_STRING(each.ptr()), PyBytes_GET_SIZE(each.ptr()));
    } else if (!nb::isinstance<nb::str>(each) || !nb::try_cast(each, strings.emplace_back())) {
      refuse(each, "a string");
    }
  }
  return from_strings(strings, nb::cast<Ints>(array.attr("shape")));
}

/// An array of objects. Labels repeat, so equal strings share one.
nb::object strings_from_tensor(const Tensor& bytes) {
  const Strings strings = to_strings(bytes);
  std::unordered_map<std::string_view, nb::object> made;
  nb::list objects;
  for (const std::string& string : strings) {
    nb::object& object = made[string];
    if (!object.is_valid()) object = nb::cast(string);
    objects.append(object);
  }
  const nb::object array = numpy().attr("fromiter")(objects, "object", strings.size());
  return array.attr("reshape")(to_tuple(Shape(std::span(bytes.shape().begin(), bytes.shape().end() - 1))));
}

nb::list keys_of(const Port& port) { return nb::list(nb::cast(port.keys)); }

/// A dict, or a list of them. A key that the model lacks is passed over, and one that a dict lacks counts as 0. A
/// model that lists no keys takes those of the first dict, in order.
Tensor maps_to_tensor(const Func& model, const Port& port, nb::handle given) {
  if (!nb::isinstance<nb::dict>(given) && !is_list(given)) return to_tensor(given);
  const std::vector<InputSpec> inputs = model.inputs();
  const auto input = std::ranges::find(inputs, port.name, &InputSpec::name);
  const DType dtype = input == inputs.end() ? DType::F32 : input->dtype;
  nb::list keys = keys_of(port), rows;
  const bool takes_any = keys.empty();
  for (const nb::handle map : is_list(given) ? nb::tuple(given) : nb::make_tuple(given)) {
    if (!nb::isinstance<nb::dict>(map)) refuse(map, "a dict");
    if (takes_any) {
      nb::list own(map);
      own.sort();
      if (rows.empty()) keys = own;
      if (!own.equal(keys)) refuse(map, "a dict with the keys of the first");
    }
    for (const nb::handle key : keys) rows.append(nb::borrow<nb::dict>(map).get(key, nb::int_(0)));
  }
  const int64_t count = is_list(given) ? static_cast<int64_t>(nb::len(given)) : 1;
  return to_tensor(rows, DType::F64).cast(dtype).reshape({count, static_cast<int64_t>(keys.size())});
}

/// Nested lists of dicts, for the elements from `next` on.
nb::object maps_from(const double*& next, std::span<const int64_t> sizes, const nb::list& keys) {
  if (sizes.size() == 1) {
    nb::dict map;
    for (const nb::handle key : keys) map[key] = nb::float_(*next++);
    return map;
  }
  nb::list maps;
  for (int64_t i = 0; i < sizes[0]; ++i) maps.append(maps_from(next, sizes.subspan(1), keys));
  return maps;
}

nb::object maps_from_tensor(const Port& port, const Tensor& matrix) {
  const nb::list keys = keys_of(port);
  if (matrix.shape().rank() == 0 || std::cmp_not_equal(matrix.shape()[-1], keys.size())) {
    throw Error(ErrorKind::InvalidArgument,
                "\"" + port.name + "\" is " + to_string(matrix.type()) + ", which has no column for each of its keys");
  }
  const std::vector<double> values = matrix.to_vector<double>();
  const double* next = values.data();
  return maps_from(next, {matrix.shape().begin(), matrix.shape().end()}, keys);
}

Feeds feeds_at(const Func& model, const Port& port, nb::handle given) {
  if (given.is_none() && port.is_optional) return {};
  if (port.kind == Port::Kind::Maps) return {{port.name, maps_to_tensor(model, port, given)}};
  if (port.has_strings) return {{port.name, strings_to_tensor(given)}};
  if (port.kind == Port::Kind::Tensor) return {{port.name, *Like<TensorArg>{given}}};
  if (!is_list(given)) refuse(given, "a list of arrays");
  std::vector<Tensor> tensors;
  for (const nb::handle each : given) tensors.push_back(to_tensor(each));
  return from_sequence(port.name, tensors);
}

nb::object output_at(const Port& port, const Results& results, size_t first) {
  if (port.kind == Port::Kind::Sequence) return nb::cast(to_sequence(results, port.name));
  if (results.names()[first] != port.name) return nb::none();
  if (port.kind == Port::Kind::Maps) return maps_from_tensor(port, results[first]);
  return port.has_strings ? strings_from_tensor(results[first]) : nb::cast(results[first]);
}

std::map<std::string, Tensor> by_name(const Feeds& feeds) {
  std::map<std::string, Tensor> tensors;
  for (const auto& [name, value] : feeds) tensors[name] = value.tensor;
  return tensors;
}

void bind_ports(nb::module_& module) {
  nb::enum_<Port::Kind>(module, "PortKind", "What a `Port` is.")
      .value("Tensor", Port::Kind::Tensor)
      .value("Sequence", Port::Kind::Sequence)
      .value("Maps", Port::Kind::Maps);
  using Keys = decltype(Port::keys);
  nb::class_<Port>(module, "Port", "An input, output or labelled value that is more than the tensors that carry it.")
      .def(
          "__init__",
          [](Port* self, const std::string& name, Like<Port::Kind> kind, bool is_optional, bool has_strings,
             const Keys& keys) { new (self) Port{name, *kind, is_optional, has_strings, keys}; },
          "name"_a, "kind"_a = Port::Kind::Tensor, nb::kw_only(), "is_optional"_a = false, "has_strings"_a = false,
          "keys"_a = nb::tuple())
      .def_ro("name", &Port::name)
      .def_ro("kind", &Port::kind)
      .def_ro("is_optional", &Port::is_optional)
      .def_ro("has_strings", &Port::has_strings)
      .def_ro("keys", &Port::keys, "Of maps, column by column.");
  nb::class_<Boundary>(module, "Boundary", "What a model takes and gives that is no plain tensor.")
      .def(
          "__init__",
          [](Boundary* self, const std::vector<Port>& ports, bool is_tabular) {
            new (self) Boundary{ports, is_tabular};
          },
          "ports"_a = nb::tuple(), nb::kw_only(), "is_tabular"_a = false)
      .def_ro("ports", &Boundary::ports)
      .def_ro("is_tabular", &Boundary::is_tabular, "Whether the CPU may run its rows in blocks of a few sizes.");
}

}  // namespace

Feeds to_feeds(const Func& model, nb::handle feeds) {
  const Boundary& boundary = boundary_of(model);
  if (boundary.ports.empty() || !nb::hasattr(feeds, "keys")) return *Like<Feeds>{feeds};
  Feeds all;
  for (const nb::handle key : feeds) {
    const std::string name = (*Like<Name>{key}).text;
    const nb::object given = feeds[key];
    const Port* port = boundary.find(name);
    try {
      std::ranges::move(port ? feeds_at(model, *port, given) : Feeds{{name, *Like<TensorArg>{given}}},
                        std::back_inserter(all));
    } catch (const Error& error) {
      throw Error(error.kind(), "\"" + name + "\": " + error.what());
    }
  }
  return all;
}

ModelResults from_results(const Func& model, const Results& results) {
  const Boundary& boundary = boundary_of(model);
  if (boundary.ports.empty() || results.names().empty()) return {nb::cast(results)};
  nb::list outputs, names;
  const Port* last = nullptr;
  for (size_t i = 0; i < results.size(); ++i) {
    const std::string& name = results.names()[i];
    const Port* port = boundary.carried_by(name);
    if (port && std::exchange(last, port) == port) continue;
    outputs.append(port ? output_at(*port, results, i) : nb::cast(results[i]));
    names.append(port ? port->name : name);
  }
  return {make_record("Results", outputs, names)};
}

void bind_boundary(nb::module_& module) {
  using StringArray = COTAN_TYPED("numpy.typing.NDArray[numpy.object_]");
  using Tensors = COTAN_TYPED("collections.abc.Sequence[numpy.typing.ArrayLike]");
  bind_ports(module);
  module.def(
      "boundary_of", [](const Func& model) { return boundary_of(model); }, "model"_a,
      "Its strings, sequences, optionals and maps, which `run` converts.");
  module.def("with_boundary", &with_boundary, "model"_a, "boundary"_a, KeepsCallbacks(),
             "The model with another boundary. With an empty one, `run` takes and gives the bare tensors.");
  module.def(
      "from_strings", [](Like<Tensor> strings) { return strings_to_tensor(strings.object); }, "strings"_a,
      "The tensor that carries strings: u8 with one more axis, of UTF-8 and then zeros.");
  module.def(
      "to_strings", [](Like<Tensor> bytes) { return StringArray{strings_from_tensor(*bytes)}; }, "bytes"_a,
      "The strings that such a tensor carries.");
  module.def(
      "from_sequence",
      [](const std::string& name, const Tensors& tensors) {
        std::vector<Tensor> members;
        for (const nb::handle each : tensors.object) members.push_back(to_tensor(each));
        return by_name(from_sequence(name, members));
      },
      "name"_a, "tensors"_a, "The feeds that carry a sequence: `NAME.0`, `NAME.1` and so on.");
  module.def(
      "to_sequence",
      [](const ModelResults& results, const std::string& name) {
        const auto names = std::make_shared<Strings>(*Like<Strings>{results.object.attr("names")});
        std::vector<Tensor> tensors;
        for (const nb::handle each : results.object) tensors.push_back(to_tensor(each));
        if (tensors.size() != names->size()) refuse(results.object, "results that have names");
        return to_sequence({tensors, names}, name);
      },
      "results"_a, "name"_a, "A sequence from the tensors that carry it, as a `CompiledGraph` gives them.");
  module.def(
      "load_feeds",
      [](const Func& model, Like<Path> path, const std::string& input) {
        return by_name(without_gil(load_feeds, model, *path, input));
      },
      "model"_a, "path"_a, "input"_a = "",
      "As `load_tensors`, or with `input` as `load_npy`, but it reads NumPy's strings for the inputs that take them.");
  module.def(
      "save_results",
      [](const Func& model, const ModelFeeds& results, Like<Path> path) {
        std::vector<Tensor> tensors;
        auto names = std::make_shared<std::vector<std::string>>();
        for (const auto& [name, value] : to_feeds(model, results.object)) {
          names->push_back(name);
          tensors.push_back(value.tensor);
        }
        without_gil(save_results, model, Results(tensors, names), *path);
      },
      "model"_a, "results"_a, "path"_a, "Writes outputs by name, as `cotan run --output` does.");
}

}  // namespace bindings
