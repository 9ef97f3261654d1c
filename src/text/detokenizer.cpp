// The way back, from the spellings of tokens to text.
#include "text/detokenizer.h"

#include <utility>

#include "text/byte_level.h"
#include "text/checks.h"

namespace cotan::text {
namespace {

using Memory = Decoding::Memory;

/// How many U+FFFD stand for a broken character. The `tokenizers` library gives one for each byte token.
enum class Marks { One, ForEachByte };

std::string marks_for(size_t bytes, Marks marks) {
  std::string text;
  for (size_t i = 0; i < (marks == Marks::One ? 1 : bytes); ++i) text += kReplacementCharacter;
  return text;
}

std::string take_characters(std::string& bytes, Marks marks) {
  std::string text;
  std::string_view rest = bytes;
  while (!rest.empty()) {
    const auto [kind, size] = first_sequence(rest);
    if (kind == Sequence::Kind::Unfinished) break;
    kind == Sequence::Kind::Whole ? text += rest.substr(0, size) : text += marks_for(size, marks);
    rest.remove_prefix(size);
  }
  bytes.erase(0, bytes.size() - rest.size());
  return text;
}

std::string replaced(std::string_view text, std::string_view old, std::string_view content) {
  std::string result;
  for (size_t at = 0; (at = text.find(old)) != kNowhere; text.remove_prefix(at + old.size()))
    result.append(text.substr(0, at)).append(content);
  return result.append(text);
}

std::string run(JoinBytes /*step*/, const std::string& piece, Memory& memory) {
  memory.unfinished += bytes_from_alphabet(piece).value_or(piece);
  return take_characters(memory.unfinished, Marks::One);
}

std::string run(JoinByteTokens /*step*/, const std::string& piece, Memory& memory) {
  const std::optional<uint8_t> byte = byte_of_token(piece);
  byte ? memory.unfinished += static_cast<char>(*byte) : memory.unfinished += piece;
  return take_characters(memory.unfinished, Marks::ForEachByte);
}

std::string run(const JoinWords& step, std::string piece, Memory& memory) {
  static constexpr std::pair<std::string_view, std::string_view> kTidied[] = {
      {" .", "."},   {" ?", "?"},           {" !", "!"},   {" ,", ","},     {" ' ", "'"},   {" n't", "n't"},
      {" 'm", "'m"}, {" do not", " don't"}, {" 's", "'s"}, {" 've", "'ve"}, {" 're", "'re"}};
  if (memory.has_started) {
    const bool continues = step.continuation && piece.starts_with(*step.continuation);
    continues ? piece.erase(0, step.continuation->size()) : piece.insert(0, 1, ' ');
  }
  if (step.tidies)
    for (const auto& [untidy, tidy] : kTidied) piece = replaced(piece, untidy, tidy);
  return piece;
}

std::string run(const EndWords& step, std::string piece, Memory& memory) {
  const bool ends_word = piece.ends_with(step.ending);
  if (ends_word) piece.resize(piece.size() - step.ending.size());
  return std::exchange(memory.owes_space, ends_word) ? " " + piece : piece;
}

std::string run(const UnmarkSpaces& step, const std::string& piece, Memory& memory) {
  return replaced(piece, step.mark, step.skips_first && !memory.has_started ? "" : " ");
}

std::string run(const StripTokens& step, std::string_view piece, Memory& /*memory*/) {
  const size_t size = step.character.size();
  for (int64_t i = 0; i < step.left && piece.starts_with(step.character); ++i) piece.remove_prefix(size);
  for (int64_t i = 0; i < step.right && piece.ends_with(step.character); ++i) piece.remove_suffix(size);
  return std::string(piece);
}

std::string run(const StripText& step, std::string_view piece, Memory& memory) {
  for (; memory.stripped < step.count && piece.starts_with(step.character); ++memory.stripped)
    piece.remove_prefix(step.character.size());
  if (!piece.empty()) memory.stripped = step.count;
  return std::string(piece);
}

std::string run(const Replace& step, const std::string& piece, Memory& /*memory*/) {
  return replace_all(step, TracedText(piece)).bytes();
}

}  // namespace

std::string Decoding::pass(std::string piece, size_t first_step) {
  const size_t original = piece.size();
  for (size_t index = first_step; index < steps_->size(); ++index) {
    Memory& memory = memories_[index];
    piece = std::visit([&](const auto& step) { return run(step, std::move(piece), memory); }, (*steps_)[index]);
    memory.has_started = true;
    check_growth(piece.size(), original);
    if (piece.empty() && !memory.unfinished.empty()) break;
  }
  return piece;
}

std::string Decoding::finish() {
  std::string text;
  for (size_t index = 0; index < steps_->size(); ++index) {
    const size_t bytes = std::exchange(memories_[index].unfinished, {}).size();
    const Marks marks = std::holds_alternative<JoinBytes>((*steps_)[index]) ? Marks::One : Marks::ForEachByte;
    if (bytes > 0) text += pass(marks_for(bytes, marks), index + 1);
  }
  return text;
}

}  // namespace cotan::text
