// The flags that most verbs take.
#pragma once

#include <cotan/models.h>

#include "verb.h"

namespace cotan::cli {

/// The argument MODEL.
inline Flag model_argument(std::string& path) {
  return {"MODEL", &path, "PATH", "An ONNX file, a GGUF file, a model's folder, or hf:OWNER/NAME[/FILE][@REVISION]",
          true};
}

struct SharedFlags {
  std::string device = "auto";
  std::string precision = "f32";
  std::string compute_units = "auto";
  int64_t threads = 0;
  Strings shapes;  ///< For `complete_inputs`.
  bool json = false;
  Strings ignored_settings;
  std::string adapter;
  Strings cut;

  /// `flags`, followed by --device, --precision, --compute-units, --threads, --shape and --json. Where they
  /// have MODEL, --adapter and --ignore-setting too.
  std::vector<Flag> after(std::vector<Flag> flags);

  /// --cut, for the verbs that take any outputs.
  Flag cut_flag();

  /// `options`, with the adapter, the cut and the settings that are to be ignored.
  ModelOptions for_model(ModelOptions options = {}) const;

  /// For a verb that takes one device.
  Session session() const;
  /// For one that takes a list, such as "cpu,cuda".
  std::vector<Session> sessions() const;
};

}  // namespace cotan::cli
