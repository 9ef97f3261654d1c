// A folder of pictures, with a subfolder for each class.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace cotan::data {

struct PictureFolder {
  struct File {
    std::filesystem::path path;
    int64_t label = -1;  ///< An index into `labels`, or -1 for a picture that is in no subfolder.
    uint64_t hash = 0;   ///< Of its bytes.
  };
  std::vector<std::string> labels;   ///< The subfolders that have pictures, sorted.
  std::vector<File> files;           ///< Sorted.
  int64_t passed_over = 0;           ///< The files that are no JPEG or PNG pictures, and what is hidden.
  std::vector<std::string> remarks;  ///< For the user: that count, and the subfolders that have no pictures.
  std::string fingerprint;           ///< Of the pictures' names and contents.
};

/// Goes into nested folders, and follows links. It checks every picture, and throws for damaged ones, naming them. It
/// also throws if there is none, or if the subfolders are splits, such as train and test, and not classes.
PictureFolder read_picture_folder(const std::filesystem::path& folder);

}  // namespace cotan::data
