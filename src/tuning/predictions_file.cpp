// The columns that predictions add to a table, and what such a file may replace.
#include <algorithm>

#include "cotan/predictions.h"
#include "data/table_writer.h"
#include "ir/fail.h"

namespace cotan {
namespace {

/// The name of the first answer starts with it, which marks the file as one that may be replaced.
constexpr const char* kPrediction = "prediction";

std::vector<data::NewColumn> columns_for(const Prediction& first, const Preprocessing& meaning) {
  std::vector<data::NewColumn> columns;
  const bool has_label = meaning.objective == Objective::Classes;
  if (has_label) columns = {{kPrediction}, {"probability", true}};
  for (size_t at = 0; at < first.values.size(); ++at) {
    std::string name = kPrediction;
    if (has_label) {
      name = "probability of " + meaning.labels.at(at);
    } else if (first.values.size() > 1) {
      const bool is_named = meaning.objective == Objective::Numbers && !meaning.targets.at(at).name.empty();
      name += is_named ? " of " + meaning.targets[at].name : fmt::format(" {}", at + 1);
    }
    columns.push_back({name, true});
  }
  return columns;
}

/// With the digits of an f32.
std::string spelled(double number) { return fmt::format("{:.7g}", number); }

bool holds_predictions(const std::filesystem::path& path) {
  try {
    const Table table = load_table(path, {.expected = {kPrediction}});
    return std::ranges::any_of(table.columns(), [](const std::string& name) { return name.starts_with(kPrediction); });
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

void check_predictions_file(const std::filesystem::path& path) {
  data::require_table_name(path);
  const std::optional<FileStamp> stamp = stamp_of(path);
  if (stamp && stamp->size > 0 && !holds_predictions(path)) {
    fail(ErrorKind::BadFile,
         "{}: predictions would replace a file of another kind; choose another name, or remove the file first",
         path.string());
  }
  std::error_code ignored;
  if (is_other(status(path, ignored))) return;  // to open a pipe and close it would end its reader
  clear_partial_files(path);
  const FileWriter trial(path);
}

void save_predictions(const Pipeline& model, const Examples& examples, const std::vector<Prediction>& predictions,
                      const std::filesystem::path& path) {
  const std::optional<Table>& source = examples.table();
  const int64_t rows = source ? source->size() : examples.size();
  require(rows > 0 && std::ssize(predictions) == rows && examples.size() == rows,
          "{} predictions of {} examples are not one for each of {} rows", predictions.size(), examples.size(), rows);
  for (const Prediction& prediction : predictions)
    require(prediction.values.size() == predictions[0].values.size(),
            "the predictions differ in their number of values");
  check_predictions_file(path);

  const Preprocessing& meaning = model.preprocessing();
  std::vector<data::NewColumn> columns = columns_for(predictions[0], meaning);
  if (!source) columns.insert(columns.begin(), {meaning.pictures ? "file" : "example"});
  const auto cells_of = [&](int64_t row) {
    const Prediction& prediction = predictions[row];
    data::Cells cells;
    if (!source) cells.push_back(examples.place(row));
    if (meaning.objective == Objective::Classes)
      cells.insert(cells.end(), {prediction.label, spelled(prediction.probability)});
    for (const double value : prediction.values) cells.push_back(spelled(value));
    return cells;
  };
  data::write_table(path, {.source = source, .columns = std::move(columns), .rows = rows, .cells = cells_of});
}

}  // namespace cotan
