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
  };
  std::vector<std::string> labels;  ///< The subfolders that have pictures, sorted.
  std::vector<File> files;          ///< Sorted.
  int64_t passed_over = 0;          ///< The files that are no JPEG or PNG pictures.
  std::string fingerprint;          ///< Of the pictures' names and contents.
};

/// Checks every picture, and throws for a damaged one, naming it.
PictureFolder read_picture_folder(const std::filesystem::path& folder);

}  // namespace cotan::data
