// Reading a rotary embedding from a configuration, in the spellings of Transformers 4 and 5.
#pragma once

#include "models/rotary_design.h"

namespace cotan::models {

/// What the settings mean, which depends on the family and the model.
struct RotaryContext {
  int64_t head_size, context;
  const char* base_key = "rope_theta";  ///< In the configuration itself, where Transformers 4 has it.
  double base = 10000;
  bool may_be_partial = false;
  bool calls_longrope_yarn = false;
  std::optional<int64_t> original_context;  ///< The family's default, which overrules that among the parameters.
};

/// `parameters` is `rope_scaling`, or an object from `rope_parameters`. What it lacks is looked for in `config`.
RotaryDesign read_rotary(const Settings& config, const Settings& parameters, const RotaryContext& context);

}  // namespace cotan::models
