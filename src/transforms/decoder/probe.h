// Building a decoder for one call of a generating loop, and looking into the graph that this gives.
#pragma once

#include <map>

#include "cotan/func.h"
#include "ops/op.h"

namespace cotan::decoder {

inline constexpr const char* kTokens = "input_ids";
/// i64[]: how many tokens the past holds. Every probe declares it, and `with_runtime_length` makes one read it.
inline constexpr const char* kLength = "#length";

/// What a loop gives an input. A past is known by its type, float [B, H, length, D], and the rest by the names that
/// Transformers gives them.
enum class Role {
  Tokens,
  Past,
  Mask,        ///< Ones, for the past and the new tokens.
  Positions,   ///< Those of the new tokens.
  UsesPast,    ///< Whether there is one. It picks a branch of a merged decoder.
  KeptLogits,  ///< The number of new tokens.
  Encoded,     ///< What an encoder gave: its states, their mask, and the keys and values that were made of them.
  Unknown,
};
Role role_of(std::string_view name, int rank, DType dtype);
Role role_of(const InputSpec& input);
/// `Unknown` for a node that is no input.
Role role_of(const Node& node);

struct Model {
  /// Axes 1 and 3 of a past must be fixed, and all those of what is encoded.
  std::vector<InputSpec> inputs;
  /// As `Func::call`.
  std::function<void(Graph&, const std::map<std::string, Value>&)> call;
  /// Whether the step's user takes attention that has a bias by position, as T5 and ALiBi give it.
  bool may_have_biases = false;
};

struct Sizes {
  int64_t rows = 1, tokens = 1, past = 0;
};
/// The inputs are the tokens, `kLength`, the pasts and what is encoded. All else is constant, but for the positions of
/// several tokens.
Graph build_probe(const Model& model, const Sizes& sizes);

/// Leaves a graph only its logits: the output of that name, or else the only one.
void keep_logits(Graph& graph);

/// For each node, whether it depends on an input that has one of these roles.
std::vector<bool> nodes_behind(const Graph& graph, std::initializer_list<Role> roles);
inline std::vector<bool> token_dependent_nodes(const Graph& graph) {
  return nodes_behind(graph, {Role::Tokens, Role::Past, Role::Encoded});
}

/// Computes the other values of a probe on the host, each once.
class Evaluator {
 public:
  Evaluator(const Graph& graph, int64_t length) : graph_(graph), length_(length), results_(graph.nodes().size()) {}
  const Tensor& operator()(ValueId id);

 private:
  Tensors compute(const Node& node) const;

  const Graph& graph_;
  int64_t length_;
  std::vector<Tensors> results_;
};

/// The analysis throws this kind of error with the cause, for a model that it cannot vouch for.
template <class... Args>
[[noreturn]] void refuse(fmt::format_string<const Args&...> format, const Args&... arguments) {
  fail(ErrorKind::Unsupported, format, arguments...);
}

}  // namespace cotan::decoder
