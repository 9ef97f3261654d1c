// Importers for the experimental ops that the standard has dropped. Old files have them, and ONNX Runtime runs them.
#include "formats/onnx/import/call.h"

namespace cotan::onnx {
namespace {

Value image_scaler(const Call& op) {
  const Value& x = op.of_rank(0, 4);
  const std::vector<float> biases = op.reals("bias");
  op.check(std::ssize(biases) == x.shape()[1], "it has {} biases for the channels of {}", biases.size(), x.shape());
  return x * op.real("scale", 1) + unsqueeze(op.constant({biases.begin(), biases.end()}, x.dtype()), {1, 2});
}

/// `border` is left, top, right and bottom. A `scale` is the height and the width, in place of the last two.
Value crop(const Call& op) {
  const Value& x = op.of_rank(0, 4);
  const Ints border = op.ints("border"), sizes = op.ints("scale");
  op.check(border.size() == 4 && (sizes.empty() || sizes.size() == 2), "it needs four borders, and two sizes or none");
  const auto along = [&](const Value& whole, int axis, int64_t before, int64_t after) {
    const int64_t length = whole.shape()[axis];
    const bool has_room = before >= 0 && after >= 0 && before <= length && after <= length - before;
    op.check(has_room, "its borders do not fit in {}", x.shape());
    const int64_t kept = sizes.empty() ? length - before - after : sizes[axis - 2];
    op.check(kept >= 0 && kept <= length - before, "its sizes do not fit in {}", x.shape());
    return slice(whole, axis, {before, before + kept});
  };
  return along(along(x, 2, border[1], border[3]), 3, border[0], border[2]);
}

constexpr Importer kImporters[] = {
    {"Affine", [](const Call& op) { return op[0] * op.real("alpha", 1) + op.real("beta", 0); }, "x", "alpha beta"},
    {"Crop", crop, "x", "border scale"},
    {"ImageScaler", image_scaler, "x", "bias scale"},
    {"ParametricSoftplus", [](const Call& op) { return softplus(op[0] * op.real("beta")) * op.real("alpha"); }, "x",
     "alpha beta"},
    {"Scale", [](const Call& op) { return op[0] * op.real("scale", 1); }, "x", "scale"},
    {"ScaledTanh", [](const Call& op) { return tanh(op[0] * op.real("beta")) * op.real("alpha"); }, "x", "alpha beta"},
};

}  // namespace

Importers retired_importers() { return kImporters; }

}  // namespace cotan::onnx
