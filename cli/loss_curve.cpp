// Draws the losses in eighths of a character's height.
#include "loss_curve.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <span>

namespace cotan::cli {
namespace {

constexpr int kRows = 10;
constexpr size_t kMostColumns = 60;
constexpr size_t kAxisWidth = 9;
constexpr const char* kEighths[] = {" ", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};

double mean_of_finite(std::span<const double> losses) {
  double sum = 0, count = 0;
  for (const double loss : losses) {
    if (!std::isfinite(loss)) continue;
    sum += loss;
    ++count;
  }
  return count > 0 ? sum / count : 0;
}

}  // namespace

Strings draw_curve(const std::vector<double>& losses, int64_t first_step) {
  std::vector<double> columns(std::min(losses.size(), kMostColumns));
  double top = 0;
  for (size_t i = 0; i < columns.size(); ++i) {
    const size_t begin = i * losses.size() / columns.size(), end = (i + 1) * losses.size() / columns.size();
    columns[i] = mean_of_finite(std::span(losses).subspan(begin, end - begin));
    top = std::max(top, columns[i]);
  }
  if (top == 0) return {};
  Strings lines;
  for (int row = kRows; row-- > 0;) {
    lines.push_back(fmt::format("{:7.3g} │", top * (row + 1) / kRows));
    for (const double loss : columns)
      lines.back() += kEighths[std::clamp(std::lround((loss / top * kRows - row) * 8), 0L, 8L)];
  }
  const std::string last = fmt::format("step {}", first_step + std::ssize(losses) - 1);
  lines.push_back(fmt::format("{:>{}}", last, columns.size() + kAxisWidth));
  return lines;
}

}  // namespace cotan::cli
