// From the labels that data spells to a model's classes.
#pragma once

#include "data/corpus.h"

namespace cotan::data {

inline constexpr int64_t kMostLabels = 100000;

/// One way in which the data writes a label.
struct Spelling {
  std::string name;
  std::string family;  ///< The spellings that share this are one class.
  int64_t rows = 0;
  std::string first_place;
};

bool is_digits(std::string_view name);

/// What labels have in common that differ only in letter case, white space or a number's leading zeros, which
/// spreadsheets drop. Signs count, as in "A-" and "-1".
std::string family_of(std::string_view name);

/// The class of each spelling among `labels`, or -1 if it has none.
std::vector<int32_t> classes_among(const std::vector<std::string>& labels, const std::vector<Spelling>& spellings);

/// Gives the class of each spelling, and the corpus its labels: the model's own if the data has no others.
/// The spellings come in the order in which they first occur. `source` is for messages.
std::vector<int32_t> settle_labels(const std::vector<Spelling>& spellings, const std::string& source, Corpus& corpus);

}  // namespace cotan::data
