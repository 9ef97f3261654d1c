// The files of a model's folder that together are its tokenizer.
//
//   tokenizer.json                    every stage; older folders have vocab.txt, or vocab.json and merges.txt
//   tokenizer_config.json             the tokens' roles, further added tokens, and the template
//   special_tokens_map.json           the roles, where the configuration lists no added tokens
//   added_tokens.json                 added tokens, likewise
//   chat_template.jinja               the template, in place of the configuration's
//   chat_template.json                the template, if there is no other
#include "text/tokenizer_folder.h"

#include "formats/file.h"
#include "text/checks.h"
#include "text/gguf_tokenizer.h"
#include "text/tokenizer_json.h"

namespace cotan::text {
namespace {

using Path = std::filesystem::path;

bool has_file(const Path& path) {
  std::error_code ignored;
  return std::filesystem::symlink_status(path, ignored).type() != std::filesystem::file_type::not_found;
}

/// Editors on Windows put one in front of a text.
std::string_view without_byte_order_mark(std::string_view text) {
  constexpr std::string_view kMark = "\uFEFF";
  return text.starts_with(kMark) ? text.substr(kMark.size()) : text;
}

/// What `read` makes of a file's text. Its errors get the path.
template <class Read>
auto read_text(const Path& path, const Read& read) {
  check_file(!has_file(path) || stamp_of(path), "{}: it is not a regular file", path.string());
  return read_watched(path, [&](const FileContents& file) {
    return within(path.string(), [&] {
      if (is_lfs_pointer(file.bytes)) fail(ErrorKind::BadFile, "it is {}", identify_file(file.bytes));
      return read(without_byte_order_mark(text_of(file.bytes)));
    });
  });
}

JsonDocument read_json(const Path& path) {
  return read_text(path, [](std::string_view text) { return JsonDocument(text); });
}

/// A file that need not be there.
struct Settings {
  explicit Settings(const Path& file) : path(file), document(has_file(file) ? read_json(file) : JsonDocument("{}")) {
    within(path, [&] { document.root().members(); });
  }
  const Json& operator[](std::string_view key) const { return document.root()[key]; }

  std::string path;
  JsonDocument document;
};

std::vector<std::string_view> lines_of(std::string_view text) {
  require_utf8(text, "it", ErrorKind::BadFile);
  std::vector<std::string_view> lines;
  while (!text.empty()) {
    check_supported(lines.size() < kMostTokens, "its lines are past the limit of {}", kMostTokens);
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    lines.push_back(line.substr(0, line.size() - line.ends_with('\r')));
  }
  return lines;
}

/// Of a token that is given as a string, or with its flags.
std::string_view spelling_of(const Json& token) { return (token.is_string() ? token : token.at("content")).string(); }

class FolderReader {
 public:
  explicit FolderReader(const Path& folder) : folder_(folder), config_(folder / "tokenizer_config.json") {}

  Tokenizer read(const Path& stages_file) {
    if (stages_file.empty()) {
      read_older_files();
    } else {
      const JsonDocument file = read_json(stages_file);
      stages_ = within(stages_file.string(), [&] { return read_tokenizer_json(file.root()); });
    }
    for (size_t index = 0; index < stages_.added.size(); ++index) added_[stages_.added[index].content] = index;
    read_added_tokens_and_roles();
    infer_roles();
    // With a tokenizer.json, Transformers 5 too ignores "add_bos_token" and "add_eos_token".
    if (stages_file.empty()) within(config_.path, [&] { choose_frames(); });
    std::optional<std::string> source = read_chat_template();
    return within((stages_file.empty() ? folder_ : stages_file).string(),
                  [&] { return make_tokenizer(std::move(stages_), std::move(source)); });
  }

 private:
  /// Without a tokenizer.json, the stages are those of a class of Transformers.
  enum class Kind { Bert, MpNet, Gpt2, Roberta };

  Kind kind_of_older_files() const {
    static const std::map<std::string_view, Kind> kinds{
        {"BertTokenizer", Kind::Bert},       {"bert", Kind::Bert},
        {"DistilBertTokenizer", Kind::Bert}, {"distilbert", Kind::Bert},
        {"MPNetTokenizer", Kind::MpNet},     {"mpnet", Kind::MpNet},
        {"GPT2Tokenizer", Kind::Gpt2},       {"gpt2", Kind::Gpt2},
        {"RobertaTokenizer", Kind::Roberta}, {"roberta", Kind::Roberta}};
    constexpr std::string_view kAdvice = "Transformers writes one: AutoTokenizer.from_pretrained(F).save_pretrained(F)";
    if (!has_file(folder_ / "vocab.txt") && !has_file(folder_ / "vocab.json")) {
      for (const char* name : {"tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tekken.json"})
        check_supported(!has_file(folder_ / name), "{}: cotan does not read {}, and needs a tokenizer.json. {}",
                        folder_.string(), name, kAdvice);
      fail(ErrorKind::BadFile, "{}: {}: no tokenizer.json, vocab.txt or vocab.json", folder_.string(), kNoTokenizer);
    }
    const Settings model(folder_ / "config.json");
    std::string_view name = within(folder_.string(), [&] {
      return config_["tokenizer_class"].string_or(
          model["tokenizer_class"].string_or(model["model_type"].string_or("")));
    });
    if (name.ends_with("Fast")) name.remove_suffix(4);
    check_supported(kinds.contains(name), "{}: a tokenizer of the class \"{}\" needs a tokenizer.json. {}",
                    folder_.string(), name, kAdvice);
    return kinds.at(name);
  }

  void read_older_files() {
    kind_ = kind_of_older_files();
    kind_ == Kind::Bert || kind_ == Kind::MpNet ? read_word_pieces() : read_byte_pairs();
  }

  void read_word_pieces() {
    stages_.vocabulary = read_text(folder_ / "vocab.txt", [](std::string_view text) {
      const std::vector<std::string_view> lines = lines_of(text);
      Vocabulary vocabulary(lines.size());
      for (int64_t token = 0; const std::string_view line : lines)
        vocabulary.add(line.substr(0, skip_backward(line, line.size(), is_white_space)), token++);
      return vocabulary;
    });
    within(config_.path, [&] {
      const bool lowercase = config_["do_lower_case"].boolean_or(true);
      stages_.normalizer = bert_normalizer({.pad_ideographs = config_["tokenize_chinese_chars"].boolean_or(true),
                                            .strip_accents = config_["strip_accents"].boolean_or(lowercase),
                                            .lowercase = lowercase});
      const Json& unknown = config_["unk_token"];
      stages_.model = WordPiece{{stages_.vocabulary.find(unknown.is_null() ? "[UNK]" : spelling_of(unknown))}};
    });
    stages_.pre_tokenizer = {split_on_white_space(), split_on_punctuation()};
    stages_.detokenizer = {JoinWords{"##", /*tidies=*/true}};
  }

  void read_byte_pairs() {
    stages_.vocabulary = read_text(folder_ / "vocab.json",
                                   [](std::string_view text) { return read_vocabulary(JsonDocument(text).root()); });
    stages_.model = read_text(folder_ / "merges.txt", [&](std::string_view text) {
      const std::vector<std::string_view> lines = lines_of(text);
      Bpe bpe{.merges = MergeTable(lines.size())};
      for (const std::string_view line : lines)
        if (!line.empty() && !line.starts_with("#version")) bpe.merges.add_line(line, stages_.vocabulary);
      return bpe;
    });
    if (within(config_.path, [&] { return config_["add_prefix_space"].boolean_or(false); }))
      stages_.pre_tokenizer = {MarkSpaces{" "}};
    stages_.pre_tokenizer.insert(stages_.pre_tokenizer.end(), {Split{Pattern::regex(kGpt2Words)}, SpellBytes{}});
    stages_.detokenizer = {JoinBytes{}};
  }

  void choose_frames() {
    const auto token = [&](const std::string& role) {
      check_file(stages_.roles.contains(role), "the vocabulary has no {} token", role);
      return stages_.roles.at(role);
    };
    const auto if_added = [&](const std::string& role) {
      return config_["add_" + role + "_token"].boolean_or(false) ? token(role) : kNoToken;
    };
    if (kind_ == Kind::Gpt2) {
      stages_.frames = plain_frames(if_added("bos"), if_added("eos"));
    } else {
      stages_.frames = (kind_ == Kind::Bert ? bert_frames : roberta_frames)(token("cls"), token("sep"));
    }
  }

  AddedToken* find_added(std::string_view spelling) {
    const auto found = added_.find(spelling);
    return found == added_.end() ? nullptr : &stages_.added[found->second];
  }

  /// A token that the vocabulary has keeps its number.
  AddedToken& add(AddedToken added, int32_t stated) {
    const int32_t known = stages_.vocabulary.find(added.content);
    added.token = known != kNoToken ? known : stated;
    added_[added.content] = stages_.added.size();
    return stages_.added.emplace_back(std::move(added));
  }

  /// No token if the tokenizer lacks it. Transformers would make one up, which the model cannot know.
  int32_t make_special(const Json& token) {
    const std::string_view spelling = spelling_of(token);
    AddedToken* added = find_added(spelling);
    if (!added) {
      const int32_t known = stages_.vocabulary.find(spelling);
      if (known == kNoToken || !looks_like_markup(spelling)) return known;
      added = &add(token.is_string() ? AddedToken{std::string(spelling)} : read_added_token(token), known);
    }
    added->special = true;
    return added->token;
  }

  void read_roles(const Json& settings, bool is_nested = false) {
    for (const Json& entry : settings.members()) {
      const std::string_view key = entry.key();
      if (key == "additional_special_tokens" || key == "extra_special_tokens") {
        if (entry.kind() != Json::Kind::Object) {
          for (const Json& token : entry.items())
            if (!find_added(spelling_of(token))) make_special(token);
        } else if (!is_nested) {
          read_roles(entry, true);
        }
      } else if (key.ends_with("_token") &&
                 (entry.is_null() || entry.is_string() || entry.kind() == Json::Kind::Object)) {
        const std::string role(key.substr(0, key.rfind('_')));
        stages_.roles[role] = entry.is_null() ? kNoToken : make_special(entry);
      }
    }
  }

  void read_added_tokens_and_roles() {
    const Json& listed = config_["added_tokens_decoder"];
    within(config_.path, [&] {
      for (const Json& description : listed.members()) {
        AddedToken added = read_added_token(description);
        if (AddedToken* known = find_added(added.content)) {
          added.token = known->token;
          *known = std::move(added);
        } else {
          add(std::move(added), checked_token(JsonDocument(description.key()).root().integer()));
        }
      }
    });
    if (listed.is_null()) {
      const Settings older(folder_ / "added_tokens.json");
      within(older.path, [&] {
        for (const Json& token : older.document.root().members())
          if (!find_added(token.key()))
            add({.content = std::string(token.key()), .normalized = true}, checked_token(token.integer()));
      });
    }
    within(config_.path, [&] { read_roles(config_.document.root()); });
    if (listed.is_null()) {
      const Settings older(folder_ / "special_tokens_map.json");
      within(older.path, [&] { read_roles(older.document.root()); });
    }
  }

  /// Older folders leave the roles to a class of Transformers, whose defaults these are.
  void infer_roles() {
    static constexpr std::pair<const char*, const char*> kUsual[] = {
        {"cls", "[CLS]"},         {"sep", "[SEP]"},         {"pad", "[PAD]"},        {"unk", "[UNK]"},
        {"mask", "[MASK]"},       {"bos", "<s>"},           {"eos", "</s>"},         {"pad", "<pad>"},
        {"unk", "<unk>"},         {"mask", "<mask>"},       {"bos", "<bos>"},        {"eos", "<eos>"},
        {"bos", "<|endoftext|>"}, {"eos", "<|endoftext|>"}, {"unk", "<|endoftext|>"}};
    auto& roles = stages_.roles;
    for (const auto& [role, spelling] : kUsual) {
      if (roles.contains(role)) continue;
      AddedToken* added = find_added(spelling);
      if (!added && kind_ && stages_.vocabulary.find(spelling) != kNoToken)
        added = &add({.content = spelling, .special = true}, kNoToken);
      if (added && added->special) roles[role] = added->token;
    }
    const bool is_like_roberta = kind_ ? kind_ == Kind::Roberta || kind_ == Kind::MpNet
                                       : stages_.frames.single.size() == 3 && stages_.frames.pair.size() == 6;
    if (is_like_roberta && roles.contains("bos") && roles.contains("eos"))
      roles.insert({{"cls", roles["bos"]}, {"sep", roles["eos"]}});
    std::erase_if(roles, [](const auto& role) { return role.second == kNoToken; });
  }

  static std::optional<std::string> template_in(const Settings& settings) {
    return within(settings.path, [&]() -> std::optional<std::string> {
      const Json& source = settings["chat_template"];
      if (source.is_string()) return std::string(source.string());
      for (const Json& named : source.items())
        if (named.at("name").string() == "default") return std::string(named.at("template").string());
      return {};
    });
  }

  std::optional<std::string> read_chat_template() const {
    if (const Path path = folder_ / "chat_template.jinja"; has_file(path))
      return read_text(path, [](std::string_view text) { return std::string(text); });
    const std::optional<std::string> source = template_in(config_);
    return source ? source : template_in(Settings(folder_ / "chat_template.json"));
  }

  Path folder_;
  Settings config_;
  std::optional<Kind> kind_;
  Stages stages_;
  std::map<std::string, size_t, std::less<>> added_;  ///< Places in `stages_.added`.
};

}  // namespace

Tokenizer read_tokenizer_folder(const Path& folder, const Path& stages_file) {
  const Path usual = folder / "tokenizer.json";
  return FolderReader(folder).read(stages_file.empty() && has_file(usual) ? usual : stages_file);
}

}  // namespace cotan::text
