// cotan predict: a model's answers for texts, the rows of a table, or pictures.
#include <cotan/predictions.h>
#include <cotan/table.h>
#include <fmt/core.h>

#include <algorithm>

#include "data_flags.h"
#include "json.h"
#include "run_files.h"
#include "shared_flags.h"
#include "terminal.h"

namespace cotan::cli {
namespace {

struct PredictFlags {
  std::string model, output;
  Strings files;
  int64_t batch = PredictOptions().batch;
  DataFlags data;
  SharedFlags shared;

  bool has_table() const { return std::ranges::any_of(files, is_table_file); }
};

std::string no_table(const PredictFlags& flags) {
  return fmt::format("\"{}\" is no table; save a spreadsheet as .csv, or give a text as --text \"TEXT\"",
                     flags.files[0]);
}

void check_flags(const PredictFlags& flags) {
  const DataFlags& data = flags.data;
  require_usage(!flags.files.empty() || !data.text.empty(), "give pictures, a table, or --text TEXT");
  require_usage(flags.shared.shapes.empty(), "predict takes its shapes from the data, and not from --shape");
  if (flags.has_table()) return require_usage(flags.files.size() == 1, "give one table, and no other file beside it");
  require_usage(data.features.empty() && data.encoding.empty() && data.max_length == 0,
                "--features, --encoding and --max-length are for a table");
  if (!flags.files.empty()) return require_usage(data.text.empty(), no_table(flags));
  require_usage(flags.output.empty(), "--output is for a table or pictures");
}

Examples read_examples(const PredictFlags& flags, const Pipeline& model) {
  if (flags.files.empty()) return examples_of_texts(flags.data.text, model);
  DataOptions options = flags.data.options();
  options.has_targets = false;
  if (flags.has_table()) return load_examples(flags.files[0], model, options);

  const Preprocessing& own = model.preprocessing();
  require_usage(!own.tokenizer && own.number_columns.empty(), "the model takes no pictures, and " + no_table(flags));
  std::vector<std::filesystem::path> pictures;
  for (const std::string& file : flags.files) {
    if (std::error_code ignored; !std::filesystem::is_directory(file, ignored)) {
      pictures.emplace_back(file);
      continue;
    }
    Examples folder = load_examples(file, model, options);
    if (flags.files.size() == 1) return folder;
    for (const std::string& remark : folder.remarks()) say(remark);
    for (int64_t at = 0; at < folder.size(); ++at) pictures.emplace_back(folder.place(at));
  }
  return examples_of_pictures(std::move(pictures), model);
}

Json to_json(const std::vector<Prediction>& predictions, const Examples& examples, const Pipeline& model) {
  const Preprocessing& meaning = model.preprocessing();
  std::vector<Json> items;
  for (const auto& [label, probability, values] : predictions) {
    Json::Fields fields;
    if (meaning.pictures && !examples.table()) fields.emplace_back("file", examples.place(std::ssize(items)));
    if (meaning.objective == Objective::Classes)
      fields.insert(fields.end(), {{"label", label}, {"probability", probability}});
    if (!values.empty()) fields.emplace_back("values", values);
    items.push_back(Json::object(fields));
  }
  Json::Fields fields{{"predictions", items}};
  if (meaning.is_multi_label) fields.emplace_back("labels", meaning.labels);
  return Json::object(fields);
}

/// Where several labels may hold, it has all that more likely do than not.
Strings answer_cells(const Prediction& prediction, const Preprocessing& meaning) {
  constexpr size_t kMostShown = 6;
  const std::vector<double>& values = prediction.values;
  Strings cells;
  if (meaning.objective != Objective::Classes) {
    for (size_t at = 0; at < std::min(values.size(), kMostShown); ++at)
      cells.push_back(fmt::format("{:.6g}", values[at]));
    if (values.size() > kMostShown) cells.push_back(fmt::format("... {} values", values.size()));
    return cells;
  }
  for (size_t at = 0; at < values.size(); ++at) {
    if (values[at] > 0.5 && meaning.labels[at] != prediction.label)
      cells.push_back(fmt::format("{} {:.1f}%", meaning.labels[at], 100 * values[at]));
  }
  const std::string others = cells.empty() ? "" : ", and " + join(cells, ", ");
  return {prediction.label, fmt::format("{:5.1f}%{}", 100 * prediction.probability, others)};
}

std::string shortened(std::string text) {
  constexpr size_t kMostBytes = 72;
  if (text.size() <= kMostBytes) return text;
  size_t end = kMostBytes;
  while (end > 0 && (text[end] & 0xC0) == 0x80) --end;
  return text.erase(end) + "...";
}

/// Each answer, followed by its text, or else by its place.
void print_answers(const std::vector<Prediction>& predictions, const Examples& examples, const PredictFlags& flags,
                   const Pipeline& model) {
  const std::optional<Table>& table = examples.table();
  const Strings& text_columns = examples.preprocessing().text_columns;
  const std::optional<size_t> column = table && !text_columns.empty() ? table->find(text_columns[0]) : std::nullopt;
  std::vector<Strings> rows;
  for (int64_t at = 0; at < examples.size(); ++at) {
    Strings& row = rows.emplace_back(answer_cells(predictions[at], model.preprocessing()));
    if (flags.files.empty()) {
      row.push_back(shortened(flags.data.text[at]));
    } else {
      row.push_back(column ? shortened(table->row(at)[*column]) : examples.place(at));
    }
  }
  print_table(rows, "");
}

void run(const PredictFlags& flags) {
  check_flags(flags);
  const Session session = flags.shared.session();
  if (!flags.output.empty()) {
    RunFiles files;
    files.reads_model(flags.model);
    files.reads_adapter(flags.shared.adapter);
    for (const std::string& file : flags.files) files.reads("the data", file);
    files.writes("--output", flags.output);
    check_predictions_file(flags.output);
  }
  const Pipeline model = load_pipeline(flags.model, flags.shared.for_model());
  const Examples examples = read_examples(flags, model);
  for (const std::string& remark : examples.remarks()) say(remark);

  ProgressBar bar("predicting", examples.size());
  const std::vector<Prediction> predictions =
      predict(model, examples,
              {.device = session, .batch = flags.batch, .on_progress = [&](int64_t done) { bar.update(done); }});
  bar.clear();

  if (!flags.output.empty()) {
    save_predictions(model, examples, predictions, flags.output);
    say(fmt::format("wrote {} {} to {}", predictions.size(), predictions.size() == 1 ? "row" : "rows", flags.output));
  }
  if (flags.shared.json) return print(to_json(predictions, examples, model).text());
  if (flags.output.empty()) print_answers(predictions, examples, flags, model);
}

std::vector<Flag> flags_of(PredictFlags& flags) {
  std::vector<Flag> all = flags.data.after(
      {model_argument(flags.model),
       {"FILE", &flags.files, "PATH", "Pictures and folders of them, or one CSV, TSV or JSON Lines file"},
       {"--output", &flags.output, "FILE",
        "Write the table, or the pictures' names, with the answers: .csv, .tsv or .jsonl"},
       {"--batch", &flags.batch, "N", "Examples in a batch", false, {}, 1}});
  std::erase_if(all, [](const Flag& flag) { return flag.name == "--target"; });
  *std::ranges::find(all, "--text", &Flag::name) = {
      "--text", &flags.data.text, "TEXT",
      "A text to answer; repeats. With a table, its column (default: the one that the model was trained on)"};
  return flags.shared.after(std::move(all));
}

}  // namespace

Verb predict_verb() {
  auto flags = std::make_shared<PredictFlags>();
  return {.name = "predict",
          .summary = "Give a model's answers for texts, a table or pictures",
          .example = "cotan predict topics.onnx reviews.csv --output answered.csv",
          .flags = flags_of(*flags),
          .run = [flags] { run(*flags); }};
}

}  // namespace cotan::cli
