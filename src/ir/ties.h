// Second names of a parameter. A file may store a tied weight twice, as with an embedding and its output layer.
#pragma once

#include "ir/graph_state.h"

namespace cotan {

/// The tensor `name` holds the elements of the parameter `original`.
struct Tie {
  std::string name, original;
  Shape shape;
  bool is_transposed = false;  ///< Both are then matrices, but for axes of size 1.
  bool is_apart = false;       ///< In this graph it is a parameter of its own all the same.
  bool is_mark = false;        ///< The name itself tells a builder something, so trained weights come with it.
};

/// An annotation, which must be there before the originals are declared.
struct Ties {
  std::vector<Tie> all;
  const Graph* caller = nullptr;  ///< The graph that this one will be put into once it is transformed.
};

/// Empty for a graph without the annotation.
std::span<const Tie> ties_of(const Graph& graph);
/// Null if there is none of that name.
const Tie* find_tie(const Graph& graph, std::string_view name);
/// Leaves out those that the graph has. Throws if it has one of the names as something else.
void add_ties(Graph& graph, std::span<const Tie> ties);
/// Throws if the name stands for another parameter in this graph.
void require_untied(const Graph& graph, const std::string& name);

/// One side of a tie from the other, whose shape is given.
Tensor across(const Tie& tie, const Tensor& side, const Shape& other);
Value across(const Tie& tie, const Value& side, const Shape& other);

/// What the enclosing `Func`s give the parameter, under any of its names, or null. The outermost has the last word,
/// and within one the latest call of `with_params`.
Tensor given_value(const Graph& graph, const std::string& name, const TensorType& type);

/// Marks as apart those of `ties`, which all have one original of that type, that one call of `with_params` has given
/// another value than the rest.
void part_by_given_values(const Graph& graph, std::span<Tie> ties, const TensorType& original);

}  // namespace cotan
