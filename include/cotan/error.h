// The one family of exceptions that the library throws.
#pragma once

#include <stdexcept>
#include <string>

// Marks a block of declarations that the shared library exports.
#define COTAN_PUBLIC [[gnu::visibility("default")]]

namespace COTAN_PUBLIC cotan {

enum class ErrorKind {
  InvalidArgument,  ///< A mistake in the call: a name, type, shape, index or setting.
  BadFile,          ///< A file that cannot be read or written, or whose contents are wrong.
  Unsupported,      ///< A valid request that cotan or the device lacks, or that is past a stated limit.
  Device,           ///< A device that is unavailable, or that failed.
  OutOfMemory,
  Internal,  ///< A fault in cotan.
  Stopped,   ///< A run that the caller ended early.
};

/// `what()` names the op, node, input or file at fault, and the cause.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  ErrorKind kind() const noexcept { return kind_; }

 private:
  ErrorKind kind_;
};

}  // namespace cotan
