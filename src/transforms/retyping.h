// For passes that change the types within a graph, and not those at its edges.
#pragma once

#include "ops/rewrite.h"

namespace cotan {

/// `Rewriter::finish`, after casting each output and update back to the type that it has in `source`.
inline void finish_in_written_types(Rewriter& rewriter, const Graph& source) {
  const auto restore = [&](ValueId id) { rewriter[id] = cast(rewriter[id], source.type(id).dtype); };
  for (const Graph::Output& output : source.outputs()) restore(output.id);
  for (const Graph::Update& update : source.updates()) restore(update.value);
  rewriter.finish();
}

}  // namespace cotan
