// Matches the data's labels with the model's, or makes new ones of them.
#include "data/labels.h"

#include <charconv>

#include "data/spelling.h"
#include "ir/fail.h"
#include "ir/format.h"
#include "text/unicode.h"

namespace cotan::data {
namespace {

using Classes = std::vector<int32_t>;

constexpr int32_t kUnknown = -1;
// Among classes with so many rows on average, one with a single row is likely a typo.
constexpr int64_t kAmpleRows = 10;

std::optional<int32_t> whole_number(std::string_view name) {
  int32_t number = 0;
  const auto [end, error] = std::from_chars(name.data(), name.data() + name.size(), number);
  return error == std::errc() && end == name.data() + name.size() ? std::optional(number) : std::nullopt;
}

bool are_known(const Classes& classes) { return std::ranges::count(classes, kUnknown) == 0; }

/// Each spelling as a class's number, if that is below `count`.
Classes as_codes(const std::vector<Spelling>& spellings, int64_t count) {
  Classes classes;
  for (const Spelling& spelling : spellings) {
    const int32_t code = whole_number(spelling.name).value_or(kUnknown);
    classes.push_back(code >= 0 && code < count ? code : kUnknown);
  }
  return classes;
}

/// For a model whose labels are words, data may give their numbers. Data to train on must then have all of them, or it
/// may well mean other things.
std::optional<Classes> by_models_numbers(const std::vector<Spelling>& spellings, const std::string& source,
                                         Corpus& corpus) {
  const std::vector<std::string>& labels = corpus.preprocessing.labels;
  if (std::ranges::any_of(labels, [](const std::string& label) { return whole_number(label).has_value(); })) return {};
  Classes classes = as_codes(spellings, std::ssize(labels));
  std::vector<bool> occurs(labels.size());
  if (!are_known(classes)) return {};
  for (const int32_t code : classes) occurs[code] = true;
  if (!corpus.is_for_evaluation && std::ranges::count(occurs, false) > 0) return {};
  corpus.remarks.push_back(fmt::format("The numbers in {} are taken as the model's classes, where 0 is {} and {} is {}",
                                       source, excerpt(labels[0]), labels.size() - 1, excerpt(labels.back())));
  return classes;
}

/// A model that has no labels can only be measured against its outputs' numbers.
Classes by_outputs_numbers(const std::vector<Spelling>& spellings, Corpus& corpus) {
  Classes classes = as_codes(spellings, kMostLabels);
  for (size_t index = 0; index < classes.size(); ++index) {
    require(classes[index] != kUnknown,
            "{}: the model has no names for its classes, so {} must be a class's number. If it is no classifier yet, "
            "train it first",
            spellings[index].first_place, excerpt(spellings[index].name));
  }
  for (int32_t code = 0; code <= std::ranges::max(classes); ++code)
    corpus.preprocessing.labels.push_back(std::to_string(code));
  return classes;
}

/// Each class is called by its commonest spelling. Numbers come first, by value, and then words, by their bytes.
Classes by_new_labels(const std::vector<Spelling>& spellings, Corpus& corpus) {
  std::map<std::string, const Spelling*> commonest;
  for (const Spelling& spelling : spellings) {
    const Spelling*& best = commonest[spelling.family];
    if (!best || spelling.rows > best->rows) best = &spelling;
  }
  std::vector<std::string>& labels = corpus.preprocessing.labels;
  labels.clear();
  corpus.preprocessing.is_multi_label = false;
  for (const auto& [family, spelling] : commonest) labels.push_back(spelling->name);
  std::ranges::sort(labels, {}, [](const std::string& label) {
    const std::optional<int32_t> number = whole_number(label);
    return std::tuple(!number, number.value_or(0), std::string_view(label));
  });
  return classes_among(labels, spellings);
}

Classes choose_labels(const std::vector<Spelling>& spellings, const std::string& source, Corpus& corpus) {
  const std::vector<std::string>& own = corpus.preprocessing.labels;
  if (own.empty())
    return corpus.is_for_evaluation ? by_outputs_numbers(spellings, corpus) : by_new_labels(spellings, corpus);
  if (Classes classes = classes_among(own, spellings); are_known(classes)) return classes;
  if (auto classes = by_models_numbers(spellings, source, corpus)) return *std::move(classes);

  const Classes partly = classes_among(own, spellings);
  const Spelling& other = spellings[std::ranges::find(partly, kUnknown) - partly.begin()];
  if (corpus.is_for_evaluation) {
    fail(ErrorKind::BadFile, "{}: the model has no label {}; {}", other.first_place, excerpt(other.name),
         suggest(other.name, own));
  }
  corpus.remarks.push_back(fmt::format("The model has no label {} ({}), so the data's labels replace its own",
                                       excerpt(other.name), other.first_place));
  return by_new_labels(spellings, corpus);
}

/// Names the first of several.
void remark_on(const std::vector<std::string>& cases, Corpus& corpus) {
  if (cases.empty()) return;
  corpus.remarks.push_back(cases[0] + (cases.size() > 1 ? fmt::format(", and there are {} such", cases.size()) : ""));
}

}  // namespace

bool is_digits(std::string_view name) {
  return !name.empty() && name.find_first_not_of("0123456789") == std::string_view::npos;
}

std::string family_of(std::string_view name) {
  std::string family;
  for (const text::Character c : text::Characters(name))
    if (!text::is_white_space(c.code) && !text::is_control(c.code)) family += text::lowercase(c.code);
  if (is_digits(family)) family.erase(0, std::min(family.find_first_not_of('0'), family.size() - 1));
  return family;
}

Classes classes_among(const std::vector<std::string>& labels, const std::vector<Spelling>& spellings) {
  std::map<std::string, int32_t> by_name, by_family;
  for (int32_t index = 0; index < std::ssize(labels); ++index) {
    const std::string name = composed(labels[index]);
    by_name.emplace(name, index);
    const auto [entry, is_only_one] = by_family.emplace(family_of(name), index);
    if (!is_only_one) entry->second = kUnknown;
  }
  Classes classes;
  for (const Spelling& spelling : spellings) {
    const auto exact = by_name.find(spelling.name), alike = by_family.find(family_of(spelling.name));
    classes.push_back(exact != by_name.end() ? exact->second : alike != by_family.end() ? alike->second : kUnknown);
  }
  return classes;
}

Classes settle_labels(const std::vector<Spelling>& spellings, const std::string& source, Corpus& corpus) {
  corpus.preprocessing.objective = Objective::Classes;
  Classes classes = choose_labels(spellings, source, corpus);
  const std::vector<std::string>& labels = corpus.preprocessing.labels;
  std::map<int32_t, int64_t> rows_by_class;
  int64_t rows = 0;
  for (size_t index = 0; index < classes.size(); ++index) {
    rows_by_class[classes[index]] += spellings[index].rows;
    rows += spellings[index].rows;
  }
  require(corpus.is_for_evaluation || rows_by_class.size() > 1,
          "{} has only the label {}, and a model needs two or more to tell apart", source, excerpt(labels[classes[0]]));

  const bool is_ample = !corpus.is_for_evaluation && rows >= kAmpleRows * std::ssize(rows_by_class);
  std::vector<std::string> respelled, lone;
  for (size_t index = 0; index < classes.size(); ++index) {
    const std::string &name = spellings[index].name, &place = spellings[index].first_place,
                      &label = labels[classes[index]];
    if (name != label && family_of(name) == family_of(label))
      respelled.push_back(fmt::format("The label {} ({}) is taken as {}", excerpt(name), place, excerpt(label)));
    if (is_ample && rows_by_class[classes[index]] == 1)
      lone.push_back(fmt::format("The label {} has only one example ({})", excerpt(name), place));
  }
  remark_on(respelled, corpus);
  remark_on(lone, corpus);
  return classes;
}

}  // namespace cotan::data
