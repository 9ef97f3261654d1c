// Classes of characters, cases, and the normal forms, from utf8proc's tables.
#include "text/unicode.h"

#include <utf8proc.h>

#include <optional>

namespace cotan::text {
namespace {

constexpr int kLongestDecomposition = 18;        // of U+FDFA
constexpr int32_t kFirstCombining = 0x300;       // nothing before it is the second of a composed pair
constexpr int32_t kBeforeHangulFinals = 0x11A7;  // a vowel, which utf8proc 2.8 takes for an empty final, and drops

utf8proc_category_t category(char32_t code) { return utf8proc_category(static_cast<int32_t>(code)); }

struct Point {
  int32_t code;
  int combining_class;
  Origin origin;
};
using Points = std::vector<Point>;

Points decompose(const TracedText& text, bool compatible) {
  const auto options = static_cast<utf8proc_option_t>(UTF8PROC_DECOMPOSE | (compatible ? UTF8PROC_COMPAT : 0));
  Points points;
  points.reserve(text.size());
  for (const Character c : Characters(text.bytes())) {
    int32_t parts[kLongestDecomposition] = {static_cast<int32_t>(c.code)};
    const auto count = utf8proc_decompose_char(parts[0], parts, kLongestDecomposition, options, nullptr);
    for (int i = 0; i < count; ++i)
      points.push_back({parts[i], utf8proc_get_property(parts[i])->combining_class, text.origin(c.begin)});
  }
  return points;
}

void order_marks(Points& points) {
  const auto is_starter = [](const Point& point) { return point.combining_class == 0; };
  for (auto run = points.begin(); run != points.end();) {
    run = std::find_if_not(run, points.end(), is_starter);
    const auto end = std::find_if(run, points.end(), is_starter);
    if (end - run > 1) std::ranges::stable_sort(run, end, {}, &Point::combining_class);
    run = end;
  }
}

std::optional<int32_t> compose_pair(int32_t starter, int32_t next) {
  if (next < kFirstCombining || next == kBeforeHangulFinals) return {};
  int32_t pair[] = {starter, next};
  constexpr auto kOptions = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
  return utf8proc_normalize_utf32(pair, 2, kOptions) == 1 ? std::optional(pair[0]) : std::nullopt;
}

void compose(Points& points) {
  size_t kept = 0;
  Point* starter = nullptr;
  for (const Point point : points) {
    const bool reaches_starter =
        starter && (starter == &points[kept - 1] || points[kept - 1].combining_class < point.combining_class);
    if (const auto composed = reaches_starter ? compose_pair(starter->code, point.code) : std::nullopt) {
      *starter = {*composed, 0, std::max(starter->origin, point.origin)};
      continue;
    }
    if (point.combining_class == 0) starter = &points[kept];
    points[kept++] = point;
  }
  points.resize(kept);
}

}  // namespace

bool is_white_space(char32_t code) {
  if (code < 0xA0) return code == ' ' || (code >= '\t' && code <= '\r') || code == 0x85;
  return category(code) >= UTF8PROC_CATEGORY_ZS && category(code) <= UTF8PROC_CATEGORY_ZP;
}

bool is_word_character(char32_t code) {
  const bool is_joiner = code == 0x200C || code == 0x200D;
  return (category(code) >= UTF8PROC_CATEGORY_LU && category(code) <= UTF8PROC_CATEGORY_NL) ||
         category(code) == UTF8PROC_CATEGORY_PC || is_joiner;
}

bool is_mark(char32_t code) { return category(code) >= UTF8PROC_CATEGORY_MN && category(code) <= UTF8PROC_CATEGORY_ME; }

bool is_nonspacing_mark(char32_t code) { return category(code) == UTF8PROC_CATEGORY_MN; }

bool is_control(char32_t code) { return category(code) >= UTF8PROC_CATEGORY_CC; }

std::string lowercase(char32_t code) {
  if (code == U'\u0130') return "i\u0307";  // the one character whose lower case is two
  return to_utf8(utf8proc_tolower(static_cast<int32_t>(code)));
}

TracedText to_normal_form(const TracedText& text, NormalForm form) {
  if (is_ascii(text.bytes())) return text;
  Points points = decompose(text, form.compatible);
  order_marks(points);
  if (form.composed) compose(points);
  TracedText result;
  for (const Point& point : points) result.append(to_utf8(point.code), point.origin);
  return result;
}

}  // namespace cotan::text
