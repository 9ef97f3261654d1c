#include "train/division.h"

#include "train/step.h"
#include "transforms/rows.h"

namespace cotan {

Graph Divisions::trace(const Feeds& batch, BatchSignature& signature, bool training) const {
  Graph graph = build_forward(model_, batch, signature, options_, training, Form::AsBuilt);
  show_batch(graph, batch, signature);
  const auto [sum, count, correct] = build_loss(graph, loss_);
  graph.set_outputs(correct ? Values{sum, count, correct} : Values{sum, count});
  return graph;
}

Division Divisions::find(const Rows& batch, int64_t unit, Known& known) const {
  const Feeds feeds = batch.take(0, batch.count);
  BatchSignature signature(feeds);
  std::optional<Graph> traced;
  try {
    traced = trace(feeds, signature, known.training);
  } catch (const Error& error) {
    // A shape depends on computed data, which may be of all rows. Whatever else is unsupported, the step will say.
    if (error.kind() != ErrorKind::Unsupported) throw;
    return {Division::MixesRows, batch.count};
  }
  const Graph& whole = *traced;
  // The values that it read hold for batches to come only if all rows share them.
  for (size_t i = 0; i < feeds.size(); ++i) {
    BatchSignature::Entry& entry = known.first_row.entries[i];
    if (entry.type == signature.entries[i].type) entry.value = signature.entries[i].value;
  }

  const int64_t units = batch.count / unit, other_units = other_row_count(units);
  std::optional<Graph> other;
  try {
    const Feeds zeros = with_row_count(batch, other_units * unit);
    BatchSignature other_signature(zeros);
    other = trace(zeros, other_signature, known.training);
  } catch (const Error&) {  // it takes only some numbers of rows
    return {Division::MixesRows, batch.count};
  }

  const auto terms = find_assemblies({whole, units}, {*other, other_units}, {options_.local_statistics});
  if (!terms) return {Division::MixesRows, 2 * unit};
  Division division{.stand_in_rows = unit};
  for (size_t term = 0; term < terms->size(); ++term) division.share_powers[term] = (*terms)[term].share_power;
  return division;
}

Division Divisions::of(const Rows& batch, int64_t unit, bool training) {
  constexpr size_t kMostKnown = 256;
  if (batch.count <= unit || batch.count % unit != 0) return {Division::TooFewRows, std::min(unit, batch.count)};
  const Feeds first_row = batch.take(0, 1);
  const auto found = std::ranges::find_if(known_, [&](const Known& known) {
    return known.rows == batch.count && known.training == training && known.first_row.matches(first_row);
  });
  if (found != known_.end()) {
    known_.splice(known_.begin(), known_, found);
    return found->division;
  }
  Known known{batch.count, training, BatchSignature(first_row)};
  known.division = find(batch, unit, known);
  if (known_.size() == kMostKnown) known_.pop_back();
  return known_.emplace_front(std::move(known)).division;
}

}  // namespace cotan
