// Connects each thread's loops to the process's one pool.
//
// The simulation in bench/cores links a file of its own in place of this one, so nothing else belongs here.
#include "backends/cpu/thread_pool.h"

#include <new>

#include "backends/cpu/pool.h"
#include "backends/cpu/team_scope.h"

namespace cotan::cpu {
namespace {

/// It has no destructor, so it still serves while its thread ends.
struct Caller {
  Pool::Booking* booking = nullptr;
  int scopes = 0;
  bool is_in_loop = false;
};
thread_local Caller caller;

Pool& shared_pool() {
  static Pool* const pool = [] {
    // A forked child has none of the pool's threads, and starts afresh in the same memory.
    call_after_fork([] {
      new (&shared_pool()) Pool(available_cores());
      caller.booking = nullptr;
    });
    return new Pool(available_cores());
  }();
  return *pool;
}

class LoopScope : TeamScope {
 public:
  LoopScope() { caller.is_in_loop = true; }
  ~LoopScope() { caller.is_in_loop = false; }
};

}  // namespace

TeamScope::TeamScope() { ++caller.scopes; }

TeamScope::~TeamScope() {
  if (--caller.scopes > 0 || !caller.booking) return;
  shared_pool().release(*caller.booking);
  caller.booking = nullptr;
}

void parallel_for(int threads, int64_t tasks, FunctionRef<void(int64_t, int)> body) {
  // A loop within a task stays on its thread, since the rest of the team has tasks too.
  if (threads > 1 && tasks > 1 && !caller.is_in_loop && !Pool::is_helper()) {
    const LoopScope scope;
    return shared_pool().run(caller.booking, threads, tasks, body);
  }
  for (int64_t task = 0; task < tasks; ++task) body(task, 0);
}

}  // namespace cotan::cpu
