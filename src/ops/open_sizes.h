// Building a model in order to save it with dynamic axes. Its graphs at different sizes are then compared node by node,
// so whatever a size merely happens to allow, such as dropping a slice that takes everything, must be left undone.
#pragma once

#include "cotan/ops.h"

namespace cotan {

/// While one lives, sizes are open on its thread: in the builder's graph, and in those that its transforms make.
class OpenSizes {
 public:
  OpenSizes();
  OpenSizes(const OpenSizes&) = delete;
  OpenSizes& operator=(const OpenSizes&) = delete;
  ~OpenSizes();

 private:
  bool were_open_;
};
bool sizes_are_open();

/// A call of a builder that means the same at every size, though the nodes that it adds hold sizes.
struct BuilderCall {
  enum class Kind { Mean, Squeeze, Unsqueeze, Slice, LastAsManyAs };

  Kind kind;
  ValueId operand;
  Ints axes;                    ///< Counted from the front.
  Range range;                  ///< Of a slice, as it was asked for.
  std::optional<ValueId> like;  ///< A second operand, whose axis is the last of `axes`.
};

/// Remembers how `result` was made, if sizes are open, and gives it. Like labels, transforms do not keep this.
Value note_call(const Value& result, BuilderCall call);
/// Null if nothing was noted.
const BuilderCall* find_call(const Value& result);

/// The last places along `axis` of `x`, as many as `like` has along `its_axis`. A slice would hold that as a number.
Value last_as_many_as(const Value& x, int64_t axis, const Value& like, int64_t its_axis);

/// In `GraphState::annotations`: left by a builder that called one model, and added only nodes and noted calls that
/// need no sizes. One build then shows what it does at every size.
struct SizeFreeWrapper {
  size_t callers;  ///< How many `Func::call`s enclosed it.
  /// The axes of its outputs that no input's size affects.
  std::vector<std::pair<ValueId, int64_t>> fixed_axes;
};
/// For the builder that is running.
void mark_size_free(Graph& graph, std::vector<std::pair<ValueId, int64_t>> fixed_axes = {});

}  // namespace cotan
