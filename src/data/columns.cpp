// Chooses a table's columns, or says what the choices are.
#include "data/columns.h"

#include <set>

#include "data/spelling.h"
#include "ir/fail.h"

namespace cotan::data {
namespace {

using Indices = std::vector<size_t>;
using Form = Columns::Form;

constexpr int64_t kSampledRows = 256;

/// A column's cells from all over the table, but for empty ones.
using Sample = std::vector<std::string>;

std::vector<Sample> samples_of(const Table& table) {
  const int64_t count = std::min(table.size(), kSampledRows);
  std::vector<Sample> samples(table.columns().size());
  for (int64_t index = 0; index < count; ++index) {
    std::vector<std::string> cells = table.row(index * table.size() / count);
    for (size_t column = 0; column < cells.size(); ++column)
      if (!trimmed(cells[column]).empty()) samples[column].push_back(std::move(cells[column]));
  }
  return samples;
}

bool is_mostly(const Sample& sample, bool (*test)(std::string_view)) {
  return 2 * std::ranges::count_if(sample, test) > std::ssize(sample);
}

/// Keys and dates have none. Scripts without spaces are beyond ASCII.
bool has_words(std::string_view cell) {
  const auto is_beyond_ascii = [](char c) { return static_cast<uint8_t>(c) > 0x7F; };
  return std::ranges::any_of(cell, is_beyond_ascii) ||
         (trimmed(cell).find(' ') != std::string_view::npos && std::ranges::any_of(cell, is_ascii_letter));
}

/// Labels repeat more than sentences do.
bool is_prose(const Sample& sample) {
  const std::set<std::string_view> distinct(sample.begin(), sample.end());
  return 4 * distinct.size() > sample.size() && is_mostly(sample, has_words);
}

class Chooser {
 public:
  Chooser(const Table& table, const Pipeline& model, const DataOptions& options, Corpus& corpus)
      : table_(table),
        options_(options),
        corpus_(corpus),
        own_(model.preprocessing()),
        is_decoder_(model.is_decoder()) {
    objective_ = options.objective;
    if (!corpus.is_for_evaluation || !own_.objective) return;
    require(!objective_ || objective_ == own_.objective,
            "the model was trained for another objective, so leave out objective (--loss)");
    objective_ = own_.objective;
  }

  Columns choose() {
    const bool has_tokens = corpus_.inputs.kind == ModelInputs::Kind::Tokens;
    require(has_tokens || (objective_ != Objective::Pairs && objective_ != Objective::NextToken),
            "{}, so it can learn classes or numbers, and nothing about texts", corpus_.inputs.description());
    require(is_decoder_ || objective_ != Objective::NextToken, "\"{}\" is no decoder, so it predicts no next token",
            corpus_.inputs.model_name);
    const bool continues_texts =
        objective_ ? objective_ == Objective::NextToken : is_decoder_ && options_.target.empty();
    if (continues_texts) return noting_the_unused(for_next_token());
    require(table_.format() != TableFormat::Text,
            "{} is one text, from which only a decoder can learn the next token; \"{}\" needs a table here, such as a "
            ".csv file whose first line names its columns",
            table_.path().string(), corpus_.inputs.model_name);
    targets_ = choose_targets();
    if (is_decoder_ && !objective_) {
      corpus_.remarks.push_back(fmt::format(
          "The decoder gets a head that predicts {}, and will no longer write text; to teach it to write that "
          "column, say --loss next-token",
          listed(targets_)));
    }
    return noting_the_unused(has_tokens ? for_texts() : for_numbers());
  }

 private:
  std::string listed(const Indices& columns) const {
    std::string text;
    for (const size_t column : columns) text += (text.empty() ? "" : ", ") + excerpt(table_.columns()[column]);
    return text;
  }

  /// Those that have a name, and are none of `taken`.
  Indices others(const Indices& taken) const {
    Indices columns;
    for (size_t column = 0; column < table_.columns().size(); ++column)
      if (!table_.columns()[column].empty() && std::ranges::count(taken, column) == 0) columns.push_back(column);
    return columns;
  }

  [[noreturn]] void ask(std::string_view question) const {
    fail(ErrorKind::InvalidArgument, "{}: {}. Its columns are {}", table_.path().string(), question,
         listed(others({})));
  }

  Indices named(const std::vector<std::string>& names) const {
    Indices columns;
    for (const std::string& name : names) columns.push_back(table_.column(name));
    return columns;
  }

  /// None unless the table has all.
  Indices present(const std::vector<std::string>& names) const {
    const auto exists = [&](const std::string& name) { return table_.find(name).has_value(); };
    return std::ranges::all_of(names, exists) ? named(names) : Indices();
  }

  Columns noting_the_unused(Columns columns) const {
    Indices used = columns.inputs;
    used.insert(used.end(), columns.targets.begin(), columns.targets.end());
    for (const size_t column : used) {
      require(std::ranges::count(used, column) == 1, "{}: the column {} can serve only once, as an input or a target",
              table_.path().string(), listed({column}));
    }
    if (is_inferred_ && options_.has_targets && !others(used).empty())
      corpus_.remarks.push_back(
          fmt::format("Of {}, these columns are not used: {}", table_.path().string(), listed(others(used))));
    if (is_inferred_ && !options_.has_targets) {
      // Nothing tells a bare list of texts from one with a header.
      const bool may_lack_header = table_.format() != TableFormat::JsonLines && others({}).size() == 1;
      corpus_.remarks.push_back(
          fmt::format("Of {}, these columns are read: {}{}", table_.path().string(), listed(used),
                      may_lack_header ? ". If that is a row and not a name, put a header above it" : ""));
    }
    return columns;
  }

  Columns for_next_token() {
    require(options_.has_targets, "\"{}\" continues texts, so it has no answer for each row; use generate",
            corpus_.inputs.model_name);
    Indices inputs = named(options_.text);
    is_inferred_ = inputs.empty();
    const std::vector<std::string> usual[] = {{"messages"}, {"prompt", "completion"}, own_.text_columns, {"text"}};
    for (const std::vector<std::string>& names : usual)
      if (inputs.empty() && options_.target.empty()) inputs = present(names);
    if (inputs.empty() && others(named(options_.target)).size() == 1) inputs = others(named(options_.target));
    for (const size_t completion : named(options_.target)) inputs.push_back(completion);
    if (inputs.size() <= options_.target.size() || inputs.size() > 2) {
      ask("a decoder learns from the column \"messages\", from \"prompt\" and \"completion\", or from \"text\"; name "
          "other columns with text (--text QUESTION,ANSWER), or for a classifier the labels with target (--target)");
    }
    if (inputs.size() == 2) return {Form::Completion, inputs};
    const bool is_chat = table_.format() != TableFormat::Text &&
                         (inputs == present({"messages"}) || is_conversation(table_.row(0)[inputs[0]]));
    return {is_chat ? Form::Chat : Form::Text, inputs};
  }

  Indices choose_targets() const {
    if (!options_.has_targets) return {};
    if (objective_ == Objective::Pairs) {
      require(options_.target.empty(), "pairs of texts have no target (--target): each text's match is its target");
      return {};
    }
    if (!options_.target.empty()) return named(options_.target);
    if (Indices own = present(names_of(own_.targets)); !own.empty()) return own;
    Indices usual;
    for (const char* name : {"label", "labels", "target"})
      if (const auto column = table_.find(name)) usual.push_back(*column);
    if (usual.size() > 1) ask_for_target();
    return usual;
  }

  [[noreturn]] void ask_for_target() const { ask("name the column to predict with target (--target)"); }

  Columns for_texts() {
    const bool has_pairs = options_.has_targets && targets_.empty();
    if (has_pairs && objective_.value_or(Objective::Pairs) != Objective::Pairs) ask_for_target();
    Indices inputs = named(options_.text);
    // The columns of pairs are no one input, nor the other way round.
    if (inputs.empty() && has_pairs == (own_.objective == Objective::Pairs)) inputs = present(own_.text_columns);
    if (inputs.empty()) inputs = has_pairs ? infer_pairs() : infer_input();

    if (has_pairs) {
      if (inputs.size() == 1 && !objective_) ask_for_target();
      if (inputs.size() < 2 || inputs.size() > 3)
        ask("pairs are two columns of texts, and perhaps a third that does not match; name them with text (--text)");
      return {Form::Candidates, inputs};
    }
    if (inputs.size() > (objective_ == Objective::Pairs ? 1 : 2))
      ask(objective_ == Objective::Pairs ? "an embedding is of one text" : "an input is one text or two, and no more");
    const size_t tuned_on = own_.objective == Objective::Pairs ? 0 : own_.text_columns.size();
    if (corpus_.is_for_evaluation && tuned_on > 0 && inputs.size() != tuned_on)
      ask(fmt::format("the model was tuned on {} in each row; name as many with text (--text)",
                      counted(tuned_on, "text")));
    return {Form::Input, inputs, targets_};
  }

  bool is_numeric(size_t column) const { return is_mostly(samples_[column], Table::is_number); }

  Indices with_words() const {
    Indices columns = others(targets_);
    std::erase_if(columns, [&](size_t column) { return samples_[column].empty() || is_numeric(column); });
    return columns;
  }

  bool are_prose(const Indices& columns) const {
    return std::ranges::all_of(columns, [&](size_t column) { return is_prose(samples_[column]); });
  }

  /// Unless pairs were asked for, any other column could be a target that was forgotten.
  Indices infer_pairs() {
    is_inferred_ = true;
    Indices columns = with_words();
    if (objective_ ? columns.size() < 3 || are_prose(columns) : columns == others({}) && are_prose(columns))
      return columns;
    ask("name the column to predict with target (--target), or the columns of pairs with text (--text)");
  }

  Indices infer_input() {
    is_inferred_ = true;
    Indices columns = with_words();
    const bool may_be_pair = options_.has_targets && columns.size() == 2 && are_prose(columns);
    if (columns.size() == 1 || may_be_pair) return columns;
    if (Indices usual = present({"text"}); !usual.empty()) return usual;
    ask("name the column of texts with text (--text)");
  }

  Columns for_numbers() {
    if (options_.has_targets && targets_.empty()) ask_for_target();
    const Indices own = present(names_of(own_.number_columns));
    Indices inputs = named(options_.features);
    if (inputs.empty() || std::ranges::is_permutation(inputs, own)) inputs = own;
    if (inputs.empty()) {
      // Other columns in their place would be a guess.
      if (corpus_.is_for_evaluation) named(names_of(own_.number_columns));
      is_inferred_ = true;
      inputs = others(targets_);
      std::erase_if(inputs, [&](size_t column) { return !is_numeric(column); });
    }
    const int64_t wanted = corpus_.inputs.fixed_length().value_or(std::max<int64_t>(std::ssize(inputs), 1));
    if (std::ssize(inputs) != wanted) {
      ask(fmt::format("the model takes {} in a row, and not {}; name the columns with features (--features)",
                      counted(wanted, "number"), inputs.size()));
    }
    return {Form::Numbers, inputs, targets_};
  }

  const Table& table_;
  std::vector<Sample> samples_ = samples_of(table_);
  const DataOptions& options_;
  Corpus& corpus_;
  const Preprocessing& own_;
  bool is_decoder_;
  std::optional<Objective> objective_;  ///< If it is settled already.
  Indices targets_;
  bool is_inferred_ = false;
};

}  // namespace

Columns choose_columns(const Table& table, const Pipeline& model, const DataOptions& options, Corpus& corpus) {
  return Chooser(table, model, options, corpus).choose();
}

std::vector<std::string> names_of(const std::vector<NumberColumn>& columns) {
  std::vector<std::string> names;
  for (const NumberColumn& column : columns) names.push_back(column.name);
  return names;
}

bool holds_numbers(const Table& table, size_t column) { return is_mostly(samples_of(table)[column], Table::is_number); }

bool is_conversation(std::string_view cell) {
  cell = trimmed(cell);
  const auto has = [&](std::string_view key) { return cell.find(key) != std::string_view::npos; };
  return cell.starts_with('[') && trimmed(cell.substr(1)).starts_with('{') && (has("\"role\"") || has("\"from\""));
}

}  // namespace cotan::data
