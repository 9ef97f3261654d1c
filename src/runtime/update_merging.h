// Adding a low-rank update to its weight, and measuring what storing that sum does to the update.
#pragma once

#include "cotan/func.h"
#include "runtime/requantize.h"

namespace cotan {

using ParamTensors = std::map<std::string, Tensor>;

/// The weight acts as W + B A. Both are f32, on the host.
struct LowRankUpdate {
  Tensor a, b;

  /// The first rows of B A.
  Tensor leading_rows(int64_t rows) const;
};

/// A new f32 tensor on the host.
Tensor scaled(const Tensor& floats, double factor);

ParamTensors param_tensors(const Graph& graph);
/// The update that is apart among `params`, if the weight has one.
std::optional<LowRankUpdate> update_of(const UpdatableWeight& weight, const ParamTensors& params);

/// The first rows of W, as f32 [rows, in]. Null unless it is in floats, blocks or groups.
Tensor leading_rows(const UpdatableWeight& weight, const ParamTensors& params, int64_t rows);

/// Sums over some weights, each judged by a few rows.
class MergeLoss {
 public:
  /// `store` gives the f32 numbers that rows have once they are stored.
  void add(const UpdatableWeight& weight, const ParamTensors& params, const LowRankUpdate& update,
           const std::function<Tensor(const Tensor&)>& store);

  /// The norm of the rounding errors, as a share of the update's.
  double error() const;
  /// The share of the update by which the stored numbers move along it. Where W had to be rounded anyway that is about
  /// 1 at any error. Where it lay on the grid, a small update moves nothing.
  double kept() const;
  bool is_small() const { return error() <= kMostLost; }

 private:
  double squared_update_ = 0, squared_error_ = 0, moved_along_ = 0;
};

/// W + B A for a weight in floats or blocks, laid out as W is. `stored` is its parameter's value.
Tensor updated_weight(const UpdatableWeight& weight, const Tensor& stored, const LowRankUpdate& update, DType dtype,
                      const Session& host);

/// Values for the parameters that store the weight, in their own types, such that they stand for W + B A. Nothing if
/// they would be off by more than `kMostLost`.
std::optional<Feeds> merge_update(const UpdatableWeight& weight, const ParamTensors& params,
                                  const LowRankUpdate& update, const Session& host);

/// The model with each update that it was given apart merged, where `merge_update` can. A remark counts the others.
Func with_updates_merged(const Func& model, std::vector<std::string>& remarks);

}  // namespace cotan
