// How a verb declares its flags, its help and its work.
#pragma once

#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

namespace cotan::cli {

using Strings = std::vector<std::string>;

/// Ends the command with status 2. Any other exception ends it with status 1.
struct UsageError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void require_usage(bool condition, const std::string& message) {
  if (!condition) throw UsageError(message);
}

struct Flag {
  std::string name;  ///< "--lr", or "MODEL" for an argument that goes by position.
  /// What is there beforehand is the default. A bool takes no value, and `Strings` repeats.
  std::variant<bool*, int64_t*, double*, std::string*, Strings*> target;
  std::string value;  ///< What the help calls the value, such as "FILE".
  std::string help;
  bool required = false;
  Strings choices;     ///< For a string: what it may be.
  double minimum = 0;  ///< For a number.
};

struct Verb {
  std::string name;
  std::string summary;
  std::string example;
  std::vector<Flag> flags;
  std::function<void()> run;  ///< Owns what the flags point to.
};

struct Command {
  std::string name;
  std::string summary;
  std::vector<Verb> verbs;
};
/// Runs the verb that the words name, and gives the exit status.
int run_command(const Command& command, int count, char** words);

Verb devices_verb();
Verb inspect_verb();
Verb run_verb();
Verb grad_verb();
Verb check_verb();
Verb bench_verb();
Verb train_verb();
Verb eval_verb();
Verb predict_verb();
Verb convert_verb();
Verb generate_verb();
Verb tokenize_verb();
Verb demo_verb();

}  // namespace cotan::cli
