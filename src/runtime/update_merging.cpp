// A few rows are enough to measure a merge, so loops do that. Whole matrices go through the CPU's kernels.
#include "runtime/update_merging.h"

#include <cmath>

#include "cotan/ops.h"
#include "ir/elements.h"
#include "ir/fail.h"
#include "ir/stowage.h"
#include "runtime/func_state.h"

namespace cotan {
namespace {

constexpr int64_t kMeasuredRows = 32;  // thousands of numbers, which give a norm to within a few percent

}  // namespace

Tensor LowRankUpdate::leading_rows(int64_t rows) const {
  const int64_t rank = a.shape()[0], inputs = a.shape()[1];
  const std::span<const float> down = a.data<float>(), up = b.data<float>();
  Tensor result = Tensor::zeros({rows, inputs});
  const std::span<float> sums = result.mutable_data<float>();
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t k = 0; k < rank; ++k) {
      for (int64_t i = 0; i < inputs; ++i) sums[row * inputs + i] += up[row * rank + k] * down[k * inputs + i];
    }
  }
  return result;
}

Tensor scaled(const Tensor& floats, double factor) {
  Tensor result = floats.to(Device::Cpu).cast(DType::F32).clone();
  for (float& number : result.mutable_data<float>()) number = static_cast<float>(number * factor);
  return result;
}

ParamTensors param_tensors(const Graph& graph) {
  ParamTensors params;
  for (const Graph::Param& param : graph.params())
    if (param.value) params[param.name] = param.value;
  return params;
}

std::optional<LowRankUpdate> update_of(const UpdatableWeight& weight, const ParamTensors& params) {
  if (!params.contains(weight.name + kUpdateA)) return std::nullopt;
  return LowRankUpdate{params.at(weight.name + kUpdateA).to(Device::Cpu),
                       params.at(weight.name + kUpdateB).to(Device::Cpu)};
}

Tensor leading_rows(const UpdatableWeight& weight, const ParamTensors& params, int64_t rows) {
  if (std::holds_alternative<BlockFormat>(weight.coding) || std::holds_alternative<GroupCoding>(weight.coding))
    return decode_rows(weight, params, rows, Session(Device::Cpu).with_threads(1));
  const auto* floats = std::get_if<FloatCoding>(&weight.coding);
  if (!floats) return {};
  const Tensor stored = Stowage::lease(params.at(weight.name)).to(Device::Cpu);
  if (!floats->is_transposed) return stored.rows(0, rows).cast(DType::F32).clone();
  const int64_t outputs = weight.shape[0], inputs = weight.shape[1];
  std::vector<float> numbers;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < inputs; ++i) numbers.push_back(element(stored, i * outputs + row).as<float>());
  }
  return {numbers, {rows, inputs}};
}

void MergeLoss::add(const UpdatableWeight& weight, const ParamTensors& params, const LowRankUpdate& update,
                    const std::function<Tensor(const Tensor&)>& store) {
  const int64_t rows = std::min(weight.shape[0], kMeasuredRows);
  const Tensor before = leading_rows(weight, params, rows), change = update.leading_rows(rows), after = before.clone();
  const std::span<const float> moves = change.data<float>();
  const std::span<float> wanted = after.mutable_data<float>();
  std::ranges::transform(wanted, moves, wanted.begin(), std::plus());
  const std::vector<float> stored_before = store(before).to_vector<float>(), stored = store(after).to_vector<float>();
  const double share = static_cast<double>(weight.shape[0]) / rows;
  for (size_t i = 0; i < moves.size(); ++i) {
    squared_update_ += share * moves[i] * moves[i];
    squared_error_ += share * std::pow(stored[i] - wanted[i], 2);
    moved_along_ += share * (stored[i] - stored_before[i]) * moves[i];
  }
}

double MergeLoss::error() const { return squared_update_ == 0 ? 0 : std::sqrt(squared_error_ / squared_update_); }
double MergeLoss::kept() const { return squared_update_ == 0 ? 1 : moved_along_ / squared_update_; }

Tensor updated_weight(const UpdatableWeight& weight, const Tensor& stored, const LowRankUpdate& update, DType dtype,
                      const Session& host) {
  const auto* format = std::get_if<BlockFormat>(&weight.coding);
  const bool is_transposed = !format && std::get<FloatCoding>(weight.coding).is_transposed;
  const Tensor present = Stowage::lease(stored).to(Device::Cpu);
  return compute({format ? dequantize(present, *format) : present, update.a, update.b}, host, [&](const Values& x) {
    const Value change = matmul(x[2], x[1]);
    const DType wide = dtype == DType::F64 ? DType::F64 : DType::F32;
    return cast(cast(x[0], wide) + cast(is_transposed ? transpose(change) : change, wide), dtype);
  });
}

std::optional<Feeds> merge_update(const UpdatableWeight& weight, const ParamTensors& params,
                                  const LowRankUpdate& update, const Session& host) {
  if (weight.is_quantized()) {
    const Tensor change = compute({update.b, update.a}, host, [](const Values& x) { return matmul(x[0], x[1]); });
    return requantize(weight, params, change, host);
  }
  const Tensor& stored = params.at(weight.name);
  if (size_of(stored.dtype()) < sizeof(float)) {
    MergeLoss loss;
    loss.add(weight, params, update, [&](const Tensor& rows) { return rows.cast(stored.dtype()); });
    if (!loss.is_small()) return std::nullopt;
  }
  return Feeds{{weight.name, updated_weight(weight, stored, update, stored.dtype(), host)}};
}

Func with_updates_merged(const Func& model, std::vector<std::string>& remarks) {
  const ParamValues& given = Func::State::given(model);
  if (std::ranges::none_of(given, [](const auto& value) { return value.first.ends_with(kUpdateA); })) return model;

  const Graph graph = some_graph(model);
  const ParamTensors params = param_tensors(graph);
  Feeds sums;
  std::vector<std::string> factors;
  int64_t apart = 0;
  for (const UpdatableWeight& weight : updatable_weights(graph)) {
    if (!given.contains(weight.name + kUpdateA)) continue;
    if (const auto merged = merge_update(weight, params, *update_of(weight, params), Session(Device::Cpu))) {
      sums.insert(sums.end(), merged->begin(), merged->end());
      factors.insert(factors.end(), {weight.name + kUpdateA, weight.name + kUpdateB});
    } else {
      ++apart;
    }
  }
  if (apart > 0) {
    remarks.push_back(fmt::format(
        "The updates of {} weights stay beside them, as two small products each: their own types would lose them.",
        apart));
  }
  return Func::State::with_values(Func::State::without_values(model, factors), std::move(sums));
}

}  // namespace cotan
