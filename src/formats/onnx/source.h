// An opened model, and the record that each build of it leaves for `save_onnx`.
#pragma once

#include <mutex>
#include <typeindex>
#include <unordered_map>

#include "cotan/boundary.h"
#include "formats/onnx/import/numbering.h"
#include "formats/onnx/model.h"
#include "ir/ties.h"

namespace cotan::onnx {

/// The inputs' shapes in the first build that succeeded. A file does not say which sizes it accepts, and saving needs
/// to know of some.
class AcceptedShapes {
 public:
  using Shapes = std::map<std::string, Shape>;
  void offer(Shapes shapes) const {
    const std::lock_guard lock(mutex_);
    if (shapes_.empty()) shapes_ = std::move(shapes);
  }
  Shapes get() const {
    const std::lock_guard lock(mutex_);
    return shapes_;
  }

 private:
  mutable std::mutex mutex_;
  mutable Shapes shapes_;
};

/// What importers have made of nodes' attributes: see import/prepared.h.
class PreparedNodes {
 public:
  using Key = std::pair<const NodeDef*, std::type_index>;
  const void* get(const Key& key, const std::function<std::shared_ptr<const void>()>& make) const {
    const std::lock_guard lock(mutex_);
    std::shared_ptr<const void>& known = made_[key];
    if (!known) known = make();
    return known.get();
  }

 private:
  mutable std::mutex mutex_;
  mutable std::map<Key, std::shared_ptr<const void>> made_;
};

/// A parameter that the exporter had merged into `original`, and that has a tensor of its own again.
struct Separation {
  std::string name, original;
  /// Where the file reads the original in its place: the positions of a node of the main graph, and of its input.
  std::vector<std::pair<size_t, size_t>> reads;
  std::optional<NodeDef> identity;  ///< The one reader, if that only gave the original this name.
};

/// A weight that the file stores a second time.
struct TiedCopy {
  Tie tie;
  ParamOptions options;
};

/// Shared by every signature and thread. But for its last two members, it never changes once it is opened.
struct Source {
  std::string origin;     ///< The path, for errors.
  Model file;             ///< With a tensor for each of `separations`.
  GraphDef graph;         ///< The file's graph, with its functions inlined.
  Numberings numberings;  ///< Of `graph`.
  std::unordered_map<std::string, ParamOptions> parameters;
  std::vector<const StoredTensor*> weights;  ///< The tensors of `graph` that are parameters, or tied to one.
  std::vector<TiedCopy> tied;                ///< These are not in `parameters`.
  std::vector<Separation> separations;
  std::map<std::string, std::string> constants;  ///< Those that have names of their own, each with why it is one.
  Boundary boundary;
  bool may_draw = false;  ///< Whether it needs a seed.
  AcceptedShapes accepted;
  PreparedNodes prepared;
};

/// In `GraphState::annotations`: one build of an imported model.
struct ImportRecord {
  std::shared_ptr<const Source> source;
  uint32_t first_node = 0;  ///< The build added the nodes from here up to `end_node`.
  uint32_t end_node = 0;
  size_t callers = 0;  ///< How many `Func::call`s enclosed the build.
  /// The value of each tensor of the main graph. An input's may come from before the build.
  NamedValues values;
  std::unordered_map<std::string_view, ElementType> narrow_types;  ///< Of those that have one.
  /// The outputs as the build gave them, which differ from the file's where that has sequences.
  std::vector<Graph::Output> outputs;
};

}  // namespace cotan::onnx
