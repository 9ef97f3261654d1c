// JSON Lines as a table, whose columns are the keys of all its objects, and conversations in JSON.
#include <algorithm>
#include <utility>

#include "data/spelling.h"
#include "data/table_state.h"
#include "text/checks.h"
#include "text/json.h"

namespace cotan::data {
namespace {

using text::check_file;
using text::Json;
using text::json_text;

constexpr std::string_view kRoles[] = {"system", "developer", "user", "assistant", "tool"};
/// To drop these would teach another conversation than the file has.
constexpr std::string_view kUnsupportedKeys[] = {"tool_calls", "function_call", "reasoning_content"};

std::string to_json(const Json& value) {
  const bool is_object = value.kind() == Json::Kind::Object;
  if (value.is_null()) return "null";
  if (value.is_string()) return json_text(value.string());
  if (!is_object && value.kind() != Json::Kind::Array) return std::string(value.literal());
  std::string items;
  for (const Json& item : Json::Children(value)) {
    if (!items.empty()) items += ", ";
    if (is_object) items += json_text(item.key()) + ": ";
    items += to_json(item);
  }
  return is_object ? '{' + items + '}' : '[' + items + ']';
}

class KeyFinder {
 public:
  explicit KeyFinder(Table::State& table) : table_(table) {}

  void take(std::string_view line, Position start) {
    const std::string_view value = trimmed(line);
    check_file(value.starts_with('{'), "{} is no JSON object; JSON Lines has one on each line{}", excerpt(value),
               value.starts_with('[') ? ", and `jq -c '.[]'` makes that of an array" : "");
    check_file(value != "{", "an object goes on in the next line; `jq -c` puts each on one, as JSON Lines has it");
    const text::JsonDocument document(line);
    for (const Json& member : document.root().members()) {
      Column& column = column_of(member.key());
      check_file(std::exchange(column.last_line, start.line) != start.line, "it has {} twice", excerpt(member.key()));
      if (member.is_string()) column.tally.add(member.string());
      if (member.kind() == Json::Kind::Number)
        column.tally.shows_point |= member.literal().find('.') != std::string::npos;
    }
    table_.rows.push_back({start, line.size()});
  }

  void finish() {
    for (const Column& column : columns_) table_.marks.push_back(column.tally.mark(DecimalMark::LikelyPoint));
  }

 private:
  struct Column {
    ColumnTally tally;
    int64_t last_line = 0;
  };

  Column& column_of(std::string_view key) {
    const auto [entry, is_new] = table_.column_of_key.try_emplace(std::string(key), columns_.size());
    if (is_new) {
      text::check_supported(columns_.size() < kMostColumns, "there are more keys than the limit of {}", kMostColumns);
      table_.columns.emplace_back(key);
      columns_.emplace_back();
    }
    return columns_[entry->second];
  }

  Table::State& table_;
  std::vector<Column> columns_;
};

/// A string, or a list of parts that each have a text.
std::string content_of(const Json& content) {
  if (content.kind() != Json::Kind::Array) return std::string(content.string());
  std::string joined;
  for (const Json& part : content.items()) {
    text::check_supported(part["text"].is_string(), "a part of its content is not text");
    joined += part["text"].string();
  }
  return joined;
}

Message message_of(const Json& message) {
  check_file(message.kind() == Json::Kind::Object && message.find("role"),
             R"(it is not of the form {{"role": "user", "content": "..."}})");
  for (const std::string_view key : kUnsupportedKeys) {
    const Json& value = message[key];
    const bool is_empty = value.kind() == Json::Kind::Array ? value.items().size() == 0 : value.literal().empty();
    text::check_supported(is_empty && value.kind() != Json::Kind::Object, "cotan cannot train on its \"{}\"", key);
  }
  const Json& weight = message["weight"];
  text::check_supported(weight.is_null() || weight.real() == 1, "cotan cannot give it a \"weight\" other than 1");

  const std::string_view role = message["role"].string();
  check_file(std::ranges::count(kRoles, folded(role)) > 0,
             "its role is {}, and none of system, developer, user, assistant and tool", excerpt(role));
  return {folded(role), content_of(message.at("content"))};
}

}  // namespace

void index_json_lines(Table::State& table) {
  table.format = TableFormat::JsonLines;
  KeyFinder finder(table);
  LineReader lines(table.file, table.file.start());
  while (true) {
    const Position start = lines.position();
    const std::string_view line = lines.next();
    if (line.empty()) return finder.finish();
    if (!trimmed(line).empty()) text::within(table.file.place(start.line), [&] { finder.take(line, start); });
  }
}

Cells json_row(const Table::State& table, std::string_view text) {
  Cells row(table.columns.size());
  const text::JsonDocument document(text);
  for (const Json& member : document.root().members()) {
    const auto column = table.column_of_key.find(std::string(member.key()));
    check_file(column != table.column_of_key.end(), "{}: it changed while it was being read", table.file.path());
    if (!member.is_null()) row[column->second] = member.is_string() ? std::string(member.string()) : to_json(member);
  }
  return row;
}

std::vector<Message> read_messages(std::string_view json) {
  check_file(trimmed(json).starts_with('['),
             R"({} is no list of messages, such as [{{"role": "user", "content": "..."}}])", excerpt(json));
  const text::JsonDocument document(json);
  std::vector<Message> messages;
  for (const Json& item : document.root().items())
    messages.push_back(text::within(fmt::format("message {}", messages.size() + 1), [&] { return message_of(item); }));
  check_file(!messages.empty(), "the conversation has no messages");
  return messages;
}

}  // namespace cotan::data
