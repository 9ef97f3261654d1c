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
  Digest carried;  ///< What the call that built the graph knows the first operand by.
};
std::string describe(const GuardAttributes& guard);

Op guard_op();

bool has_guards(const Graph& graph);
/// Throws that the guard's value is not what it was.
[[noreturn]] void fail_guard(const Node& guard);

}  // namespace cotan
