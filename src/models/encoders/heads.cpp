// The heads that Transformers publishes encoders with, under the names that it gives their outputs.
#include "cotan/layers.h"
#include "models/encoders/network.h"

namespace cotan::models {
namespace {

using Mapping = std::function<Value(const Value&)>;

Head with_output(const char* name, Mapping mapping) {
  return [name, mapping = std::move(mapping)](const Sequence& in) { in.x.graph().add_output(name, mapping(in.x)); };
}

Head both(Head first, Head second) {
  return [first = std::move(first), second = std::move(second)](const Sequence& in) {
    first(in);
    second(in);
  };
}

int64_t label_count(const EncoderParts& parts) {
  if (parts.classes) return *parts.classes;
  const Settings& config = parts.config;
  return config.has("id2label") ? std::ssize(config.object("id2label").keys()) : config.size("num_labels", 2);
}

Mapping take_scores(EncoderParts& parts, const std::string& name, int64_t inputs, int64_t outputs, double dropout) {
  return [layer = parts.dense(name, inputs, outputs), dropout](const Value& x) {
    return layer(dropout_layer(x, dropout, layer.name));
  };
}

/// One vector for each sequence, from its first token.
Mapping take_summary(EncoderParts& parts, const std::string& name, double dropout) {
  const HeadDesign& head = parts.design.head;
  return [dense = take_scores(parts, name, parts.design.width, head.summary_width, dropout),
          kind = head.summary_activation](const Value& x) { return activation(kind, dense(first_token(x))); };
}

Mapping take_pooler(EncoderParts& parts) { return take_summary(parts, parts.prefix + parts.design.names.pooler, 0); }

Mapping take_word_scores(EncoderParts& parts) {
  const HeadDesign& head = parts.design.head;
  const int64_t width = parts.design.width, vocabulary = std::get<TokenInput>(parts.design.input).vocabulary;
  Linear projector = head.is_tied ? parts.weights.tied_linear(head.projector, parts.words)
                                  : parts.weights.linear(head.projector, {.inputs = width, .outputs = vocabulary});
  // The bias has two names, which are one tensor where the head is tied.
  const std::string own_bias = head.projector + ".bias";
  const bool takes_own = parts.weights.has(own_bias) && (!head.is_tied || !parts.weights.has(head.bias));
  projector.bias = parts.weights.take(takes_own ? own_bias : head.bias, {vocabulary});
  return [transform = parts.dense(head.transform, width, width), norm = parts.norm(head.norm), projector,
          kind = head.transform_activation](const Value& x) { return projector(norm(activation(kind, transform(x)))); };
}

Mapping then(Mapping first, Mapping second) {
  return [first = std::move(first), second = std::move(second)](const Value& x) { return second(first(x)); };
}

Mapping take_next_sentence_scores(EncoderParts& parts) {
  return then(take_pooler(parts), take_scores(parts, "cls.seq_relationship", parts.design.width, 2, 0));
}

Head bare(EncoderParts& parts) {
  const EncoderDesign& design = parts.design;
  Head states = with_output("last_hidden_state", [](const Value& x) { return x; });
  if (design.head.reads_mean) return both(states, with_output("pooler_output", first_token));
  const bool has_pooler = parts.weights.has(parts.prefix + design.names.pooler + ".weight");
  return has_pooler ? both(states, with_output("pooler_output", take_pooler(parts))) : states;
}

Head masked_words(EncoderParts& parts) { return with_output("logits", take_word_scores(parts)); }
Head next_sentence(EncoderParts& parts) { return with_output("logits", take_next_sentence_scores(parts)); }

Head pretraining(EncoderParts& parts) {
  return both(with_output("prediction_logits", take_word_scores(parts)),
              with_output("seq_relationship_logits", take_next_sentence_scores(parts)));
}

Head text_classes(EncoderParts& parts) {
  const HeadDesign& head = parts.design.head;
  const Mapping summary =
      head.summary.empty() ? take_pooler(parts) : take_summary(parts, head.summary, head.summary_dropout);
  return with_output("logits", then(summary, take_scores(parts, head.classifier, head.summary_width, label_count(parts),
                                                         head.classifier_dropout)));
}

Head token_classes(EncoderParts& parts) {
  return with_output("logits", take_scores(parts, "classifier", parts.design.width, label_count(parts),
                                           parts.design.head.token_dropout));
}

Head answer_span(EncoderParts& parts) {
  const Mapping scores = take_scores(parts, "qa_outputs", parts.design.width, 2, parts.design.head.answer_dropout);
  return [scores](const Sequence& in) {
    const Values ends = split(scores(in.x), {1, 1}, -1);
    in.x.graph().add_output("start_logits", squeeze(ends[0], {-1}));
    in.x.graph().add_output("end_logits", squeeze(ends[1], {-1}));
  };
}

Head picture_classes(EncoderParts& parts) {
  const bool reads_mean = parts.design.head.reads_mean;
  const auto features = [reads_mean](const Value& x) {
    return reads_mean ? concat({first_token(x), mean(slice(x, 1, {1, {}}), {1})}, 1) : first_token(x);
  };
  const int64_t inputs = (reads_mean ? 2 : 1) * parts.design.width;
  return with_output("logits", then(features, take_scores(parts, "classifier", inputs, label_count(parts), 0)));
}

enum class Reads { Anything, Tokens, Pictures };

constexpr struct {
  std::string_view ending;  ///< Of the class's name.
  Reads reads;
  Head (*take)(EncoderParts&);
} kHeads[] = {
    {"ForImageClassification", Reads::Pictures, picture_classes},
    {"ForMaskedLM", Reads::Tokens, masked_words},
    {"ForNextSentencePrediction", Reads::Tokens, next_sentence},
    {"ForPreTraining", Reads::Tokens, pretraining},
    {"ForQuestionAnswering", Reads::Tokens, answer_span},
    {"ForSequenceClassification", Reads::Tokens, text_classes},
    {"ForTokenClassification", Reads::Tokens, token_classes},
    {"Model", Reads::Anything, bare},
};

/// "XLMRobertaModel" and "xlm-roberta" both begin "xlmroberta".
std::string letters_of(std::string_view name) {
  std::string letters;
  for (const unsigned char letter : name) {
    if (letter != '-') letters += static_cast<char>(std::tolower(letter));
  }
  return letters;
}

}  // namespace

Head take_head(EncoderParts& parts) {
  const Reads reads = std::holds_alternative<TokenInput>(parts.design.input) ? Reads::Tokens : Reads::Pictures;
  if (parts.classes) return reads == Reads::Tokens ? text_classes(parts) : picture_classes(parts);
  const std::vector<std::string> classes = parts.config.texts("architectures");
  if (classes.empty()) return bare(parts);
  const std::string wanted = letters_of(classes[0]), family = letters_of(parts.design.family);
  std::string known;
  for (const auto& head : kHeads) {
    if (head.reads != Reads::Anything && head.reads != reads) continue;
    if (wanted == family + letters_of(head.ending)) return head.take(parts);
    known.append(known.empty() ? "" : ", ").append(head.ending);
  }
  parts.config.refuse("architectures", "cotan has this family's own classes that end in " + known);
}

}  // namespace cotan::models
