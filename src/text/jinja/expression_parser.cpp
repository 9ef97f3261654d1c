// Parses what stands within a tag. From the loosest to the tightest:
//
//   x if y else z    or    and    not    comparisons    + -    ~    * / // %    **    filters, tests    -x    x.y x[y]
//   x(y)
#include "text/jinja/expression_parser.h"

#include <charconv>

#include "text/checks.h"

namespace cotan::text::jinja {
namespace {

using Kind = Expression::Kind;

// Parsing, running and freeing a tree all recurse, perhaps on a thread's small stack.
constexpr int kDeepestNesting = 48;
constexpr int kTallestExpression = 200;

Expression constant(Value value) { return {.kind = Kind::Constant, .constant = std::move(value)}; }

}  // namespace

ExpressionParser::Nesting::Nesting(ExpressionParser& parser) : depth_(parser.depth_) {
  check_supported(++depth_ <= kDeepestNesting, "line {}: it nests past the limit of {}", parser.next().line,
                  kDeepestNesting);
}

bool ExpressionParser::sees(std::string_view word, size_t ahead) const {
  const Lexeme& lexeme = next(ahead);
  return (lexeme.kind == Lexeme::Kind::Sign || lexeme.kind == Lexeme::Kind::Name) && lexeme.text == word;
}

bool ExpressionParser::take(std::string_view word) { return sees(word) && take(next().kind); }

bool ExpressionParser::take(Lexeme::Kind kind) {
  if (next().kind != kind) return false;
  ++at_;
  return true;
}

void ExpressionParser::refuse(std::string_view expected) const {
  fail(ErrorKind::BadFile, "line {}: {} is expected, and not \"{}\"", next().line, expected, next().text);
}

void ExpressionParser::expect(std::string_view word) {
  if (!take(word)) refuse(fmt::format("\"{}\"", word));
}

std::string ExpressionParser::expect(Lexeme::Kind kind, std::string_view description) {
  const std::string& text = next().text;
  if (!take(kind)) refuse(description);
  return text;
}

void ExpressionParser::add(Expression& parent, Expression operand) const {
  check_supported(operand.height < kTallestExpression, "line {}: an expression chains past the limit of {}",
                  next().line, kTallestExpression);
  parent.height = std::max(parent.height, operand.height + 1);
  parent.operands.push_back(std::move(operand));
}

Expression ExpressionParser::wrap(Kind kind, Expression operand, std::string_view name) const {
  Expression parent{kind, std::string(name)};
  add(parent, std::move(operand));
  return parent;
}

void ExpressionParser::list_until(std::string_view closing, const std::function<void()>& parse_item) {
  while (!take(closing)) {
    parse_item();
    if (!sees(closing)) expect(",");
  }
}

Expression ExpressionParser::expressions(bool has_conditional) {
  const auto item = [&] { return has_conditional ? expression() : logic(true); };
  Expression first = item();
  if (!sees(",")) return first;
  Expression tuple = wrap(Kind::Tuple, std::move(first));
  while (take(",") && !sees(")") && next().kind != Lexeme::Kind::Close) add(tuple, item());
  return tuple;
}

Expression ExpressionParser::target() {
  const Nesting nesting(*this);
  Expression tuple{Kind::Tuple};
  do {
    if (take("(")) {
      add(tuple, target());
      expect(")");
    } else {
      Expression variable{Kind::Variable, expect(Lexeme::Kind::Name, "a variable")};
      if (take(".")) variable = wrap(Kind::Attribute, std::move(variable), expect(Lexeme::Kind::Name, "an attribute"));
      add(tuple, std::move(variable));
    }
  } while (take(","));
  return tuple.operands.size() == 1 ? std::move(tuple.operands[0]) : std::move(tuple);
}

Expression ExpressionParser::expression() {
  const Nesting nesting(*this);
  Expression result = logic(true);
  while (take("if")) {
    result = wrap(Kind::Conditional, std::move(result));
    add(result, logic(true));
    if (take("else")) add(result, expression());
  }
  return result;
}

Expression ExpressionParser::logic(bool is_or) {
  const auto operand = [&] { return is_or ? logic(false) : negation(); };
  Expression result = operand();
  while (take(is_or ? "or" : "and")) {
    result = wrap(is_or ? Kind::Or : Kind::And, std::move(result));
    add(result, operand());
  }
  return result;
}

Expression ExpressionParser::negation() {
  if (!take("not")) return comparisons();
  const Nesting nesting(*this);
  return wrap(Kind::Not, negation());
}

Expression ExpressionParser::comparisons() {
  const auto take_sign = [&]() -> std::string_view {
    for (const std::string_view sign : {"==", "!=", "<", "<=", ">", ">=", "in"})
      if (take(sign)) return sign;
    return sees("in", 1) && take("not") && take("in") ? "not in" : "";
  };
  Expression result = arithmetic(0);
  bool is_first = true;
  for (std::string_view sign = take_sign(); !sign.empty(); sign = take_sign(), is_first = false) {
    if (is_first) result = wrap(Kind::Comparisons, std::move(result));
    result.names.emplace_back(sign);
    add(result, arithmetic(0));
  }
  return result;
}

Expression ExpressionParser::arithmetic(size_t level) {
  static const std::vector<std::string_view> levels[] = {{"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}};
  if (level == std::size(levels)) return with_filters_and_tests(signed_operand());
  Expression result = arithmetic(level + 1);
  while (next().kind == Lexeme::Kind::Sign && std::ranges::count(levels[level], next().text) > 0) {
    result = wrap(Kind::Operator, std::move(result), expect(Lexeme::Kind::Sign, "a sign"));
    add(result, arithmetic(level + 1));
  }
  return result;
}

Expression ExpressionParser::signed_operand() {
  if (!sees("-") && !sees("+")) return with_postfixes(primary());
  const Nesting nesting(*this);
  const bool is_plus = expect(Lexeme::Kind::Sign, "a sign") == "+";
  Expression negative = wrap(Kind::Negative, signed_operand());
  return is_plus ? wrap(Kind::Negative, std::move(negative)) : std::move(negative);
}

Expression ExpressionParser::filters_of(Expression operand) {
  do {
    operand = wrap(Kind::Filter, std::move(operand), expect(Lexeme::Kind::Name, "a filter"));
    if (take("(")) add_arguments(operand);
  } while (take("|"));
  return operand;
}

Expression ExpressionParser::with_filters_and_tests(Expression operand) {
  while (sees("|") || sees("is")) operand = take("|") ? filters_of(std::move(operand)) : test_of(std::move(operand));
  return operand;
}

Expression ExpressionParser::test_of(Expression operand) {
  using enum Lexeme::Kind;
  expect("is");
  const bool is_negated = take("not");
  Expression test = wrap(Kind::Test, std::move(operand), expect(Name, "a test"));
  const Lexeme::Kind kind = next().kind;
  const bool sees_operand = kind == String || kind == Integer || kind == Real || sees("[") || sees("{") ||
                            (kind == Name && !sees("else") && !sees("or") && !sees("and"));
  if (take("(")) {
    add_arguments(test);
  } else if (sees_operand) {
    add(test, with_postfixes(primary()));
  }
  return is_negated ? wrap(Kind::Not, std::move(test)) : std::move(test);
}

Expression ExpressionParser::with_postfixes(Expression operand) {
  while (true) {
    if (take("[")) {
      operand = subscript(std::move(operand));
    } else if (take("(")) {
      operand = wrap(Kind::Call, std::move(operand));
      add_arguments(operand);
    } else if (!take(".")) {
      return operand;
    } else if (next().kind == Lexeme::Kind::Integer) {
      operand = wrap(Kind::Item, std::move(operand));
      add(operand, literal());
    } else {
      operand = wrap(Kind::Attribute, std::move(operand), expect(Lexeme::Kind::Name, "an attribute"));
    }
  }
}

Expression ExpressionParser::subscript(Expression operand) {
  const auto bound = [&] { return sees(":") || sees("]") ? constant(None{}) : expression(); };
  Expression result = wrap(Kind::Item, std::move(operand));
  add(result, bound());
  if (take(":")) {
    result.kind = Kind::Slice;
    add(result, bound());
    add(result, take(":") ? bound() : constant(None{}));
  }
  expect("]");
  return result;
}

void ExpressionParser::add_arguments(Expression& call) {
  list_until(")", [&] {
    check_supported(!sees("*") && !sees("**"), "line {}: cotan lacks arguments with {}", next().line, next().text);
    if (!call.names.empty() || sees("=", 1)) {
      call.names.push_back(expect(Lexeme::Kind::Name, "a keyword"));
      expect("=");
    }
    add(call, expression());
  });
}

Expression ExpressionParser::primary() {
  if (take("(")) {
    Expression inner = sees(")") ? Expression{Kind::Tuple} : expressions();
    expect(")");
    return inner;
  }
  if (take("[")) {
    Expression list{Kind::List};
    list_until("]", [&] { add(list, expression()); });
    return list;
  }
  if (!take("{")) return literal();
  Expression dict{Kind::Dict};
  list_until("}", [&] {
    add(dict, expression());
    expect(":");
    add(dict, expression());
  });
  return dict;
}

Expression ExpressionParser::literal() {
  using enum Lexeme::Kind;
  if (take("true") || take("True")) return constant(true);
  if (take("false") || take("False")) return constant(false);
  if (take("none") || take("None")) return constant(None{});
  const auto& [kind, text, line] = next();
  if (take(Name)) return {Kind::Variable, text};
  if (take(Integer)) {
    int64_t number = 0;
    const bool fits = std::from_chars(text.data(), text.data() + text.size(), number).ec == std::errc();
    check_supported(fits, "line {}: {} does not fit 64 bits", line, text);
    return constant(number);
  }
  if (take(Real)) {
    const std::optional<double> number = parse_real(text);
    check_supported(number.has_value(), "line {}: {} does not fit 64 bits", line, text);
    return constant(*number);
  }
  std::string joined = expect(String, "an expression");
  while (next().kind == String) joined += expect(String, "a string");
  return constant(Value(joined));
}

}  // namespace cotan::text::jinja
