// Finds NVIDIA's libraries at run time, so that one build serves machines with and without them.
#pragma once

#include <string>
#include <vector>

namespace cotan::cuda {

/// A shared library, which stays loaded for good.
class Library {
 public:
  /// The first of these files that loads. Each is looked for among what the process has loaded, then on
  /// LD_LIBRARY_PATH, in NVIDIA's pip packages, on the system's own paths, and in the CUDA toolkit.
  /// Files that match `companions` in the same folder are loaded first.
  static Library find(const std::vector<std::string>& files, const std::string& companions = "");
  /// Only where the system itself looks.
  static Library from_system(const std::string& file);

  /// Whether it loaded, and had every function that was asked for.
  explicit operator bool() const { return handle_ && missing_.empty(); }
  /// Such as "was not found".
  std::string problem() const;

  /// Converts to a pointer to any function.
  struct Symbol {
    void* address;
    template <class Function>
    operator Function*() const {
      return reinterpret_cast<Function*>(address);
    }
  };
  Symbol operator[](const char* name);

 private:
  explicit Library(void* handle) : handle_(handle) {}

  void* handle_;
  std::string missing_;
};

/// The variable's value, or "".
std::string environment_variable(const char* name);

}  // namespace cotan::cuda
