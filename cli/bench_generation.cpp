// Times a prompt and the tokens after it, through the same calls that a user makes.
#include "bench_generation.h"

#include <fmt/core.h>

#include "inputs.h"
#include "plan_report.h"
#include "terminal.h"

namespace cotan::cli {
namespace {

constexpr int64_t kWarmUpTokens = 3;  // a GPU captures its graph in the second run, and replays it from the third

/// Prompts that share their first `context` tokens with the last one, and no more.
class Rounds {
 public:
  Rounds(const LanguageModel& model, const TokenBenchFlags& flags, const Session& session)
      : generator_(model, flags.generation.generator_options(session)),
        options_(flags.generation.reply_options()),
        vocabulary_(model.vocabulary()),
        context_(flags.context) {
    const int64_t length = flags.context + std::max<int64_t>(flags.prompt, 1);
    // The token that ends the prompt's time has a place too.
    require_usage(std::max({flags.context, flags.prompt, flags.generate}) < model.context() &&
                      length + flags.generate < model.context(),
                  fmt::format("--context, --prompt and --generate must add up to less than the model's context of {}",
                              model.context()));
    tokens_ = random_integers({length}, vocabulary_, /*seed=*/0).to_vector<int32_t>();
    options_.ignore_end_tokens = true;
  }

  /// A new prompt, which gives one token, and then so many steps of one token each.
  Reply next(int64_t steps) {
    tokens_[context_] = static_cast<int32_t>((tokens_[context_] + 1) % vocabulary_);
    options_.max_tokens = 1 + steps;
    return generator_.generate(tokens_, options_);
  }

  /// The kernels of a prompt, and those of the last token after it.
  std::pair<Plan, Plan> profile(int64_t steps) {
    std::vector<Plan> runs;
    options_.on_profile = [&](const Plan& run) { runs.push_back(run); };
    const int64_t token_runs = std::min(steps, kWarmUpTokens);
    next(token_runs);
    options_.on_profile = nullptr;
    Plan prompt;
    for (const Plan& run : std::span(runs).first(runs.size() - token_runs)) append(prompt, run);
    return {prompt, token_runs > 0 ? runs.back() : Plan()};
  }

  static void append(Plan& whole, const Plan& part) {
    const double end = whole.steps.empty() ? 0 : whole.steps.back().start_seconds + whole.steps.back().seconds;
    for (const Plan::Step& step : part.steps) whole.steps.emplace_back(step).start_seconds += end;
  }

 private:
  Generator generator_;
  ReplyOptions options_;
  int64_t vocabulary_, context_;
  Tokens tokens_;
};

/// The times of one part of the rounds.
struct Part {
  int64_t tokens;
  std::vector<double> seconds;  ///< Sorted.

  void add(double time) { seconds.insert(std::ranges::upper_bound(seconds, time), time); }
  double median_rate() const { return static_cast<double>(tokens) / seconds[(seconds.size() - 1) / 2]; }
  double best_rate() const { return static_cast<double>(tokens) / seconds[0]; }
  Json or_null(double rate) const { return tokens > 0 ? Json(rate) : Json(); }
  Strings row(const char* name) const {
    return {name, fmt::format("{:.1f} tokens/s", median_rate()),
            fmt::format("{} tokens; the best of {} runs {:.1f}", tokens, seconds.size(), best_rate())};
  }
};

struct Figures {
  double load_seconds = 0;
  double first_token_seconds = 0;  ///< From opening the file, with any context.
  Part prompt, generation;
  size_t peak_bytes = 0;
};

/// Each is there if it was asked for.
struct Profiles {
  std::optional<Plan> prompt, token;
  std::optional<Peaks> peaks;

  Json json_of(const std::optional<Plan>& part) const { return part ? profile_json(*part, *peaks) : Json(); }
  void print_part(const char* title, const std::optional<Plan>& part) const {
    if (!part) return;
    print(title);
    print_profile(*part, *peaks);
  }
};

void report(const Figures& figures, const Profiles& profiles, const TokenBenchFlags& flags,
            const MeasureFlags& measure) {
  const Session session = measure.shared.session();
  const auto& [load_seconds, first_token_seconds, prompt, generation, peak_bytes] = figures;
  if (measure.shared.json) {
    return print(Json::object({{"device", to_string(session.device())},
                               {"precision", to_string(session.policy())},
                               {"threads", session.threads()},
                               {"prompt_tokens_per_second", prompt.or_null(prompt.median_rate())},
                               {"tokens_per_second", generation.or_null(generation.median_rate())},
                               {"best_prompt_tokens_per_second", prompt.or_null(prompt.best_rate())},
                               {"best_tokens_per_second", generation.or_null(generation.best_rate())},
                               {"load_ms", load_seconds * 1e3},
                               {"first_token_ms", first_token_seconds * 1e3},
                               {"runs", prompt.seconds.size()},
                               {"peak_bytes", peak_bytes},
                               {"idle_bytes", measure.idle_bytes},
                               {"peaks", profiles.peaks ? peaks_json(*profiles.peaks) : Json()},
                               {"prompt_profile", profiles.json_of(profiles.prompt)},
                               {"profile", profiles.json_of(profiles.token)}})
                     .text());
  }
  std::vector<Strings> rows = {{"device", to_string(session.device()),
                                fmt::format("{}, {} threads", to_string(session.policy()), session.threads())},
                               {"first token", format_seconds(first_token_seconds),
                                fmt::format("{} of it loading", format_seconds(load_seconds))}};
  if (flags.prompt > 0) rows.push_back(prompt.row("prompt"));
  if (flags.generate > 0) rows.push_back(generation.row("generation"));
  rows.push_back({"peak memory", format_bytes(peak_bytes)});
  print_table(rows, "");
  profiles.print_part("the prompt", profiles.prompt);
  profiles.print_part("one token", profiles.token);
  if (profiles.peaks) print_peaks(*profiles.peaks);
}

/// Also writes the trace.
Profiles take_profiles(Rounds& rounds, const TokenBenchFlags& flags, const MeasureFlags& measure) {
  auto [prompt, token] = rounds.profile(flags.generate);
  Profiles profiles;
  if (flags.prompt > 0) profiles.prompt = std::move(prompt);
  if (flags.generate > 0) profiles.token = std::move(token);
  Plan trace;
  for (const std::optional<Plan>* part : {&profiles.prompt, &profiles.token})
    if (*part) Rounds::append(trace, **part);
  write_trace(trace, measure.profile);
  profiles.peaks = measure_peaks(measure.shared.session(), trace);
  return profiles;
}

}  // namespace

std::vector<Flag> TokenBenchFlags::after(std::vector<Flag> flags) {
  flags.push_back({"--prompt", &prompt, "N", "Time a language model on a prompt of so many tokens"});
  flags.push_back({"--generate", &generate, "N", "Time so many tokens after that, one at a time"});
  flags.push_back({"--context", &context, "N", "Do both with so many tokens in the cache already"});
  return generation.after(std::move(flags));
}

void TokenBenchFlags::check() const {
  require_usage(is_wanted() || (context == 0 && generation == GenerationFlags()),
                "--context, --cache-type and the flags for sampling need --prompt or --generate");
  generation.check();
}

void bench_generation(const std::string& path, const TokenBenchFlags& flags, const MeasureFlags& measure) {
  Figures figures{.prompt = {flags.prompt}, .generation = {flags.generate}};
  const double opened = now();
  const LanguageModel model = load_language_model(path, measure.shared.for_model({.map_files = true}));
  figures.load_seconds = now() - opened;
  Rounds rounds(model, flags, measure.shared.session());
  const double ready = now();
  figures.first_token_seconds = ready - opened + rounds.next(std::min(flags.generate, kWarmUpTokens)).prompt_seconds;
  if (flags.context > 0) rounds.next(0);  // the first round's chunks held the context too, and had other sizes

  const double deadline = now() + measure.seconds;
  do {
    const Reply reply = rounds.next(flags.generate);
    figures.prompt.add(reply.prompt_seconds);
    figures.generation.add(reply.reply_seconds);
  } while (now() < deadline);
  figures.peak_bytes = peak_memory();
  report(figures, measure.profile.empty() ? Profiles() : take_profiles(rounds, flags, measure), flags, measure);
}

}  // namespace cotan::cli
