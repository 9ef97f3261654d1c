// The few lengths that batches are padded to. Each new shape costs a compile.
#pragma once

#include <cstdint>
#include <vector>

namespace cotan::data {

class Ladder {
 public:
  /// So many rows of an epoch, on average, need this length.
  struct Demand {
    int64_t length;
    double rows;
  };

  /// The plain ladder, for lengths of which nothing is known: 4, 8, 12, 16, 24, 32, 48 and so on, up to `limit`.
  explicit Ladder(int64_t limit) : limit_(limit) {}
  /// The rungs that cost least in padding and compiling together. Above the highest come those of the plain ladder.
  Ladder(const std::vector<Demand>& demands, int64_t limit);
  static Ladder with_one_rung(int64_t length);

  /// The lowest that is at least `length`.
  int64_t rung_for(int64_t length) const;

 private:
  std::vector<int64_t> rungs_;
  int64_t limit_;
};

}  // namespace cotan::data
