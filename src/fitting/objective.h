// A model as a function of one vector, which holds all that is fitted, compiled with its derivatives.
#pragma once

#include "cotan/fitting.h"
#include "fitting/vectors.h"

namespace cotan::fitting {

struct Point {
  Vector x;  ///< Rounded as the model saw it.
  double loss = 0;
  Vector gradient;
  Vector residuals, jacobian;  ///< For least squares. The Jacobian lies column by column.

  bool is_finite() const { return std::isfinite(loss) && are_finite(gradient); }
  std::span<const double> column(size_t k) const {
    return std::span(jacobian).subspan(k * residuals.size(), residuals.size());
  }
};

class Objective {
 public:
  enum class Output { Loss, Residuals };
  /// `method` begins its errors.
  Objective(std::string_view method, Output output, const Func& func, const Feeds& feeds,
            const MinimizeOptions& options);

  Point at(const Vector& x);
  const Vector& start() const { return start_; }
  /// For each element, the root mean square of its tensor's first value, or 1 for zeros.
  Vector first_sizes() const;
  /// The relative spacing of the coarsest floats among the output and what is fitted.
  double epsilon() const { return epsilon_; }
  int64_t evaluations() const { return evaluations_; }

  std::map<std::string, Tensor> values_at(const Vector& x) const;
  Func model_at(const Vector& x) const;

 private:
  struct Unknown {
    std::string name;
    TensorType type;
    bool is_param;
    int64_t begin, end;  ///< In the vector.
  };

  void find_unknowns(const Graph& model, const Feeds& feeds, const Names& wrt);
  Graph of_one_vector(const Graph& model, const Value& output) const;
  void keep_feeds(const Graph& graph, const Feeds& feeds, Device device);

  std::string_view method_;
  Output output_;
  Func func_;
  bool is_widened_;  ///< By the F64 policy.
  std::vector<Unknown> unknowns_;
  Vector start_;
  std::string vector_name_;
  DType vector_type_ = DType::F32;
  double epsilon_ = 0;
  std::optional<CompiledGraph> compiled_;
  Feeds feeds_;  ///< The vector is the last.
  int64_t evaluations_ = 0;
};

}  // namespace cotan::fitting
