// The file of `cotan train --log`: a line of JSON for each step.
#pragma once

#include <cotan/tuning.h>

#include <cstdio>

namespace cotan::cli {

/// Throws `UsageError` if there is a file at `path` with anything in it that a `StepLog` would not have written.
void check_log(const std::string& path);

/// A failure to write throws `ErrorKind::BadFile`.
class StepLog {
 public:
  /// Keeps what the file has, for now.
  explicit StepLog(std::string path);

  /// Drops the lines from `step` on: an earlier run's, or those that a killed one wrote after its last checkpoint.
  void start_at(int64_t step);
  void add(const StepReport& step);
  void flush();

 private:
  void check(bool succeeded) const;

  std::string path_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_;
};

}  // namespace cotan::cli
