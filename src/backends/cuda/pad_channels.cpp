// Gives an image of a few channels more, of zeros: the tensor cores' convolutions load whole vectors of them.
#include <cstdlib>
#include <map>

#include "backends/cuda/rewrites.h"
#include "ops/building.h"
#include "ops/rewrite.h"

namespace cotan::cuda {
namespace {

const int64_t kChannels = getenv("K_PAD") ? atoi(getenv("K_PAD")) : 8;

Value padded(const Value& x, int64_t axis) {
  Ints none(x.rank()), after = none;
  after[axis] = kChannels - x.shape()[axis];
  return pad(x, none, after);
}

}  // namespace

Graph pad_channels(const Graph& graph) {
  std::map<ValueId, Value> images;  // one copy serves both directions
  return rewrite(graph, [&](const Application& op, size_t) -> Values {
    const OpKind kind = op.node.kind;
    if (kind != OpKind::Conv && kind != OpKind::ConvBackwardWeight) return {};
    const int64_t channels = op[0].shape()[-1];
    if (size_of(op.type().dtype) != 2 || channels >= kChannels || op.attributes<WindowAttributes>().groups > 1)
      return {};
    Value& image = images[op[0].id()];
    if (!image) image = padded(op[0], op[0].rank() - 1);
    Node node = op.node;
    if (kind == OpKind::Conv) return copy_node({op.graph, node, {image, padded(op[1], 1)}});
    node.results[0].shape = node.results[0].shape.with(1, kChannels);
    return {slice(copy_node({op.graph, node, {image, op[1]}})[0], 1, {.stop = channels})};
  });
}

}  // namespace cotan::cuda
