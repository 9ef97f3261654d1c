// What the importers of classical models share.
#pragma once

#include "formats/onnx/import/call.h"

namespace cotan::onnx {

/// A list of floats as a constant, or null if it is absent.
Value floats(const Call& op, std::string_view attribute);
/// The first input as [samples, features]. Integers become f32, and so does f64 unless it is kept.
Value samples_of(const Call& op, bool keeps_f64 = false);

enum class PostTransform { None, Softmax, Logistic, SoftmaxZero, Probit };
PostTransform post_transform_of(const Call& op);
/// Along the last axis.
Value apply(PostTransform transform, const Value& scores);
/// For a regressor. Runtimes differ on whether a single target is transformed, so that is refused where they do.
Value transform_targets(const Call& op, const Value& scores);
/// Two columns from the one score of a binary classifier, which is positive for the second class.
Value signed_scores(const Call& op, const Value& score);

int64_t class_count(const Call& op);
/// The labels, integers or strings, of the classes at these places.
Item labels_at(const Call& op, const Value& classes);

/// [rows of a, rows of b].
Value squared_distances(const Value& a, const Value& b);

}  // namespace cotan::onnx
