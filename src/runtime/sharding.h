// Dividing a batch among workers: which tensors have its rows, who gets how many, and running them at once.
#pragma once

#include "cotan/func.h"

namespace cotan {

/// A batch that can be had in parts.
struct Rows {
  int64_t count = 0;
  std::function<Feeds(int64_t begin, int64_t end)> take;
};

/// The fed inputs whose first axis is the batch's. That is the first dynamic axis that leads an input or, if there is
/// none, the first input's own.
std::vector<InputSpec> batched_inputs(const std::vector<InputSpec>& inputs, const Feeds& feeds);
/// Cuts the feeds of `batched`, and those of `targets` that have as many rows. The result refers to `feeds`.
Rows rows_of(const Feeds& feeds, const std::vector<InputSpec>& batched, const std::vector<std::string>& targets = {});

/// A small number of rows other than this one, to build a second graph for.
inline int64_t other_row_count(int64_t count) { return count == 2 ? 3 : 2; }
/// Feeds like those of a batch of two or more rows, with `count` rows of zeros.
Feeds with_row_count(const Rows& batch, int64_t count);

/// The worker with the largest share, or the first if there are no shares.
size_t strongest(const std::vector<double>& shares);
/// Throws unless they can divide a batch among that many workers.
void check_shares(const std::vector<double>& shares, size_t workers);
/// Where each worker's rows begin, and where the last one's end. Rows stay together in runs of `unit`.
Ints divide_rows(int64_t rows, const std::vector<double>& shares, int64_t unit = 1);

/// Equal for sessions of one machine that must be equally fast.
std::string describe_hardware(const Session& session);
/// The best time of a few calls, after one that warms up.
double seconds_of(const std::function<void()>& call);
/// Shares for workers that took these times over the same work. They are equal if the times differ only by noise.
std::vector<double> shares_for(const std::vector<double>& seconds);

/// Calls `work` for each index on a thread of its own, the caller's being the first, and waits for all. The earliest
/// exception is rethrown. Before that it calls `cancel`, which must release any call that waits for another.
/// The caller's stops end all calls. With `first_decides`, they are heeded only until the first has returned.
void run_at_once(size_t count, const std::function<void(size_t)>& work, const std::function<void()>& cancel = {},
                 bool first_decides = false);

}  // namespace cotan
