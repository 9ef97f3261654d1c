// A corpus of pictures: a folder's, by class, or any that are only to be answered.
#include "data/in_parallel.h"
#include "data/labels.h"
#include "data/picture_folder.h"
#include "data/spelling.h"
#include "ir/fail.h"
#include "ir/format.h"
#include "ir/seeds.h"

namespace cotan::data {
namespace {

using File = PictureFolder::File;

Corpus for_pictures(const Pipeline& model, const DataOptions& options) {
  Corpus corpus(model, options);
  require(corpus.inputs.kind == ModelInputs::Kind::Pictures, "{}, and no pictures or folders",
          corpus.inputs.description());
  require(corpus.preprocessing.pictures || corpus.preprocessing.unreadable.empty(), "{}, but {}",
          corpus.inputs.description(), corpus.preprocessing.unreadable);
  require(corpus.preprocessing.pictures.has_value(),
          "nothing says how \"{}\" wants its pictures; put its preprocessor_config.json beside it. The least is "
          R"({{"size": {{"height": H, "width": W}}, "image_mean": [R, G, B], "image_std": [R, G, B]}})",
          corpus.inputs.model_name);
  const Ints given{3, corpus.preprocessing.pictures->height, corpus.preprocessing.pictures->width};
  const auto suits = [](const Dim& dim, int64_t size) { return dim.is_dynamic || dim.size == size; };
  require(std::ranges::equal(std::span(corpus.inputs.main.shape).subspan(1), given, suits),
          "\"{}\" takes {}, but its settings make each picture {}", corpus.inputs.model_name, corpus.inputs.main.shape,
          given);
  return corpus;
}

void add_files(std::vector<File> given, Corpus& corpus) {
  const auto files = std::make_shared<const std::vector<File>>(std::move(given));
  for (const File& file : *files) {
    const auto label = static_cast<int32_t>(corpus.has_targets ? file.label : 0);
    corpus.facts.push_back({.key = file.hash, .row = std::ssize(corpus.facts), .label = label});
  }
  corpus.place = [files](int64_t row) { return (*files)[row].path.string(); };
  corpus.read = [files, settings = *corpus.preprocessing.pictures](const Facts& facts, std::optional<uint64_t> seed) {
    return Example{.values = prepare_picture(load_picture((*files)[facts.row].path), settings, seed),
                   .label = facts.label};
  };
}

/// Leaves the pictures that are in a subfolder, with the model's classes for labels. Each subfolder is a class of its
/// own, even where two differ only in letter case.
void settle_classes(const std::filesystem::path& path, PictureFolder& folder, Corpus& corpus) {
  const auto loose = static_cast<int64_t>(std::erase_if(folder.files, [](const File& file) { return file.label < 0; }));
  require(!folder.files.empty(), "{} needs a subfolder for each class, with that class's pictures", path.string());
  if (loose > 0)
    corpus.remarks.push_back(
        fmt::format("Passed over {} in {} itself, and so in no class", counted(loose, "picture"), path.string()));

  std::vector<Spelling> spellings;
  for (const std::string& label : folder.labels)
    spellings.push_back({.name = composed(label), .family = composed(label), .first_place = (path / label).string()});
  for (const File& file : folder.files) ++spellings[file.label].rows;
  const std::vector<int32_t> classes = settle_labels(spellings, path.string(), corpus);
  for (File& file : folder.files) file.label = classes[file.label];
  corpus.preprocessing.targets = {{"label"}};
}

}  // namespace

Corpus read_pictures(const std::filesystem::path& path, const Pipeline& model, const DataOptions& options) {
  Corpus corpus = for_pictures(model, options);
  const std::optional<Objective> objective =
      corpus.is_for_evaluation ? corpus.preprocessing.objective : options.objective;
  require(options.target.empty() && options.features.empty() &&
              (!options.has_targets || objective.value_or(Objective::Classes) == Objective::Classes),
          "a folder of pictures has no columns, and teaches only its subfolders' names as classes");
  PictureFolder folder = read_picture_folder(path);
  corpus.remarks = folder.remarks;
  corpus.identity["data"] = folder.fingerprint;
  if (options.has_targets) settle_classes(path, folder, corpus);
  add_files(std::move(folder.files), corpus);
  return corpus;
}

Corpus read_pictures(std::vector<std::filesystem::path> paths, const Pipeline& model) {
  Corpus corpus = for_pictures(model, {.has_targets = false});
  std::vector<File> files(paths.size());
  in_parallel(std::ssize(paths), [&](int64_t index) {
    const Tensor picture = load_picture(paths[index]);
    const std::string_view levels(static_cast<const char*>(picture.raw()), picture.byte_count());
    files[index] = {.path = std::move(paths[index]), .hash = derive_seed(picture.shape()[0], levels)};
  });
  add_files(std::move(files), corpus);
  return corpus;
}

}  // namespace cotan::data
