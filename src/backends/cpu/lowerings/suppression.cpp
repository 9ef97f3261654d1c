// Non-maximum suppression. Each candidate, from the best down, is compared with the boxes that were taken before it.
#include <cmath>

#include "backends/cpu/lowerings/suppression.h"
#include "backends/cpu/thread_pool.h"

namespace cotan::cpu {
namespace {

constexpr int64_t kBlock = 32;  // boxes between two chances to stop: enough for the compiler to use vectors
constexpr double kCyclesPerBox = 200;

struct Candidate {
  float score;
  int32_t index;
  bool operator<(const Candidate& other) const {
    return score != other.score ? score < other.score : index > other.index;
  }
};

float area_of(const float* box) { return (box[2] - box[0]) * (box[3] - box[1]); }

/// The boxes that were taken, a coordinate at a time:  top[room] | left[room] | bottom[room] | right[room] | area[room]
class Taken {
 public:
  static constexpr int64_t kFields = 5;
  Taken(float* memory, int64_t room) : fields_(memory), room_(room) {}

  int64_t size() const { return size_; }

  void add(const float* box) {
    for (int64_t coordinate = 0; coordinate < 4; ++coordinate) fields_[coordinate * room_ + size_] = box[coordinate];
    fields_[4 * room_ + size_++] = area_of(box);
  }

  bool overlaps(const float* box, float limit) const {
    const float top = box[0], left = box[1], bottom = box[2], right = box[3], area = area_of(box);
    const float *tops = fields_, *lefts = tops + room_, *bottoms = lefts + room_, *rights = bottoms + room_;
    const float* areas = rights + room_;
    for (int64_t first = 0; first < size_; first += kBlock) {
      int found = 0;
      for (int64_t i = first; i < std::min(first + kBlock, size_); ++i) {
        const float start_y = std::max(top, tops[i]), start_x = std::max(left, lefts[i]);
        const float end_y = std::max(std::min(bottom, bottoms[i]), start_y);
        const float end_x = std::max(std::min(right, rights[i]), start_x);
        const float intersection = (end_y - start_y) * (end_x - start_x);
        found |= static_cast<int>(intersection / (area + areas[i] - intersection) > limit);
      }
      if (found != 0) return true;
    }
    return false;
  }

 private:
  float* fields_;
  int64_t room_, size_ = 0;
};

class Suppression {
 public:
  explicit Suppression(const Site& site)
      : classes_(site.operands[1].shape[1]),
        rows_(site.operands[1].shape[0] * classes_),
        boxes_(site.operands[1].shape[2]),
        most_(site.node.results[0].shape[2]),
        threads_(static_cast<int>(std::min<int64_t>(site.threads, rows_))) {}

  size_t scratch_bytes() const { return threads_ * worker_bytes(); }

  void operator()(const Invocation& call) const {
    parallel_ranges(threads_, rows_, kCyclesPerBox * static_cast<double>(boxes_),
                    [&](int64_t begin, int64_t end, int worker) {
                      char* scratch = static_cast<char*>(call.scratch) + worker * worker_bytes();
                      for (int64_t row = begin; row < end; ++row) suppress(call, row, scratch);
                    });
  }

 private:
  size_t worker_bytes() const { return boxes_ * sizeof(Candidate) + Taken::kFields * most_ * sizeof(float); }

  /// A heap, since most rows are full long before their candidates run out.
  void suppress(const Invocation& call, int64_t row, char* scratch) const {
    const float *boxes = call.operand(0) + row / classes_ * boxes_ * 4, *scores = call.operand(1) + row * boxes_;
    Candidate *const heap = reinterpret_cast<Candidate*>(scratch), *end = heap;
    for (int32_t index = 0; index < boxes_; ++index) {
      if (!std::isnan(scores[index])) *end++ = {scores[index], index};
    }
    std::make_heap(heap, end);

    Taken taken(reinterpret_cast<float*>(heap + boxes_), most_);
    int32_t* indices = call.result<int32_t>() + row * most_;
    while (end > heap && taken.size() < most_) {
      std::pop_heap(heap, end--);
      const float* box = boxes + int64_t{4} * end->index;
      if (taken.overlaps(box, *call.operand(2))) continue;
      indices[taken.size()] = end->index;
      taken.add(box);
    }
    std::fill(indices + taken.size(), indices + most_, -1);
  }

  int64_t classes_, rows_, boxes_, most_;
  int threads_;
};

Routine lower_suppression(const Site& site) {
  const Suppression suppression(site);
  return {"non_max_suppression", suppression.scratch_bytes(), suppression};
}

}  // namespace

std::vector<Lowering> suppression_lowerings() {
  return {{.kind = OpKind::NonMaxSuppression, .lower = lower_suppression}};
}

}  // namespace cotan::cpu
