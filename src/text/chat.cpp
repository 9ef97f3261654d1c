// Conversations as prompts. The prompt is tokenized whole, as the model was taught it, and the origin of each byte
// decides whether it may be part of a control token:
//
//                                                    template   assistant   anybody else
//   special tokens, such as <|im_end|>               yes        no          no
//   other bracketed ones that the template names,
//     or that look like <|this|>                     yes        no          no
//   those of them that are paired tags, and <think>  yes        yes         no
//   any other token, such as Gemma's <table>         yes        yes         yes
#include "text/chat.h"

#include "text/checks.h"
#include "text/jinja/template.h"
#include "text/json.h"
#include "text/pipeline.h"

namespace cotan::text {
namespace {

/// Some templates build a token from the role, as in '<|' + role + '|>'. So these count as the template's own text.
bool is_usual_role(std::string_view role) {
  static constexpr std::string_view kRoles[] = {"system", "user", "assistant", "tool", "developer", "ipython", "model"};
  return std::ranges::count(kRoles, role) > 0;
}

jinja::Value to_value(const std::vector<Message>& messages) {
  std::vector<jinja::Value> list;
  for (Origin index = 0; const auto& [role, content] : messages) {
    require_utf8(role, fmt::format("the role of message {}", index));
    require_utf8(content, fmt::format("message {}", index));
    list.push_back(
        jinja::Value::dict({{jinja::Value("role"), TracedText(role, is_usual_role(role) ? kFromTemplate : index)},
                            {jinja::Value("content"), TracedText(content, index)}}));
    ++index;
  }
  return jinja::Value::list(std::move(list));
}

jinja::Variables variables_of(const Pipeline& pipeline, const std::vector<Message>& messages,
                              const ChatOptions& options) {
  jinja::Variables variables{{"tools", jinja::None{}}, {"documents", jinja::None{}}};
  for (const auto& [role, token] : pipeline.stages().roles)
    variables[role + "_token"] = TracedText(*pipeline.spelling(token));
  for (const auto& [name, json] : options.variables) {
    require(name != "messages" && name != "add_generation_prompt", "\"{}\" cannot be set as a variable", name);
    try {
      const Origin origin = name.ends_with("_token") ? kFromTemplate : kFromVariable;
      variables[name] = jinja::from_json(JsonDocument(json).root(), origin);
    } catch (const Error& error) {
      fail(ErrorKind::InvalidArgument, "the template's variable \"{}\": {}", name, error.what());
    }
  }
  variables["messages"] = to_value(messages);
  variables["add_generation_prompt"] = options.add_generation_prompt;
  return variables;
}

/// The added tokens that steer a conversation, whether or not the tokenizer calls them special.
class ControlTokens {
 public:
  ControlTokens(const Pipeline& pipeline, std::string_view source) : pipeline_(pipeline), is_named_(pipeline.size()) {
    pipeline.visit_added_tokens(
        source, [&](const AddedToken& added) { is_named_[added.token] = looks_like_markup(added.content); });
  }

  bool has(const AddedToken& added) const {
    const std::string_view content = *pipeline_.spelling(added.token);
    const bool looks_special = (content.starts_with("<|") && content.ends_with("|>")) ||
                               (content.starts_with("<\uFF5C") && content.ends_with("\uFF5C>"));
    return added.special || is_named_[added.token] || looks_special;
  }

  /// What a model writes within its turn, and must find there again.
  bool is_for_replies(const AddedToken& added) const {
    const std::string content(*pipeline_.spelling(added.token));
    if (content == "<think>" || content == "</think>" || content == "[THINK]" || content == "[/THINK]") return true;
    if (added.special || !content.starts_with('<')) return false;
    return content.starts_with("</") || pipeline_.find("</" + content.substr(1)) != kNoToken;
  }

 private:
  const Pipeline& pipeline_;
  std::vector<bool> is_named_;
};

}  // namespace

TracedText render_traced(const Tokenizer& tokenizer, const std::vector<Message>& messages, const ChatOptions& options) {
  const auto& [pipeline, source, files] = tokenizer.state();
  require(source.has_value(), "the tokenizer has no chat template, so its model was not taught to converse");
  require(!messages.empty(), "a conversation needs at least one message");
  const jinja::Variables variables = variables_of(*pipeline, messages, options);
  jinja::InputSize input{.items = std::ssize(messages)};
  for (const Message& message : messages) input.bytes += std::ssize(message.role) + std::ssize(message.content);
  for (const auto& [name, json] : options.variables) input.bytes += std::ssize(json);
  return within("chat template",
                [&] { return jinja::Template(tokenizer.chat_template().value()).render(variables, input); });
}

Tokens encode_traced(const Tokenizer& tokenizer, const TracedText& prompt, const std::vector<Message>& messages) {
  const Pipeline& pipeline = *tokenizer.state().pipeline;
  const ControlTokens controls(pipeline, *tokenizer.chat_template());
  const auto permits = [&](const AddedToken& added, const TracedText& text, Extent part) {
    const Origin origin = text.origin(part);
    if (origin == kFromTemplate || !controls.has(added)) return true;
    for (size_t at = part.begin; at < part.end; ++at)
      if (text.origin(at) != origin) return false;
    return origin >= 0 && messages[origin].role == "assistant" && controls.is_for_replies(added);
  };
  const auto is_control = [&](const AddedToken& added) { return controls.has(added); };
  return pipeline.encode(prompt, {permits, pipeline.pieces_among(is_control)});
}

void require_system_is_read(const Tokenizer& tokenizer, const std::vector<Message>& messages,
                            const ChatOptions& options) {
  for (size_t index = 0; index < messages.size(); ++index) {
    if (messages[index].role != "system" || messages[index].content.empty()) continue;
    std::vector<Message> altered = messages;  // which would give the same prompt
    altered[index].content.insert(0, "?");
    require(tokenizer.render_chat(altered, options) != tokenizer.render_chat(messages, options),
            "the model's chat template leaves out the system message, so put its text into the user's message");
  }
}

}  // namespace cotan::text

namespace cotan {

const std::optional<std::string>& Tokenizer::chat_template() const { return state_->chat_template; }

Tokenizer Tokenizer::with_chat_template(std::string source) const {
  text::require_utf8(source, "the chat template");
  text::within("chat template", [&] { return text::jinja::Template(source); });
  return Tokenizer(std::make_shared<const State>(State{state_->pipeline, std::move(source), state_->files}));
}

std::string Tokenizer::render_chat(const std::vector<Message>& messages, const ChatOptions& options) const {
  return text::render_traced(*this, messages, options).bytes();
}

Tokens Tokenizer::encode_chat(const std::vector<Message>& messages, const ChatOptions& options) const {
  return text::encode_traced(*this, text::render_traced(*this, messages, options), messages);
}

}  // namespace cotan
