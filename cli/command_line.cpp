// Parses the command line into a verb's flags, runs the verb, and turns failures into a message and an exit status.
#include <cotan/cotan.h>
#include <cotan/parallel.h>
#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <charconv>
#include <cmath>
#include <csignal>
#include <tuple>

#include "terminal.h"
#include "verb.h"

namespace cotan::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kWrongUsage = 2;

template <class T>
T parse_number(const Flag& flag, const std::string& text) {
  T number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size() || !std::isfinite(number) || number < flag.minimum) {
    throw UsageError(fmt::format("{} takes a {} of at least {}, not \"{}\"", flag.name,
                                 std::is_integral_v<T> ? "whole number" : "number", flag.minimum, text));
  }
  return number;
}

void store(const Flag& flag, const Strings& words) {
  const std::string& word = words.back();
  if (!flag.choices.empty() && std::find(flag.choices.begin(), flag.choices.end(), word) == flag.choices.end()) {
    throw UsageError(fmt::format("{} takes one of {}, not \"{}\"", flag.name, join(flag.choices, ", "), word));
  }
  if (auto* whole = std::get_if<int64_t*>(&flag.target)) **whole = parse_number<int64_t>(flag, word);
  if (auto* number = std::get_if<double*>(&flag.target)) **number = parse_number<double>(flag, word);
  if (auto* text = std::get_if<std::string*>(&flag.target)) **text = word;
  if (auto* list = std::get_if<Strings*>(&flag.target)) **list = words;
}

/// Zero, a negative number and the empty string stand for "not given", and are not shown.
std::string help_with_default(const Flag& flag) {
  std::string shown;
  if (auto* whole = std::get_if<int64_t*>(&flag.target); whole && **whole > 0) shown = fmt::format("{}", **whole);
  if (auto* number = std::get_if<double*>(&flag.target); number && **number > 0) shown = fmt::format("{}", **number);
  if (auto* text = std::get_if<std::string*>(&flag.target)) shown = **text;
  return shown.empty() ? flag.help : fmt::format("{} (default {})", flag.help, shown);
}

void declare(CLI::App& command, const Flag& flag) {
  if (auto* is_set = std::get_if<bool*>(&flag.target)) {
    command.add_flag_callback(flag.name, [target = *is_set] { *target = true; }, flag.help);
    return;
  }
  const CLI::callback_t callback = [&flag](const Strings& words) {
    store(flag, words);
    return true;
  };
  CLI::Option* option = command.add_option(flag.name, callback, help_with_default(flag));
  option->required(flag.required)->type_name(flag.choices.empty() ? flag.value : join(flag.choices, "|"));
  if (std::holds_alternative<Strings*>(flag.target)) option->take_all()->allow_extra_args(option->get_positional());
}

void run(const Command& program, int count, char** words) {
  const std::vector<Verb>& verbs = program.verbs;
  CLI::App app(program.summary, program.name);
  app.set_version_flag("--version", "cotan " + version());
  app.require_subcommand(0, 1);
  app.get_formatter()->label("SUBCOMMAND", "VERB");
  for (const Verb& verb : verbs) {
    CLI::App* command = app.add_subcommand(verb.name, verb.summary)->group("Verbs");
    command->footer("Example:\n  " + verb.example);
    for (const Flag& flag : verb.flags) declare(*command, flag);
  }
  try {
    app.parse(count, words);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return;
  } catch (const CLI::ParseError& error) {
    const std::string verb = app.get_subcommands().empty() ? "" : app.get_subcommands()[0]->get_name() + " ";
    throw UsageError(fmt::format("{}; see `{} {}--help`", error.what(), program.name, verb));
  }
  Strings names;
  for (const Verb& verb : verbs) {
    if (app.got_subcommand(verb.name)) return verb.run();
    names.push_back(verb.name);
  }
  throw UsageError(fmt::format("give one of the verbs {}; see `{} --help`", join(names, ", "), program.name));
}

/// A closed stream's number would go to the next file that is opened, and what is printed would end up in that.
void reserve_standard_streams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDONLY);
  }
}

/// The library guards the data that it reads. This is for the rest, such as the model that `inspect` maps.
void report_bus_error(int /*signal*/) {
  constexpr std::string_view kMessage =
      "cotan: a mapped file was cut short, or its disk failed, while it was being read\n";
  std::ignore = write(STDERR_FILENO, kMessage.data(), kMessage.size());
  _exit(kFailed);
}

}  // namespace

int run_command(const Command& command, int count, char** words) {
  const auto report = [&](int status, std::string_view message) {
    std::fflush(stdout);
    say(fmt::format("{}: {}{}", command.name, rank_count() > 1 ? fmt::format("rank {}: ", this_rank()) : "", message));
    return status;
  };
  reserve_standard_streams();
  std::signal(SIGBUS, report_bus_error);
  std::signal(SIGXFSZ, SIG_IGN);  // a limit on file size then fails the write, as a full disk does
  try {
    run(command, count, words);
    return std::fflush(stdout) == 0 && !std::ferror(stdout) ? 0 : report(kFailed, "cannot write to standard output");
  } catch (const UsageError& error) {
    return report(kWrongUsage, error.what());
  } catch (const JobError& error) {
    std::fflush(stdout);
    if (this_rank() == 0) say(fmt::format("{}: {}", command.name, error.what()));
    return kFailed;
  } catch (const std::bad_alloc&) {
    return report(kFailed, "out of memory");
  } catch (const std::exception& error) {
    return report(kFailed, error.what());
  }
}

}  // namespace cotan::cli
