// cotan generate: answers a prompt, continues a text, or converses.
#include <cotan/language_model.h>
#include <fmt/core.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <iostream>

#include "generation_flags.h"
#include "json.h"
#include "terminal.h"

namespace cotan::cli {
namespace {

std::atomic<bool> is_interrupted = false;

/// While it lives, the first Ctrl-C is only noted. A second one ends the process as usual.
class CatchesInterrupt {
 public:
  CatchesInterrupt() {
    is_interrupted = false;
    struct sigaction action{};
    action.sa_handler = [](int /*signal*/) { is_interrupted = true; };
    action.sa_flags = SA_RESTART | SA_RESETHAND;
    sigaction(SIGINT, nullptr, &previous_);
    if (previous_.sa_handler != SIG_IGN) sigaction(SIGINT, &action, nullptr);
  }
  CatchesInterrupt(const CatchesInterrupt&) = delete;
  CatchesInterrupt& operator=(const CatchesInterrupt&) = delete;
  ~CatchesInterrupt() { sigaction(SIGINT, &previous_, nullptr); }

 private:
  struct sigaction previous_{};
};

struct GenerateFlags {
  std::string model, system;
  Strings prompt;  ///< None, or one that may be empty.
  Strings variables;
  bool raw = false, parse_special_tokens = false;
  int64_t max_tokens = kNotGiven;
  GenerationFlags generation;
  SharedFlags shared;

  bool shapes_conversation() const { return !system.empty() || !variables.empty(); }
};

GeneratorOptions generator_options(const GenerateFlags& flags) {
  GeneratorOptions options = flags.generation.generator_options(flags.shared.session());
  options.system = flags.system;
  for (const std::string& variable : flags.variables) {
    const size_t sign = variable.find('=');
    require_usage(sign != std::string::npos && sign > 0,
                  fmt::format("--variable takes NAME=JSON, not \"{}\"", variable));
    options.variables[variable.substr(0, sign)] = variable.substr(sign + 1);
  }
  return options;
}

/// Whether prompts are turns of a conversation, or else texts to continue.
bool converses(const GenerateFlags& flags, const LanguageModel& model) {
  const bool has_template = model.tokenizer().chat_template().has_value();
  if (flags.raw || has_template) return !flags.raw;
  require_usage(!flags.shapes_conversation(), "this model has no chat template, so it takes no --system or --variable");
  say("this model has no chat template, so it continues the text");
  return false;
}

/// It is no error, so that one command line serves many models.
void note_unused_variables(const std::string& chat_template, const GeneratorOptions& options) {
  for (const auto& [name, value] : options.variables) {
    if (chat_template.find(name) == std::string::npos)
      say(fmt::format("the chat template has no variable \"{}\", so that makes no difference", name));
  }
}

const char* reason_name(StopReason reason) {
  switch (reason) {
    case StopReason::EndToken: return "end_token";
    case StopReason::MaxTokens: return "max_tokens";
    case StopReason::ContextFull: return "context_full";
    default: return "stopped";
  }
}

Json reply_json(const Reply& reply) {
  return Json::object({{"text", reply.text},
                       {"tokens", reply.tokens},
                       {"prompt_tokens", reply.prompt_tokens},
                       {"reason", reason_name(reply.reason)},
                       {"reused_tokens", reply.reused_tokens},
                       {"prompt_seconds", reply.prompt_seconds},
                       {"reply_seconds", reply.reply_seconds}});
}

class Responder {
 public:
  Responder(const GenerateFlags& flags, const LanguageModel& model, const GeneratorOptions& options)
      : flags_(flags), context_(model.context()), converses_(converses(flags, model)), generator_(model, options) {
    note_unused_variables(model.tokenizer().chat_template().value_or(""), options);
  }

  /// Prints the reply as it comes.
  void respond(const std::string& prompt) {
    ReplyOptions options = flags_.generation.reply_options();
    options.max_tokens = if_given(flags_.max_tokens);
    options.parse_special_tokens = flags_.parse_special_tokens;
    options.should_stop = [] { return is_interrupted.load(); };
    if (!flags_.shared.json) options.on_text = print_piece;

    const CatchesInterrupt catching;
    const Reply reply = converses_ ? generator_.reply(prompt, options) : generator_.complete(prompt, options);
    if (flags_.shared.json) print_piece(reply_json(reply).text());
    print_piece("\n");
    if (reply.reason == StopReason::ContextFull)
      say(fmt::format("the reply ends here, since the model's context of {} tokens is full", context_));
  }

 private:
  const GenerateFlags& flags_;
  int64_t context_;
  bool converses_;
  Generator generator_;
};

void converse(Responder& responder) {
  say("Ctrl-C ends a reply, and Ctrl-D the conversation.");
  for (std::string line; std::fputs("> ", stderr), std::getline(std::cin, line);) {
    if (line.empty()) continue;
    try {
      responder.respond(line);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::InvalidArgument) throw;
      say(error.what());  // such as a turn that is too long, which leaves the conversation as it was
    }
  }
  say("");
}

/// Without the newline at its end, which `echo` and editors add.
std::string read_standard_input() {
  std::string text(std::istreambuf_iterator<char>(std::cin), {});
  if (std::ferror(stdin)) throw std::runtime_error("cannot read standard input");
  if (text.ends_with('\n')) text.resize(text.size() - (text.ends_with("\r\n") ? 2 : 1));
  return text;
}

void generate(const GenerateFlags& flags) {
  require_usage(!flags.raw || !flags.shapes_conversation(),
                "--raw uses no chat template, so it takes no --system or --variable");
  require_usage(flags.raw || !flags.parse_special_tokens, "--parse-special-tokens needs --raw");
  flags.generation.check();
  const GeneratorOptions options = generator_options(flags);

  Responder responder(flags, load_language_model(flags.model, flags.shared.for_model({.map_files = true})), options);
  if (flags.prompt.empty() && isatty(STDIN_FILENO)) return converse(responder);
  responder.respond(flags.prompt.empty() ? read_standard_input() : flags.prompt[0]);
  if (is_interrupted) std::raise(SIGINT);  // so that a script knows, and stops too
}

}  // namespace

Verb generate_verb() {
  auto flags = std::make_shared<GenerateFlags>();
  const std::vector<Flag> own = {
      model_argument(flags->model),
      {"PROMPT", &flags->prompt, "TEXT", "Without one it converses on a terminal, or reads standard input"},
      {"--system", &flags->system, "TEXT", "The system message, in place of the chat template's own"},
      {"--variable", &flags->variables, "NAME=JSON", "For the chat template, such as enable_thinking=false; repeats"},
      {"--raw", &flags->raw, "", "Continue the text, with no chat template"},
      {"--parse-special-tokens", &flags->parse_special_tokens, "", "With --raw, read \"<s>\" and the like as tokens"},
      {"--max-tokens", &flags->max_tokens, "N", "The most in a reply (default until it ends, or the context is full)"}};
  std::vector<Flag> all = flags->shared.after(flags->generation.after(own));
  std::erase_if(all, [](const Flag& flag) { return flag.name == "--shape"; });
  return {.name = "generate",
          .summary = "Ask a language model, or converse with it",
          .example = "cotan generate SmolLM2-360M-Instruct \"Why is the sea salty?\"",
          .flags = std::move(all),
          .run = [flags] { generate(*flags); }};
}

}  // namespace cotan::cli
