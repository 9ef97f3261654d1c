// A corpus of a table's rows, or of texts that are in memory.
#include "data/sequences.h"
#include "data/spelling.h"
#include "data/survey.h"
#include "data/targets.h"
#include "data/text_windows.h"
#include "ir/fail.h"
#include "ir/seeds.h"
#include "text/checks.h"
#include "text/utf8.h"

namespace cotan::data {
namespace {

using Form = Columns::Form;

/// The cells of a row's inputs.
Cells inputs_of(const Columns& columns, const Cells& cells) {
  Cells inputs;
  for (const size_t column : columns.inputs) inputs.push_back(cells[column]);
  return inputs;
}

uint64_t key_of(const Cells& inputs) {
  uint64_t key = 0;
  for (const std::string& cell : inputs) key = derive_seed(key, trimmed(cell));
  return key;
}

/// Each of a decoder's sequences is an example.
Row row_of(Encoded encoded) {
  Row row{.was_cut = encoded.was_cut};
  for (Sequence& sequence : encoded.sequences) row.examples.push_back({.sequences = {std::move(sequence)}});
  return row;
}

class TextRows {
 public:
  TextRows(const Corpus& corpus, Columns columns, const Pipeline& model)
      : table_(*corpus.table),
        columns_(std::move(columns)),
        encoder_(corpus, model),
        has_targets_(corpus.has_targets) {}

  Row operator()(const Cells& cells, int64_t index) const {
    const Cells inputs = inputs_of(columns_, cells);
    for (const size_t column : columns_.inputs) {
      if (!has_targets_ || !trimmed(cells[column]).empty()) continue;
      const bool has_keys = table_.format() == TableFormat::JsonLines;
      fail(ErrorKind::BadFile, "{}: {} is empty{}", table_.place(index), excerpt(table_.columns()[column]),
           has_keys ? " or absent; every line needs the same keys" : "; fill it in, or remove the row");
    }
    const bool has_messages = columns_.form == Form::Chat ||
                              (columns_.form == Form::Completion && std::ranges::all_of(inputs, is_conversation));
    if (has_messages) return conversation(inputs, index);
    return at_row(index, [&] { return texts(inputs); });
  }

 private:
  Row at_row(int64_t index, const std::function<Row()>& encode) const {
    try {
      return encode();
    } catch (const Error& error) {
      fail(error.kind(), "{}: {}", table_.place(index), error.what());
    }
  }

  /// Of a prompt and a completion that are both lists of messages, only the second is taught.
  Row conversation(const Cells& inputs, int64_t index) const {
    std::vector<Message> messages = table_.messages(inputs.back(), index);
    const std::vector<Message> prompt = inputs.size() == 2 ? table_.messages(inputs[0], index) : std::vector<Message>();
    messages.insert(messages.begin(), prompt.begin(), prompt.end());
    return at_row(index, [&] { return row_of(encoder_.chat(messages, prompt.size())); });
  }

  Row texts(const Cells& inputs) const {
    switch (columns_.form) {
      case Form::Text: return row_of(encoder_.text(inputs[0]));
      case Form::Completion:
        require(!is_conversation(inputs[0]), "the prompt is a list of messages, so the completion must be one too");
        return row_of(encoder_.completion(inputs[0], inputs[1]));
      case Form::Candidates: return candidates(inputs);
      default: return row_of(encoder_.input(inputs));
    }
  }

  Row candidates(const Cells& inputs) const {
    Row row{.examples = {Example()}};
    for (const std::string& text : inputs) {
      Encoded encoded = encoder_.input({text});
      row.examples[0].sequences.push_back(std::move(encoded.sequences[0]));
      row.was_cut |= encoded.was_cut;
    }
    return row;
  }

  Table table_;
  Columns columns_;
  TextEncoder encoder_;
  bool has_targets_;
};

using InputReader = std::function<Row(const Cells& cells, int64_t index)>;

InputReader settle_numbers(const Columns& columns, Corpus& corpus) {
  const Standardiser standardiser(*corpus.table, columns.inputs, corpus.preprocessing.number_columns,
                                  corpus.is_for_evaluation);
  corpus.preprocessing.number_columns = standardiser.statistics();
  return [standardiser](const Cells& cells, int64_t index) {
    const std::vector<float> values = standardiser.read(cells, index);
    return Row{.examples = {{.values = Tensor(values, {std::ssize(values)})}}};
  };
}

InputReader settle_texts(const Columns& columns, const Pipeline& model, Corpus& corpus) {
  Preprocessing& preprocessing = corpus.preprocessing;
  preprocessing.text_columns = inputs_of(columns, corpus.table->columns());
  if (columns.form != Form::Input) {
    preprocessing.objective = columns.form == Form::Candidates ? Objective::Pairs : Objective::NextToken;
    preprocessing.targets.clear();
    preprocessing.labels.clear();
    preprocessing.is_multi_label = false;
  }
  if (corpus.teaches(Objective::NextToken)) {
    const std::string chat_template = preprocessing.tokenizer->chat_template().value_or("");
    corpus.identity["chat template"] = fmt::format("{:016x}", derive_seed(0, chat_template));
  } else if (!corpus.inputs.find(kMaskInput)) {
    corpus.remarks.emplace_back("The model takes no attention_mask, so it may heed the padding after a text");
  }
  return TextRows(corpus, columns, model);
}

/// Names that tell the header from a title above it.
std::vector<std::string> expected_columns(const Preprocessing& own, const DataOptions& options) {
  std::vector<std::string> names = options.text.empty() ? own.text_columns : options.text;
  const auto add = [&](const std::vector<std::string>& given, const std::vector<NumberColumn>& otherwise) {
    const std::vector<std::string> more = given.empty() ? names_of(otherwise) : given;
    names.insert(names.end(), more.begin(), more.end());
  };
  add(options.features, own.number_columns);
  if (options.has_targets) add(options.target, own.targets);
  return names;
}

}  // namespace

Corpus read_table(const std::filesystem::path& path, const Pipeline& model, const DataOptions& options) {
  Corpus corpus(model, options);
  require(corpus.inputs.kind != ModelInputs::Kind::Pictures,
          "{}, so its data is a folder with a subfolder for each class, which {} is not", corpus.inputs.description(),
          path.string());
  const Table table = load_table(path, {options.encoding, expected_columns(corpus.preprocessing, options)});
  text::check_file(table.size() > 0, "{} has no rows", path.string());
  corpus.table = table;
  corpus.remarks = table.remarks();
  corpus.place = [table](int64_t row) { return table.place(row); };

  const Columns columns = choose_columns(table, model, options, corpus);
  corpus.identity["data"] = table.fingerprint();
  for (const auto* chosen : {&columns.inputs, &columns.targets})
    for (const size_t column : *chosen) corpus.identity["columns"] += excerpt(table.columns()[column]);
  TargetReader read_targets;
  if (!columns.targets.empty()) read_targets = settle_targets(table, columns.targets, options.objective, corpus);
  const InputReader read_inputs =
      columns.form == Form::Numbers ? settle_numbers(columns, corpus) : settle_texts(columns, model, corpus);

  if (table.format() == TableFormat::Text) {
    cut_into_windows(table, options.max_length, model, corpus);
    return corpus;
  }
  const auto read_row = [=](int64_t index) {
    const Cells cells = table.row(index);
    Row row = read_inputs(cells, index);
    row.key = key_of(inputs_of(columns, cells));
    if (read_targets) read_targets(cells, index, row.examples[0]);
    return row;
  };
  survey(table.size(), read_row, model, corpus);
  return corpus;
}

Corpus read_texts(std::vector<std::string> texts, const Pipeline& model) {
  Corpus corpus(model, {.has_targets = false});
  const Preprocessing& own = corpus.preprocessing;
  require(corpus.inputs.kind == ModelInputs::Kind::Tokens, "{}, and no texts", corpus.inputs.description());
  require(!model.is_decoder(), "\"{}\" continues texts, so it has no answer for each; use generate",
          corpus.inputs.model_name);
  require(own.text_columns.size() < 2 || own.objective == Objective::Pairs,
          "the model was tuned on two texts in each row, so give it a table that has both");
  corpus.place = [](int64_t row) { return fmt::format("text {}", row + 1); };

  const auto all = std::make_shared<const std::vector<std::string>>(std::move(texts));
  const auto read_row = [all, encoder = TextEncoder(corpus, model), place = corpus.place](int64_t index) {
    const std::string& text = (*all)[index];
    text::require_utf8(text, place(index));
    Row row = text::within(place(index), [&] { return row_of(encoder.input({text})); });
    row.key = key_of({text});
    return row;
  };
  survey(std::ssize(*all), read_row, model, corpus);
  return corpus;
}

}  // namespace cotan::data
