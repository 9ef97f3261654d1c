// cotan tokenize: a file's text as a model's tokens.
#include <cotan/tokenizer.h>
#include <fmt/core.h>

#include <cerrno>
#include <cstdio>
#include <cstring>

#include "json.h"
#include "terminal.h"

namespace cotan::cli {
namespace {

struct TokenizeFlags {
  std::string model, file;
  bool parse_special_tokens = false;
  bool no_special_tokens = false;
  bool json = false;
};

std::string read_whole(const std::string& path) {
  const auto close = [](FILE* file) { file == stdin ? 0 : std::fclose(file); };
  const std::unique_ptr<FILE, decltype(close)> file(path == "-" ? stdin : std::fopen(path.c_str(), "rb"));
  std::string text;
  char buffer[1 << 16];
  while (file && !std::feof(file.get()) && !std::ferror(file.get()))
    text.append(buffer, std::fread(buffer, 1, sizeof buffer, file.get()));
  if (!file || std::ferror(file.get()))
    throw Error(ErrorKind::BadFile, fmt::format("{}: cannot read it: {}", path, std::strerror(errno)));
  return text;
}

void tokenize(const TokenizeFlags& flags) {
  const std::string text = read_whole(flags.file);
  const Tokenizer tokenizer = load_tokenizer(flags.model);
  Tokens tokens;
  try {
    tokens = tokenizer.encode(
        text, {.add_special_tokens = !flags.no_special_tokens, .parse_special_tokens = flags.parse_special_tokens});
  } catch (const Error& error) {
    throw Error(error.kind(), flags.file + ": " + error.what());
  }
  if (flags.json) return print(Json::object({{"tokens", tokens}, {"count", tokens.size()}}).text());
  for (const int32_t token : tokens) print(fmt::format("{:>7}  {}", token, tokenizer.spelling(token)));
  say(fmt::format("{} {}", tokens.size(), tokens.size() == 1 ? "token" : "tokens"));
}

}  // namespace

Verb tokenize_verb() {
  auto flags = std::make_shared<TokenizeFlags>();
  return {.name = "tokenize",
          .summary = "List the tokens of a text file",
          .example = "cotan tokenize SmolLM2-135M-Instruct letter.txt",
          .flags = {{"MODEL", &flags->model, "MODEL",
                     "A model's folder, a GGUF file, a tokenizer.json, or hf:OWNER/NAME", true},
                    {"FILE", &flags->file, "FILE", "UTF-8, taken whole as one text; - is standard input", true},
                    {"--parse-special-tokens", &flags->parse_special_tokens, "",
                     "Take the likes of [SEP] in the text for tokens, and not for text"},
                    {"--no-special-tokens", &flags->no_special_tokens, "",
                     "Leave out the tokens that the tokenizer puts round a text"},
                    {"--json", &flags->json, "", "Print the result as JSON"}},
          .run = [flags] { tokenize(*flags); }};
}

}  // namespace cotan::cli
