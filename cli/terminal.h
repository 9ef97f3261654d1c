// Text for people: results on standard output, and remarks and progress on standard error.
#pragma once

#include <string_view>

#include "verb.h"

namespace cotan::cli {

/// Escapes control characters, newline too, and whatever is not UTF-8, since names come from files that nobody has
/// vetted.
std::string printable(std::string_view text);
/// A line on standard output, made printable.
void print(std::string_view line);
/// Running text on standard output, at once. It is made printable, but keeps its tabs and line ends.
/// Throws if it cannot be written.
void print_piece(std::string_view text);
/// A line on standard error, made printable.
void say(std::string_view line);

/// While it lives, ranks other than 0 print nothing.
class OnlyFirstRankPrints {
 public:
  OnlyFirstRankPrints();
  OnlyFirstRankPrints(const OnlyFirstRankPrints&) = delete;
  OnlyFirstRankPrints& operator=(const OnlyFirstRankPrints&) = delete;
  ~OnlyFirstRankPrints();
};

/// Rows in aligned columns, on standard output.
void print_table(const std::vector<Strings>& rows, std::string_view indent = "  ");

std::string join(const Strings& parts, std::string_view separator);
/// Empty pieces are kept.
Strings split(std::string_view text, char separator);

std::string format_count(double count);      ///< "11.7 M"
std::string format_bytes(double bytes);      ///< "44.6 MiB"
std::string format_seconds(double seconds);  ///< "850 us", "12.9 ms", "3.20 s", "4m 05s"

/// Seconds on a clock that never goes back.
double now();

/// A bar with the time left on a terminal, and otherwise a plain line every few seconds. Short work shows nothing.
class ProgressBar {
 public:
  /// `done` is where resumed work starts.
  ProgressBar(std::string label, int64_t total, int64_t done = 0);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() { clear(); }

  /// Cheap to call at every step. `detail` is such as "loss 1.32".
  void update(int64_t done, std::string_view detail = "");
  /// Takes the bar off the screen until the next update, so that something else can be printed.
  void clear();

 private:
  std::string label_;
  int64_t total_, first_;
  bool is_terminal_;
  bool is_drawn_ = false;
  double start_, shown_;
};

}  // namespace cotan::cli
