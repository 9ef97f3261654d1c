// The text of a kernel as it grows: indented statements, its parameters, and the arithmetic of its addresses.
#pragma once

#include "codegen/printer.h"

namespace cotan {

/// The coordinate on axis 0 is called `x0`, and so on. On the last axis it is that of the first lane.
class SourceWriter {
 public:
  SourceWriter(const Kernel& kernel, const Tiling& tiling, const Dialect& dialect);

  void line(const std::string& text);
  /// Starts a block, such as "if (a)".
  void open(const std::string& head);
  void close();
  /// Starts a loop from 0 up to `count`.
  void open_loop(const std::string& counter, int64_t count, int64_t unrolled);
  /// Defines a variable of `index_type()`.
  void define_index(const std::string& name, const std::string& value);
  /// Defines the coordinates on a run of axes, from a row-major position in them.
  void define_coordinates(int first_axis, int end_axis, const std::string& position);

  /// These give a parameter's name, and add it if it is new.
  std::string number(const std::string& name, int64_t value);
  std::string memory(int access, KernelParameter::Kind kind);
  std::string lookup(int index);

  /// From the access's own offset to the current position. A run of axes can be left out.
  std::string offset(int access, int first_skipped = 0, int end_skipped = 0);
  std::string stride(int access, int axis);
  /// i32, unless some offset needs i64.
  DType index_type() const { return index_type_; }

  PrintedKernel finish() &&;

 private:
  std::string add(KernelParameter parameter);

  const Kernel& kernel_;
  const Tiling& tiling_;
  const Dialect& dialect_;
  DType index_type_;
  std::vector<KernelParameter> parameters_;
  std::string body_;
  int depth_ = 1;
};

}  // namespace cotan
