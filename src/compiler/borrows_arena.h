// An executable that a loop can run at each step for next to nothing.
#pragma once

#include "compiler/backend.h"

namespace cotan {

/// An `Executable` on the host may be this too. Its caller then brings the working memory, and a run takes no lock.
class BorrowsArena {
 public:
  virtual ~BorrowsArena() = default;
  /// `arena` is aligned to a page, and has the plan's `arena_bytes`.
  virtual void run_in(char* arena, const Call& call) const = 0;
};

}  // namespace cotan
