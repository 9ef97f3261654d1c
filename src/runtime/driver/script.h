// What the host does to run a graph that has loops or conds: a tree of instructions, whose leaves are executables.
//
// Each value lies at the address that a numbered place holds during a run. A place is an input, a parameter, an output,
// a buffer, or the row of some xs or ys that a scan has come to. A body takes its carries as parameters that it
// updates, so they stay where they are, and a step moves nothing but the rows' addresses.
#pragma once

#include <variant>

#include "compiler/borrows_arena.h"

namespace cotan::driver {

using Place = size_t;

struct Slot {
  Place place;
  TensorType type;
};

struct Instruction;
using Block = std::vector<Instruction>;

/// Runs a segment, or a loop that the backend takes whole.
struct Run {
  std::unique_ptr<Executable> executable;
  const BorrowsArena* borrower = nullptr;  ///< The same, if it is one.
  std::vector<Slot> slots;                 ///< Its inputs, its parameters and its outputs.
  size_t inputs = 0, params = 0;
  size_t first_slot = 0;  ///< Among those of all runs.
  size_t first_step = 0;  ///< In the plan.
};

struct Copy {
  Place from, to;
  TensorType type;
};

/// Waits for a device, so that a bad index that it has met is thrown before any parameter is updated.
struct Await {
  Place byte;
};

struct Loop {
  struct Row {
    Place place, whole;
    size_t bytes;
  };
  Block body;
  std::vector<Row> rows;
  int64_t length = 0;
  bool reverse = false;
  std::optional<Place> predicate;
  int64_t steps_between_checks = 1;  ///< For a stop.
};

struct Branch {
  Place predicate;
  Block if_true, if_false;
};

struct Instruction : std::variant<Run, Copy, Await, Loop, Branch> {
  using variant::variant;
};

struct Script {
  struct Buffer {
    Place place;
    size_t bytes;
  };
  Block instructions;
  /// The first places are those of the graph's inputs, parameters and outputs.
  size_t places = 0, slots = 0;
  std::vector<Buffer> buffers;
  /// A body's steps are there once, with the work of all its turns. The arena is the largest of any executable.
  Plan plan;
  size_t resident_bytes = 0;
};

/// The backend compiles each segment of the graph, and of its bodies, once.
Script write_script(const Graph& prepared, const Backend& backend, const CompileOptions& options);

}  // namespace cotan::driver
