// The shapes that a saved file declares for its inputs and outputs, and the sizes that it refuses.
#pragma once

#include <variant>

#include "formats/onnx/export/probes.h"

namespace cotan::onnx {

/// Makes the file fail where it is not known to be right.
struct Guard {
  struct Place {
    std::string input;
    int64_t axis;
  };
  Place place;
  std::variant<Place, int64_t> bound;  ///< Another axis that it must equal, or its greatest size.
};

struct Interface {
  /// By name. An output without an entry has no declared type.
  std::map<std::string, Dims> inputs, outputs;
  std::vector<Guard> guards;
};

Interface fixed_interface(const Graph& graph);
/// The inputs as the builder declares them, and no outputs.
Interface declared_interface(const Sampler& sampler);

/// Adds the outputs and optional inputs. An axis that varies takes the name of the input's axis that varies alike.
/// One that is the same in all samples is fixed, unless it might follow an input's axis that they did not vary.
void describe_results(Interface& interface, const Sampler& sampler, const std::vector<const Sample*>& samples);

/// Declares the axes that the model takes at one size only with that size.
void fix_unvaried_axes(Interface& interface, const Sampler& sampler, const Domain& domain);
void limit_axis(Interface& interface, const Sampler& sampler, size_t axis, int64_t most);
/// Gives two axes one name, and has the file insist that they agree.
void tie_axes(Interface& interface, const Sampler& sampler, size_t axis, size_t partner);

}  // namespace cotan::onnx
