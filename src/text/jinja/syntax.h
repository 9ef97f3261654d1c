// A template as a tree.
#pragma once

#include "text/jinja/value.h"

namespace cotan::text::jinja {

struct Expression {
  enum class Kind {
    Constant,
    Variable,   ///< `name`
    Attribute,  ///< x.`name`
    Item,       ///< x[key]
    Slice,      ///< x[start:stop:step]
    List,
    Tuple,
    Dict,  ///< Keys and values in turn.
    Not,
    Negative,
    And,
    Or,
    Operator,     ///< x `name` y
    Comparisons,  ///< x `names[0]` y `names[1]` z
    Conditional,  ///< x if y, and perhaps: else z
    // The last arguments of these have the keywords `names`.
    Call,    ///< x(arguments)
    Filter,  ///< x|`name`(arguments)
    Test,    ///< x is `name`(arguments)
  };

  Kind kind;
  std::string name;
  std::vector<Expression> operands;
  std::vector<std::string> names;
  Value constant;
  int height = 1;
};

struct Statement;
using Block = std::vector<Statement>;

/// The variable that holds a block's text while the block's filters run. No template can spell it.
inline constexpr const char* kBlockText = "the block";

struct Statement {
  enum class Kind {
    Output,  ///< `value`
    If,      ///< A block for each of `conditions`, and perhaps one more.
    For,     ///< `target` in `value`, if any of `conditions`; the body, and perhaps an else.
    Set,     ///< `target` = `value`
    Macro,   ///< `value` is a call: of its name, with `names` for parameters, and operands for the last defaults.
    Scope,   ///< The block has variables of its own.
    Break,
    Continue,
  };

  Kind kind;
  int line;
  Expression target, value;
  std::vector<Expression> conditions;
  std::vector<Block> blocks;  ///< Of `Output` and `Set`: the one that `kBlockText` stands for, if any.
};

/// Throws for wrong syntax, and for a tag that cotan lacks.
Block parse(std::string_view source);

}  // namespace cotan::text::jinja
