// Runs a prologue part by part, so that only the weights of one part are ever there twice.
#include "runtime/prologue.h"

#include <xxhash.h>

#include "compiler/unpacking.h"
#include "ir/graph_state.h"
#include "ir/stopping.h"
#include "runtime/driver/driver.h"

namespace cotan {
namespace {

// Parts smaller than these save too little memory to repay compiling each, which takes longer for other devices.
constexpr size_t kLeastCpuPartBytes = size_t{4} << 20, kLeastDevicePartBytes = size_t{256} << 20;
// Giving a weight back piece by piece takes time, so only one that is more than a tenth of them all is.
constexpr size_t kConsumedShare = 10;

/// Equal only for tensors with equal data. It is quick for those that are stowable, and does not read them.
std::string identity_of(const Tensor& tensor) {
  if (const uint64_t serial = Stowage::serial(tensor)) return fmt::format(" #{}", serial);
  const Tensor present = Stowage::lease(tensor);
  const XXH128_hash_t hash = XXH3_128bits(present.raw(), present.byte_count());
  return fmt::format(" {:016x}{:016x}", hash.high64, hash.low64);
}

std::set<std::string> params_read_once(const Graph& graph) {
  const ValueMap<int> uses = count_uses(graph);
  std::vector<bool> has_one_way(graph.nodes().size(), true);
  for (size_t index = has_one_way.size(); index-- > 0;) {
    for (const ValueId operand : graph.nodes()[index].operands) {
      if (!has_one_way[index] || uses[operand] > 1) has_one_way[operand.node] = false;
    }
  }
  std::set<std::string> names;
  for (const Graph::Param& param : graph.params()) {
    if (has_one_way[param.id.node]) names.insert(param.name);
  }
  return names;
}

Types types_of(const Graph& graph, const std::vector<size_t>& outputs) {
  Types types;
  for (const size_t output : outputs) types.push_back(graph.type(graph.outputs()[output].id));
  return types;
}

/// A device that reports a bad index only when a result is read must do so before the results are kept.
void await(const Tensors& results) {
  const auto found = std::ranges::find_if(results, [](const Tensor& result) { return result.element_count() > 0; });
  if (found != results.end()) found->reshape({found->element_count()}).rows(0, 1).to(Device::Cpu);
}

}  // namespace

/// A step that can be undone, and the stowable parameters that its results hold.
struct Prologue::Packing {
  std::vector<size_t> outputs;     ///< One for each result.
  std::vector<Unpacking> sources;  ///< The largest first.
  std::string origin;

  Backing backing(const Unpacking& source, const Results& results) const {
    Tensors packed;
    for (const size_t output : outputs) packed.push_back(results.at(output).value);
    return {[source, packed](void* data) { source.run(packed, data); }, origin, packed};
  }

  void stow(std::span<const Unpacking> some, const Params& params, Results& results) const {
    for (const Unpacking& source : some)
      results.at(outputs[0]).claims.push_back(Stowage::stow(params.at(source.param), backing(source, results)));
  }

  /// The source that is best given back while it is packed, or null. A part that ends in this step, and reads a source
  /// for nothing else, has no more use for what has been packed of it, and nothing left that could fail.
  const Unpacking* consumable(const Part& part, const Params& params) const {
    size_t total = 0;
    for (const auto& [name, tensor] : params) total += tensor.byte_count();
    const Unpacking& largest = sources[0];
    const bool is_safe =
        part.outputs.size() == outputs.size() && part.read_once.contains(largest.param) && largest.stages.size() == 1;
    return is_safe && params.at(largest.param).byte_count() > total / kConsumedShare ? &largest : nullptr;
  }

  /// Takes the results from whoever has packed the same tensors in the same way, as for another store.
  bool reuse(const Params& params, Results& results) const {
    const Tensors packed = Stowage::find_backing(params.at(sources[0].param), origin);
    if (packed.empty()) return false;
    for (size_t i = 0; i < packed.size(); ++i) results[outputs[i]].value = packed[i];
    stow(sources, params, results);
    return true;
  }
};

std::vector<Prologue::Packing> Prologue::find_packings(const std::vector<size_t>& wanted, const Params& params) const {
  std::map<uint32_t, std::map<uint32_t, size_t>> outputs;  // by node and result
  for (const size_t output : wanted) {
    const ValueId id = graph_.outputs()[output].id;
    outputs[id.node][id.result] = output;
  }
  std::vector<Packing> packings;
  for (const auto& [index, by_result] : outputs) {
    const Node& node = graph_.nodes()[index];
    if (by_result.size() < node.results.size()) continue;
    Packing packing{.sources = find_unpackings(graph_, node, Stowage::kLeastBytes)};
    std::erase_if(packing.sources, [&](const Unpacking& source) { return !Stowage::serial(params.at(source.param)); });
    if (packing.sources.empty()) continue;
    std::ranges::stable_sort(packing.sources, std::greater(),
                             [&](const Unpacking& source) { return params.at(source.param).byte_count(); });
    for (const auto& [result, output] : by_result) packing.outputs.push_back(output);
    const HoistedValue& value = values_[packing.outputs[0]];
    packing.origin = value.key;
    for (const std::string& name : value.params) packing.origin += identity_of(params.at(name));
    packings.push_back(std::move(packing));
  }
  return packings;
}

Prologue::Results Prologue::compute(const std::vector<size_t>& wanted, const Params& params) const {
  Results results;
  std::vector<Packing> packings = find_packings(wanted, params);
  std::erase_if(packings, [&](const Packing& packing) { return packing.reuse(params, results); });
  std::vector<size_t> rest = wanted;
  std::erase_if(rest, [&](size_t output) { return results.contains(output); });

  // Most prologues run once, and a compiled part keeps its working memory in the pool.
  const bool keeps_parts = !last_outputs_.empty();
  Slab slab = keeps_parts ? Slab() : slab_for(rest);
  if (rest != last_outputs_) divide(rest);
  for (Part& part : parts_) {
    if (!part.executable) compile(part);
    const auto is_elsewhere = [&](const Packing& packing) {
      return !std::ranges::binary_search(part.outputs, packing.outputs[0]);
    };
    const auto own = std::ranges::partition(packings, is_elsewhere);
    run(part, params, own, slab, results);
    for (const std::string& name : part.params) Stowage::drop_if_mapped(params.at(name));
    if (!keeps_parts) part.executable.reset();
  }
  return results;
}

void Prologue::divide(const std::vector<size_t>& outputs) const {
  const size_t least_bytes = options_.device == Device::Cpu ? kLeastCpuPartBytes : kLeastDevicePartBytes;
  std::vector<Part> parts;
  for (std::vector<size_t>& some : divide_outputs(graph_, outputs, least_bytes)) parts.push_back({std::move(some)});
  last_outputs_ = outputs;
  parts_ = std::move(parts);
}

void Prologue::compile(Part& part) const {
  const Graph graph = select_outputs(graph_, part.outputs);
  part.params = names_of(graph.params());
  part.read_once = params_read_once(graph);
  part.executable = compile_executable(graph, backend_, options_);
}

Slab Prologue::slab_for(const std::vector<size_t>& outputs) const {
  return options_.device == Device::Cpu ? Slab(types_of(graph_, outputs)) : Slab();
}

void Prologue::run(const Part& part, const Params& params, std::span<Packing> packings, Slab& slab,
                   Results& results) const {
  const Unpacking* consumed = packings.size() == 1 ? packings[0].consumable(part, params) : nullptr;
  const Types types = types_of(graph_, part.outputs);
  const bool is_on_host = options_.device == Device::Cpu;
  // What is packed in pieces must get its pages only as it gives back those of its source.
  Tensors outputs = is_on_host && !consumed ? slab.take_present(types, options_.threads) : Tensors();
  for (const TensorType& type : std::span(types).subspan(outputs.size()))
    outputs.push_back(is_on_host ? slab.take(type) : backend_.allocate(type, options_.device));
  for (size_t index = 0; index < outputs.size(); ++index) results[part.outputs[index]].value = outputs[index];
  Tensors given;
  for (const std::string& name : part.params)
    given.push_back(consumed && name == consumed->param ? Tensor()
                                                        : Stowage::lease(params.at(name).to(options_.device)));

  if (consumed) {
    const Unstoppable whole;  // the source is given back as it is packed
    const auto pack = [&](const Tensor& source) {
      *std::ranges::find_if(given, std::logical_not()) = source;
      part.executable->run({.params = given, .outputs = outputs});
    };
    results.at(packings[0].outputs[0])
        .claims.push_back(Stowage::consume(params.at(consumed->param), packings[0].backing(*consumed, results), pack));
  } else {
    part.executable->run({.params = given, .outputs = outputs});
    await(outputs);
  }
  for (const Packing& packing : packings)
    packing.stow(std::span(packing.sources).subspan(consumed ? 1 : 0), params, results);
}

}  // namespace cotan
