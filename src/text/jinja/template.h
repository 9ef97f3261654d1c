// Jinja templates, as Transformers renders them: sandboxed, with trim_blocks, lstrip_blocks and loop controls.
#pragma once

#include "text/jinja/budget.h"
#include "text/jinja/syntax.h"

namespace cotan::text::jinja {

class Template {
 public:
  /// Errors, here and in rendering, give the line.
  explicit Template(std::string_view source) : body_(parse(source)) {}

  /// The template is not trusted, and gets a budget in proportion to `input`.
  TracedText render(const Variables& variables, InputSize input) const;

 private:
  Block body_;
};

}  // namespace cotan::text::jinja
