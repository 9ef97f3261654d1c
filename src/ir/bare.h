// The marks of bare values, and giving such a value a type.
//
// A bare value is an ordinary node, in f32 or an integer type, which is what it stays if it meets no tensor. Its mark
// says how to make it again in another type. Marks are annotations, so only builders see them, and no pass does.
#pragma once

#include "cotan/bare.h"

namespace cotan {

struct Bare {
  enum class Origin {
    Given,     ///< Its elements are known: `number` or `table`.
    Moved,     ///< Each element is one of those, so it can be made in any type with one rounding.
    Computed,  ///< For f64 it is computed again, and for other types it is cast.
  };
  Origin origin = Origin::Computed;
  Scalar number;
  Tensor table;  ///< Null if every element is `number`.

  bool is_number() const { return origin == Origin::Given && !table; }
};

bool has_bare_values(const Graph& graph);
/// Null if it has no mark. Comparisons of bare values have one too, so that they can be made again, but stay bool.
const Bare* find_bare(const Value& x);
Value mark_bare(Value x, Bare bare);
Value bare_fill(Graph& graph, const TensorType& type, Scalar number);
/// For a graph that was given the annotations of another.
void forget_bare_values(Graph& graph);

/// `x` as an operand of `op` beside a tensor of that type. Throws for a number that the type cannot hold. Gives `x`
/// itself if it is not bare or cannot take the type, and the op then finds that the types differ.
Value meet(const Value& x, DType dtype, std::string_view op);
/// For operands that must have one type: the bare ones meet the first that is not, or else each other.
Values unified(Values operands, std::string_view op);
/// `cast`, for a bare value. The result is not bare.
Value cast_bare(const Value& x, DType dtype);

/// F64 if the graph has an input or a parameter of f64, and otherwise F32.
DType model_float(const Graph& graph);
/// For a bare value that must take a type before it has met a tensor, as one that enters a loop must. It is f64 if
/// that is the `model_float`, and otherwise as it was.
Value held(const Value& x);
/// The way back: a bare value that stands for one of f64, and loses nothing if it meets f64.
Value as_bare(const Value& wide);
/// Whether it has been needed in f64, by itself or for another bare value.
bool has_met_f64(const Value& x);

}  // namespace cotan
