// The conventions of exporters.
#include "formats/onnx/import/provenance.h"

#include <cctype>
#include <ranges>
#include <set>

namespace cotan::onnx {
namespace {

constexpr std::string_view kDigits = "0123456789";

std::string_view without_number(std::string_view name) {
  return name.substr(0, name.find_last_not_of("_0123456789") + 1);
}

bool is_generated(std::string_view name) {
  constexpr std::string_view kPrefixes[] = {"onnx::", "/", "_v_", "const_fold", "scalar_tensor", "ortshared_"};
  const auto starts = [&](std::string_view prefix) { return name.starts_with(prefix); };
  const std::string_view stem = without_number(name);
  const bool is_tensorflows = name.find(':') != std::string_view::npos && name.find('/') != std::string_view::npos &&
                              name.find("ReadVariableOp") == std::string_view::npos;
  return stem.empty() || stem == "val" || stem == "constant" || is_tensorflows ||
         std::ranges::any_of(kPrefixes, starts);
}

}  // namespace

Provenances::Provenances(const Model& file) : file_(file) {
  for_each_graph(file.graph, [&](const GraphDef& graph) {
    for (const StoredTensor& tensor : graph.initializers) has_weight_initializers_ |= tensor.value.shape().rank() > 1;
  });
  // The exporter's signature, in the graph's metadata, has lines such as "b_mask: BUFFER target='attention.mask'".
  constexpr std::string_view kTarget = " target='";
  const std::string_view text = file.graph.other_fields;
  for (size_t at = text.find(kTarget); at != std::string_view::npos; at = text.find(kTarget, at + 1)) {
    const std::string_view before = text.substr(0, at), rest = text.substr(at + kTarget.size());
    const std::string_view name = rest.substr(0, rest.find('\''));
    if (before.ends_with(": PARAMETER")) listed_.emplace(name, Provenance::Parameter);
    if (before.ends_with(": BUFFER") || before.ends_with(": CONSTANT_TENSOR"))
      listed_.emplace(name, Provenance::Buffer);
  }
  for (const ValueInfo& info : file.graph.value_infos) {
    const std::string_view fields = info.other_fields;
    const size_t start = fields.find("['", fields.find("pkg.onnxscript.optimizer.folded_from"));
    if (start != std::string_view::npos) sources_[info.name] = fields.substr(start, fields.find(']', start) - start);
  }
}

Provenance Provenances::of(std::string_view name, bool is_initializer) const {
  if (!is_initializer && has_weight_initializers_) return Provenance::Literal;
  // What was parted from a merged tensor may have that one's name, with a number.
  for (const std::string_view known : {name, name.substr(0, name.rfind('_'))}) {
    const bool is_its_name =
        known == name || name.find_first_not_of(kDigits, known.size() + 1) == std::string_view::npos;
    if (is_its_name && listed_.contains(known)) return listed_.at(known);
  }
  if (!listed_.empty() || is_generated(name)) return Provenance::Generated;
  const bool is_path = name.find('.') != std::string_view::npos;
  return is_path || is_from_pytorch() || is_from_cotan() ? Provenance::Attribute : Provenance::Named;
}

Provenance Provenances::of_sources(std::string_view name) const {
  const auto sources = sources_.find(name);
  if (sources == sources_.end()) return Provenance::Generated;
  std::set<Provenance> kinds;
  for (const auto part : std::views::split(sources->second, '\'')) {
    const auto listed = listed_.find(std::string_view(part.begin(), part.end()));
    if (listed != listed_.end()) kinds.insert(listed->second);
  }
  return kinds.size() == 1 ? *kinds.begin() : Provenance::Generated;
}

bool Provenances::is_traced(std::string_view name, Provenance provenance) const {
  if (is_from_cotan()) return without_number(name) == "constant";
  return is_from_pytorch() && provenance == Provenance::Literal && is_generated(name);
}

bool is_folded(std::string_view name) {
  constexpr std::string_view kPrefix = "val_";
  return name.starts_with(kPrefix) && name.find_first_not_of(kDigits, kPrefix.size()) == std::string_view::npos;
}

bool has_word(std::string_view name, std::initializer_list<std::string_view> words) {
  std::string word;
  for (const char letter : std::string(name.substr(name.rfind('.') + 1)) + ' ') {
    if (std::isalpha(static_cast<unsigned char>(letter))) {
      word += static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
      continue;
    }
    if (std::find(words.begin(), words.end(), word) != words.end()) return true;
    word.clear();
  }
  return false;
}

}  // namespace cotan::onnx
