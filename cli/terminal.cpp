// Escaping, tables, units and the progress bar.
#include "terminal.h"

#include <cotan/parallel.h>
#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <cstdio>
#include <cstdlib>

namespace cotan::cli {
namespace {

constexpr double kRedrawSeconds = 0.1;
constexpr double kPlainLineSeconds = 5;  // often enough to show life, and seldom enough to keep a log readable
constexpr int kBarColumns = 24;

bool is_quiet = false;

bool is_continuation(char byte) { return (byte & 0xC0) == 0x80; }

/// The bytes of the first character, or 0 if they are not UTF-8.
size_t character_length(std::string_view text) {
  const auto first = static_cast<unsigned char>(text[0]);
  if (first < 0x80) return 1;
  const size_t length = std::countl_one(first);
  if (first < 0xC2 || first > 0xF4 || text.size() < length) return 0;
  return std::ranges::all_of(text.substr(1, length - 1), is_continuation) ? length : 0;
}

size_t columns_of(std::string_view text) {
  return text.size() - std::count_if(text.begin(), text.end(), is_continuation);
}

std::string cut_to_screen(std::string line) {
  winsize window{};
  const size_t columns = ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col > 0 ? window.ws_col : 80;
  while (columns_of(line) >= columns) {
    while (is_continuation(line.back())) line.pop_back();
    line.pop_back();
  }
  return line;
}

bool is_interactive() {
  const char* kind = std::getenv("TERM");
  return isatty(STDERR_FILENO) && !(kind && std::string_view(kind) == "dumb");
}

std::string three_digits(double value) { return fmt::format("{:.{}f}", value, value < 9.995 ? 2 : value < 99.95); }

std::string with_unit(double value, double step, std::initializer_list<const char*> units) {
  const char* const* unit = units.begin();
  if (value < step) return fmt::format("{:.0f}{}", value, *unit);
  for (; value >= step && unit + 1 != units.end(); ++unit) value /= step;
  return three_digits(value) + *unit;
}

}  // namespace

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const auto first = static_cast<unsigned char>(text[0]);
    const size_t length = character_length(text);
    if (length == 0 || first < ' ' || first == 0x7F) {
      result += fmt::format("\\x{:02x}", first);
    } else if (first == 0xC2 && (text[1] & 0xE0) == 0x80) {  // the second set of controls
      result += fmt::format("\\u{:04x}", static_cast<unsigned char>(text[1]));
    } else {
      result += text.substr(0, length);
    }
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return result;
}

void print(std::string_view line) {
  if (!is_quiet) std::puts(printable(line).c_str());
}

void print_piece(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const size_t end = std::min({text.find_first_of("\t\n"), text.find("\r\n"), text.size()});
    shown += printable(text.substr(0, end));
    if (end < text.size()) shown += text[end];
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  if (std::fputs(shown.c_str(), stdout) < 0 || std::fflush(stdout) != 0)
    throw std::runtime_error("cannot write to standard output");
}

void say(std::string_view line) {
  if (!is_quiet) std::fputs((printable(line) + "\n").c_str(), stderr);
}

OnlyFirstRankPrints::OnlyFirstRankPrints() { is_quiet = this_rank() > 0; }
OnlyFirstRankPrints::~OnlyFirstRankPrints() { is_quiet = false; }

void print_table(const std::vector<Strings>& rows, std::string_view indent) {
  std::vector<size_t> widths;
  for (const Strings& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], columns_of(printable(row[i])));
  }
  for (const Strings& row : rows) {
    std::string line(indent);
    for (size_t i = 0; i < row.size(); ++i) {
      line += row[i] + std::string(widths[i] + 2 - columns_of(printable(row[i])), ' ');
    }
    print(line.erase(line.find_last_not_of(' ') + 1));
  }
}

std::string join(const Strings& parts, std::string_view separator) {
  std::string text;
  for (size_t i = 0; i < parts.size(); ++i) text.append(i > 0 ? separator : "").append(parts[i]);
  return text;
}

Strings split(std::string_view text, char separator) {
  Strings pieces(1);
  for (const char letter : text) {
    if (letter == separator) {
      pieces.emplace_back();
    } else {
      pieces.back() += letter;
    }
  }
  return pieces;
}

std::string format_count(double count) { return with_unit(count, 1000, {"", " k", " M", " G", " T"}); }
std::string format_bytes(double bytes) { return with_unit(bytes, 1024, {" B", " KiB", " MiB", " GiB", " TiB"}); }

std::string format_seconds(double seconds) {
  if (seconds < 1e-3) return three_digits(seconds * 1e6) + " us";
  if (seconds < 1) return three_digits(seconds * 1e3) + " ms";
  if (seconds < 60) return three_digits(seconds) + " s";
  const auto whole = static_cast<int64_t>(seconds);
  if (whole < 3600) return fmt::format("{}m {:02}s", whole / 60, whole % 60);
  return fmt::format("{}h {:02}m", whole / 3600, whole / 60 % 60);
}

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

ProgressBar::ProgressBar(std::string label, int64_t total, int64_t done)
    : label_(std::move(label)),
      total_(total),
      first_(done),
      is_terminal_(is_interactive()),
      start_(now()),
      shown_(start_) {}

void ProgressBar::update(int64_t done, std::string_view detail) {
  const double time = now();
  if (is_quiet || time - shown_ < (is_terminal_ ? kRedrawSeconds : kPlainLineSeconds)) return;
  shown_ = time;
  Strings parts = {label_};
  if (is_terminal_) {
    parts.emplace_back();
    for (int i = 0; i < kBarColumns; ++i) parts.back() += (i + 1) * total_ <= done * kBarColumns ? "█" : "░";
  }
  parts.push_back(fmt::format("{}/{}", done, total_));
  if (!detail.empty()) parts.emplace_back(detail);
  if (done > first_ && done < total_) {
    const double left = (time - start_) / (done - first_) * (total_ - done);
    parts.push_back((left < 60 ? fmt::format("{:.0f} s", left) : format_seconds(left)) + " left");
  }
  if (!is_terminal_) return say(join(parts, "  "));
  std::fputs(("\r" + cut_to_screen(printable(join(parts, "  "))) + "\x1b[K").c_str(), stderr);
  is_drawn_ = true;
}

void ProgressBar::clear() {
  if (is_drawn_) std::fputs("\r\x1b[K", stderr);
  is_drawn_ = false;
}

}  // namespace cotan::cli
