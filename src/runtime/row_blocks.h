// Serving a tabular model any number of rows from a few programs, since compiling takes longer than such a model runs.
#pragma once

#include <map>
#include <mutex>

#include "cotan/func.h"

namespace cotan {

struct Definition;

/// Belongs to one builder. Thread-safe. How a call is cut depends on that call alone, so results repeat.
class RowBlocks {
 public:
  /// The outputs, or nothing unless the model is tabular and on the CPU, and each row of each output depends on that
  /// row alone.
  std::optional<Results> run(const Func& func, const Definition& definition, const Session& session,
                             const Feeds& feeds);

 private:
  struct Outputs {
    std::vector<TensorType> types;  ///< For one row.
    Results::SharedNames names;
  };
  using Axes = std::map<std::string, int64_t>;
  static std::shared_ptr<const Outputs> analyse(const Func& func, const std::vector<InputSpec>& inputs, Axes axes);

  std::mutex mutex_;
  /// By the sizes of the other dynamic axes. Null where the rows cannot be parted.
  std::map<Axes, std::shared_ptr<const Outputs>> outputs_;
};

}  // namespace cotan
