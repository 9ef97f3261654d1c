// The flags that most verbs take.
#pragma once

#include <cotan/session.h>

#include "verb.h"

namespace cotan::cli {

/// The argument MODEL.
inline Flag model_argument(std::string& path) { return {"MODEL", &path, "FILE", "An ONNX model", true}; }

struct SharedFlags {
  std::string device = "auto";
  std::string precision = "f32";
  std::string compute_units = "auto";
  int64_t threads = 0;
  Strings shapes;  ///< For `complete_inputs`.
  bool json = false;

  /// `flags`, followed by --device, --precision, --compute-units, --threads, --shape and --json.
  std::vector<Flag> after(std::vector<Flag> flags);

  /// For a verb that takes one device.
  Session session() const;
  /// For one that takes a list, such as "cpu,cuda".
  std::vector<Session> sessions() const;
};

}  // namespace cotan::cli
