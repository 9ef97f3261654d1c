// The rounds in which a file is fitted and checked.
#include "formats/onnx/export/fitting.h"

#include "formats/onnx/export/comparison.h"
#include "formats/onnx/export/exporter.h"
#include "ir/fail.h"
#include "ops/open_sizes.h"

namespace cotan::onnx {
namespace {

constexpr int64_t kLongest = 1 << 28;  // its square still counts the elements of a shape
constexpr int kMostRounds = 40;        // enough to find a threshold by halving
constexpr int kMixedSamples = 4;

/// Resize works out positions in f32, which cannot count that far, and then makes tables where it otherwise has none.
bool has_huge_table(const Graph& graph) {
  return std::ranges::any_of(graph.nodes(), [](const Node& node) {
    const Shape& shape = node.results[0].shape;
    return node.kind == OpKind::Constant && shape.rank() == 1 && shape[0] > 4 * kLongestUsual;
  });
}

std::vector<OpKind> ops_of(const Graph& graph) {
  std::vector<OpKind> ops;
  for (const Node& node : graph.nodes()) ops.push_back(node.kind);
  return ops;
}

class Fitting {
 public:
  Fitting(Sampler& sampler, const Domain& domain)
      : sampler_(sampler), domain_(domain), probes_(sampler, domain), interface_(declared_interface(sampler)) {
    fix_unvaried_axes(interface_, sampler, domain);
  }

  Model run() && {
    Samples far = probes_.far(kLongestUsual);
    alike_.push_back(probes_.large());  // the others are compared with the first
    add(std::move(far));
    add(probes_.far(kLongest));
    add(probes_.near());
    add(probes_.mixed(kMixedSamples));
    Samples corners = probes_.corners();
    for (const Sample& corner : corners) corners_.insert(corner.sizes);
    add(std::move(corners));
    add(probes_.other_decisions());
    Draft draft = settle();

    const TrialFile file(draft.model);
    compare_unlike(file);
    guard_broadcasts(file);
    if (draft.assumptions.has_tables) guard_tables();
    return std::move((interface_.guards.empty() ? std::move(draft) : write()).model);
  }

 private:
  void add(Samples samples) { std::ranges::move(samples, std::back_inserter(alike_)); }

  /// Fits a file to all samples that are like the first, and sets the others aside.
  Draft write() {
    std::vector<const Sample*> all;
    for (const Sample& sample : alike_) all.push_back(&sample);
    for (const auto& [sample, where] : unlike_) all.push_back(&sample);
    describe_results(interface_, sampler_, all);
    const OpenSizes open;
    while (true) {
      std::vector<Graph> graphs;  // copies, since writing adds to them
      for (const Sample& sample : alike_) graphs.push_back(sample.graph);
      try {
        return write_draft(graphs, interface_);
      } catch (const Unlike& unlike) {
        for (auto index = unlike.samples.rbegin(); index != unlike.samples.rend(); ++index) {
          unlike_.emplace_back(std::move(alike_[*index]), unlike.where);
          alike_.erase(alike_.begin() + *index);
        }
      }
    }
  }

  /// The file that a round of new sizes leaves as it is.
  Draft settle() {
    Draft draft = write();
    for (int round = 0; round < kMostRounds; ++round) {
      std::vector<Point> fitted;
      for (const Sample& sample : alike_) fitted.push_back(sample.sizes);
      for (const Threshold& threshold : draft.assumptions.thresholds) add(probes_.around(threshold, fitted));
      if (round == 0) add(probes_.sweep());
      add(probes_.mixed(kMixedSamples));
      Draft next = write();
      if (TrialFile(next.model) == TrialFile(draft.model)) return next;
      draft = std::move(next);
    }
    fail_for_dynamic_axes("it has a number that follows another rule at each size that is tried");
  }

  void compare(const TrialFile& file, const Sample& sample, const std::string& where) const {
    if (has_huge_table(sample.graph)) return;
    const bool can_run = is_small_enough_to_run(sample.graph);
    if (can_run && file.agrees_with(sampler_, sample)) return;
    fail_for_dynamic_axes(fmt::format(
        "{}: the model builds other nodes for other sizes of its dynamic axes, and a file that suits {} {} for {}",
        where, sampler_.describe(alike_[0].sizes), can_run ? "would be wrong" : "cannot be checked",
        sampler_.describe(sample.sizes)));
  }

  /// An axis of 1 often changes the nodes, and does so in all its corners, some of which are far too large to run.
  /// A slow corner is therefore passed over if a smaller sample with the same ops has agreed with the file.
  void compare_unlike(const TrialFile& file) {
    std::ranges::stable_sort(unlike_, {}, [](const auto& each) { return most_elements(each.first.graph); });
    std::set<std::vector<OpKind>> agreed;
    for (const auto& [sample, where] : unlike_) {
      const bool is_new = agreed.insert(ops_of(sample.graph)).second;
      if (is_new || !corners_.contains(sample.sizes) || is_quick_to_run(sample.graph)) compare(file, sample, where);
    }
  }

  /// Where axes that otherwise agree may broadcast against each other, the builder sums its gradients otherwise.
  void guard_broadcasts(const TrialFile& file) {
    std::set<size_t> tied;
    for (const Sample& sample : probes_.broadcasting()) {
      const Point& base = domain_.base.sizes;
      const size_t axis = std::ranges::mismatch(sample.sizes, base).in2 - base.begin();
      if (tied.contains(axis) || (is_small_enough_to_run(sample.graph) && file.agrees_with(sampler_, sample))) continue;
      for (size_t other = 0; other < base.size(); ++other) {
        const auto agree = [&](const Sample& each) { return each.sizes[axis] == each.sizes[other]; };
        if (other == axis || !std::ranges::all_of(alike_, agree)) continue;
        tie_axes(interface_, sampler_, other, axis);
        tied.insert({axis, other});
      }
      if (!tied.contains(axis)) compare(file, sample, "a broadcast");
    }
  }

  /// A table that follows a pattern at all usual lengths is taken to follow it for ever.
  void guard_tables() {
    for (size_t move = 0; move < domain_.moves.size(); ++move) {
      const std::optional<int64_t> length = probes_.cut_short_at(move);
      if (!length || *length >= kLongestUsual) continue;
      const Point limits = domain_.moves[move].with_length(domain_.base.sizes, *length);
      for (const size_t axis : domain_.moves[move].axes) limit_axis(interface_, sampler_, axis, limits[axis]);
    }
  }

  Sampler& sampler_;
  const Domain& domain_;
  Probes probes_;
  Interface interface_;
  std::set<Point> corners_;
  Samples alike_;
  std::vector<std::pair<Sample, std::string>> unlike_;  ///< Each with the place where it differs.
};

}  // namespace

Model fit_and_check(Sampler& sampler, const Domain& domain) { return Fitting(sampler, domain).run(); }

}  // namespace cotan::onnx
