// Importers for the ops that read the characters of strings. But for `StringConcat` they work on the host while the
// graph is built, so their text is part of the signature.
#include <utf8proc.h>

#include <bit>
#include <cstring>
#include <unordered_set>
#include <utility>

#include "cotan/boundary.h"
#include "formats/onnx/import/key_table.h"
#include "formats/onnx/import/prepared.h"
#include "formats/onnx/import/strings.h"
#include "text/pattern.h"

namespace cotan::onnx {
namespace {

Strings known_text(const Call& op) {
  Strings texts = known_strings(op, 0);
  for (const std::string& each : texts) text::require_utf8(each, "a string");
  return texts;
}

Items string_concat(const Call& op) {
  const Value &a = strings_input(op, 0), &b = strings_input(op, 1);
  const int64_t width = a.shape()[-1] + b.shape()[-1];
  const Value first = with_width(a, width), second = with_width(b, width);
  const Shape shape = broadcast_shapes(first.shape(), second.shape(), op.check);
  const Value length = sum(cast(not_equal(a, 0), DType::I32), {-1}, {.keep_dims = true});
  // Places before the second string are negative, and so read the zeros at its end.
  const Value places = broadcast_to(op.graph.iota({width}, 0, DType::I32) - length, shape);
  return {as_strings(first | gather_along(broadcast_to(second, shape), places, -1))};
}

/// The pieces of each string of the input along a new last axis, which `filler` fills up.
Item pieces_item(const Call& op, const std::vector<Strings>& pieces, const std::string& filler) {
  size_t most = 0;
  for (const Strings& own : pieces) most = std::max(most, own.size());
  check_table(op.node.op_type, static_cast<double>(most * pieces.size()));
  Strings all;
  for (const Strings& own : pieces) {
    all.insert(all.end(), own.begin(), own.end());
    all.insert(all.end(), most - own.size(), filler);
  }
  Ints sizes = shape_of_strings(strings_input(op, 0)).to_vector();
  sizes.push_back(static_cast<int64_t>(most));
  return constant_item(op, from_strings(all, sizes), true);
}

Strings split_at_spaces(std::string_view rest, int64_t splits) {
  constexpr std::string_view kSpaces = " \t\n\v\f\r";
  rest = rest.substr(0, rest.find_last_not_of(kSpaces) + 1);
  Strings pieces;
  while (!rest.empty()) {
    rest.remove_prefix(rest.find_first_not_of(kSpaces));
    pieces.emplace_back(rest.substr(0, std::ssize(pieces) == splits ? rest.size() : rest.find_first_of(kSpaces)));
    rest.remove_prefix(pieces.back().size());
  }
  return pieces;
}

Strings split_at(std::string_view rest, const std::string& delimiter, int64_t splits) {
  Strings pieces;
  if (rest.empty()) return pieces;
  for (size_t end = 0; std::ssize(pieces) != splits && (end = text::find_part(rest, delimiter)) != text::kNowhere;) {
    pieces.emplace_back(rest.substr(0, end));
    rest.remove_prefix(end + delimiter.size());
  }
  pieces.emplace_back(rest);
  return pieces;
}

Items string_split(const Call& op) {
  const std::string delimiter = op.text("delimiter", "");
  const int64_t splits = op.integer("maxsplit", -1);
  std::vector<Strings> pieces;
  Ints counts;
  for (const std::string& each : known_text(op)) {
    pieces.push_back(delimiter.empty() ? split_at_spaces(each, splits) : split_at(each, delimiter, splits));
    counts.push_back(std::ssize(pieces.back()));
  }
  return {pieces_item(op, pieces, ""), op.graph.constant(Tensor(counts, shape_of_strings(strings_input(op, 0))))};
}

std::string with_case(std::string_view string, utf8proc_int32_t (*change)(utf8proc_int32_t)) {
  std::string changed;
  for (const text::Character each : text::Characters(string))
    changed += text::to_utf8(change(static_cast<utf8proc_int32_t>(each.code)));
  return changed;
}

Items string_normalizer(const Call& op) {
  const Shape shape = shape_of_strings(strings_input(op, 0));
  op.check(shape.rank() == 1 || (shape.rank() == 2 && shape[0] == 1), "its input is {}, and not one row", shape);
  const std::string locale = op.text("locale", "");
  if (locale.starts_with("tr") || locale.starts_with("az")) op.refuse("the cases of Turkic locales are not supported");
  const bool heeds_case = op.flag("is_case_sensitive");
  const auto compared = [&](const std::string& word) { return heeds_case ? word : with_case(word, utf8proc_tolower); };
  std::unordered_set<std::string> stop_words;
  for (const std::string& word : op.texts("stopwords")) {
    text::require_utf8(word, "a stop word", ErrorKind::BadFile);
    stop_words.insert(compared(word));
  }
  const size_t change = op.choice("case_change_action", {"NONE", "LOWER", "UPPER"});
  Strings kept;
  for (const std::string& word : known_text(op)) {
    if (!stop_words.empty() && stop_words.contains(compared(word))) continue;
    kept.push_back(change == 0 ? word : with_case(word, change == 1 ? utf8proc_tolower : utf8proc_toupper));
  }
  if (kept.empty()) kept.emplace_back();
  return {constant_item(op, from_strings(kept, shape.with(-1, std::ssize(kept))), true)};
}

Value regex_full_match(const Call& op) {
  text::Search search(prepared(op, [&] {
    text::Pattern::ascii_regex(op.text("pattern"));  // it must be whole without the brackets
    return text::Pattern::ascii_regex(fmt::format("\\A(?:{})\\z", op.text("pattern")));
  }));
  Ints matches;
  for (const std::string& each : known_text(op)) matches.push_back(!search.find_all(each).empty());
  return op.graph.constant(Tensor(matches, shape_of_strings(strings_input(op, 0))).cast(DType::Bool));
}

/// ONNX Runtime takes the longest match and PCRE2 the first, which can differ where a pattern offers a choice.
text::Pattern token_pattern(const Call& op) {
  const std::string pattern = op.text("tokenexp");
  for (const char* choice : {"|", "*?", "+?", "??", "}?"}) {
    if (pattern.find(choice) != std::string::npos)
      op.refuse(fmt::format("a tokenexp with {} is not supported", choice));
  }
  return text::Pattern::ascii_regex(pattern == "." ? "(?s)." : pattern);
}

Items tokenizer(const Call& op) {
  text::Search search(prepared(op, [&] { return token_pattern(op); }));
  const int64_t shortest = std::max<int64_t>(op.integer("mincharnum"), 1);
  std::vector<Strings> tokens;
  for (const std::string& each : known_text(op)) {
    Strings& own = tokens.emplace_back();
    for (const text::Extent match : search.find_all(each)) {
      if (std::cmp_greater_equal(text::count_characters(match.in(each)), shortest)) own.emplace_back(match.in(each));
    }
  }
  return {pieces_item(op, tokens, op.text("pad_value"))};
}

/// MurmurHash3 of 32 bits, with which scikit-learn hashes features.
uint32_t murmur_hash(std::string_view bytes, uint32_t hash) {
  constexpr size_t kWord = sizeof(uint32_t);
  for (size_t start = 0; start < bytes.size(); start += kWord) {
    const std::string_view part = bytes.substr(start, kWord);
    uint32_t word = 0;
    std::memcpy(&word, part.data(), part.size());
    hash ^= std::rotl(word * 0xcc9e2d51, 15) * 0x1b873593;
    if (part.size() == kWord) hash = std::rotl(hash, 13) * 5 + 0xe6546b64;
  }
  hash ^= static_cast<uint32_t>(bytes.size());
  hash = (hash ^ (hash >> 16)) * 0x85ebca6b;
  hash = (hash ^ (hash >> 13)) * 0xc2b2ae35;
  return hash ^ (hash >> 16);
}

/// Of strings, or of the bytes of numbers.
Value hashes(const Call& op) {
  const Value& text = op.item(0).strings;
  Strings keys = text ? known_strings(op, 0) : Strings();
  if (const Tensor numbers = text ? Tensor() : op.known(0)) {
    const size_t size = size_of(numbers.dtype());
    for (size_t start = 0; start < numbers.byte_count(); start += size)
      keys.emplace_back(static_cast<const char*>(numbers.raw()) + start, size);
  }
  Tensor result = Tensor::empty(text ? shape_of_strings(text) : op[0].shape(), DType::U32);
  const auto seed = static_cast<uint32_t>(op.integer("seed", 0));
  std::ranges::transform(keys, result.mutable_data<uint32_t>().begin(),
                         [&](const std::string& key) { return murmur_hash(key, seed); });
  return op.graph.constant(op.flag("positive", true) ? result : result.cast(DType::I32));
}

constexpr Importer kImporters[] = {
    {"MurmurHash3", hashes, "x", "positive seed", kMicrosoftDomain},
    {"RegexFullMatch", regex_full_match, "x", "pattern"},
    {"StringConcat", string_concat, "a b"},
    {"StringNormalizer", string_normalizer, "x", "case_change_action is_case_sensitive locale stopwords"},
    {"StringSplit", string_split, "x", "delimiter maxsplit"},
    {"Tokenizer", tokenizer, "x", "mark=0 mincharnum pad_value tokenexp", kMicrosoftDomain},
};

}  // namespace

Importers text_importers() { return kImporters; }

}  // namespace cotan::onnx
