// Chooses the mask among a model's inputs, and lays it out like the features.
#include "train/padding.h"

#include "ir/graph_state.h"
#include "ops/building.h"
#include "ops/open_sizes.h"
#include "train/mask_meaning.h"
#include "transforms/axes.h"

namespace cotan {
namespace {

constexpr const char* kSayMask =
    "name the input that is nonzero for real positions with mask (--mask), or the one that is nonzero for padding with "
    "padding_mask (--padding-mask); to pool every position, give an empty mask (--mask none)";

bool has_word(std::string name, std::initializer_list<std::string_view> words) {
  for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return std::ranges::any_of(words, [&](std::string_view word) { return name.find(word) != std::string::npos; });
}

struct Mask {
  InputSpec input;
  Value value;
  std::optional<MaskMeaning> meaning;

  bool holds_lengths() const { return value.rank() == 1; }
};

bool is_read(const Value& value) {
  return std::ranges::any_of(value.graph().nodes(),
                             [&](const Node& node) { return std::ranges::count(node.operands, value.id()) > 0; });
}

/// How the model uses the input, or else the custom that its name follows. Nothing if it seems to be no mask.
std::optional<Mask> as_mask(const InputSpec& input, const Value& value) {
  if (value.rank() == 1 && is_integer(value.dtype()) && has_word(input.name, {"len"}))
    return Mask{input, value, MaskMeaning::Real};
  const bool is_named = has_word(input.name, {"mask", "padding", "is_pad", "valid"});
  if (value.rank() < 2 || (is_float(value.dtype()) && !is_named)) return std::nullopt;
  Mask mask{input, value, mask_meaning(value)};
  if (!is_named && value.dtype() != DType::Bool) {
    // Tokens may serve as their own mask, but only the token 0 can be told from all others by trying 0 and 1.
    const bool is_unexplained =
        !is_read(value) && !has_word(input.name, {"ids", "type", "position", "segment", "label"});
    return mask.meaning == MaskMeaning::Real || is_unexplained ? std::optional(mask) : std::nullopt;
  }
  const bool is_otherwise =
      has_word(input.name, {"pad", "invalid", "masked", "special", "ignore", "loss", "label", "global"});
  if (!mask.meaning && is_named && !is_otherwise) mask.meaning = MaskMeaning::Real;
  return mask;
}

/// Floats of any name that have one number for each position, and hide other data by it.
std::vector<Mask> float_masks(const Graph& graph, const Shape& places, const std::vector<InputSpec>& inputs) {
  const auto varies_in_length = [](const InputSpec& input) {
    return std::ranges::count_if(input.shape, &Dim::is_dynamic) > 1;
  };
  std::vector<Mask> masks;
  for (const InputSpec& input : inputs) {
    const Value value = argument_for(graph, input.name);
    if (inputs.size() == 1 || !value || !is_float(value.dtype()) || value.rank() < places.rank()) continue;
    // A gate on the channels may be as wide as one batch is long.
    if (!varies_in_length(input) && std::ranges::any_of(inputs, varies_in_length)) continue;
    if (value.shape().element_count() != places.element_count()) continue;
    if (const std::optional<MaskMeaning> meaning = unnamed_mask_meaning(value))
      masks.push_back({input, value, meaning});
  }
  return masks;
}

/// `places` is [batch, positions...].
std::optional<Mask> choose_mask(Graph& graph, const Shape& places, const std::vector<InputSpec>& inputs,
                                const HeadOptions& options) {
  if (const std::optional<std::string> name = options.padding_mask ? options.padding_mask : options.mask) {
    if (name->empty()) return std::nullopt;
    const MaskMeaning meaning = options.padding_mask ? MaskMeaning::Padding : MaskMeaning::Real;
    if (const auto own = std::ranges::find(inputs, *name, &InputSpec::name); own != inputs.end()) {
      const Value value = argument_for(graph, *name);
      return value ? std::optional(Mask{*own, value, meaning}) : std::nullopt;
    }
    InputSpec added{*name, {Dim("batch")}, DType::I64};
    added.shape.resize(places.rank(), Dim(""));
    return Mask{added, graph.input(added.name, added.shape, added.dtype), meaning};
  }
  std::vector<Mask> masks;
  for (const InputSpec& input : inputs) {
    const Value value = argument_for(graph, input.name);
    if (const std::optional<Mask> mask = value ? as_mask(input, value) : std::nullopt) masks.push_back(*mask);
  }
  // Beside that one, others mark such things as special tokens, unless they are a decoder's.
  const auto is_usual = [](const Mask& mask) { return mask.input.name == "attention_mask"; };
  const auto is_rival = [](const Mask& mask) { return has_word(mask.input.name, {"decoder", "encoder"}); };
  if (std::ranges::any_of(masks, is_usual) && std::ranges::none_of(masks, is_rival))
    std::erase_if(masks, std::not_fn(is_usual));
  if (masks.empty()) masks = float_masks(graph, places, inputs);
  if (masks.empty()) return std::nullopt;
  require(masks.size() == 1, "new head: either \"{}\" or \"{}\" may mark the padding; {}", masks[0].input.name,
          masks.back().input.name, kSayMask);
  require(masks[0].meaning.has_value(), "new head: nothing shows what the input \"{}\" marks; {}", masks[0].input.name,
          kSayMask);
  return masks[0];
}

/// Drops axes that are there only to broadcast, as in [batch, 1, 1, length], and gives the declarations of the rest.
Dims drop_spare_axes(Value& mask, Dims dims, int64_t rank) {
  if (std::ssize(dims) != mask.rank()) dims.assign(mask.rank(), Dim(""));
  Ints spare;
  for (int64_t axis = mask.rank() - 1; axis > 0 && std::ssize(dims) > rank; --axis) {
    if (dims[axis].is_dynamic || dims[axis].size != 1) continue;
    spare.push_back(axis);
    dims.erase(dims.begin() + axis);
  }
  mask = squeeze(mask, spare);
  return dims;
}

/// Whether a square mask is [length, batch]. Calling an axis the batch shows where in the features it ends up.
bool is_time_major(const Dims& dims, const Value& features, const FeatureAxes& axes,
                   const std::vector<InputSpec>& inputs) {
  if (is_batch_name(dims[0]) != is_batch_name(dims[1])) return is_batch_name(dims[1]);
  if (!dims[0].name.empty() && dims[0].name != dims[1].name) {
    std::vector<InputSpec> renamed = inputs;
    for (InputSpec& input : renamed) {
      for (Dim& dim : input.shape) dim.name = dim.name == dims[0].name ? "batch" : "";
    }
    return roles_of(features, renamed)[axes.positions[0]] == AxisRole::Batch;
  }
  require(
      axes.batch < axes.positions[0],
      "new head: the batch is as large as the sequences are long, and nothing shows which axis of the mask is which; "
      "call one of its axes \"batch\", or choose another batch size");
  return false;
}

}  // namespace

Value argument_for(const Graph& graph, const std::string& name) {
  const std::vector<Frame>& frames = state_of(graph).frames;
  for (auto frame = frames.rbegin(); frame != frames.rend(); ++frame) {
    const auto argument = frame->arguments.find(name);
    if (argument != frame->arguments.end() && argument->second.value) return argument->second.value;
  }
  const Graph::Input* input = find_input(graph, name);
  return input ? graph.value(input->id) : Value();
}

Padding find_padding(const Value& features, const FeatureAxes& axes, const std::vector<InputSpec>& inputs,
                     const HeadOptions& options) {
  Graph& graph = features.graph();
  Ints wanted = {features.shape()[axes.batch]};
  for (const int64_t axis : axes.positions) wanted.push_back(features.shape()[axis]);
  const std::optional<Mask> chosen = choose_mask(graph, wanted, inputs, options);
  if (!chosen) return {};
  const bool is_pooled_already = Shape(wanted).element_count() == wanted[0];
  const auto require_fit = [&](bool fits) {
    require(fits, "new head: \"{}\" is {}, which does not fit the positions of the features {}; {}", chosen->input.name,
            chosen->value.shape(), features.shape(), kSayMask);
  };

  if (chosen->holds_lengths()) {
    // They count an input's positions, which a stride may have made fewer.
    const auto is_as_long = [&](const InputSpec& input) {
      const Value value = argument_for(graph, input.name);
      return value && value.rank() > 1 && std::ranges::count(value.shape(), wanted.back()) > 0;
    };
    const bool are_positions_kept = std::ranges::any_of(inputs, is_as_long);
    if (is_pooled_already && !are_positions_kept) return {};
    require_fit(wanted.size() == 2 && chosen->value.shape()[0] == wanted[0] && are_positions_kept);
    const Value lengths = unsqueeze(cast(chosen->value, DType::I64), {1});
    return {cast(graph.iota({wanted[1]}) < lengths, DType::F32), true};
  }

  Value mask = chosen->value;
  if (is_pooled_already && mask.shape().element_count() != wanted[0]) return {};
  const Dims dims = drop_spare_axes(mask, chosen->input.shape, std::ssize(wanted));
  require_fit(mask.rank() == std::ssize(wanted));
  const auto is_cache = [](const InputSpec& input) {
    return input.shape.size() > 2 && has_word(input.name, {"past", "cache"});
  };
  if (mask.rank() == 2 && std::ranges::any_of(inputs, is_cache)) {
    mask = last_as_many_as(mask, 1, features, axes.positions[0]);  // it covers the cached positions too
  } else if (mask.rank() == 2 && mask.shape() == Shape{wanted[1], wanted[0]}) {
    const bool is_square = wanted[0] == wanted[1];
    if (!is_square || (wanted[0] > 1 && is_time_major(dims, features, axes, inputs))) mask = transpose(mask);
  }
  require_fit(mask.shape() == Shape(wanted));
  const Value is_set = cast(mask, DType::Bool);
  return {cast(chosen->meaning == MaskMeaning::Real ? is_set : ~is_set, DType::F32)};
}

}  // namespace cotan
