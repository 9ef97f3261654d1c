// Recognising composites that an exporter spelled out in small ops.
#include "transforms/passes.h"

namespace cotan {

Graph raise(const Graph& graph) { return graph; }

}  // namespace cotan
