// How a builder's question about computed data reaches whoever runs the call, and can compute the answer.
#pragma once

#include <functional>

#include "ir/digest.h"
#include "ir/graph_state.h"

namespace cotan {

struct Question {
  Value decisive;  ///< What the builder reads.
  Value carried;   ///< What the graph goes on with, and must take from the same run.
};

struct Inquiry {
  std::vector<Question> questions;  ///< The builder waits for the first, and will come to the others.
  std::optional<int64_t> room;      ///< Where the first is a count: the most that it can be.
  std::function<Values()> needed;   ///< What the builder may go on to read, and so should not be computed twice.
};

struct Answer {
  Tensor value;
  std::optional<Digest> carried;  ///< Nothing if the value is made up. No guard is then left.
};

/// An annotation on a graph that is being built.
struct Staging {
  std::function<Answer(const Inquiry&)> answer;
  /// Whether it is asked too where the values of small inputs would do, so that data stays out of the signature.
  bool is_eager = false;
};

/// Takes the place of the one that the graph has.
void set_staging(Graph& graph, Staging staging);
/// For a graph that outlives its call.
void end_staging(Graph& graph);
bool stages_eagerly(const Graph& graph);

/// While it lives, `list` adds each value that the builder can still reach, among the nodes from now on. Without one,
/// the results of all products are taken to be needed.
class ReachableValues {
 public:
  using List = std::function<void(Values&)>;
  ReachableValues(Graph& graph, List list);
  ReachableValues(const ReachableValues&) = delete;
  ReachableValues& operator=(const ReachableValues&) = delete;
  ~ReachableValues();

 private:
  Graph& graph_;
};

/// Those values, among the graph's first `end` nodes.
Values needed_values(const Graph& graph, size_t end);

/// Whether computing the node again would take much longer than keeping its result.
bool is_costly(const Node& node);

/// For a graph that is built apart, and will be copied into `outer`: passes its questions on. `source` gives what an
/// input or a parameter becomes there, or null if it has no one value for the call.
void stage_through(Graph& inner, Graph& outer, std::function<Value(const Value&)> source);

}  // namespace cotan
