// The mark that a builder leaves where it has read a computed value.
//
//   Guard   (carried, decisive) -> carried
//
// The graph is right only while `decisive` is what the builder saw. `carried` is what goes with that value, such as the
// positions that were counted. A guard is live even if nothing reads it, so every transform keeps it. No backend sees
// one: a call's stages take the place of guards, and a graph that is compiled by itself checks them.
#pragma once

#include "ir/digest.h"
#include "ops/op.h"

namespace cotan {

struct GuardAttributes {
  Tensor seen;
  Digest carried;                ///< What the call that built the graph knows the first operand by.
  bool is_read_on_host = false;  ///< It follows from small inputs, and took no stage.
};
std::string describe(const GuardAttributes& guard);

Op guard_op();

bool has_guards(const Graph& graph);
/// Whether it is the guard of a value that a stage gave.
bool ends_stage(const Node& node);
/// An i32 scalar: 1 if any element of the guard's value is not what it was.
Value departs_from(const Node& guard, Graph& graph);
/// Throws that the guard's value is not what it was.
[[noreturn]] void fail_guard(const Node& guard);

}  // namespace cotan
