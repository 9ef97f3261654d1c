// What a recurrent kernel does for one unit of one row, once it has the weights' products.
#include "backends/cuda/calls/recurrent_kernels.h"

namespace cotan::cuda {
namespace {

constexpr std::string_view kPlace = R"(
INLINE void bring_to_l2(const void* memory) { asm volatile("prefetch.global.L2 [%0];" :: "l"(memory)); }

// One unit of one row in one direction. One that only pads a tile reads a real one's operands, and writes nothing.
struct Place {
  u32 sequences, sequence;  // rows times directions
  u32 unit;
  bool is_real;

  // In a tensor with so many blocks of the width.
  template <int Blocks, class Element> INLINE Element* in(Element* tensor, int time) const {
    return tensor + (time * (Index(sequences) * Blocks * kWidth) + (Index(sequence) * Blocks * kWidth + unit));
  }
  // Also sends for those of a later time, with neighbouring threads asking for different blocks.
  template <int Blocks> INLINE void read(T (&to)[Blocks], const T* tensor, int time, int later) const {
#pragma unroll
    for (int block = 0; block < Blocks; ++block) to[block] = in<Blocks>(tensor, time)[block * kWidth];
    bring_to_l2(in<Blocks>(tensor + threadIdx.x % Blocks * kWidth, later));
  }
  template <int Blocks> INLINE void write(const f32* from, T* tensor, int time, bool is_active) const {
    if (!is_real) return;
#pragma unroll
    for (int block = 0; block < Blocks; ++block) put(in<Blocks>(tensor, time)[block * kWidth], is_active ? from[block] : 0.f);
  }
};
struct alignas(8) State { f32 hidden, memory; };  // or their cotangents
)";

// The arithmetic of each cell, as in the ops' decompositions.
constexpr std::string_view kCellTerms = R"(
struct Advanced { State state; f32 record[kRecordBlocks]; };
struct Retreated { State state; f32 d_products[kGates], d_last_input; };  // the other inputs' are their products'

INLINE f32 gate_slope(f32 gate) { return gate * (1 - gate); }
INLINE f32 tanh_slope(f32 y) { return fmaf(-y, y, 1); }
)";

constexpr std::string_view kTanh = R"(
INLINE Advanced advance(const f32* given, const f32* products, State) {
  const f32 hidden = tanhf(given[0] + products[0]);
  return {{hidden}, {hidden}};
}
INLINE Retreated retreat(const f32* record, State d) { return {{}, {d.hidden * tanh_slope(record[0])}}; }
)";

constexpr std::string_view kRelu = R"(
INLINE Advanced advance(const f32* given, const f32* products, State) {
  const f32 hidden = op_relu(given[0] + products[0]);
  return {{hidden}, {hidden}};
}
INLINE Retreated retreat(const f32* record, State d) { return {{}, {op_relu_backward(record[0], d.hidden)}}; }
)";

constexpr std::string_view kGru = R"(
INLINE Advanced advance(const f32* given, const f32* products, State old) {
  const f32 keep = sigmoid_after<T>(given[0] + products[0]), reset = sigmoid_after<T>(given[1] + products[1]);
  const f32 candidate = tanhf(fmaf(reset, products[2], given[2]));
  return {{fmaf(keep, old.hidden, (1 - keep) * candidate)}, {keep, reset, candidate, products[2], old.hidden}};
}
INLINE Retreated retreat(const f32* record, State d) {
  const f32 keep = record[0], reset = record[1], candidate = record[2], recalled = record[3], before = record[4];
  const f32 d_candidate = d.hidden * ((1 - keep) * tanh_slope(candidate));
  return {{d.hidden * keep},
          {d.hidden * ((before - candidate) * gate_slope(keep)), d_candidate * (recalled * gate_slope(reset)), d_candidate * reset},
          d_candidate};
}
)";

constexpr std::string_view kLstm = R"(
INLINE Advanced advance(const f32* given, const f32* products, State old) {
  const auto opening = [&](int gate) { return sigmoid_after<T>(given[gate] + products[gate]); };
  const f32 admit = opening(0), show = opening(1), retain = opening(2), candidate = tanhf(given[3] + products[3]);
  const f32 memory = fmaf(retain, old.memory, admit * candidate);
  return {{show * tanhf(memory), memory}, {admit, show, retain, candidate, old.memory}};
}
INLINE Retreated retreat(const f32* record, State d) {
  const f32 admit = record[0], show = record[1], retain = record[2], candidate = record[3], before = record[4];
  const f32 shown = tanhf(fmaf(retain, before, admit * candidate));
  const f32 d_memory = fmaf(d.hidden, show * tanh_slope(shown), d.memory);
  return {{0, d_memory * retain},
          {d_memory * (candidate * gate_slope(admit)), d.hidden * (shown * gate_slope(show)),
           d_memory * (before * gate_slope(retain)), d_memory * (admit * tanh_slope(candidate))}};
}
)";

// A pass has `Tensors` and `Cell`. `step` hands `pass_on` its values as soon as it has them, since others are waiting.
// They count as zeros unless its second argument is true.
constexpr std::string_view kForward = R"(
struct Tensors { const T* inputs; const f32 *biases, *initial; T *states, *record; };

struct Cell {
  f32 biases[kGates], last_product_bias;  // a GRU cannot add that one to the input's
  T inputs[kGates];

  template <class PassOn> INLINE State begin(const Tensors& tensors, const Place& place, int, PassOn pass_on) {
    const f32* both = tensors.biases + place.sequence % kDirections * 2 * kGates * kWidth + place.unit;
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) {
      last_product_bias = both[(kGates + gate) * kWidth];
      biases[gate] = both[gate * kWidth] + (gate + 1 < kGates ? last_product_bias : 0);
    }
    const State state{*place.in<1>(tensors.initial, 0), *place.in<1>(tensors.initial, kStates - 1)};
    pass_on(&state.hidden, true);
    return state;
  }

  INLINE void fetch(const Tensors& tensors, const Place& place, int time, int later) {
    place.read(inputs, tensors.inputs, time, later);
  }

  template <class PassOn>
  INLINE State step(const Tensors& tensors, const Place& place, int time, bool is_active, f32* sums, State old, PassOn pass_on) {
    f32 given[kGates];
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) given[gate] = held(inputs[gate]) + biases[gate];
    sums[kGates - 1] += last_product_bias;
    const Advanced next = advance(given, sums, old);
    const State state = is_active ? next.state : old;
    pass_on(&state.hidden, true);
    place.write<1>(&state.hidden, tensors.states, time, is_active);
    if (tensors.record) place.write<kRecordBlocks>(next.record, tensors.record, time, is_active);
    return state;
  }

  INLINE void end(const Tensors& tensors, const Place& place, int steps, const f32*, State state) {
    put(*place.in<1>(tensors.states, steps), state.hidden);
    if (kStates == 2) put(*place.in<1>(tensors.states, steps + 1), state.memory);
  }
};
)";

constexpr std::string_view kBackward = R"(
struct Tensors { const T *record, *cotangent; T* d_inputs; f32* d_initial; T* d_products; };

struct Cell {
  T record[kRecordBlocks], arriving[1];

  template <class PassOn> INLINE State begin(const Tensors& tensors, const Place& place, int steps, PassOn pass_on) {
    const f32 nothing[kGates] = {};
    pass_on(nothing, false);
    return {held(*place.in<1>(tensors.cotangent, steps)), held(*place.in<1>(tensors.cotangent, steps + kStates - 1))};
  }

  INLINE void fetch(const Tensors& tensors, const Place& place, int time, int later) {
    place.read(record, tensors.record, time, later);
    place.read(arriving, tensors.cotangent, time, later);
  }

  template <class PassOn>
  INLINE State step(const Tensors& tensors, const Place& place, int time, bool is_active, f32* sums, State d, PassOn pass_on) {
    f32 kept[kRecordBlocks];
#pragma unroll
    for (int block = 0; block < kRecordBlocks; ++block) kept[block] = held(record[block]);
    d.hidden += sums[0];
    Retreated earlier = retreat(kept, {d.hidden + held(arriving[0]), d.memory});
    pass_on(earlier.d_products, is_active);
    if (kIsGru) {
      place.write<kGates>(earlier.d_products, tensors.d_products, time, is_active);
      earlier.d_products[kGates - 1] = earlier.d_last_input;
    }
    place.write<kGates>(earlier.d_products, tensors.d_inputs, time, is_active);
    return is_active ? earlier.state : d;
  }

  INLINE void end(const Tensors& tensors, const Place& place, int, const f32* sums, State d) {
    *place.in<1>(tensors.d_initial, 0) = d.hidden + sums[0];
    if (kStates == 2) *place.in<1>(tensors.d_initial, 1) = d.memory;
  }
};
)";

// `passed` and `products` are [D, B, blocks * H].
constexpr std::string_view kLoneStep = R"(
KERNEL(kThreads)(Tensors tensors, const i32* lengths, T* passed, const f32* products, State* states, i64 steps, i64 rows,
                 i64 step, i64 reverse) {
  constexpr int kSums = kIsBackward ? 1 : kGates, kPassed = kIsBackward ? kGates : 1;
  const i64 index = thread_in_grid();
  const Place place{u32(rows * kDirections), u32(index / kWidth), u32(index % kWidth), true};
  await_earlier();
  if (index >= rows * kDirections * kWidth) return;
  const i64 row = place.sequence / kDirections, direction = place.sequence % kDirections, line = direction * rows + row;
  const auto pass_on = [&](const f32* values, bool is_live) {
    for (int block = 0; block < kPassed; ++block) put(passed[(line * kPassed + block) * kWidth + place.unit], is_live ? values[block] : 0.f);
  };
  Cell cell;
  if (step < 0) {
    states[index] = cell.begin(tensors, place, steps, pass_on);
    return;
  }
  f32 sums[kSums];
  for (int sum = 0; sum < kSums; ++sum) sums[sum] = products[(line * kSums + sum) * kWidth + place.unit];
  if (step == steps) return cell.end(tensors, place, steps, sums, states[index]);
  const int time = (reverse || direction == 1) != bool(kIsBackward) ? steps - 1 - step : step;
  cell.begin(tensors, place, steps, [](const f32*, bool) {});
  cell.fetch(tensors, place, time, time);
  states[index] = cell.step(tensors, place, time, !lengths || time < lengths[row], sums, states[index], pass_on);
}
)";

}  // namespace

std::string recurrent_cell_source(const RecurrentPass& pass) {
  constexpr std::string_view kCells[] = {kTanh, kRelu, kGru, kLstm};
  const auto [steps, rows, directions, width] = pass.sizes;
  const bool is_huge = (steps + 2) * rows * directions * width * record_blocks(pass.cell) > UINT32_MAX;
  Definitions definitions;
  definitions.type("Index", is_huge ? DType::U64 : DType::U32);
  definitions.number("kIsGru", pass.cell == RecurrentCell::Gru).number("kStates", state_count(pass.cell));
  definitions.number("kRecordBlocks", record_blocks(pass.cell));
  definitions.line(kPlace).line(kCellTerms).line(kCells[static_cast<size_t>(pass.cell)]);
  return definitions.before(pass.is_backward ? kBackward : kForward);
}

std::string recurrent_lone_step_source(const RecurrentPass& pass) {
  Definitions definitions;
  definitions.type("T", pass.dtype).number("kThreads", kBlockThreads).number("kIsBackward", pass.is_backward);
  definitions.number("kGates", gate_count(pass.cell)).number("kWidth", pass.sizes.width);
  definitions.number("kDirections", pass.sizes.directions).line(recurrent_cell_source(pass));
  return definitions.before(kLoneStep);
}

}  // namespace cotan::cuda
