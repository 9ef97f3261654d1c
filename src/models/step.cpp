// Puts a decoder's step, the repetition penalty and the draw in one graph, whose caches are updated parameters.
#include "models/step.h"

#include <cfloat>

#include "cotan/ops.h"
#include "ops/sampling.h"
#include "runtime/program_cache.h"
#include "runtime/registry.h"

namespace cotan::models {
namespace {

constexpr const char* kSettingsInput = "sample_settings";        // f32[B, kSampleSettings]
constexpr const char* kPenaltiesInput = "repetition_penalties";  // f32[B, 1]
constexpr const char* kLogitsInput = "logits";

/// `Sample` decomposes into a sort of the whole vocabulary, which costs an accelerator more than sending the logits.
bool draws_by_itself(Device device) {
  return device == Device::Cpu || device == Device::Reference || available_backend(device).lowers(OpKind::Sample);
}

Func make_sampler() {
  return {"sample", [](Graph& graph) {
            const Value logits = graph.input(kLogitsInput, {Dim("rows"), Dim("tokens")});
            return sample(logits, graph.input(kSettingsInput, {Dim("rows"), int64_t{kSampleSettings}}));
          }};
}

Value penalize(const Value& logits, const Value& tokens, const Value& seen, const Value& penalties) {
  Graph& graph = logits.graph();
  const Value now_seen = seen | equal(graph.iota(seen.shape(), 1, DType::I32), slice(tokens, 1, {0, 1}));
  graph.update(seen, now_seen);
  const Value lowered = where(logits < 0, logits * penalties, logits / penalties);
  return where(slice(now_seen, 1, {0, logits.shape()[1]}), lowered, logits);
}

/// Its output is the tokens if it `draws`, and otherwise the logits.
Graph step_graph(const Decoder& decoder, const Feeds& feeds, const std::map<std::string, Tensor>& own, bool draws) {
  Graph graph(decoder.step.name());
  std::map<std::string, Value> arguments;
  for (const auto& [name, value] : feeds)
    arguments[name] = graph.input(name, value.tensor.shape(), value.tensor.dtype());
  for (const auto& [name, tensor] : own) arguments[name] = graph.param(name, tensor.shape(), tensor.dtype());
  for (const char* name : {kSettingsInput, kPenaltiesInput, kSeenTokens}) arguments.erase(name);

  const Values results = decoder.step.call(graph, arguments);
  for (size_t layer = 0; layer < decoder.layers.size(); ++layer)
    graph.update(arguments.at(cache_name(layer)), results.at(1 + layer));

  const NameScope scope(graph, "sample");
  Value logits = results[0];
  if (own.contains(kSeenTokens))
    logits = penalize(logits, arguments.at(kTokensInput), graph.find(kSeenTokens), graph.find(kPenaltiesInput));
  graph.set_outputs({draws ? sample(logits, graph.find(kSettingsInput)) : logits});
  return graph;
}

/// A positive number as one that f32 can both multiply and divide by.
float within_range(double value) { return static_cast<float>(std::clamp<double>(value, FLT_MIN, 1 / FLT_MIN)); }

}  // namespace

Step::Step(int64_t rows, int64_t places)
    : tokens_(Tensor::zeros({rows, places}, DType::I32)),
      starts_(Tensor::zeros({rows}, DType::I32)),
      counts_(starts_.clone()),
      totals_(starts_.clone()),
      settings_(Tensor::zeros({rows, int64_t{kSampleSettings}})),
      penalties_(Tensor::full({rows, 1}, 1)),
      feeds_{{kTokensInput, tokens_}, {kStartsInput, starts_}, {kCountsInput, counts_}, {kSettingsInput, settings_}} {}

void Step::set_row(int64_t index, const Row& row, const Sampling& sampling) {
  const int64_t places = tokens_.shape()[1];
  const std::span<int32_t> tokens = tokens_.mutable_data<int32_t>().subspan(index * places, places);
  if (!row.tokens.empty())
    std::fill(std::ranges::copy(row.tokens, tokens.begin()).out, tokens.end(), row.tokens.back());
  starts_.mutable_data<int32_t>()[index] = static_cast<int32_t>(row.start);
  counts_.mutable_data<int32_t>()[index] = static_cast<int32_t>(row.tokens.size());
  totals_.mutable_data<int32_t>()[index] = static_cast<int32_t>(row.total);
  penalties_.mutable_data<float>()[index] = within_range(sampling.repetition_penalty);

  const std::span<float> settings = settings_.mutable_data<float>().subspan(index * kSampleSettings);
  settings[kTemperature] = sampling.temperature > 0 ? within_range(sampling.temperature) : 0;
  settings[kTopK] = static_cast<float>(sampling.top_k);
  settings[kTopP] = static_cast<float>(sampling.top_p);
  settings[kMinP] = static_cast<float>(sampling.min_p);
  settings[kDraw] = row.draw;
}

std::span<const int32_t> Step::run(Plan* profile) {
  instance_.run(feeds_, {&result_, 1}, profile);
  if (!sampler_) return result_.data<int32_t>();
  drawn_ = sampler_->run_on(Device::Cpu, {{kLogitsInput, result_.cast(DType::F32)}, {kSettingsInput, settings_}})[0];
  return drawn_.data<int32_t>();
}

StepPrograms::StepPrograms(Decoder decoder) : decoder_(std::move(decoder)), host_sampler_(make_sampler()) {}
StepPrograms::~StepPrograms() { forget_programs(this); }

ParameterStore& StepPrograms::store_for(const CompileOptions& options) const {
  const std::lock_guard lock(mutex_);
  const Device device = options.device;
  return stores_.try_emplace({device.kind, device.index, options.policy == PrecisionPolicy::F64}, device).first->second;
}

Step StepPrograms::make_step(const Session& session, int64_t places, const std::map<std::string, Tensor>& own) const {
  const Tensor& first_cache = own.at(cache_name(0));
  Step step(first_cache.shape()[0], places);
  if (decoder_.rescales_past) step.feeds_.push_back({kTotalsInput, step.totals_});
  if (own.contains(kSeenTokens)) step.feeds_.push_back({kPenaltiesInput, step.penalties_});
  if (!draws_by_itself(session.device())) step.sampler_ = host_sampler_;

  Feeds signature = step.feeds_;
  signature.push_back({cache_name(0), first_cache});
  const std::shared_ptr<const Program> program = find_program(this, session, signature, [&](Feeds& /*decisive*/) {
    return step_graph(decoder_, step.feeds_, own, !step.sampler_);
  });
  step.instance_ = program->instantiate(store_for(program->options()), own);
  const TensorType& result = program->output_types()[0];
  step.result_ = Tensor::empty(result.shape, result.dtype);
  return step;
}

}  // namespace cotan::models
