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

constexpr const char* kStagesFile = "tokenizer.json";
constexpr const char* kTemplateFile = "chat_template.jinja";
constexpr size_t kLargestFile = 256 << 20;

/// Editors on Windows put one in front of a text.
std::string_view without_byte_order_mark(std::string_view text) {
  constexpr std::string_view kMark = "\uFEFF";
  return text.starts_with(kMark) ? text.substr(kMark.size()) : text;
}

/// A tokenizer's files, on disk or in memory. It keeps those that were read, which are all that the tokenizer needs.
class Files {
 public:
  /// `stages_file` stands for tokenizer.json, if it is given.
  Files(Path folder, Path stages_file) : folder_(std::move(folder)), stages_file_(std::move(stages_file)) {}
  Files(Path origin, TokenizerFiles texts) : folder_(std::move(origin)), is_on_disk_(false), texts_(std::move(texts)) {}

  std::string origin() const { return folder_.string(); }
  Path path_of(const std::string& name) const {
    return name == kStagesFile && !stages_file_.empty() ? stages_file_ : folder_ / name;
  }
  bool has(const std::string& name) const {
    if (!is_on_disk_) return texts_.contains(name);
    std::error_code ignored;
    return path_of(name) == stages_file_ ||
           symlink_status(path_of(name), ignored).type() != std::filesystem::file_type::not_found;
  }

  /// What `parse` makes of a file's text. Its errors get the path.
  template <class Parse>
  auto read(const std::string& name, const Parse& parse) {
    const std::string& text = text_of_file(name);
    return within(path_of(name).string(), [&] { return parse(text); });
  }
  JsonDocument read_json(const std::string& name) {
    return read(name, [](std::string_view text) { return JsonDocument(text); });
  }
  TokenizerFiles take_texts() { return std::move(texts_); }

 private:
  const std::string& text_of_file(const std::string& name) {
    if (texts_.contains(name)) return texts_[name];
    const Path path = path_of(name);
    check_file(is_on_disk_, "{}: it is missing", path.string());
    std::error_code ignored;
    check_file(!exists(symlink_status(path, ignored)) || stamp_of(path), "{}: it is not a regular file", path.string());
    return texts_[name] = read_watched(path, [&](const FileContents& file) {
             if (is_lfs_pointer(file.bytes))
               fail(ErrorKind::BadFile, "{}: it is {}", path.string(), identify_file(file.bytes));
             check_supported(file.bytes.size() <= kLargestFile, "{}: it is past the limit of 256 MiB", path.string());
             return std::string(without_byte_order_mark(text_of(file.bytes)));
           });
  }

  Path folder_, stages_file_;
  bool is_on_disk_ = true;
  TokenizerFiles texts_;
};

/// A file that need not be there.
struct Settings {
  Settings(Files& files, const std::string& name)
      : path(files.path_of(name)), document(files.has(name) ? files.read_json(name) : JsonDocument("{}")) {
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
  explicit FolderReader(Files files) : files_(std::move(files)), config_(files_, "tokenizer_config.json") {}

  Tokenizer read() {
    const bool has_stages = files_.has(kStagesFile);
    const std::string origin = has_stages ? files_.path_of(kStagesFile).string() : files_.origin();
    if (has_stages) {
      const JsonDocument file = files_.read_json(kStagesFile);
      stages_ = within(origin, [&] { return read_tokenizer_json(file.root()); });
    } else {
      read_older_files();
    }
    for (size_t index = 0; index < stages_.added.size(); ++index) added_[stages_.added[index].content] = index;
    read_added_tokens_and_roles();
    infer_roles();
    // With a tokenizer.json, Transformers 5 too ignores "add_bos_token" and "add_eos_token".
    if (!has_stages) within(config_.path, [&] { choose_frames(); });
    std::optional<std::string> source = read_chat_template();
    Tokenizer::State state =
        within(origin, [&] { return make_tokenizer(std::move(stages_), std::move(source)); }).state();
    state.files = std::make_shared<TokenizerFiles>(files_.take_texts());
    return Tokenizer(std::make_shared<Tokenizer::State>(std::move(state)));
  }

 private:
  /// Without a tokenizer.json, the stages are those of a class of Transformers.
  enum class Kind { Bert, MpNet, Gpt2, Roberta };

  Kind kind_of_older_files() {
    static const std::map<std::string_view, Kind> kinds{
        {"BertTokenizer", Kind::Bert},       {"bert", Kind::Bert},
        {"DistilBertTokenizer", Kind::Bert}, {"distilbert", Kind::Bert},
        {"MPNetTokenizer", Kind::MpNet},     {"mpnet", Kind::MpNet},
        {"GPT2Tokenizer", Kind::Gpt2},       {"gpt2", Kind::Gpt2},
        {"RobertaTokenizer", Kind::Roberta}, {"roberta", Kind::Roberta}};
    constexpr std::string_view kAdvice = "Transformers writes one: AutoTokenizer.from_pretrained(F).save_pretrained(F)";
    if (!files_.has("vocab.txt") && !files_.has("vocab.json")) {
      for (const char* name : {"tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tekken.json"})
        check_supported(!files_.has(name), "{}: cotan does not read {}, and needs a tokenizer.json. {}",
                        files_.origin(), name, kAdvice);
      fail(ErrorKind::BadFile, "{}: {}: no tokenizer.json, vocab.txt or vocab.json", files_.origin(), kNoTokenizer);
    }
    const Settings model(files_, "config.json");
    std::string_view name = within(files_.origin(), [&] {
      return config_["tokenizer_class"].string_or(
          model["tokenizer_class"].string_or(model["model_type"].string_or("")));
    });
    if (name.ends_with("Fast")) name.remove_suffix(4);
    check_supported(kinds.contains(name), "{}: a tokenizer of the class \"{}\" needs a tokenizer.json. {}",
                    files_.origin(), name, kAdvice);
    return kinds.at(name);
  }

  void read_older_files() {
    kind_ = kind_of_older_files();
    kind_ == Kind::Bert || kind_ == Kind::MpNet ? read_word_pieces() : read_byte_pairs();
  }

  void read_word_pieces() {
    stages_.vocabulary = files_.read("vocab.txt", [](std::string_view text) {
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
    stages_.vocabulary =
        files_.read("vocab.json", [](std::string_view text) { return read_vocabulary(JsonDocument(text).root()); });
    stages_.model = files_.read("merges.txt", [&](std::string_view text) {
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
      const Settings older(files_, "added_tokens.json");
      within(older.path, [&] {
        for (const Json& token : older.document.root().members())
          if (!find_added(token.key()))
            add({.content = std::string(token.key()), .normalized = true}, checked_token(token.integer()));
      });
    }
    within(config_.path, [&] { read_roles(config_.document.root()); });
    if (listed.is_null()) {
      const Settings older(files_, "special_tokens_map.json");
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

  std::optional<std::string> read_chat_template() {
    if (files_.has(kTemplateFile))
      return files_.read(kTemplateFile, [](std::string_view text) { return std::string(text); });
    const std::optional<std::string> source = template_in(config_);
    return source ? source : template_in(Settings(files_, "chat_template.json"));
  }

  Files files_;
  Settings config_;
  std::optional<Kind> kind_;
  Stages stages_;
  std::map<std::string, size_t, std::less<>> added_;  ///< Places in `stages_.added`.
};

}  // namespace

Tokenizer read_tokenizer_folder(const Path& folder, const Path& stages_file) {
  return FolderReader(Files(folder, stages_file)).read();
}

Tokenizer read_tokenizer_files(TokenizerFiles files, const Path& origin) {
  return FolderReader(Files(origin, std::move(files))).read();
}

TokenizerFiles files_of(const Tokenizer& tokenizer) {
  if (!tokenizer.state().files) return {};
  TokenizerFiles files = *tokenizer.state().files;
  if (tokenizer.chat_template()) files[kTemplateFile] = *tokenizer.chat_template();
  return files;
}

}  // namespace cotan::text
