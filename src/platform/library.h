// Finds and loads shared libraries at run time, so that one build serves machines with and without them.
#pragma once

#include <string>
#include <vector>

namespace cotan {

/// A shared library, which stays loaded for good.
class Library {
 public:
  /// Names and folders may have a shell's wildcards, though the system's own paths are tried for plain names only.
  struct Search {
    /// The names that will do, best first. See library_file().
    std::vector<std::string> files;
    /// Its folder within Python's site-packages, such as "wgpu/resources", if a wheel brings it.
    std::string wheel_folder;
    /// Where else it gets installed.
    std::vector<std::string> other_folders;
    /// Files in the same folder that are loaded first.
    std::string companions;
    /// Whether libraries that are loaded later see its symbols, which Open MPI's own plug-ins need.
    bool global = false;
  };

  /// The first of the files that loads. Each is looked for among what the process has loaded, then on LD_LIBRARY_PATH
  /// (DYLD_LIBRARY_PATH on macOS), in Python's packages, on the system's own paths, in the active conda environment
  /// and Homebrew, and in the other folders.
  static Library find(const Search& search);
  /// Only where the system itself looks.
  static Library from_system(const std::string& file);
  /// A module of cotan's own, which lies beside its library. Every symbol that it needs must be there already.
  static Library plugin(const std::string& file);

  /// Whether it loaded, and had every function that was asked for.
  explicit operator bool() const { return handle_ && missing_.empty(); }
  /// Whether there was such a file, even one that would not load.
  bool was_found() const { return !path_.empty(); }
  /// "was not found", "did not load: " and the system's reason, or "is too old to have " and a function.
  std::string problem() const;
  /// The file that was found; only its name where the system found it.
  const std::string& path() const { return path_; }

  /// Converts to a pointer to any function or object.
  struct Symbol {
    void* address;
    template <class Target>
    operator Target*() const {
      return reinterpret_cast<Target*>(address);
    }
  };
  Symbol operator[](const char* name);
  /// The address of a variable as the library itself sees it, or null. That is not always within the library: a program
  /// that names the variable gets a copy of it from the linker, which then stands for it everywhere.
  void* variable(const char* name) const;

 private:
  Library() = default;
  bool open(const std::string& path, int flags);
  bool open_in(const std::vector<std::string>& folders, const std::string& file, const std::string& companions,
               int flags);

  void* handle_ = nullptr;
  std::string path_, refusal_, missing_;
};

/// For ("mpi", "40"), "libmpi.so.40", or "libmpi.40.dylib" on macOS.
std::string library_file(const std::string& name, const std::string& version = "");

/// The variable's value, or "".
std::string environment_variable(const char* name);

/// The absolute paths in a variable such as PATH.
std::vector<std::string> paths_in_variable(const char* name);

}  // namespace cotan
