// Parses what stands within a tag.
#pragma once

#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

namespace cotan::text::jinja {

class ExpressionParser {
 public:
  explicit ExpressionParser(std::vector<Lexeme> lexemes) : lexemes_(std::move(lexemes)) {}

  const Lexeme& next(size_t ahead = 0) const { return lexemes_[std::min(at_ + ahead, lexemes_.size() - 1)]; }
  /// For a sign or a name.
  bool sees(std::string_view word, size_t ahead = 0) const;
  bool take(std::string_view word);
  bool take(Lexeme::Kind kind);
  void expect(std::string_view word);
  /// Gives its text.
  std::string expect(Lexeme::Kind kind, std::string_view description);

  Expression expression();
  /// With commas, a tuple. A tag that has an "if" of its own does without the conditional.
  Expression expressions(bool has_conditional = true);
  /// Variables, which may be in a tuple, or a namespace's attribute.
  Expression target();
  /// "name(arguments)", and any further filters.
  Expression filters_of(Expression operand);

  /// Counts how deeply the parser has recursed.
  class Nesting {
   public:
    explicit Nesting(ExpressionParser& parser);
    Nesting(const Nesting&) = delete;
    Nesting& operator=(const Nesting&) = delete;
    ~Nesting() { --depth_; }

   private:
    int& depth_;
  };

 private:
  [[noreturn]] void refuse(std::string_view expected) const;
  void add(Expression& parent, Expression operand) const;
  Expression wrap(Expression::Kind kind, Expression operand, std::string_view name = "") const;
  void list_until(std::string_view closing, const std::function<void()>& parse_item);

  Expression logic(bool is_or);
  Expression negation();
  Expression comparisons();
  Expression arithmetic(size_t level);
  Expression signed_operand();
  Expression with_filters_and_tests(Expression operand);
  Expression with_postfixes(Expression operand);
  Expression subscript(Expression operand);
  Expression test_of(Expression operand);
  void add_arguments(Expression& call);
  Expression primary();
  Expression literal();

  std::vector<Lexeme> lexemes_;
  size_t at_ = 0;
  int depth_ = 0;
};

}  // namespace cotan::text::jinja
