// Tells classes from numbers, and reads either.
#include "data/targets.h"

#include <atomic>
#include <cmath>
#include <mutex>
#include <set>

#include "data/in_parallel.h"
#include "data/labels.h"
#include "data/spelling.h"
#include "ir/fail.h"

namespace cotan::data {
namespace {

// A few labels may all be rare, in a tiny table. With more, it is a column of texts or of keys.
constexpr int64_t kFewLabels = 10;

constexpr std::string_view kSpreadsheetErrors[] = {"#N/A",  "#REF!",  "#VALUE!", "#NAME?",
                                                   "#NUM!", "#NULL!", "#DIV/0!", "#SPILL!"};

/// Welford's, which no large mean can cancel.
struct Moments {
  double count = 0, mean = 0, squares = 0;

  void add(const Moments& other) {
    const double step = other.mean - mean, share = other.count / (count + other.count);
    squares += other.squares + step * step * count * share;
    mean += step * share;
    count += other.count;
  }
};

struct Tally {
  std::string cell;
  int64_t rows = 0, first_row = 0;
};

/// A column's distinct cells, in the order in which they first occur. None if they are more than the limit.
std::vector<Tally> tally(const Table& table, size_t column) {
  std::map<std::string, Tally> by_cell;
  std::mutex mutex;
  std::atomic<bool> are_too_many = false;
  in_runs(table.size(), [&](int64_t /*run*/, int64_t row) {
    if (are_too_many) return;
    const std::string cell = table.row(row)[column];
    const std::lock_guard lock(mutex);
    Tally& entry = by_cell.try_emplace(cell, Tally{cell, 0, row}).first->second;
    ++entry.rows;
    entry.first_row = std::min(entry.first_row, row);
    are_too_many = std::ssize(by_cell) > kMostLabels;
  });
  if (are_too_many) return {};
  std::vector<Tally> tallies;
  for (auto& [cell, entry] : by_cell) tallies.push_back(std::move(entry));
  std::ranges::sort(tallies, {}, &Tally::first_row);
  return tallies;
}

/// Whether a number's value would lose some of what is written: "007", a key of 20 digits, or section "1.10".
bool may_be_code(std::string_view numeral, double value) {
  const bool is_whole = value == std::floor(value);
  return is_whole ? is_digits(numeral) : numeral.ends_with('0');
}

class TargetColumn {
 public:
  TargetColumn(const Table& table, size_t column, Corpus& corpus)
      : table_(table),
        column_(column),
        corpus_(corpus),
        source_(fmt::format("the column {} of {}", excerpt(table.columns()[column]), table.path().string())),
        is_numeric_(holds_numbers(table, column)),
        tallies_(tally(table, column)) {}

  bool holds_classes() const {
    if (!is_numeric_) {
      require_one_label_in_each_row();
      require_labels_repeat();
      return true;
    }
    if (tallies_.empty()) return false;
    const std::vector<std::string>& own = corpus_.preprocessing.labels;
    if (!own.empty() && std::ranges::count(classes_among(own, spellings()), -1) == 0) return true;

    std::set<double> values;
    for (const Tally& each : tallies_) values.insert(number_in(each));
    if (std::ranges::any_of(values, [](double value) { return value != std::floor(value); })) return false;
    const double lowest = *values.begin(), highest = *values.rbegin();
    const int64_t count = std::ssize(values);
    const bool are_consecutive = std::abs(lowest) <= 1 && highest - lowest == count - 1;
    const bool repeat = table_.size() >= 2 * count, are_codes = count <= 2 || (are_consecutive && repeat);
    if (!are_codes && !repeat) return false;  // nobody would take prices for classes
    corpus_.remarks.push_back(fmt::format(
        "The whole numbers from {} to {} in {} are taken as {}", lowest, highest, source_,
        are_codes ? "classes; for amounts, say --loss mse" : "amounts; for classes, say --loss cross-entropy"));
    return are_codes;
  }

  TargetReader as_classes() const {
    require(!tallies_.empty(), "{} has more than {} labels, which is the limit", source_, kMostLabels);
    const std::vector<int32_t> classes = settle_labels(spellings(), source_, corpus_);
    corpus_.preprocessing.targets = {{table_.columns()[column_]}};
    std::map<std::string, int32_t> by_cell;
    for (size_t index = 0; index < classes.size(); ++index) by_cell[tallies_[index].cell] = classes[index];
    return [column = column_, by_cell = std::move(by_cell)](const Cells& cells, int64_t /*row*/, Example& example) {
      example.label = by_cell.at(cells[column]);
    };
  }

 private:
  double number_in(const Tally& each) const {
    try {
      return table_.number(each.cell, each.first_row, column_);
    } catch (const Error& error) {
      if (trimmed(each.cell).empty()) throw;
      fail(error.kind(), "{}. If that column holds labels, say --loss cross-entropy", error.what());
    }
  }

  void require_one_label_in_each_row() const {
    for (const Tally& each : tallies_) {
      const std::string_view cell = trimmed(each.cell);
      if (!cell.starts_with('[') || !cell.ends_with(']') || cell.find(',') == std::string_view::npos) continue;
      fail(ErrorKind::BadFile,
           "{}: {} has a list, but a row can have only one label. To make each list a class, say --loss "
           "cross-entropy",
           table_.place(each.first_row), excerpt(table_.columns()[column_]));
    }
  }

  void require_labels_repeat() const {
    const int64_t count = tallies_.empty() ? table_.size() : std::ssize(tallies_);
    require(count <= kFewLabels || 2 * count <= table_.size(),
            "{} has another text in most rows, so it holds no labels. If it does, say --loss cross-entropy. For "
            "pairs, name both columns with --text; for a decoder's answers, say --loss next-token",
            source_);
  }

  void require_is_label(const std::string& name, const Tally& each) const {
    const bool is_empty = family_of(name).empty();
    if (!is_empty && std::ranges::count(kSpreadsheetErrors, name) == 0) return;
    fail(ErrorKind::BadFile, "{}: the label in {} is {}{}; fill it in, or remove the row", table_.place(each.first_row),
         excerpt(table_.columns()[column_]), is_empty ? "empty" : "a spreadsheet's error, " + name,
         each.rows > 1 ? fmt::format(", as it is in {}", counted(each.rows - 1, "later row")) : "");
  }

  /// "1.0" is the label "1", unless the model spells it so.
  std::vector<Spelling> spellings() const {
    const std::set<std::string> own(corpus_.preprocessing.labels.begin(), corpus_.preprocessing.labels.end());
    std::vector<Spelling> result;
    for (const Tally& each : tallies_) {
      std::string name = composed(trimmed(each.cell));
      require_is_label(name, each);
      if (is_numeric_ && Table::is_number(name) && !own.contains(name)) {
        const double value = table_.number(name, each.first_row, column_) + 0.0;  // the sum makes -0 plain
        if (!may_be_code(name, value)) name = fmt::format("{}", value);
      }
      result.push_back({name, family_of(name), each.rows, table_.place(each.first_row)});
    }
    return result;
  }

  const Table& table_;
  size_t column_;
  Corpus& corpus_;
  std::string source_;
  bool is_numeric_;
  std::vector<Tally> tallies_;
};

bool are_same_columns(const Table& table, const std::vector<size_t>& columns, const std::vector<NumberColumn>& own) {
  return std::ranges::equal(columns, own,
                            [&](size_t column, const NumberColumn& known) { return table.find(known.name) == column; });
}

}  // namespace

Standardiser::Standardiser(Table table, std::vector<size_t> columns, const std::vector<NumberColumn>& own,
                           bool is_for_evaluation)
    : table_(std::move(table)), columns_(std::move(columns)), statistics_(columns_.size()) {
  if (are_same_columns(table_, columns_, own)) {
    statistics_ = own;
    return;
  }
  if (is_for_evaluation && !own.empty()) {
    require(own.size() == columns_.size(), "the model was tuned on {} where {} are given",
            counted(std::ssize(own), "column"), columns_.size());
    statistics_ = own;
  }
  for (size_t index = 0; index < columns_.size(); ++index) statistics_[index].name = table_.columns()[columns_[index]];
  if (!is_for_evaluation) measure();
}

void Standardiser::measure() {
  std::vector<std::vector<Moments>> runs(run_count(table_.size()), std::vector<Moments>(columns_.size()));
  in_runs(table_.size(), [&](int64_t run, int64_t row) {
    const Cells cells = table_.row(row);
    for (size_t index = 0; index < columns_.size(); ++index)
      runs[run][index].add({1, table_.number(cells[columns_[index]], row, columns_[index])});
  });
  for (size_t index = 0; index < columns_.size(); ++index) {
    Moments all;
    for (const std::vector<Moments>& run : runs) all.add(run[index]);
    require(std::isfinite(all.squares), "{}: the numbers in {} are too large", table_.path().string(),
            excerpt(statistics_[index].name));
    statistics_[index].mean = all.mean;
    statistics_[index].deviation = all.squares > 0 ? std::sqrt(all.squares / all.count) : 1;
  }
}

std::vector<float> Standardiser::read(const Cells& cells, int64_t row) const {
  std::vector<float> values;
  for (size_t index = 0; index < columns_.size(); ++index) {
    const auto& [name, mean, deviation] = statistics_[index];
    const double value = (table_.number(cells[columns_[index]], row, columns_[index]) - mean) / deviation;
    if (!(std::abs(value) <= std::numeric_limits<float>::max()))
      fail(ErrorKind::BadFile, "{}: the number in {} is too large for f32", table_.place(row), excerpt(name));
    values.push_back(static_cast<float>(value));
  }
  return values;
}

TargetReader settle_targets(const Table& table, const std::vector<size_t>& columns, std::optional<Objective> wanted,
                            Corpus& corpus) {
  Preprocessing& preprocessing = corpus.preprocessing;
  const bool had_numbers = preprocessing.objective == Objective::Numbers;
  const bool goes_on =
      had_numbers && are_same_columns(table, columns, preprocessing.targets) && holds_numbers(table, columns[0]);
  if (!wanted && (corpus.is_for_evaluation || goes_on)) wanted = preprocessing.objective;
  require(columns.size() == 1 || wanted != Objective::Classes, "classes have one target column, and not {}",
          columns.size());
  if (columns.size() == 1 && wanted != Objective::Numbers) {
    const TargetColumn column(table, columns[0], corpus);
    if (wanted || column.holds_classes()) return column.as_classes();
  }

  if (!had_numbers) preprocessing.targets.clear();
  const Standardiser standardiser(table, columns, preprocessing.targets, corpus.is_for_evaluation);
  preprocessing.objective = Objective::Numbers;
  preprocessing.targets = standardiser.statistics();
  preprocessing.labels.clear();
  preprocessing.is_multi_label = false;
  return [standardiser](const Cells& cells, int64_t row, Example& example) {
    example.targets = standardiser.read(cells, row);
  };
}

}  // namespace cotan::data
