// Stopping long work from Python: by Ctrl-C, by an event, or by an exception from a listener.
#pragma once

#include <cotan/stopping.h>

#include <utility>

#include "conversions.h"

namespace bindings {

using StopEvent = COTAN_TYPED("threading.Event");

/// Looks for Ctrl-C from within a run, with the GIL. Handlers that the program has set wait for the run's end: it holds
/// its model's parameters, which such a handler may well want to save.
void raise_if_ctrl_c();

/// While one lives that is not null, its owner looks for this thread's signals, and they do not raise from within a
/// run.
class SignalOwner {
 public:
  explicit SignalOwner(const void* owner) : outer_(std::exchange(current(), owner)) {}
  SignalOwner(const SignalOwner&) = delete;
  SignalOwner& operator=(const SignalOwner&) = delete;
  ~SignalOwner() { current() = outer_; }

  static const void*& current() {
    thread_local const void* owner = nullptr;
    return owner;
  }

 private:
  const void* outer_;
};

/// Turns all three into a request to stop, so that the work can save itself. It is for one thread, and Python shows
/// signals only to its main one.
class Interruption {
 public:
  /// `event` may be None.
  explicit Interruption(nb::handle event = nb::none()) : event_(event) {}

  std::stop_token token() const { return stopping_.get_token(); }
  bool has_raised() const { return bool(raised_); }

  /// Calls `function` with the GIL. What Python raises is kept for `rethrow`.
  void call(const std::function<void()>& function) {
    const SignalOwner nobody(nullptr);
    try {
      with_gil(function);
    } catch (const nb::python_error&) {
      keep_current_exception();
    }
  }

  /// Looks for signals, and at the event.
  void poll() {
    call([&] {
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
      heed_event();
    });
  }

  void keep_current_exception() {
    if (!raised_) raised_ = std::current_exception();
    stopping_.request_stop();
  }

  /// For when the work has returned.
  void rethrow() const {
    if (raised_) std::rethrow_exception(raised_);
  }

 private:
  void heed_event() {
    if (!event_.is_none() && nb::bool_(event_.attr("is_set")())) stopping_.request_stop();
  }

  nb::handle event_;
  std::stop_source stopping_;
  std::exception_ptr raised_;
  SignalOwner owner_{this};
  /// Polls during a long run too. The work sees the token, and ends the run itself.
  StopScope scope_{[this] {
    if (SignalOwner::current() != this) return false;
    call([this] {
      raise_if_ctrl_c();
      heed_event();
    });
    return false;
  }};
};

}  // namespace bindings
