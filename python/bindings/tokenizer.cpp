// Tokenizers, chat templates, and streams of text.
#include "chat.h"
#include "downloads.h"

COTAN_RECORD(cotan::EncodedPair, EncodedPair, it.tokens, it.types);

namespace bindings {
namespace {

using Messages = COTAN_TYPED("collections.abc.Sequence[cotan.records.Message | collections.abc.Mapping[str, str]]");

template <auto kMethod>
void bind_chat(nb::class_<Tokenizer>& tokenizer, const char* name, const char* doc) {
  const auto method = [](const Tokenizer& self, const Messages& given, bool add_generation_prompt,
                         const TemplateVariables& variables) {
    std::vector<Message> messages;
    for (const nb::handle message : given.object) messages.push_back(to_message(message));
    return without_gil(kMethod, self, messages, ChatOptions{add_generation_prompt, to_json_texts(variables)});
  };
  tokenizer.def(name, method, "messages"_a, nb::kw_only(), "add_generation_prompt"_a = true, "variables"_a = nb::none(),
                doc);
}

void bind_tokenizer_class(nb::module_& module) {
  nb::class_<Tokenizer> tokenizer(module, "Tokenizer",
                                  "Text to tokens and back. It is immutable and safe to share between threads.");
  tokenizer
      .def(
          "encode",
          [](const Tokenizer& self, const std::string& text, bool add, bool parse) {
            return self.encode(text, {add, parse});
          },
          "text"_a, nb::kw_only(), "add_special_tokens"_a = true, "parse_special_tokens"_a = false, ReleasesGil(),
          "The tokens of the whole text. The likes of \"[SEP]\" in it stay text, unless `parse_special_tokens`.")
      .def(
          "encode_pair",
          [](const Tokenizer& self, const std::string& first, const std::string& second, bool add, bool parse) {
            return self.encode_pair(first, second, {add, parse});
          },
          "first"_a, "second"_a, nb::kw_only(), "add_special_tokens"_a = true, "parse_special_tokens"_a = false,
          ReleasesGil(), "Two texts as one input, for a model that compares them.")
      .def(
          "decode", [](const Tokenizer& self, const Tokens& tokens, bool skip) { return self.decode(tokens, {skip}); },
          "tokens"_a, nb::kw_only(), "skip_special_tokens"_a = true, ReleasesGil(),
          "Bytes that are no whole character become U+FFFD. Tokens past the vocabulary have no text.")
      .def_prop_ro("size", &Tokenizer::size, "One more than the largest token.")
      .def("spelling", &Tokenizer::spelling, "token"_a, "As the vocabulary spells it.")
      .def(
          "find", [](const Tokenizer& self, const std::string& spelling) { return self.find(spelling); }, "spelling"_a,
          "The token that the vocabulary spells so, if any.")
      .def(
          "special", [](const Tokenizer& self, const std::string& role) { return self.special(role); }, "role"_a,
          R"(The token that has this role, if any: "bos", "eos", "pad", "unk", "sep", "cls" or "mask".)")
      .def_prop_ro("chat_template", &Tokenizer::chat_template,
                   "The Jinja source, or None for a model that was not taught to converse.")
      .def("with_chat_template", &Tokenizer::with_chat_template, "source"_a,
           "The same tokenizer with another template.");
  bind_chat<&Tokenizer::render_chat>(tokenizer, "render_chat",
                                     "The conversation as the model reads it. `variables` are for the template.");
  bind_chat<&Tokenizer::encode_chat>(tokenizer, "encode_chat",
                                     "The tokens of `render_chat`. Only the template's own text gives special tokens.");
}

void bind_text_stream(nb::module_& module) {
  nb::class_<TextStream>(module, "TextStream",
                         "Decodes tokens as they come, in whole characters. Joined, they are what `decode` gives.")
      .def(
          "__init__",
          [](TextStream* self, const Tokenizer& tokenizer, bool skip, const Tokens& context) {
            new (self) TextStream(tokenizer, {skip}, context);
          },
          "tokenizer"_a, nb::kw_only(), "skip_special_tokens"_a = true, "context"_a = Tokens(),
          "The text continues that of `context`, which decides such things as a space in front.")
      .def("push", &TextStream::push, "token"_a, "What this token settles, which may be nothing.")
      .def("finish", &TextStream::finish, "What was still held back.");
}

}  // namespace

std::map<std::string, std::string> to_json_texts(const TemplateVariables& variables) {
  std::map<std::string, std::string> texts;
  if (variables.object.is_none()) return texts;
  if (!nb::hasattr(variables.object, "keys")) refuse(variables.object, "a mapping from names to values");
  const nb::object to_json = nb::module_::import_("json").attr("dumps");
  for (const nb::handle name : variables.object) {
    if (!nb::isinstance<nb::str>(name)) refuse(name, "the name of a variable");
    texts[nb::cast<std::string>(name)] = nb::cast<std::string>(to_json(variables.object[name]));
  }
  return texts;
}

Message to_message(nb::handle object) {
  Message message;
  const auto read = [&](const auto& role, const auto& content) {
    return nb::len(object) == 2 && nb::try_cast(nb::object(role), message.role) &&
           nb::try_cast(nb::object(content), message.content);
  };
  const bool is_read = nb::hasattr(object, "get")
                           ? read(object.attr("get")("role"), object.attr("get")("content"))
                           : nb::isinstance<nb::tuple>(object) && nb::len(object) == 2 && read(object[0], object[1]);
  if (!is_read) refuse(object, R"(a Message, or a mapping with only the strings "role" and "content")");
  return message;
}

void bind_tokenizer(nb::module_& module) {
  bind_tokenizer_class(module);
  bind_text_stream(module);
  module.def(
      "load_tokenizer",
      [](Like<Path> path) { return without_gil(load_tokenizer, model_path(path, hub::Wanted::Tokenizer)); }, "path"_a,
      "From a model's folder, a tokenizer.json, a GGUF file, an ONNX file beside a tokenizer, or hf:OWNER/NAME.");
}

}  // namespace bindings
