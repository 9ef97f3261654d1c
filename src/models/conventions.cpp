// The conventions of Transformers' models.
#include "models/conventions.h"

#include "ir/graph_state.h"

namespace cotan::models {

Activation read_activation(const Settings& config, std::string_view key, const std::string& fallback) {
  using enum Activation;
  static constexpr std::pair<std::string_view, Activation> kKnown[] = {
      {"gelu", Gelu}, {"gelu_fast", GeluTanh}, {"gelu_new", GeluTanh}, {"gelu_pytorch_tanh", GeluTanh},
      {"mish", Mish}, {"relu", Relu},          {"silu", Silu},         {"swish", Silu},
      {"tanh", Tanh}};
  std::vector<std::string_view> names;
  for (const auto& [name, kind] : kKnown) names.push_back(name);
  return kKnown[config.choice(key, names, fallback)].second;
}

std::string name_of_model(const std::filesystem::path& path) {
  std::error_code ignored;
  std::filesystem::path own = absolute(path, ignored).lexically_normal();
  if (!own.has_filename()) own = own.parent_path();
  const std::string repository = own.parent_path().parent_path().filename().string();
  const bool is_snapshot = own.parent_path().filename() == "snapshots" && repository.starts_with("models--");
  return is_snapshot ? repository.substr(repository.rfind("--") + 2) : own.filename().string();
}

Value token_input(Graph& graph, const std::string& name) {
  return graph.input(name, {Dim("batch"), Dim("sequence")}, DType::I64);
}

Value optional_token_input(Graph& graph, const std::string& name) {
  if (!is_fed(graph, name) && !state_of(graph).frames.front().is_probe) return {};
  return graph.input(name, {Dim("batch"), Dim("sequence")}, DType::I64, {.fill = 1});
}

Value without_padding_gradient(const Value& rows, const Value& indices, int64_t padding) {
  return where(unsqueeze(equal(indices, padding), {-1}), stop_gradient(rows), rows);
}

}  // namespace cotan::models
