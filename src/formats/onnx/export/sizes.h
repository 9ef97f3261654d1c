// Writes a number that differs between the samples as arithmetic on the shapes of tensors already written.
#pragma once

#include <set>

#include "formats/onnx/export/emitter.h"
#include "formats/onnx/export/formulas.h"

namespace cotan::onnx {

using Shapes = std::vector<Shape>;

Series series_of(const Shapes& shapes, int64_t axis);

/// What a file rests on, beyond its samples' having the same nodes.
struct Assumptions {
  bool has_sizes = false;   ///< Some size was written, as a number or as a formula.
  bool has_tables = false;  ///< Some constant that grows with an axis was taken to follow a pattern.
  std::vector<Threshold> thresholds;
};

class Sizes {
 public:
  Sizes(Emitter& out, Assumptions& assumptions) : out_(out), assumptions_(assumptions) {}

  Assumptions& assumptions() { return assumptions_; }

  /// Lets later numbers be computed from this tensor's shape. Of axes that the samples cannot tell apart, the last
  /// one offered is used.
  void offer(const std::string& tensor, const Shapes& shapes);
  /// For a value that may not be written yet. Its sizes serve only where nothing else does, by formulas of their own.
  void mention(const Shapes& shapes);

  /// Forgets the tensors that were written since this was `earlier`.
  void go_back_to(const Sizes& earlier);

  // These throw if the number follows no formula. A real one may also be the reciprocal or root of one.

  /// An i64 vector.
  std::string integers(const std::vector<Series>& entries);
  std::string shape(const Shapes& shapes);
  /// Scalars.
  std::string integer(const Series& series);
  std::string real(const std::vector<double>& series, DType dtype);

  /// The size of an axis, as a vector of one element.
  std::string size_of(const std::string& tensor, int64_t axis);

 private:
  struct Axis {
    std::string tensor;
    int64_t index;
  };

  Axes known_axes() const;
  /// Finds formulas for the sizes that were only mentioned. False if that gives nothing new.
  bool learn_mentioned();
  std::optional<std::string> try_real(const std::vector<double>& series, DType dtype);

  // Vectors of one element.
  std::string write(const Term& term);
  std::string write(const Formula& formula);
  std::string write(const Series& series);

  Emitter& out_;
  Assumptions& assumptions_;
  std::map<Series, Axis> axes_;
  std::set<Series> mentioned_;
  std::map<Series, Formula> learnt_;
  std::map<Series, std::string> fitted_;
  std::map<std::pair<std::string, int64_t>, std::string> read_;
};

}  // namespace cotan::onnx
