// A graph with its views resolved: what is left is tasks that read buffers through strides, and write buffers.
#pragma once

#include "compiler/schedule.h"

namespace cotan {

using TaskId = int32_t;
using TaskIds = ShortList<TaskId, 3>;
inline constexpr TaskId kNoTask = -1;

/// Where the elements of a value come from. Fills and iotas, and views of them, need no memory.
struct Source {
  Opcode opcode = Opcode::Constant;  ///< `Constant`, `Index` or `Load`.
  DType dtype = DType::F32;
  BufferId buffer = kNoBuffer;
  View view;
  Scalar constant;
  TaskId gate = kNoTask;  ///< A barrier that readers wait for.
};

enum class TaskKind : uint8_t {
  Map,      ///< An elementwise node.
  Gather,   ///< Its operands, the table without its indexed axis and the indices, have the result's shape.
  Reduce,   ///< `destination` has stride 0 on the reduced axes.
  Copy,     ///< Into a whole buffer, or into the part that one operand of a concat or pad takes.
  Call,     ///< A node that the backend runs whole. Its operands are all in memory.
  Barrier,  ///< Only a point in the order.
};

struct Task {
  TaskKind kind;
  const Node* node = nullptr;  ///< The node that it serves, if any.
  std::vector<Source> operands;
  ShortList<BufferId, 1> results;
  View destination;  ///< For each position that a fusable task visits, the element of its result.
  int64_t lookup_length = 0, lookup_stride = 0;
  bool is_one_column = false;  ///< For a reduction to one number: its positions are rows, and not the columns of one.
  TaskIds dependencies, dependents;

  bool is_fusable() const { return kind <= TaskKind::Copy; }
  int64_t position_count() const { return destination.shape.element_count(); }
};

/// At the end of a run `parameter` holds what was written to `value`, which serves no other update or output.
struct PendingUpdate {
  BufferId parameter, value;
};

struct BufferUse {
  TaskIds writers, readers;
  bool leaves_graph = false;  ///< It is an output, or an update's value.
};

/// Tasks are in dependency order.
struct TaskGraph {
  std::vector<Task> tasks;
  std::vector<Buffer> buffers;
  std::vector<BufferUse> uses;  ///< For each buffer.
  std::vector<Tensor> constants;
  std::vector<PendingUpdate> updates;
};

TaskGraph make_tasks(const Graph& graph, const Target& target);

/// Whether the view reads all of the buffer, in order.
bool covers(const View& view, const Buffer& buffer);

}  // namespace cotan
