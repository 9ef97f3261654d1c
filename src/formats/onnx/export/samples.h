// cotan's graphs have static shapes, so a model's dynamic axes are recovered by building it at many sizes and walking
// those graphs in step.
#pragma once

#include <set>

#include "cotan/func.h"
#include "formats/onnx/source.h"

namespace cotan::onnx {

/// A size for each dynamic axis.
using Point = Ints;

struct Sample {
  Point sizes;
  Graph graph;
  int64_t decisive_value = 0;  ///< What the builder was told, if it read the values of an input.
};

/// Builds one model at any sizes.
class Sampler {
 public:
  /// A dynamic axis, where it first appears. Those that share a name are one.
  struct Axis {
    std::string name;
    size_t input;
    int64_t index;
  };

  explicit Sampler(Func model);

  const Func& model() const { return model_; }
  /// These two grow when a build gets further than any before it, and declares more.
  const std::vector<InputSpec>& inputs() const { return inputs_; }
  const std::vector<Axis>& axes() const { return axes_; }
  /// For each of an input's own axes, its place in `axes`, or nothing if it is fixed.
  const std::vector<std::optional<size_t>>& axes_of(size_t input) const { return places_[input]; }
  Shape shape_of(size_t input, const Point& sizes) const;
  /// Such as `x [2,3], mask [2,3]`.
  std::string describe(const Point& sizes) const;

  /// Nothing if the model does not accept the sizes.
  std::optional<Sample> build(const Point& sizes, int64_t decisive_value = 0);
  /// Builds with `InterfaceOnly`. If the builder fails, the graph has no outputs.
  Graph build_interface();

  const std::string& first_failure() const { return first_failure_; }
  /// The nodes of all builds so far, failed ones too.
  size_t work() const { return work_; }
  /// Those whose values a builder has read.
  const std::set<std::string>& decisive_inputs() const { return decisive_inputs_; }
  /// Whether a builder has asked for a value that only a run can give, and was told a made-up one.
  bool has_guessed() const { return has_guessed_; }

 private:
  void add_inputs(const std::vector<InputSpec>& declared);
  /// Gives the error's text, if there is one.
  std::optional<std::string> try_to_build(Sample& sample);

  Func model_;
  std::vector<InputSpec> inputs_;
  std::vector<Axis> axes_;
  std::vector<std::vector<std::optional<size_t>>> places_;
  std::set<std::string> decisive_inputs_;
  std::string first_failure_;
  size_t work_ = 0;
  bool has_guessed_ = false;
};

/// Those of its largest value.
int64_t most_elements(const Graph& graph);

std::vector<const ImportRecord*> records_of(const Graph& graph);

/// The same value in each sample's graph.
using Sampled = Values;

/// Thrown on meeting samples that have other nodes than the first.
struct Unlike {
  std::vector<size_t> samples;
  std::string where;
};
/// Throws `Unlike` for those of the `count` samples that `is_alike` denies.
void require_alike(size_t count, const std::function<bool(size_t)>& is_alike,
                   const std::function<std::string()>& where);
void require_alike(const Sampled& value, const std::function<bool(const Value&)>& is_alike);

/// Refuses a model that can be saved only at fixed sizes, and says how to do that.
[[noreturn]] void fail_for_dynamic_axes(std::string_view why);

}  // namespace cotan::onnx
