// Blocks have 1, 4, 16 ... 4,096 rows, and are views of the caller's tensors. Nothing is padded: where the rest is
// nearly a block, one more ends at the last row, and computes a few rows again.
//
//   1,000 rows   |  256  |  256  |  256  |
//                                      |  256  |
#include "runtime/row_blocks.h"

#include "runtime/func_state.h"
#include "transforms/rows.h"

namespace cotan {
namespace {

constexpr int64_t kGrowth = 4;
constexpr int64_t kLargestBlock = 4096;  // its values stay in L2, and its call costs nothing beside its work
constexpr int64_t kMostRows = 1 << 24;   // the rows are shown to stay apart at this count, and at a small one
constexpr int64_t kRowsPerRepeat = 8;    // computing an eighth again is about as dear as several more small calls
constexpr size_t kMostSignatures = 64;

/// For the last `rest` of `rows`.
int64_t next_block(int64_t rest, int64_t rows) {
  int64_t block = 1;
  while (block < kLargestBlock && block * kGrowth <= rest) block *= kGrowth;
  const int64_t larger = block * kGrowth;
  const bool overlaps =
      block < rest && block < kLargestBlock && larger <= rows && (larger - rest) * kRowsPerRepeat <= rows;
  return overlaps ? larger : block;
}

/// The sizes of the dynamic axes after the first. Nothing unless the feeds are the inputs, and all have `rows` rows.
std::optional<std::map<std::string, int64_t>> other_axes(const std::vector<InputSpec>& inputs, const Feeds& feeds,
                                                         int64_t rows) {
  if (inputs.size() != feeds.size()) return std::nullopt;
  std::map<std::string, int64_t> axes;
  for (const InputSpec& input : inputs) {
    const auto feed = std::ranges::find(feeds, input.name, &Feed::name);
    if (feed == feeds.end() || feed->value.is_flat || !feed->value.tensor) return std::nullopt;
    const auto& [shape, dtype] = feed->value.tensor.type();
    const bool is_alike = dtype == input.dtype && shape.rank() == std::ssize(input.shape) && shape.rank() > 0;
    if (!is_alike || !input.shape[0].is_dynamic || shape[0] != rows) return std::nullopt;
    for (int axis = 1; axis < shape.rank(); ++axis) {
      const Dim& dim = input.shape[axis];
      const int64_t size = dim.is_dynamic ? axes.try_emplace(dim.name, shape[axis]).first->second : dim.size;
      if (size != shape[axis]) return std::nullopt;
    }
  }
  const auto has_two_roles = [&](const InputSpec& input) { return axes.contains(input.shape[0].name); };
  return std::ranges::any_of(inputs, has_two_roles) ? std::nullopt : std::optional(std::move(axes));
}

}  // namespace

std::shared_ptr<const RowBlocks::Outputs> RowBlocks::analyse(const Func& func, const std::vector<InputSpec>& inputs,
                                                             Axes axes) try {
  const auto build = [&](int64_t rows) {
    for (const InputSpec& input : inputs) axes[input.shape[0].name] = rows;
    return func.graph({}, axes);
  };
  constexpr int64_t kFewRows = 3;
  const Graph few = build(kFewRows), most = build(kMostRows);
  const auto assemblies = find_assemblies({most, kMostRows}, {few, kFewRows});
  if (!assemblies || std::ranges::count(few.nodes(), OpKind::RandomBits, &Node::kind) > 0) return nullptr;
  Outputs outputs{.names = std::make_shared<std::vector<std::string>>(names_of(few.outputs()))};
  for (const Graph::Output& output : few.outputs()) {
    const auto& [shape, dtype] = few.type(output.id);
    const int64_t stride = (*assemblies)[outputs.types.size()].row_stride;
    if (stride == 0 || shape[0] != kFewRows || stride * kFewRows != shape.element_count()) return nullptr;
    outputs.types.push_back({shape.with(0, 1), dtype});
  }
  return std::make_shared<Outputs>(std::move(outputs));
} catch (const Error& error) {
  if (error.kind() == ErrorKind::Stopped) throw;
  return nullptr;  // it takes only some numbers of rows, or needs their values
}

std::optional<Results> RowBlocks::run(const Func& func, const Definition& definition, const Session& session,
                                      const Feeds& feeds) {
  const bool suits =
      definition.boundary.is_tabular && session.device() == Device::Cpu && session.policy() != PrecisionPolicy::F64;
  if (!suits || feeds.empty() || feeds[0].value.tensor.shape().rank() == 0) return std::nullopt;
  const int64_t rows = feeds[0].value.tensor.shape()[0];
  if (rows == 0 || rows > kMostRows || next_block(rows, rows) == rows) return std::nullopt;
  const std::vector<InputSpec>& inputs = inputs_of(definition);
  const std::optional<Axes> axes = other_axes(inputs, feeds, rows);
  if (!axes) return std::nullopt;

  std::unique_lock lock(mutex_);
  if (outputs_.size() > kMostSignatures) outputs_.clear();
  if (!outputs_.contains(*axes)) outputs_[*axes] = analyse(func, inputs, *axes);
  const std::shared_ptr<const Outputs> outputs = outputs_[*axes];
  lock.unlock();
  if (!outputs) return std::nullopt;

  std::vector<Tensor> results, block_results(outputs->types.size());
  for (const auto& [shape, dtype] : outputs->types) results.push_back(Tensor::empty(shape.with(0, rows), dtype));
  Feeds block_feeds = feeds;
  for (int64_t end = 0; end < rows;) {
    const int64_t block = next_block(rows - end, rows);
    end = std::min(end + block, rows);
    for (size_t i = 0; i < feeds.size(); ++i)
      block_feeds[i].value.tensor = feeds[i].value.tensor.rows(end - block, end);
    for (size_t i = 0; i < results.size(); ++i) block_results[i] = results[i].rows(end - block, end);
    func.run_on(session, block_feeds, block_results);
  }
  return Results(std::move(results), outputs->names);
}

}  // namespace cotan
