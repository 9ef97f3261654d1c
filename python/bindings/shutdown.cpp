// Holding the threads that Python ends while they are within the bindings.
#include "shutdown.h"

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <exception>
#include <thread>

namespace bindings {
namespace {

/// It is called by the thread that shuts Python down, before that ends any other.
void replace_terminate_handler() {
  static const std::thread::id kClosingThread = std::this_thread::get_id();
  static const std::terminate_handler kUsual = std::set_terminate([] {
    const bool is_ended = !Py_IsInitialized() && !std::current_exception();
    if (is_ended && std::this_thread::get_id() != kClosingThread) wait_for_exit();
    kUsual();
  });
}

}  // namespace

void wait_for_exit() {
  while (true) pause();
}

void hold_daemon_threads_at_exit() {
  nanobind::module_::import_("atexit").attr("register")(nanobind::cpp_function(replace_terminate_handler));
}

}  // namespace bindings
