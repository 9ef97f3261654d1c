// Finds the file and what the configuration beside it says. The step comes from the graph (transforms/decoder).
#include "models/onnx_decoder.h"

#include <fmt/ranges.h>

#include <set>

#include "cotan/onnx.h"
#include "cotan/ops.h"
#include "formats/file.h"
#include "formats/neighbours.h"
#include "formats/onnx/carried_metadata.h"
#include "models/cache_input.h"
#include "models/gguf/end_tokens.h"
#include "models/settings.h"
#include "transforms/decoder/annotations.h"
#include "transforms/decoder/prompt.h"
#include "transforms/decoder/spread.h"

namespace cotan::models {
namespace {

namespace fs = std::filesystem;
using decoder::Role;
using decoder::TokenStep;

constexpr const char* kGenaiConfig = "genai_config.json";
constexpr int64_t kUnstatedContext = 1 << 15;  // where neither a configuration nor a table gives a smaller one
constexpr int64_t kLongestContext = 1 << 20;   // masks are computed at this length

/// The ONNX files of a folder and of its folder "onnx", but for the two halves that Optimum keeps beside a merged one.
std::set<std::string> onnx_files_in(const fs::path& folder) {
  std::set<std::string> names;
  std::error_code error;
  for (const fs::path inner : {"", "onnx"}) {
    for (fs::directory_iterator entry(folder / inner, error), end; entry != end; entry.increment(error)) {
      if (entry->path().extension() == ".onnx") names.insert((inner / entry->path().filename()).generic_string());
    }
    if (!names.contains((inner / "decoder_model_merged.onnx").generic_string())) continue;
    for (const char* half : {"decoder_model.onnx", "decoder_with_past_model.onnx"})
      names.erase((inner / half).generic_string());
  }
  return names;
}

struct StatedFacts {
  int64_t context = kUnstatedContext;
  std::optional<int64_t> head_size;
  Ints end_tokens;
};

StatedFacts facts_beside(const fs::path& file) {
  if (const std::optional<GgufMetadata> carried = onnx::carried_by(file);
      carried && carried->find(onnx::kCarriedContextKey)) {
    const Tokens ends = end_tokens_of(*carried);
    return {.context = std::clamp<int64_t>(carried->integer(onnx::kCarriedContextKey), 1, kLargestSize),
            .end_tokens = {ends.begin(), ends.end()}};
  }
  const fs::path own = folder_of_model(file);
  if (stamp_of(own / kGenaiConfig)) {
    const Settings model = Settings::read(own / kGenaiConfig).object("model"), decoder = model.object("decoder");
    return {model.size("context_length", kUnstatedContext),
            decoder.has("head_size") ? std::optional(decoder.size("head_size")) : std::nullopt,
            model.integers("eos_token_id")};
  }
  if (stamp_of(own / "config.json")) {
    const Settings config = Settings::read(own / "config.json");
    return {.context = config.size("max_position_embeddings", config.size("n_positions", kUnstatedContext)),
            .end_tokens = config.integers("eos_token_id")};
  }
  return {};
}

/// GenAI leaves the size of a head open. Without a configuration, the presents of a prompt show it.
void settle_heads(decoder::Model& model, std::optional<int64_t> head_size) {
  std::vector<Dims*> pasts;
  for (InputSpec& input : model.inputs) {
    if (decoder::role_of(input) == Role::Past) pasts.push_back(&input.shape);
  }
  std::vector<std::pair<size_t, int>> open;
  for (size_t past = 0; past < pasts.size(); ++past) {
    if (!(*pasts[past])[2].is_dynamic) decoder::refuse("its past has a fixed length, in {}", *pasts[past]);
    for (const int axis : {1, 3}) {
      Dim& dim = (*pasts[past])[axis];
      if (!dim.is_dynamic) continue;
      if (axis == 1 || !head_size) open.emplace_back(past, axis);
      dim = axis == 3 ? head_size.value_or(1) : 1;
    }
  }
  if (open.empty()) return;
  const Graph prompt = decoder::build_probe(model, {});
  std::vector<Shape> presents;
  for (const Graph::Output& output : prompt.outputs()) {
    if (prompt.type(output.id).shape.rank() == 4) presents.push_back(prompt.type(output.id).shape);
  }
  if (presents.size() != pasts.size())
    decoder::refuse("it has {} pasts, but {} presents", pasts.size(), presents.size());
  for (const auto& [past, axis] : open) (*pasts[past])[axis] = presents[past][axis];
}

struct Derived {
  TokenStep step;
  std::optional<int64_t> rescales_past;
};

Derived derive(const decoder::Model& model, int64_t context) {
  const auto is_past = [](const InputSpec& input) { return decoder::role_of(input) == Role::Past; };
  if (std::ranges::none_of(model.inputs, is_past)) return {decoder::derive_step_from_prompts(model, context - 1)};
  const auto step_within = [&](int64_t tokens) {
    TokenStep step = decoder::derive_token_step(model, 1, tokens - 1);
    decoder::keep_logits(step.graph);
    if (step.shortest == 1) decoder::check_prompt(model, step);
    return step;
  };
  TokenStep step = step_within(context);
  const int64_t turn = step.shortest;
  if (turn == 1) return {std::move(step)};
  const TokenStep earlier = step_within(turn);
  if (earlier.shortest > 1 || earlier.longest != turn - 1)
    decoder::refuse("it changes at more than one length of the past");
  return {decoder::combine(earlier, step), turn};
}

/// What the outermost `Func` that has any was given by `with_params`, or null.
const ParamValues* given_values(const Graph& graph) {
  for (const Frame& frame : state_of(graph).frames) {
    if (frame.values && !frame.values->empty()) return frame.values;
  }
  return nullptr;
}

Values build_step(Graph& graph, const TokenStep& step, bool takes_totals) {
  const Dim rows("batch");
  decoder::SpreadOperands operands{.tokens = graph.input(kTokensInput, {rows, Dim("places")}, DType::I32),
                                   .starts = graph.input(kStartsInput, {rows}, DType::I32),
                                   .counts = graph.input(kCountsInput, {rows}, DType::I32)};
  if (takes_totals) operands.totals = graph.input(kTotalsInput, {rows}, DType::I32);
  for (const decoder::JoinedLayer& layer : step.layers)
    operands.caches.push_back(cache_input(graph, operands.caches.size(), {layer.heads, layer.head_size}));
  Values results = decoder::spread(step, operands);
  results[0] = cast(results[0], DType::F32);
  return results;
}

/// Values that `with_params` gives may change a scale, or add to the model as adapters do, so the step is then derived
/// anew.
Func step_func(const decoder::Model& model, Derived derived) {
  return {"step", [model, derived = std::move(derived)](Graph& graph) {
            const bool takes_totals = derived.rescales_past.has_value();
            const ParamValues* values = given_values(graph);
            if (!values) return build_step(graph, derived.step, takes_totals);
            const auto call = [&](Graph& probe, const std::map<std::string, Value>& arguments) {
              state_of(probe).frames[0].values = values;
              model.call(probe, arguments);
            };
            return build_step(graph, derive({model.inputs, call}, derived.step.longest + 1).step, takes_totals);
          }};
}

bool has_quantized_products(const Graph& graph) {
  return std::ranges::any_of(graph.nodes(), [](const Node& node) {
    return node.kind == OpKind::QuantizedMatMul || node.kind == OpKind::IntegerMatMul;
  });
}

Decoder as_decoder(const Func& whole, const StatedFacts& facts) {
  decoder::Model model{whole.inputs(), [whole](Graph& graph, const std::map<std::string, Value>& arguments) {
                         annotation<decoder::KeepsWholePasts>(graph);
                         whole.call(graph, arguments);
                       }};
  settle_heads(model, facts.head_size);
  const Derived derived = derive(model, std::min(facts.context, kLongestContext));
  const Graph& graph = derived.step.graph;
  Decoder result{.whole = whole,
                 .step = step_func(model, derived),
                 .vocabulary = graph.type(graph.outputs()[0].id).shape.element_count(),
                 .context = derived.step.longest + 1,
                 .is_quantized = has_quantized_products(graph),
                 .rescales_past = derived.rescales_past};
  for (const decoder::JoinedLayer& layer : derived.step.layers) result.layers.push_back({layer.heads, layer.head_size});
  for (const int64_t token : facts.end_tokens) {
    if (token >= 0 && token < result.vocabulary) result.end_tokens.push_back(static_cast<int32_t>(token));
  }
  return result;
}

}  // namespace

fs::path find_onnx_model(const fs::path& path) {
  std::error_code error;
  if (!fs::is_directory(path, error)) return path;
  if (stamp_of(path / kGenaiConfig)) {
    const Settings settings = Settings::read(path / kGenaiConfig).object("model").object("decoder");
    const fs::path name = fs::path(settings.text("filename")).lexically_normal();
    if (name.empty() || name.has_root_path() || *name.begin() == "..")
      settings.fail("filename", "must name a file within the model's folder");
    return path / name;
  }
  const std::set<std::string> names = onnx_files_in(path);
  if (names.size() != 1) {
    fail(ErrorKind::InvalidArgument, "{}: it has {} ONNX models; name one of them: {}", path.string(), names.size(),
         fmt::to_string(fmt::join(names, ", ")));
  }
  return path / *names.begin();
}

Decoder load_onnx_decoder(const fs::path& path, const ModelOptions& options) {
  const fs::path file = find_onnx_model(path);
  return onnx_decoder_of(load_onnx(file, {.trainable = options.trainable, .map_files = options.map_files}), file);
}

Decoder onnx_decoder_of(const Func& whole, const fs::path& file) {
  const StatedFacts facts = facts_beside(file);
  try {
    return as_decoder(whole, facts);
  } catch (const Error& error) {
    std::string_view cause = error.what();
    if (cause.starts_with(file.string() + ": ")) cause.remove_prefix(file.string().size() + 2);
    fail(error.kind(), "{}: cotan cannot generate with this model: {}", file.string(), cause);
  }
}

}  // namespace cotan::models
