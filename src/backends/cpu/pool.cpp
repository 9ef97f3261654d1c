// Decides how large each team is. Helpers then find their own seats, so that a caller waits for none of them.
#include "backends/cpu/pool.h"

#include <algorithm>
#include <system_error>
#include <thread>

namespace cotan::cpu {
namespace {

thread_local bool is_helper_thread = false;

}  // namespace

bool Pool::is_helper() { return is_helper_thread; }

void Pool::run(Booking*& booking, int threads, int64_t tasks, Team::Body body) {
  threads = static_cast<int>(std::min<int64_t>({threads, tasks, cores_}));
  if (!booking || threads > booking->wish) {
    const std::lock_guard lock(mutex_);
    if (!booking) {
      booking = &unused_booking();
      booking->team.set_held(true);
      ++callers_;
    }
    booking->wish = threads;
    divide();
  }
  booking->team.run(threads, tasks, body);
}

void Pool::release(Booking& booking) {
  const std::lock_guard lock(mutex_);
  booking.team.set_held(false);
  booking.wish = 0;
  if (--callers_ > 0) divide();
}

/// The first, so that a lone caller gets the team of its last run, with every helper in the seat that it had.
Pool::Booking& Pool::unused_booking() {
  const auto unused = std::ranges::find(bookings_, 0, &Booking::wish);
  return unused != bookings_.end() ? *unused : bookings_.emplace_back(cores_);
}

void Pool::divide() {
  // Each caller occupies a core itself. The others are dealt round, as far as each team's wish.
  int spare = std::max(0, cores_ - callers_), greatest_wish = 0;
  for (Booking& booking : bookings_) {
    booking.share = 1;
    greatest_wish = std::max(greatest_wish, booking.wish);
  }
  for (int size = 2; size <= greatest_wish && spare > 0; ++size) {
    for (Booking& booking : bookings_) {
      if (booking.wish < size || spare == 0) continue;
      booking.share = size;
      --spare;
    }
  }

  // Helpers that nobody else wants stay where they are, since a later loop may well want them there.
  int seats = 0;
  bool has_grown = false;
  for (Booking& booking : bookings_) {
    const int kept = std::clamp(booking.team.size() - booking.share, 0, spare);
    spare -= kept;
    has_grown = has_grown || booking.share > booking.team.size();
    booking.team.resize(booking.share + kept);
    seats += booking.team.size() - 1;
  }
  if (!has_grown) return;
  start_helpers(seats);
  has_vacancy_.notify_all();
}

void Pool::start_helpers(int count) {
  try {
    for (; helpers_ < count; ++helpers_) std::thread([this] { help(); }).detach();
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the others do the work of a vacant seat
  }
}

void Pool::help() {
  is_helper_thread = true;
  std::unique_lock lock(mutex_);
  for (;;) {
    Team* team = nullptr;
    std::optional<int> seat;
    has_vacancy_.wait(lock, [&] {
      for (auto booking = bookings_.begin(); !seat && booking != bookings_.end(); ++booking) {
        team = &booking->team;
        seat = team->take_vacant_seat();
      }
      return seat.has_value();
    });
    lock.unlock();
    team->serve(*seat);
    lock.lock();
    team->vacate(*seat);
  }
}

}  // namespace cotan::cpu
