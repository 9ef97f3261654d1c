#include "downloads.h"

namespace bindings {

Path model_path(Like<Path> name, hub::Wanted wanted) {
  const Path path = *name;
  if (!hub::is_hub_name(path.native())) return hub::fetch({.name = path});
  const nb::object display = nb::module_::import_("cotan._downloads").attr("Display")();
  const auto show = [&](const hub::Progress& progress) {
    with_gil([&] {
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
      display.attr("show")(progress.file.c_str(), progress.done, progress.total);
    });
  };
  const auto warn = [](const std::string& remark) {
    with_gil([&] {
      if (PyErr_WarnFormat(PyExc_RuntimeWarning, 1, "%s", remark.c_str()) != 0) throw nb::python_error();
    });
  };
  const hub::Request request{.name = path, .wanted = wanted, .on_progress = show, .on_remark = warn};
  return without_gil(hub::fetch, request);
}

Path adapter_path(const std::optional<Like<Path>>& name) {
  return name ? model_path(*name, hub::Wanted::Adapter) : Path();
}

}  // namespace bindings
