// Strings, lists, dicts and None, as a model's boundary takes and gives them.
#pragma once

#include <cotan/boundary.h>

#include "conversions.h"

COTAN_RECORD(cotan::Results, Results, static_cast<const std::vector<cotan::Tensor>&>(it),
             std::vector<std::string>(it.names().begin(), it.names().end()));

namespace bindings {

/// Like `Feeds`, with what the model's ports take.
using ModelFeeds = COTAN_TYPED("collections.abc.Mapping[str, typing.Any]");
using ModelResults = COTAN_TYPED("cotan.records.Results");

Feeds to_feeds(const Func& model, nb::handle feeds);
/// Each of the model's own outputs, in its Python form.
ModelResults from_results(const Func& model, const Results& results);

void bind_boundary(nb::module_& module);

}  // namespace bindings
