// Writes a number that differs between the samples as arithmetic on the shapes of tensors already written.
#pragma once

#include "formats/onnx/export/emitter.h"

namespace cotan::onnx {

/// One number, as it is in each sample.
using Series = Ints;
using Shapes = std::vector<Shape>;

template <class T>
bool is_constant(const std::vector<T>& series) {
  return std::adjacent_find(series.begin(), series.end(), std::not_equal_to<>()) == series.end();
}
Series series_of(const Shapes& shapes, int64_t axis);

class Sizes {
 public:
  explicit Sizes(Emitter& out) : out_(out) {}

  /// Lets later numbers be computed from this tensor's shape. Of axes that the samples cannot tell apart, the last
  /// one offered is used.
  void offer(const std::string& tensor, const Shapes& shapes);

  // These throw if the number follows no formula: a line through a product, sum or difference of sizes, or for a real
  // number also the reciprocal or root of one.

  /// An i64 vector.
  std::string integers(const std::vector<Series>& entries);
  std::string shape(const Shapes& shapes);
  /// Scalars.
  std::string integer(const Series& series);
  std::string real(const std::vector<double>& series, DType dtype);

 private:
  struct Axis {
    std::string tensor;
    int64_t index;
  };
  struct Term;
  struct Line;

  std::optional<Line> fit(const std::vector<double>& series, bool is_integer) const;
  /// Vectors of one element.
  std::string write(const Term& term);
  std::string write(const Series& series);

  Emitter& out_;
  std::map<Series, Axis> axes_;
  std::map<std::pair<std::string, int64_t>, std::string> written_;
};

}  // namespace cotan::onnx
