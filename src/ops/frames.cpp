// Frames from slices, which are plain copies, and whose transposes are plain sums. A gather and its scatter would pay
// for an index for each sample.
//
// The signal is a list of pieces, one starting at each step. A few shifted slices of that list, side by side, are a
// list of longer pieces, and in the end of frames. With a step of 2 and frames of 8:
//
//   ab cd ef gh ij   ->   abcd cdef efgh ghij   ->   abcdefgh cdefghij
#include "ops/frames.h"

#include "ir/ceil_div.h"
#include "ops/family.h"
#include "ops/open_sizes.h"

namespace cotan {
namespace {

constexpr int64_t kMostSlices = 8;  // each is a step of the program, and takes a signal's worth of memory backwards
constexpr int64_t kShortestGather = 32;             // for a piece so long, an index costs about as much as the copying
constexpr int64_t kLongestAxis = int64_t{1} << 40;  // more than any memory holds

/// Joins each piece to the following ones that are `apart` places down the list, and keeps `length` samples.
Value lengthened(const Value& pieces, int64_t axis, int64_t apart, int64_t length) {
  const int64_t piece = pieces.shape()[axis + 1], parts = ceil_div(length, piece);
  if (parts > kMostSlices) {
    Graph& graph = pieces.graph();
    const Shape places{pieces.shape()[axis] - (parts - 1) * apart, parts};
    const Value gathered = gather(pieces, graph.iota(places, 0) + graph.iota(places, 1) * apart, axis);
    return slice(merge_axes(gathered, axis + 1), axis + 1, {0, length});
  }
  Values slices;
  for (int64_t part = 0; part < parts; ++part) {
    Range shifted{.start = part * apart};
    if (part + 1 < parts) shifted.stop = (part + 1 - parts) * apart;
    slices.push_back(slice(slice(pieces, axis, shifted), axis + 1, {0, length - part * piece}));
  }
  return concat(slices, axis + 1);
}

}  // namespace

Value frames_of(const Value& x, int64_t axis, int64_t length, int64_t step) {
  const int64_t count = (x.shape()[axis] - length) / step + 1;
  // The step of a lone frame may be far longer than the signal. It counts only at other sizes.
  if (count == 1 && (!sizes_are_open() || step > kLongestAxis)) step = length;

  // With few frames, a list of long pieces would outgrow them by far. The last round then has many parts.
  const bool has_many_frames = count * step >= length && !sizes_are_open();
  Ints rounds;  // the lengths of the pieces after each round
  int64_t piece = step;
  while (length > kMostSlices * piece && (has_many_frames || piece < kShortestGather)) {
    piece *= std::min(kMostSlices, ceil_div(length, kMostSlices * piece));
    rounds.push_back(piece);
  }
  rounds.push_back(length);

  Ints after(x.rank());
  after[axis] = ceil_div(length, piece) * piece - length;
  const Value padded = pad(slice(x, axis, {0, (count - 1) * step + length}), Ints(x.rank()), after);
  Value pieces = split_axis(padded, axis, padded.shape()[axis] / step, step);
  for (const int64_t longer : rounds) pieces = lengthened(pieces, axis, pieces.shape()[axis + 1] / step, longer);
  return pieces;
}

}  // namespace cotan
