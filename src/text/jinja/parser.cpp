// Parses a template's tags, and the blocks between them.
#include <utility>

#include "text/checks.h"
#include "text/jinja/expression_parser.h"

namespace cotan::text::jinja {
namespace {

using Kind = Statement::Kind;

constexpr size_t kLongestSource = 1 << 20;

class Parser {
 public:
  explicit Parser(std::string_view source) : words_(split_into_lexemes(source)) {}

  /// Up to the name of one of these tags, or with none, to the end.
  Block block(std::initializer_list<std::string_view> endings) {
    const ExpressionParser::Nesting nesting(words_);
    Block statements;
    while (true) {
      const auto& [kind, text, line] = words_.next();
      if (words_.take(Lexeme::Kind::Text)) {
        statements.push_back({Kind::Output, line});
        statements.back().value.constant = Value(text);
      } else if (words_.take(Lexeme::Kind::OpenOutput)) {
        statements.push_back({Kind::Output, line});
        statements.back().value = words_.expressions();
        close();
      } else if (!words_.take(Lexeme::Kind::OpenTag)) {
        if (endings.size() == 0) return statements;
        fail(ErrorKind::BadFile, "line {}: it ends where \"{}\" is expected", line, *endings.begin());
      } else if (std::ranges::any_of(endings, [&](std::string_view name) { return words_.sees(name); })) {
        return statements;
      } else {
        statements.push_back({.line = line});
        parse_tag(statements.back());
        close();
      }
    }
  }

 private:
  void close() { words_.expect(Lexeme::Kind::Close, "the end of the tag"); }

  /// The first of `endings` ends the statement. Gives the one that was there.
  std::string add_block(Statement& statement, std::initializer_list<std::string_view> endings) {
    words_.take(":");
    close();
    statement.blocks.push_back(block(endings));
    return words_.expect(Lexeme::Kind::Name, "a tag");
  }

  void parse_tag(Statement& statement) {
    const std::string tag = words_.expect(Lexeme::Kind::Name, "a tag");
    if (tag == "if") return parse_if(statement);
    if (tag == "for") return parse_for(statement);
    if (tag == "set") return parse_set(statement);
    if (tag == "macro") return parse_macro(statement);
    if (tag == "filter") {
      statement.value = words_.filters_of({Expression::Kind::Variable, kBlockText});
      add_block(statement, {"endfilter"});
    } else if (tag == "generation") {
      statement.kind = Kind::Scope;
      add_block(statement, {"endgeneration"});
    } else if (tag == "break" || tag == "continue") {
      check_file(is_in_loop_, "line {}: \"{}\" is outside a loop", statement.line, tag);
      statement.kind = tag == "break" ? Kind::Break : Kind::Continue;
    } else {
      const bool ends_block = tag.starts_with("end") || tag == "else" || tag == "elif";
      check_file(!ends_block, "line {}: \"{}\" belongs to no open tag", statement.line, tag);
      fail(ErrorKind::Unsupported, "line {}: cotan lacks the tag \"{}\"", statement.line, tag);
    }
  }

  void parse_if(Statement& statement) {
    statement.kind = Kind::If;
    std::string ending;
    do {
      statement.conditions.push_back(words_.expressions(/*has_conditional=*/false));
      ending = add_block(statement, {"endif", "elif", "else"});
    } while (ending == "elif");
    if (ending == "else") add_block(statement, {"endif"});
  }

  void parse_for(Statement& statement) {
    statement.kind = Kind::For;
    statement.target = words_.target();
    words_.expect("in");
    statement.value = words_.expressions(/*has_conditional=*/false);
    if (words_.take("if")) statement.conditions.push_back(words_.expression());
    check_supported(!words_.sees("recursive"), "line {}: cotan lacks \"recursive\" loops", statement.line);
    const bool was_in_loop = std::exchange(is_in_loop_, true);
    const std::string ending = add_block(statement, {"endfor", "else"});
    is_in_loop_ = was_in_loop;
    if (ending == "else") add_block(statement, {"endfor"});
  }

  void parse_set(Statement& statement) {
    statement.kind = Kind::Set;
    statement.target = words_.target();
    if (words_.take("=")) {
      statement.value = words_.expressions();
      return;
    }
    statement.value = {Expression::Kind::Variable, kBlockText};
    if (words_.take("|")) statement.value = words_.filters_of(std::move(statement.value));
    add_block(statement, {"endset"});
  }

  void parse_macro(Statement& statement) {
    statement.kind = Kind::Macro;
    Expression& signature = statement.value = {Expression::Kind::Call, words_.expect(Lexeme::Kind::Name, "a name")};
    words_.expect("(");
    while (!words_.take(")")) {
      if (!signature.names.empty()) words_.expect(",");
      signature.names.push_back(words_.expect(Lexeme::Kind::Name, "a parameter"));
      if (!words_.sees("=") && signature.operands.empty()) continue;
      words_.expect("=");
      signature.operands.push_back(words_.expression());
    }
    const bool was_in_loop = std::exchange(is_in_loop_, false);
    add_block(statement, {"endmacro"});
    is_in_loop_ = was_in_loop;
  }

  ExpressionParser words_;
  bool is_in_loop_ = false;
};

}  // namespace

Block parse(std::string_view source) {
  check_supported(source.size() <= kLongestSource, "its {} bytes are past the limit of {}", source.size(),
                  kLongestSource);
  return Parser(source).block({});
}

}  // namespace cotan::text::jinja
