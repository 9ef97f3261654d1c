// Ops whose bodies are graphs.
#include "ops/family.h"

namespace cotan {

Ops loop_ops() {
  return {
      {.kind = OpKind::Scan, .name = "scan"},
      {.kind = OpKind::While, .name = "while_loop"},
      {.kind = OpKind::Cond, .name = "cond"},
  };
}

}  // namespace cotan
