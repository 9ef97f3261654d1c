// The parameters of each rotary scaling, with their defaults.
#include "models/rotary_settings.h"

#include <cmath>

#include "ir/fail.h"

namespace cotan::models {
namespace {

using Scaling = RotaryDesign::Scaling;

constexpr const char* kOriginalContext = "original_max_position_embeddings";
constexpr const char* kPartialFactor = "partial_rotary_factor";

Scaling read_scaling(const Settings& parameters, const RotaryContext& context) {
  static constexpr std::string_view kNames[] = {"default", "linear", "dynamic", "llama3", "yarn", "longrope"};
  const char* key = parameters.has("rope_type") ? "rope_type" : "type";
  parameters.ignore({"type"});
  const std::string name = parameters.text(key, "default");
  if (context.calls_longrope_yarn && (name == "su" || name == "yarn")) return Scaling::LongRope;
  return static_cast<Scaling>(parameters.choice(key, kNames, "default"));
}

int64_t read_size(const Settings& config, const Settings& parameters, const RotaryContext& context) {
  const Settings& source = parameters.has(kPartialFactor) ? parameters : config;
  config.ignore({kPartialFactor});
  if (!context.may_be_partial) source.only(kPartialFactor, "1");
  const double share = source.positive(kPartialFactor, 1);
  if (share > 1) source.fail(kPartialFactor, "must be at most 1");
  const auto size = static_cast<int64_t>(context.head_size * share);
  return share < 1 ? size + size % 2 : size;
}

void read_llama3(const Settings& parameters, RotaryDesign& rotary) {
  rotary.factor = parameters.positive("factor");
  rotary.few_turns = parameters.positive("low_freq_factor");
  rotary.many_turns = parameters.positive("high_freq_factor");
  if (rotary.many_turns <= rotary.few_turns) parameters.fail("high_freq_factor", "must exceed \"low_freq_factor\"");
}

void read_yarn(const Settings& parameters, double stretch, RotaryDesign& rotary) {
  rotary.factor = parameters.positive("factor", stretch);
  rotary.few_turns = parameters.positive("beta_slow", 1);
  rotary.many_turns = parameters.positive("beta_fast", 32);
  rotary.rounds_ramp = parameters.flag("truncate", true);
  parameters.ignore({"finetuned"});

  const auto amplitude = [&](double weight) { return 1 + 0.1 * weight * std::log(std::max(rotary.factor, 1.0)); };
  const double above = parameters.real("mscale", 0), below = parameters.real("mscale_all_dim", 0);
  const double usual = above != 0 && below != 0 ? amplitude(above) / amplitude(below) : amplitude(1);
  rotary.amplitude = parameters.positive("attention_factor", usual);
}

void read_longrope(const Settings& parameters, double stretch, RotaryDesign& rotary) {
  const auto divisors = [&](const char* key) {
    std::vector<double> all = parameters.reals(key);
    if (std::ssize(all) != rotary.size / 2)
      parameters.fail(key, fmt::format("must list {} numbers, but has {}", rotary.size / 2, all.size()));
    return all;
  };
  rotary.divisors = divisors("short_factor");
  rotary.long_divisors = divisors("long_factor");
  rotary.factor = parameters.positive("factor", stretch);
  const double usual = std::sqrt(1 + std::log(std::max(rotary.factor, 1.0)) / std::log(rotary.original_context));
  rotary.amplitude = parameters.positive("attention_factor", usual);
}

}  // namespace

RotaryDesign read_rotary(const Settings& config, const Settings& parameters, const RotaryContext& context) {
  const int64_t own_original = parameters.size(kOriginalContext, context.context);
  RotaryDesign rotary{
      .size = read_size(config, parameters, context),
      .base = parameters.positive("rope_theta", config.positive(context.base_key, context.base)),
      .scaling = read_scaling(parameters, context),
      .original_context = config.size(kOriginalContext, context.original_context.value_or(own_original))};
  const double stretch = static_cast<double>(context.context) / rotary.original_context;
  switch (rotary.scaling) {
    case Scaling::None: break;
    case Scaling::Dynamic: rotary.original_context = context.context; [[fallthrough]];
    case Scaling::Linear: rotary.factor = parameters.positive("factor"); break;
    case Scaling::Llama3: read_llama3(parameters, rotary); break;
    case Scaling::Yarn: read_yarn(parameters, stretch, rotary); break;
    case Scaling::LongRope: read_longrope(parameters, stretch, rotary); break;
  }
  return rotary;
}

}  // namespace cotan::models
