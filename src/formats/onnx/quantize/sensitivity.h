// Which layers must not be rounded by fixed ranges, because the model's output would move too far.
//
// A value's own rounding error says little about that: in a vision transformer it is about 2% in every layer, and yet
// a few early ones make the output 20% wrong. So it is followed to the output. Rounding to steps of s adds noise of
// variance s²/12 to each element, and so about s²/12 |J|² to the output's squared error, where J is the Jacobian. A
// backward pass from random signs gives |J|² on average, for all values at once.
#pragma once

#include <set>

#include "formats/onnx/quantize/calibrated.h"

namespace cotan::onnx {

class Sensitivity {
 public:
  /// It weighs the products, and beside those the convolution that cuts a transformer's patches.
  Sensitivity(const Layers& layers, const Calibrated& plan);

  /// Those whose ranges it needs.
  std::set<std::string> values() const;
  /// As little work as it can find, without which the rest stays within a budget.
  std::vector<const Layer*> layers_to_spare(const Func& model, const Feeds& data, const Session& session,
                                            const Ranges& ranges) const;

 private:
  /// Layers that round the same values, as attention's queries, keys and values do, go together.
  std::map<Strings, std::vector<const Layer*>> groups_;
};

}  // namespace cotan::onnx
