// The processes that train one model together, and how they stay in step.
#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "cotan/tensor.h"

namespace cotan {

class Mpi;

/// What must be the same for a run to continue, or among its ranks: a description for each subject, such as "seed".
using Identity = std::map<std::string, std::string>;
/// Throws, naming the first subject that differs. The sources are what the two came from.
void require_same(const Identity& first, const Identity& second, std::string_view first_source,
                  std::string_view second_source = "this run");
/// The type of a host tensor, and a short hash of its bytes.
std::string fingerprint(const Tensor& tensor);
/// A short hash.
std::string fingerprint(std::string_view text);

/// All the ranks that a launcher started, or this process alone, which needs no MPI.
class Job {
 public:
  explicit Job(bool across_ranks);

  int rank() const;
  int size() const;
  /// Null for a process that is alone.
  Mpi* mpi() const { return mpi_; }

  /// Keeps this process's other threads from meeting the ranks while it is held.
  [[nodiscard]] std::unique_lock<std::recursive_mutex> take_turn() const;

  /// Does `work`, waits for the other ranks to do theirs, and gives each rank's answer. Every rank throws a `JobError`
  /// if one has another `purpose` or `identity`, has failed in its work, or has ended. So ranks that are out of step
  /// find out here, and other collectives are safe right after a meeting.
  std::vector<std::string> meet(std::string_view purpose, const Identity& identity,
                                const std::function<std::string()>& work) const;
  /// The same for work that has no answer, or for none.
  void agree(std::string_view purpose, const Identity& identity = {}, const std::function<void()>& work = {}) const;
  /// Whether the condition holds on any rank.
  bool any(std::string_view purpose, bool condition) const;
  /// What rank 0 makes of `read`, on every rank.
  Tensor from_first_rank(std::string_view purpose, const std::function<Tensor()>& read) const;

 private:
  std::vector<std::string> gather(std::string_view text) const;
  [[noreturn]] void name_difference(std::string_view claim) const;

  Mpi* mpi_;
};

/// Lists of texts as one, to go through a meeting. An entry may hold any byte.
std::string pack(const std::vector<std::string>& texts);
std::vector<std::string> unpack(std::string_view packed);

}  // namespace cotan
