// What one rendering may cost, so that a template which loops or explodes soon fails, and a long conversation does not.
#pragma once

#include <algorithm>

#include "text/checks.h"

namespace cotan::text::jinja {

struct InputSize {
  int64_t items = 0;  ///< Messages.
  int64_t bytes = 0;
};

class Budget {
 public:
  /// Honest templates look back over all messages from each, and some copy all their output for each.
  explicit Budget(InputSize input)
      : left_(kBaseWork + input.bytes * (256 + 8 * input.items) + input.items * input.items * 64 * kStep),
        largest_(kBaseSize + 32 * input.bytes + 1024 * input.items) {}

  void step(int64_t count = 1) { handle_bytes(count * kStep); }
  void handle_bytes(int64_t count) {
    left_ -= count;
    check_supported(left_ >= 0, "it is past the limit on its work, so it probably loops");
  }

  /// Before or while making a value.
  void check_size(double bytes) const {
    check_supported(bytes <= largest_, "it makes a text or a list past the limit of {} bytes", largest_);
  }

 private:
  static constexpr int64_t kStep = 16;  // work is counted in bytes, and a step takes about as long as so many
  static constexpr int64_t kBaseWork = 2'000'000 * kStep;  // a tenth of a second
  static constexpr int64_t kBaseSize = 8 << 20;

  int64_t left_, largest_;
};

}  // namespace cotan::text::jinja
