// The files that one run of a verb reads and writes, so that no output takes the place of another of them.
#pragma once

#include <filesystem>

#include "verb.h"

namespace cotan::cli {

/// `role` is what a message calls the file, such as "--data". An empty path is a flag that was not given.
/// Declare what is read first.
class RunFiles {
 public:
  /// With the other parts, if it is split.
  void reads(const std::string& role, const std::string& path);
  /// With its external data, or the files of its folder.
  void reads_model(const std::string& path);
  /// Its file, or those of its folder.
  void reads_adapter(const std::string& path);

  /// Throws `UsageError` if that is one of the other files under any name, or holds one, or lies inside one.
  /// From then on a closed pipe fails only the printing, since the run has something to finish.
  void writes(const std::string& role, const std::string& path);
  /// The same for a new version of the model, which may replace the old one.
  void writes_model(const std::string& role, const std::string& path);

 private:
  struct File {
    std::string role;
    std::filesystem::path path;
  };
  void add_output(const std::string& role, const std::string& path, bool may_be_model);

  std::vector<File> files_;
};

}  // namespace cotan::cli
