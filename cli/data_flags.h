// The flags that say how a table, JSON Lines or a text file is read.
#pragma once

#include <cotan/examples.h>

#include "verb.h"

namespace cotan::cli {

struct DataFlags {
  Strings text, features, target;  ///< As they were typed. Each may repeat, or list columns with commas between.
  std::string encoding;
  int64_t max_length = 0;

  /// `flags`, followed by --text, --features, --target, --encoding and --max-length.
  std::vector<Flag> after(std::vector<Flag> flags);

  DataOptions options() const;
  /// For a file of tensors: the one entry that --target names, or "". The other flags are then a `UsageError`.
  std::string tensor_target() const;
};

}  // namespace cotan::cli
