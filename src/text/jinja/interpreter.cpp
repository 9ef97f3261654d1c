// Renders a template by walking its tree.
#include <utility>

#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/template.h"

namespace cotan::text::jinja {

/// Each turn of a loop has its own, and so does each call of a macro.
struct Scope {
  std::shared_ptr<Scope> outer;
  Variables variables;
};

namespace {

using ScopePointer = std::shared_ptr<Scope>;

constexpr int kDeepestRecursion = 300;  // of blocks and expressions together, which fits half a megabyte of stack

ScopePointer inside(const ScopePointer& outer) { return std::make_shared<Scope>(Scope{outer}); }

/// Sets a variable for as long as it lives.
template <class T>
class Temporarily {
 public:
  Temporarily(T& variable, T value) : variable_(variable), old_(std::exchange(variable, std::move(value))) {}
  Temporarily(const Temporarily&) = delete;
  Temporarily& operator=(const Temporarily&) = delete;
  ~Temporarily() { variable_ = std::move(old_); }

 private:
  T& variable_;
  T old_;
};

class Interpreter {
 public:
  explicit Interpreter(InputSize input) : context_{Budget(input)} {}

  TracedText render(const Block& body, const Variables& variables) {
    TracedText output;
    try {
      run(body, std::make_shared<Scope>(Scope{nullptr, variables}), output);
    } catch (const Error& error) {
      fail(error.kind(), "line {}: {}", line_, error.what());
    }
    return output;
  }

 private:
  enum class Flow { Onward, Break, Continue };

  Temporarily<int> descend() {
    budget_.step();
    check_supported(depth_ < kDeepestRecursion, "it recurses past the limit of {}", kDeepestRecursion);
    return {depth_, depth_ + 1};
  }

  Flow run(const Block& block, const ScopePointer& scope, TracedText& output) {
    const auto deeper = descend();
    for (const Statement& statement : block)
      if (const Flow flow = run(statement, scope, output); flow != Flow::Onward) return flow;
    return Flow::Onward;
  }

  Flow run(const Statement& statement, const ScopePointer& scope, TracedText& output) {
    using enum Statement::Kind;
    line_ = statement.line;
    budget_.step();
    switch (statement.kind) {
      case Output:
      case Set: return run_with_value(statement, scope, output);
      case If: return run_if(statement, scope, output);
      case For: return run_for(statement, scope, output);
      case Scope: return run(statement.blocks[0], inside(scope), output);
      case Break: return Flow::Break;
      case Continue: return Flow::Continue;
      case Macro: set(scope->variables, statement.value.name, Value::function({.macro = &statement, .scope = scope}));
    }
    return Flow::Onward;
  }

  Flow run_with_value(const Statement& statement, const ScopePointer& scope, TracedText& output) {
    const ScopePointer inner = statement.blocks.empty() ? scope : inside(scope);
    if (!statement.blocks.empty()) {
      TracedText text;
      if (const Flow flow = run(statement.blocks[0], inner, text); flow != Flow::Onward) return flow;
      inner->variables[kBlockText] = std::move(text);
    }
    const Value value = evaluate(statement.value, inner);
    statement.kind == Statement::Kind::Set ? assign(statement.target, value, scope)
                                           : append_text(value, output, budget_);
    return Flow::Onward;
  }

  Flow run_if(const Statement& statement, const ScopePointer& scope, TracedText& output) {
    size_t chosen = 0;
    while (chosen < statement.conditions.size() && !evaluate(statement.conditions[chosen], scope).truth()) ++chosen;
    return chosen < statement.blocks.size() ? run(statement.blocks[chosen], scope, output) : Flow::Onward;
  }

  Flow run_for(const Statement& statement, const ScopePointer& scope, TracedText& output) {
    const Value source = evaluate(statement.value, scope);
    const Values candidates = items_of(source, budget_);
    const auto turn_for = [&](const Value& item) {
      ScopePointer turn = inside(scope);
      assign(statement.target, item, turn);
      return turn;
    };
    const auto loop = std::make_shared<Loop>();
    size_t tried = 0;
    const Temporarily<std::function<bool()>> fetching(loop->fetch, [&] {
      while (tried < candidates.size()) {
        const Value& item = candidates[tried++];
        if (!statement.conditions.empty() && !evaluate(statement.conditions[0], turn_for(item)).truth()) continue;
        loop->items.push_back(item);
        return true;
      }
      return false;
    });

    // As in jinja2, the else runs unless some turn reaches the end of the body.
    bool has_finished_turn = false;
    for (int64_t index = 0; loop->has_item(index); ++index) {
      loop->index = index;
      const ScopePointer turn = turn_for(Value(loop->items[index]));
      set(turn->variables, "loop", Value::loop(loop, source));
      const Flow flow = run(statement.blocks[0], turn, output);
      has_finished_turn |= flow == Flow::Onward;
      if (flow == Flow::Break) break;
    }
    return has_finished_turn || statement.blocks.size() == 1 ? Flow::Onward
                                                             : run(statement.blocks[1], inside(scope), output);
  }

  void set(Variables& variables, const std::string& name, Value value) {
    budget_.step(2);
    budget_.handle_bytes(std::ssize(name));
    variables.insert_or_assign(name, std::move(value));
  }

  void assign(const Expression& target, const Value& value, const ScopePointer& scope) {
    if (target.kind == Expression::Kind::Variable) return set(scope->variables, target.name, value);
    if (target.kind == Expression::Kind::Attribute)
      return set(evaluate(target.operands[0], scope).space(), target.name, value);
    const Values parts = items_of(value, budget_);
    require(parts.size() == target.operands.size(), "{} values are unpacked into {}", parts.size(),
            target.operands.size());
    for (size_t index = 0; index < parts.size(); ++index) assign(target.operands[index], parts[index], scope);
  }

  Value look_up(const std::string& name, const Scope* scope) {
    for (; scope; scope = scope->outer.get())
      if (const auto found = scope->variables.find(name); found != scope->variables.end()) return found->second;
    if (const Builtin* global = find_global(name)) return Value::function({global});
    budget_.step(2);
    return Value::undefined("\"" + name + "\" is undefined");
  }

  Value evaluate(const Expression& expression, const ScopePointer& scope) {
    const auto deeper = descend();
    budget_.handle_bytes(std::ssize(expression.name));
    Value value = is_lazy(expression.kind) ? evaluate_lazily(expression, scope)
                                           : apply(expression, evaluate_all(expression.operands, scope));
    budget_.check_size(value.size());
    return value;
  }

  Values evaluate_all(const std::vector<Expression>& expressions, const ScopePointer& scope) {
    Values values;
    values.reserve(expressions.size());
    for (const Expression& expression : expressions) values.push_back(evaluate(expression, scope));
    return values;
  }

  static bool is_lazy(Expression::Kind kind) {
    using enum Expression::Kind;
    return kind == Variable || kind == And || kind == Or || kind == Conditional || kind == Comparisons;
  }

  /// For those that may not need all their operands.
  Value evaluate_lazily(const Expression& expression, const ScopePointer& scope) {
    using enum Expression::Kind;
    const auto operand = [&](size_t index) { return evaluate(expression.operands[index], scope); };
    if (expression.kind == Variable) return look_up(expression.name, scope.get());
    if (expression.kind == Conditional) {
      if (operand(1).truth()) return operand(0);
      return expression.operands.size() == 3 ? operand(2) : Value::undefined("a condition is false, and has no else");
    }
    Value left = operand(0);
    if (expression.kind != Comparisons) return left.truth() == (expression.kind == Or) ? left : operand(1);
    for (size_t index = 0; index < expression.names.size(); ++index) {
      Value right = operand(index + 1);
      if (!compare(left, expression.names[index], right, budget_)) return false;
      left = std::move(right);
    }
    return true;
  }

  Value apply(const Expression& expression, Values x) {
    using Kind = Expression::Kind;
    switch (expression.kind) {
      case Kind::Attribute: return attribute_of(x[0], expression.name, budget_);
      case Kind::Item: return item_of(x[0], x[1], budget_);
      case Kind::Slice: return slice_of(x[0], x[1], x[2], x[3], budget_);
      case Kind::List: return Value::list(std::move(x));
      case Kind::Tuple: return Value::list(std::move(x), ListKind::Tuple);
      case Kind::Dict: return dict_of(x);
      case Kind::Not: return !x[0].truth();
      case Kind::Negative: return x[0].is_integral() ? calculate(int64_t{0}, "-", x[0], budget_) : -x[0].real();
      case Kind::Operator: return calculate(x[0], expression.name, x[1], budget_);
      case Kind::Call: return call(x[0].function(), arguments_of(expression, x));
      case Kind::Filter: return invoke(filter_named(expression.name), x[0], arguments_of(expression, x), context_);
      case Kind::Test: return invoke(test_named(expression.name), x[0], arguments_of(expression, x), context_);
      default: return expression.constant;
    }
  }

  Value dict_of(const Values& keys_and_values) {
    Entries entries;
    for (size_t at = 0; at < keys_and_values.size(); at += 2)
      set_entry(entries, keys_and_values[at], keys_and_values[at + 1], budget_);
    return Value::dict(std::move(entries));
  }

  Arguments arguments_of(const Expression& call, const Values& operands) {
    auto named = operands.end() - std::ssize(call.names);
    Arguments arguments{Values(operands.begin() + 1, named)};
    for (const std::string& name : call.names) {
      budget_.handle_bytes(std::ssize(name));
      arguments.named.emplace_back(Value(name), *named++);
    }
    return arguments;
  }

  Value call(const Function& function, Arguments arguments) {
    if (function.builtin) return invoke(*function.builtin, function.self, std::move(arguments), context_);
    const Expression& signature = function.macro->value;
    const ScopePointer home = function.scope.lock();
    check_supported(home != nullptr, "the macro \"{}\" is called after its block has ended", signature.name);

    const std::vector<std::string_view> names(signature.names.begin(), signature.names.end());
    budget_.step(std::ssize(names) * (1 + std::ssize(arguments.named)));
    const std::vector<std::optional<Value>> given = jinja::bind(names, arguments);
    require_all_bound(arguments, signature.name);
    const ScopePointer scope = inside(home);
    const size_t first_default = names.size() - signature.operands.size();
    for (size_t index = 0; index < names.size(); ++index) {
      const std::string& name = signature.names[index];
      set(scope->variables, name, given[index] ? *given[index] : Value::undefined("\"" + name + "\" was not given"));
    }
    for (size_t index = first_default; index < names.size(); ++index)
      if (!given[index])
        set(scope->variables, signature.names[index], evaluate(signature.operands[index - first_default], scope));

    TracedText output;
    const int line = line_;
    run(function.macro->blocks[0], scope, output);
    line_ = line;
    return output;
  }

  Context context_;
  Budget& budget_ = context_.budget;
  int depth_ = 0;
  int line_ = 1;
};

}  // namespace

TracedText Template::render(const Variables& variables, InputSize input) const {
  return Interpreter(input).render(body_, variables);
}

}  // namespace cotan::text::jinja
