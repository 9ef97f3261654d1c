// The one exception type that the library throws.
#pragma once

#include <stdexcept>
#include <string>

// Marks a block of declarations that the shared library exports.
#define COTAN_PUBLIC [[gnu::visibility("default")]]

namespace COTAN_PUBLIC cotan {

enum class ErrorKind { InvalidArgument, BadFile, Unsupported, Device, OutOfMemory, Internal };

/// `what()` names the op, node, input or file at fault, and the cause.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  ErrorKind kind() const noexcept { return kind_; }

 private:
  ErrorKind kind_;
};

}  // namespace cotan
