// What the steps that run several layers at once share with the lowerings of single convolutions.
#pragma once

#include <optional>

#include "backends/cpu/lowerings/families.h"

namespace cotan::cpu {

/// The elements from one row of a view to the next, if its last axis is dense and all others make evenly spaced rows.
std::optional<int64_t> pitch_of(const View& view);

/// For `Lowering::reads_strided`: whether any operand but the first is dense, and that one has a pitch.
bool reads_pitched_image(const Node& node, size_t operand, const View& view);
/// The same, or else the first operand is a channels-first image.
bool reads_pitched_or_planar_image(const Node& node, size_t operand, const View& view);
/// Where a step that has such an operand finds it, and puts its first result.
ImageLayout layout_at(const Site& site);

/// Adds the step that packs a convolution's frozen weights for `plan`. All that run the node thus share one packing.
Value emit_packed_filters(const Node& node, const Convolution& plan, const Value& weights);

}  // namespace cotan::cpu
