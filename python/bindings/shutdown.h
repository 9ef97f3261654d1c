// Python ends a daemon thread that wants the GIL during shutdown by unwinding its stack, which would crash the process
// in the first C++ frame that catches it or must not throw. Such a thread waits for the process to end instead.
#pragma once

namespace bindings {

/// For whoever catches that unwinding.
[[noreturn]] void wait_for_exit();

/// Sees to the frames that must not throw.
void hold_daemon_threads_at_exit();

}  // namespace bindings
