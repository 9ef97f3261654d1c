// Helper threads, divided fairly among the teams of those who call at once.
#pragma once

#include <condition_variable>
#include <list>
#include <mutex>

#include "backends/cpu/team.h"

namespace cotan::cpu {

/// It is never destroyed, so that exit neither waits for its threads nor frees what they are using.
class Pool {
 public:
  /// A team and its claim on the pool. One caller has it at a time.
  struct Booking {
    explicit Booking(int most_seats) : team(most_seats) {}

    Team team;
    int wish = 0;   // the most threads that a loop of its caller has asked for; 0 while it has no caller
    int share = 1;  // what it is due
  };

  /// `cores` bounds the callers and the helpers that work at once. A helper starts when it is first needed.
  explicit Pool(int cores) : cores_(cores) {}
  ~Pool() = delete;

  /// Runs a loop as `parallel_for` does. If `booking` is null it gets one, which is the caller's until `release`.
  void run(Booking*& booking, int threads, int64_t tasks, Team::Body body);
  void release(Booking& booking);

  /// Whether this thread is one of a pool's own.
  static bool is_helper();

 private:
  Booking& unused_booking();
  void divide();
  void start_helpers(int count);
  [[noreturn]] void help();

  const int cores_;
  std::mutex mutex_;
  std::condition_variable has_vacancy_;
  std::list<Booking> bookings_;
  int callers_ = 0, helpers_ = 0;
};

}  // namespace cotan::cpu
