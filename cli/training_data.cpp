#include "training_data.h"

#include <cotan/ops.h>
#include <cotan/tensor_files.h>
#include <fmt/core.h>

#include <utility>

#include "inputs.h"
#include "terminal.h"

namespace cotan::cli {
namespace {

using Arguments = std::map<std::string, Value>;
constexpr std::string_view kCachePrefix = "past_key_values";
constexpr uintmax_t kLargestRead = 64 << 20;  // a copy is safe from changes to the file, and this much costs little

/// How an absent input is supplied, for people. Empty if it cannot be.
std::string_view supply_of(const InputSpec& input) {
  const auto is_dynamic = [](const Dim& dim) { return dim.is_dynamic; };
  if (input.name.starts_with(kCachePrefix) && input.shape.size() > 1) {
    return std::any_of(input.shape.begin() + 1, input.shape.end(), is_dynamic) ? "empty" : "";
  }
  if (input.name == "position_ids") return "the positions of the unmasked tokens";
  if (input.name == "token_type_ids") return "zeros";
  if (input.name == "attention_mask") return "ones";
  return input.name == "use_cache_branch" ? "false" : "";
}

Value supply(const InputSpec& input, const Value& tokens, const Arguments& given) {
  Graph& graph = tokens.graph();
  if (input.name == "token_type_ids") return graph.full(tokens.shape(), 0, input.dtype);
  if (input.name == "attention_mask") return graph.full(tokens.shape(), 1, input.dtype);
  if (input.name == "position_ids") {
    const auto mask = given.find("attention_mask");
    if (mask == given.end()) return graph.iota(tokens.shape(), 1, input.dtype);
    return maximum(cumsum(cast(mask->second, input.dtype)) - 1, 0);
  }
  Ints sizes;
  for (const Dim& dim : input.shape) {
    sizes.push_back(!dim.is_dynamic ? dim.size : (sizes.empty() ? tokens.shape()[0] : 0));
  }
  return graph.full(sizes, 0, input.dtype);
}

}  // namespace

Tensor find_entry(const Feeds& data, std::string_view name) {
  const auto entry = std::find_if(data.begin(), data.end(), [&](const Feed& feed) { return feed.name == name; });
  return entry == data.end() ? Tensor() : entry->value.tensor;
}

Feeds read_training_data(const std::string& path, const Func& model, const std::string& target, const Strings& also) {
  Strings wanted = also, names, ignored;
  wanted.push_back(target);
  for (const InputSpec& input : model.inputs()) wanted.push_back(input.name);
  std::error_code unknown_size;
  const TensorFile file =
      load_tensors(path, {.map_files = std::filesystem::file_size(path, unknown_size) > kLargestRead});
  Feeds data;
  for (const auto& [name, tensor] : file.tensors) {
    names.push_back(name);
    if (std::find(wanted.begin(), wanted.end(), name) != wanted.end()) {
      data.push_back({name, tensor});
    } else {
      ignored.push_back(name);
    }
  }
  const auto require_entry = [&](const std::string& name, std::string_view role) {
    if (find_entry(data, name)) return;
    throw Error(ErrorKind::InvalidArgument,
                fmt::format("{} lacks the {} \"{}\"; it has: {}", path, role, name, join(names, ", ")));
  };
  if (!target.empty()) require_entry(target, "target");
  for (const InputSpec& input : model.inputs()) {
    if (!input.is_optional && supply_of(input).empty()) require_entry(input.name, "model's input");
  }
  if (!ignored.empty()) say(fmt::format("ignoring in {}: {}", path, join(ignored, ", ")));
  return data;
}

Feeds read_samples(const std::string& path, const Func& model) {
  const std::vector<InputSpec> inputs = model.inputs();
  Feeds data = convert_inputs(read_training_data(path, model, "", {}), inputs);
  std::vector<InputSpec> absent;
  for (const InputSpec& input : inputs)
    if (!input.is_optional && !find_entry(data, input.name)) absent.push_back(input);
  if (absent.empty()) return data;

  const Func echo(model.name(), [inputs, absent](Graph& graph) {
    for (const InputSpec& input : inputs) {
      if (input.is_optional) continue;
      const Value value = graph.input(input.name, input.shape, input.dtype);
      if (find_named(absent, input.name)) graph.add_output(input.name, value);
    }
  });
  const std::vector<Tensor> supplied = with_supplied_inputs(echo, data).run_on(Device::Cpu, data);
  for (size_t i = 0; i < absent.size(); ++i) data.push_back({absent[i].name, supplied[i]});
  return data;
}

Func with_supplied_inputs(const Func& model, const Feeds& data) {
  std::vector<InputSpec> fed, absent;
  for (const InputSpec& input : model.inputs()) {
    if (find_entry(data, input.name)) {
      fed.push_back(input);
    } else if (!input.is_optional) {
      absent.push_back(input);
    }
  }
  auto tokens = std::find_if(fed.begin(), fed.end(), [](const InputSpec& input) { return input.name == "input_ids"; });
  if (tokens == fed.end()) {
    tokens = std::find_if(fed.begin(), fed.end(), [](const InputSpec& input) { return input.shape.size() == 2; });
  }
  if (absent.empty() || tokens == fed.end()) return model;

  bool told_of_cache = false;
  for (const InputSpec& input : absent) {
    const bool is_cache = input.name.starts_with(kCachePrefix);
    if (is_cache && std::exchange(told_of_cache, true)) continue;
    say(fmt::format("the data has no {}: supplying {}", is_cache ? "past_key_values.*" : input.name,
                    is_cache ? "them empty" : supply_of(input)));
  }
  return {model.name(), [model, fed, absent, tokens = tokens->name](Graph& graph) {
            Arguments given;
            for (const InputSpec& input : fed) given[input.name] = graph.input(input.name, input.shape, input.dtype);
            Arguments all = given;
            for (const InputSpec& input : absent) all[input.name] = supply(input, given.at(tokens), given);
            return model.call(graph, all);
          }};
}

}  // namespace cotan::cli
