// The stages that come before a step of a model whose shapes depend on its data. They run the forward pass as far as
// each value that the builder reads, with the weights as they are now. The step itself takes only those values from
// them, and computes the forward pass again, since its gradients need all of that.
#include "ops/rewrite.h"
#include "train/trainer_state.h"
#include "transforms/passes.h"

namespace cotan {
namespace {

/// Also notes each answer in the signature.
Staging recording(Staging staging, BatchSignature& signature) {
  staging.answer = [answer = std::move(staging.answer), &signature](const Inquiry& inquiry) {
    Answer given = answer(inquiry);
    signature.answers.push_back(given.value);
    return given;
  };
  return staging;
}

}  // namespace

bool Trainer::State::is_stored_wide(const std::string& name) const {
  if (const auto variable = variables.find(name); variable != variables.end())
    return size_of(variable->second.dtype) >= sizeof(float);
  const auto master = masters_.find(name);
  return master != masters_.end() && master->second.dtype() == DType::F32;
}

Graph Trainer::State::as_in_training(const Graph& stage) const {
  const bool is_adapted = survey && !survey->adapters.empty();
  const Graph adapted = is_adapted ? insert_adapters(raise(simplify(stage)), survey->adapters, options) : stage;
  Graph graph(stage.name());
  Rewriter rewriter(adapted, graph);
  for (const Graph::Param& param : adapted.params()) {
    const auto& [shape, dtype] = adapted.type(param.id);
    if ((dtype == DType::F16 || dtype == DType::BF16) && is_stored_wide(param.name))
      rewriter[param.id] = cast(graph.param(param.name, shape, DType::F32, param), dtype);
  }
  rewriter.declare_sources();
  rewriter.run();
  rewriter.finish();
  return graph;
}

StagedCall::Options Trainer::State::stage_options(size_t replica, Phase phase, const BatchSignature& signature) const {
  // All that `as_in_training` goes by changes one of these.
  const auto wide_masters =
      std::ranges::count_if(masters_, [&](const auto& each) { return is_stored_wide(each.first); });
  const Digest variant =
      Digester().add(phase == Phase::Evaluate).add(survey.has_value()).add(variables.size()).add(wide_masters).finish();
  return {
      .owner = &replicas[replica], .variant = variant.low, .decisive = [&signature] { return signature.decisive(); }};
}

Staging Trainer::State::model_staging(StagedCall& call, BatchSignature& signature) const {
  signature.answers.clear();
  return recording(
      call.staging(/*is_eager=*/true, [this](const Graph& stage) { return as_in_training(stage); }, /*salt=*/1),
      signature);
}

Staging Trainer::State::loss_staging(StagedCall& call, BatchSignature& signature) {
  const auto with_masters_stored = [this](const Graph& stage) {
    store_masters();
    return stage;
  };
  return recording(call.staging(/*is_eager=*/true, with_masters_stored), signature);
}

}  // namespace cotan
