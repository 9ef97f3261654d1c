// One call of a model whose shapes or branches depend on its data.
//
// Where the builder reads a computed value, the work that this needs becomes a stage, which is compiled and run at
// once. What the stages have computed is held until the call ends, and no later one computes it again. The cache keeps,
// for the values that were read so far, which stage came next:
//
//                           count 3 ─► stage B ── count 7 ─► last stage D
//   signature ─► stage A ─┤
//                           count 5 ─► stage C ── count 7 ─► last stage D
//
// So a call follows that tree without the builder, for as long as it meets known values. At a new one the builder runs,
// gets its first answers from what is held, and adds a branch. Programs are found by their structure, so branches share
// those that they have in common.
#pragma once

#include <exception>
#include <unordered_map>

#include "runtime/program.h"
#include "transforms/stage_graphs.h"
#include "transforms/staging.h"

namespace cotan {

/// A node of that tree.
struct Stage {
  std::optional<Digest> program;  ///< Nothing if all that it reads out is held already.
  std::vector<Digest> reads, writes;
  std::vector<std::pair<Digest, DType>> decisive;  ///< Held values that choose the next stage.
  bool is_last = false;
};

/// Adds a stage's steps to those of the stages before it.
void append_steps(Plan& whole, Plan stage);

class StagedCall {
 public:
  using Adapt = std::function<Graph(const Graph&)>;
  struct Options {
    const void* owner = nullptr;  ///< Whose entries in the cache these are. Without one, nothing is kept.
    uint64_t variant = 0;         ///< Tells apart the owner's ways of building for one signature.
    Plan* profile = nullptr;      ///< Gets the steps of every stage, with their times.
    /// The feeds whose values the builder has read so far.
    std::function<Feeds()> decisive;
  };
  /// A program, with the feeds for it.
  struct Ready {
    std::shared_ptr<const Program> program;
    Feeds feeds;
  };

  /// The first three must outlive it.
  StagedCall(const Session& session, const Feeds& feeds, ParameterStore& store, Options options);

  /// Runs the stages that the cache has for this call. If they lead to a last one, gives that to the caller to run.
  std::optional<Ready> follow();

  /// Answers the builder of `graph`, whose stages go through `adapt` before they are compiled. Where that
  /// changes what they compute, a `salt` keeps their values from being taken for those of another graph.
  Staging staging(bool is_eager, Adapt adapt = nullptr, uint64_t salt = 0);
  /// Throws what a stage threw. A builder that caught that has gone on in a way that no guard records.
  void rethrow_failure() const;

  /// Whether the builder has asked anything.
  bool has_stages() const { return stage_count_ > 0; }
  /// Stands for the values that it has read.
  const Digest& path() const { return path_; }

  /// The last stage of the finished graph, compiled.
  Ready finish(const Graph& graph);
  /// The same, for a caller that compiles and keeps it. It has all the graph's inputs.
  StageGraph remainder(const Graph& graph) const;
  /// The held values that a stage reads, as its inputs.
  Feeds held_feeds(const std::vector<Digest>& reads) const;

 private:
  Answer answer(const Inquiry& inquiry, ValueNames& names, const Adapt& adapt);
  void add_stage_for(const Inquiry& inquiry, const ValueNames& names, const Adapt& adapt);
  StageCut cut(const Graph& graph, const ValueNames& names, const std::vector<ValueId>& wanted) const;
  /// Compiles what computes `outputs`, puts it in the tree and runs it.
  void add_stage(Stage stage, const Graph& graph, const ValueNames& names, std::vector<ValueId> outputs,
                 const Adapt& adapt);
  std::shared_ptr<const Program> compile(Graph graph, Stage& stage) const;
  void remember(const Stage& stage) const;
  Ready with_feeds(std::shared_ptr<const Program> program, const Stage& stage);
  void take(const Stage& stage, std::shared_ptr<const Program> program);

  const Session& session_;
  const Feeds& feeds_;
  ParameterStore& store_;
  Options options_;
  std::unordered_map<Digest, Tensor, DigestHash> held_;  ///< On the device.
  std::map<Digest, Tensor> answers_;                     ///< On the host. These are in the path.
  Digest path_;
  size_t stage_count_ = 0;
  Tensor seed_;  ///< For all stages of a call that draws noise, and was given none.
  std::exception_ptr failure_;
};

}  // namespace cotan
