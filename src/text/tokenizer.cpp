// The public tokenizer: finding its files, framing texts, and decoding.
#include "cotan/tokenizer.h"

#include "formats/gguf/format.h"
#include "formats/neighbours.h"
#include "formats/onnx/carried_metadata.h"
#include "text/checks.h"
#include "text/framing.h"
#include "text/gguf_tokenizer.h"
#include "text/tokenizer_folder.h"

namespace cotan {
namespace {

using text::put_in_frame;

Tokens encode_checked(const text::Pipeline& pipeline, std::string_view text, std::string_view name,
                      const EncodeOptions& options) {
  text::require_utf8(text, name);
  return pipeline.encode(text, options.parse_special_tokens);
}

std::optional<Tokenizer> read_if_gguf(const std::filesystem::path& path) {
  return read_watched(path, [&](const FileContents& file) -> std::optional<Tokenizer> {
    if (!gguf::is_gguf(file.bytes) && path.extension() != ".gguf") return {};
    return text::within(path.string(), [&] { return tokenizer_from_gguf(gguf::read_outline(file.bytes).metadata); });
  });
}

}  // namespace

Tokenizer load_tokenizer(const std::filesystem::path& path) {
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored)) return text::read_tokenizer_folder(path);
  if (auto tokenizer = read_if_gguf(gguf_parts(path)[0])) return *std::move(tokenizer);
  if (auto files = onnx::properties_of(path, onnx::kTokenizerPrefix); !files.empty())
    return text::read_tokenizer_files(std::move(files), path);
  if (const auto carried = onnx::carried_by(path); carried && carried->find("tokenizer.ggml.tokens"))
    return text::within(path.string(), [&] { return tokenizer_from_gguf(*carried); });
  const bool holds_stages = path.extension() == ".json" && path.filename() != "vocab.json";
  return text::read_tokenizer_folder(folder_of_model(path), holds_stages ? path : "");
}

Tokens Tokenizer::encode(std::string_view text, const EncodeOptions& options) const {
  const text::Pipeline& pipeline = *state_->pipeline;
  const Tokens tokens = encode_checked(pipeline, text, "the text", options);
  return put_in_frame(pipeline.stages().frames.single, tokens, {}, options.add_special_tokens).tokens;
}

EncodedPair Tokenizer::encode_pair(std::string_view first, std::string_view second,
                                   const EncodeOptions& options) const {
  const text::Pipeline& pipeline = *state_->pipeline;
  return put_in_frame(pipeline.stages().frames.pair, encode_checked(pipeline, first, "the first text", options),
                      encode_checked(pipeline, second, "the second text", options), options.add_special_tokens);
}

std::string Tokenizer::decode(std::span<const int32_t> tokens, const DecodeOptions& options) const {
  TextStream stream(*this, options);
  std::string text;
  for (const int32_t token : tokens) text += stream.push(token);
  return text + stream.finish();
}

int32_t Tokenizer::size() const { return state_->pipeline->size(); }

std::string Tokenizer::spelling(int32_t token) const {
  const auto spelling = state_->pipeline->spelling(token);
  require(spelling.has_value(), "the vocabulary, of size {}, has no token {}", size(), token);
  return std::string(*spelling);
}

std::optional<int32_t> Tokenizer::find(std::string_view spelling) const {
  const int32_t token = state_->pipeline->find(spelling);
  return token == text::kNoToken ? std::nullopt : std::optional(token);
}

std::optional<int32_t> Tokenizer::special(std::string_view role) const {
  const auto& roles = state_->pipeline->stages().roles;
  if (const auto found = roles.find(role); found != roles.end()) return found->second;
  const std::vector<std::string> known{"bos", "eos", "pad", "unk", "sep", "cls", "mask"};
  require(std::ranges::count(known, role) > 0, "there is no role \"{}\"; {}", role, suggest(role, known));
  return {};
}

struct TextStream::State {
  std::shared_ptr<const text::Pipeline> pipeline;
  DecodeOptions options;
  text::Decoding decoding;
};

TextStream::TextStream(const Tokenizer& tokenizer, const DecodeOptions& options, std::span<const int32_t> context) {
  const auto& pipeline = tokenizer.state().pipeline;
  state_ = std::make_unique<State>(State{pipeline, options, text::Decoding(pipeline->stages().detokenizer)});
  for (const int32_t token : context) push(token);
}

TextStream::TextStream(TextStream&&) noexcept = default;
TextStream& TextStream::operator=(TextStream&&) noexcept = default;
TextStream::~TextStream() = default;

std::string TextStream::push(int32_t token) {
  require(token >= 0, "the token {} is negative", token);
  const auto piece = state_->pipeline->piece(token);
  if (!piece || (state_->options.skip_special_tokens && state_->pipeline->is_special(token))) return "";
  return state_->decoding.push(*piece);
}

std::string TextStream::finish() { return state_->decoding.finish(); }

}  // namespace cotan
