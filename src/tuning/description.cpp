// Writes and reads the files that describe a model's preprocessing.
#include "tuning/description.h"

#include <fmt/format.h>

#include "formats/file.h"
#include "models/json_writer.h"
#include "models/settings.h"
#include "text/checks.h"

namespace cotan::tuning {
namespace {

namespace fs = std::filesystem;
using models::json_list;
using models::json_object;
using models::json_text;
using models::Settings;

constexpr const char* kInputsFile = "cotan_inputs.json";
constexpr const char* kLabelsFile = "cotan_labels.json";
constexpr const char* kPicturesFile = "preprocessor_config.json";
constexpr int64_t kVersion = 1;
constexpr uint64_t kLargestFile = 32 << 20;
constexpr std::string_view kObjectives[] = {"classes", "numbers", "pairs", "next-token"};

std::string spell(const std::vector<std::string>& texts) {
  std::vector<std::string> items;
  for (const std::string& text : texts) items.push_back(json_text(text));
  return json_list(items);
}

std::string spell(const std::vector<NumberColumn>& columns) {
  std::vector<std::string> items;
  for (const auto& [name, mean, deviation] : columns) {
    items.push_back(json_object(
        {{"name", json_text(name)}, {"mean", fmt::to_string(mean)}, {"deviation", fmt::to_string(deviation)}}));
  }
  return json_list(items);
}

std::vector<NumberColumn> read_columns(const Settings& file, std::string_view key) {
  std::vector<NumberColumn> columns;
  for (const Settings& column : file.objects(key))
    columns.push_back({column.text("name"), column.real("mean"), column.positive("deviation")});
  return columns;
}

void read_inputs(const Settings& file, Preprocessing& preprocessing) {
  preprocessing.max_length = file.has("max_length") ? file.size("max_length") : 0;
  preprocessing.lowers_case = file.flag("lowers_case", false);
  preprocessing.text_columns = file.texts("text_columns");
  preprocessing.number_columns = read_columns(file, "number_columns");
}

void read_labels(const Settings& file, Preprocessing& preprocessing) {
  preprocessing.objective = static_cast<Objective>(file.choice("objective", kObjectives));
  preprocessing.labels = file.texts("labels");
  preprocessing.is_multi_label = file.flag("multi_label", false);
  preprocessing.targets = read_columns(file, "targets");
}

}  // namespace

Description describe(const Preprocessing& preprocessing) {
  Description files;
  const std::string version = std::to_string(kVersion);
  const bool has_columns = !preprocessing.text_columns.empty() || !preprocessing.number_columns.empty();
  if (preprocessing.tokenizer || has_columns) {
    files[kInputsFile] =
        json_object({{"version", version},
                     {"max_length", preprocessing.max_length > 0 ? std::to_string(preprocessing.max_length) : "null"},
                     {"lowers_case", fmt::to_string(preprocessing.lowers_case)},
                     {"text_columns", spell(preprocessing.text_columns)},
                     {"number_columns", spell(preprocessing.number_columns)}});
  }
  if (preprocessing.objective) {
    files[kLabelsFile] = json_object({{"version", version},
                                      {"objective", json_text(kObjectives[static_cast<int>(*preprocessing.objective)])},
                                      {"labels", spell(preprocessing.labels)},
                                      {"multi_label", fmt::to_string(preprocessing.is_multi_label)},
                                      {"targets", spell(preprocessing.targets)}});
  }
  if (preprocessing.pictures) files[kPicturesFile] = preprocessing.pictures->json();
  return files;
}

Description description_in(const fs::path& folder) {
  Description files;
  for (const char* name : {kInputsFile, kLabelsFile, kPicturesFile}) {
    const std::optional<FileStamp> stamp = stamp_of(folder / name);
    if (!stamp) continue;
    text::check_supported(stamp->size <= kLargestFile, "{}: it is past the limit of 32 MiB", (folder / name).string());
    files[name] = text_of(read_file(folder / name).bytes);
  }
  return files;
}

void read_description(const Description& files, const fs::path& origin, Preprocessing& preprocessing) {
  for (const auto& [name, read] : {std::pair(kInputsFile, &read_inputs), std::pair(kLabelsFile, &read_labels)}) {
    if (!files.contains(name)) continue;
    const Settings file = Settings::parse(files.at(name), origin / name);
    if (file.integer("version") != kVersion) file.refuse("version", "a newer cotan wrote it");
    read(file, preprocessing);
    file.require_all_known({});
  }
  if (!files.contains(kPicturesFile)) return;
  try {
    preprocessing.pictures = PictureSettings::parse(files.at(kPicturesFile));
  } catch (const Error& error) {
    preprocessing.unreadable = fmt::format("{}: {}", (origin / kPicturesFile).string(), error.what());
  }
}

}  // namespace cotan::tuning
