// The extension module, and how the library's errors become Python's.
#include <cotan/parallel.h>

#include "boundary.h"
#include "callbacks.h"
#include "shutdown.h"

namespace bindings {

void bind_bounds(nb::module_& module);
void bind_fourier(nb::module_& module);
void bind_fitting(nb::module_& module);
void bind_numerics(nb::module_& module);
void bind_linalg(nb::module_& module);
void bind_recurrent(nb::module_& module);
void bind_stages(nb::module_& module);
void bind_loops(nb::module_& module);
void bind_stopping(nb::module_& module);

namespace {

void raise_in_python(const std::exception_ptr& thrown, void* /*payload*/) {
  if (!thrown) wait_for_exit();  // this unwinding is no C++ exception
  try {
    std::rethrow_exception(thrown);
  } catch (CallbackError& error) {
    error.original.restore();
  } catch (const Error& error) {
    // A message may quote a name from a damaged file, which need not be UTF-8.
    const nb::object message = nb::bytes(error.what()).attr("decode")("utf-8", "replace");
    const nb::object type =
        nb::module_::import_("cotan").attr(dynamic_cast<const JobError*>(&error) ? "JobError" : "Error");
    PyErr_SetObject(type.ptr(), type(message, error.kind()).ptr());
  }
}

}  // namespace
}  // namespace bindings

NB_MODULE(_core, module) {
  using namespace bindings;
  nb::set_leak_warnings(false);  // a daemon thread's objects are still alive at exit, and the library never prints
  nb::register_exception_translator(raise_in_python);
  COTAN_ENUM(module, ErrorKind, "What an `Error` is about.", InvalidArgument, BadFile, Unsupported, Device, OutOfMemory,
             Internal, Stopped);
  module.def("version", &version, "Such as \"0.1.0\".");

  bind_tensors(module);
  bind_graphs(module);
  bind_ops(module);
  bind_numerics(module);
  bind_nn(module);
  bind_fourier(module);
  bind_linalg(module);
  bind_recurrent(module);
  bind_loops(module);
  bind_stopping(module);
  hold_daemon_threads_at_exit();
  bind_quantized(module);
  bind_models(module);
  bind_bounds(module);
  bind_stages(module);
  bind_boundary(module);
  bind_fitting(module);
  bind_files(module);
  bind_gguf(module);
  bind_tokenizer(module);
  bind_pictures(module);
  bind_tables(module);
  bind_model_files(module);
  bind_training(module);
  bind_language_models(module);
  bind_conversion(module);
  bind_examples(module);
  bind_pipelines(module);
  bind_predictions(module);
  bind_adapters(module);
  bind_tuning(module);
}
