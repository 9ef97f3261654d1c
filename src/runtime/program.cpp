// A graph compiled for a device: compiling it, checking a call, and binding it to a store's parameters.
#include "runtime/program.h"

#include "compiler/pipeline.h"
#include "compiler/preparation.h"
#include "cotan/noise.h"
#include "ir/elements.h"
#include "ir/graph_state.h"
#include "ops/rewrite.h"
#include "runtime/driver/driver.h"
#include "runtime/registry.h"

namespace cotan {
namespace {

bool overlap(const Tensor& a, const Tensor& b) {
  const auto first = reinterpret_cast<uintptr_t>(a.raw()), second = reinterpret_cast<uintptr_t>(b.raw());
  return a.device() == b.device() &&
         std::max(first, second) < std::min(first + a.byte_count(), second + b.byte_count());
}

/// Lists that each thread reuses, so that a warm call allocates nothing. They hold no tensor between calls.
class CallLists {
 public:
  CallLists() { swap_with_spares(); }
  CallLists(const CallLists&) = delete;
  CallLists& operator=(const CallLists&) = delete;
  ~CallLists() {
    given.clear();
    inputs.clear();
    swap_with_spares();
  }

  std::vector<Tensor> given, inputs;

 private:
  /// A call from the destructor of a static or thread-local object may come after the spares have gone.
  void swap_with_spares() {
    thread_local bool are_gone = false;
    if (are_gone) return;
    thread_local struct Spares {
      std::vector<Tensor> given, inputs;
      ~Spares() { are_gone = true; }
    } spares;
    given.swap(spares.given);
    inputs.swap(spares.inputs);
  }
};

}  // namespace

Program::Program(const Graph& graph, const Session& session)
    : options_{session.device(), session.policy(), session.threads(), session.compute_units()},
      backend_(available_backend(options_.device)),
      interface_(graph.name()),
      inputs_(graph.inputs().size()) {
  require(!graph.outputs().empty() || !graph.updates().empty(), "\"{}\" has no outputs; call set_outputs",
          graph.name());
  Graph lowered = lower(graph, backend_, options_.policy);
  if (const auto refused = first_refusal(lowered, backend_)) {
    fail(ErrorKind::Unsupported, "{} cannot run on {}: {}", describe_node(to_string(refused->kind), refused->name),
         options_.device, refused->reason);
  }
  compile(graph, std::move(lowered));
}

Program::Program(const Graph& lowered, const CompileOptions& options)
    : options_(options),
      backend_(available_backend(options_.device)),
      interface_(lowered.name()),
      inputs_(lowered.inputs().size()) {
  compile(lowered, lowered);
}

void Program::compile(const Graph& written, Graph lowered) {
  Rewriter(lowered, interface_).copy_declarations();
  output_names_ = std::make_shared<std::vector<std::string>>(names_of(lowered.outputs()));
  for (const auto& output : lowered.outputs()) output_types_.push_back(lowered.type(output.id));

  const Graph prepared = prepare(lowered, backend_, options_);
  const size_t assumptions = prepared.outputs().size() - output_names().size();
  if (assumptions > 0) fallback_.lowered = std::move(lowered);
  HoistedGraph split = hoist(prepared, {options_, assumptions, backend_.optimizes()});
  const Graph& main = split.main;
  executable_ = compile_executable(main, backend_, options_);
  first_assumption_ = split.values.size() - assumptions;
  prologue_ = std::make_unique<Prologue>(std::move(split.prologue), std::move(split.values), backend_, options_);

  const std::vector<bool> live = live_nodes(written);
  for (const auto& input : written.inputs()) {
    Input& known = inputs_[state_of(interface_).input_index.at(input.name)];
    known.is_needed = live[input.id.node];
    if (const auto* slot = find_input(main, input.name)) known.slot = static_cast<int>(slot - main.inputs().data());
  }
  slot_count_ = main.inputs().size();
  params_ = names_of(main.params());
  params_.resize(params_.size() - first_assumption_);
  is_updated_.resize(params_.size());
  for (const auto& update : main.updates()) {
    is_updated_[state_of(main).param_index.at(main.nodes()[update.param.node].name)] = true;
  }
  updates_ = !main.updates().empty();
}

const Program& Program::without_assumptions() const {
  std::call_once(fallback_.is_compiled, [&] {
    CompileOptions options = options_;
    options.may_assume = false;
    fallback_.program = std::make_shared<Program>(*fallback_.lowered, options);
  });
  return *fallback_.program;
}

void Program::gather_inputs(const Feeds& feeds, SeedSource& seeds, std::vector<Tensor>& given,
                            std::vector<Tensor>& inputs) const {
  const auto& declared = interface_.inputs();
  given.resize(declared.size());
  for (const Feed& feed : feeds) {
    const Graph::Input* input = find_input(interface_, feed.name);
    if (!input) {
      require(!find_param(interface_, feed.name), "\"{}\" is a parameter, not an input; set it before the run",
              feed.name);
      fail(ErrorKind::InvalidArgument, "\"{}\" has no input \"{}\"; {}", interface_.name(), feed.name,
           suggest(feed.name, names_of(declared)));
    }
    Tensor& tensor = given[input - declared.data()];
    require(!tensor, "input \"{}\" is given twice", feed.name);
    tensor =
        conform(feed.value, interface_.type(input->id), "input", feed.name, options_.policy == PrecisionPolicy::F64);
    if (tensor.device() != options_.device) tensor = tensor.to(Device::Cpu);
  }

  inputs.resize(slot_count_);
  for (size_t i = 0; i < declared.size(); ++i) {
    const Input& input = inputs_[i];
    const TensorType& type = interface_.type(declared[i].id);
    require(given[i] || declared[i].fill || !input.is_needed, "input \"{}\", {}, was not given", declared[i].name,
            type);
    if (input.slot < 0) continue;
    if (!given[i] && declared[i].name == kSeedInput) given[i] = seeds.next();
    if (!given[i]) {
      std::call_once(input.fill_made,
                     [&] { input.fill = Tensor::full(type.shape, *declared[i].fill, type.dtype).to(options_.device); });
    }
    inputs[input.slot] = given[i] ? given[i] : input.fill;
  }
}

void Program::check_outputs(std::span<const Tensor> inputs, std::span<const Tensor> outputs) const {
  require(outputs.size() == output_types_.size(), "\"{}\" has {} outputs, but was given {} tensors for them",
          interface_.name(), output_types_.size(), outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Tensor& output = outputs[i];
    const std::string& name = output_names()[i];
    require(output.is_writable(), "the tensor for output \"{}\" is null or read-only", name);
    require(output.type() == output_types_[i], "output \"{}\" is {}, but its tensor is {}", name, output_types_[i],
            output.type());
    require(output.device() == Device::Cpu || output.device() == options_.device,
            "the tensor for output \"{}\" is on {}, but the graph runs on {}", name, output.device(), options_.device);
    const auto overlaps = [&](const Tensor& other) { return overlap(output, other); };
    require(std::none_of(inputs.begin(), inputs.end(), overlaps) &&
                std::none_of(outputs.begin(), outputs.begin() + i, overlaps),
            "the tensor for output \"{}\" overlaps an input or another output", name);
  }
}

ParameterStore::Entry& Program::entry_of(ParameterStore& store, const std::string& name) const {
  const Graph::Param& param = *find_param(interface_, name);
  return store.declared(name, interface_.type(param.id), param.value, options_.policy == PrecisionPolicy::F64);
}

std::shared_ptr<Program::Binding> Program::bind(ParameterStore& store, bool is_for_instances) const {
  const auto serves = [&](const auto& binding) { return binding && binding->is_for_instances == is_for_instances; };
  if (auto binding = store.find_binding(this); serves(binding)) return binding;
  const std::lock_guard one_at_a_time(binding_);
  if (auto binding = store.find_binding(this); serves(binding)) return binding;

  auto binding = std::make_shared<Binding>(
      Binding{.program = weak_from_this(), .epoch = store.epoch_, .is_for_instances = is_for_instances});
  for (size_t i = 0; i < params_.size(); ++i) {
    if (is_updated_[i] && is_for_instances) {
      binding->params.emplace_back();
      continue;
    }
    const std::lock_guard tables(store.tables_);
    ParameterStore::Entry& entry = entry_of(store, params_[i]);
    store.move_to_device(entry);
    if (is_updated_[i]) {
      if (!entry.value.tensor.is_writable()) entry.value = entry.value.tensor.clone();
      binding->updated.push_back(&entry);
    }
    binding->params.push_back(Stowage::lease(entry.value.tensor));
  }
  bind_hoisted(store, *binding);
  for (size_t i = 0; i < first_assumption_; ++i) binding->params.push_back(binding->hoisted[i]->value);
  binding->meets_assumptions = std::ranges::none_of(binding->hoisted, &ParameterStore::Hoisted::is_false);
  store.add_binding(this, binding);
  return binding;
}

void Program::bind_hoisted(ParameterStore& store, Binding& binding) const {
  const std::vector<HoistedValue>& values = prologue_->values();
  std::unique_lock hoisting(store.hoisting_, std::defer_lock);
  std::unique_lock tables(store.tables_);
  const auto versions_of = [&](const HoistedValue& value) {
    std::vector<uint64_t> versions;
    for (const std::string& name : value.params) versions.push_back(entry_of(store, name).version);
    return versions;
  };
  const auto find_missing = [&] {
    std::vector<size_t> missing;
    binding.hoisted.resize(values.size());
    for (size_t i = 0; i < values.size(); ++i) {
      if (!binding.hoisted[i]) binding.hoisted[i] = store.find_hoisted(values[i].key, versions_of(values[i]));
      if (!binding.hoisted[i]) missing.push_back(i);
    }
    return missing;
  };
  if (find_missing().empty()) return;
  tables.unlock();
  hoisting.lock();
  tables.lock();
  const std::vector<size_t> missing = find_missing();
  if (missing.empty()) return;

  Prologue::Params params;
  for (const size_t i : missing) {
    for (const std::string& name : values[i].params) {
      ParameterStore::Entry& entry = entry_of(store, name);
      // A large one that only the prologue reads must not stay on the device beside what is made of it.
      if (entry.value.tensor.byte_count() < Stowage::kLeastBytes) store.move_to_device(entry);
      params[name] = entry.value.tensor;
    }
  }
  tables.unlock();  // compiling and computing must not hold up the store's other programs
  for (auto& [i, result] : prologue_->compute(missing, params)) {
    const bool is_false = i >= first_assumption_ && !is_all_true(result.value);
    const std::lock_guard briefly(tables);
    binding.hoisted[i] = std::make_shared<ParameterStore::Hoisted>(
        ParameterStore::Hoisted{result.value, std::move(result.claims), versions_of(values[i]), is_false});
    store.hoisted_[values[i].key] = binding.hoisted[i];
  }
}

void Program::run(ParameterStore& store, const Feeds& feeds, std::span<const Tensor> outputs, Plan* profile) const {
  CallLists lists;
  gather_inputs(feeds, store.seeds, lists.given, lists.inputs);
  check_outputs(lists.inputs, outputs);
  if (!execute(store, lists.inputs, outputs, profile)) without_assumptions().run(store, feeds, outputs, profile);
}

bool Program::execute(ParameterStore& store, std::span<const Tensor> inputs, std::span<const Tensor> outputs,
                      Plan* profile) const {
  if (profile) *profile = plan();

  std::shared_lock reading(store.contents_, std::defer_lock);
  std::unique_lock writing(store.contents_, std::defer_lock);
  updates_ ? writing.lock() : reading.lock();
  const std::shared_ptr<Binding> binding = bind(store);
  if (!binding->meets_assumptions) return false;
  if (updates_) {
    // Every other binding goes stale. This one does not: nothing is hoisted from what it updates.
    binding->epoch = ++store.epoch_;
    for (ParameterStore::Entry* entry : binding->updated) entry->version = store.epoch_;
  }
  executable_->run({inputs, binding->params, outputs, profile});
  return true;
}

std::vector<Tensor> Program::run(ParameterStore& store, const Feeds& feeds, Plan* profile) const {
  CallLists lists;
  gather_inputs(feeds, store.seeds, lists.given, lists.inputs);
  std::vector<Tensor> outputs;
  outputs.reserve(output_types_.size());
  for (const TensorType& type : output_types_) outputs.push_back(backend_.allocate(type, options_.device));
  if (!execute(store, lists.inputs, outputs, profile)) without_assumptions().run(store, feeds, outputs, profile);
  return outputs;
}

Program::Instance Program::instantiate(ParameterStore& store, const std::map<std::string, Tensor>& own) const {
  std::shared_lock reading(store.contents_);
  const std::shared_ptr<Binding> binding = bind(store, /*is_for_instances=*/true);
  reading.unlock();
  if (!binding->meets_assumptions) return without_assumptions().instantiate(store, own);

  Instance instance;
  instance.program_ = shared_from_this();
  instance.binding_ = binding;
  instance.params_ = binding->params;
  for (size_t i = 0; i < params_.size(); ++i) {
    if (!is_updated_[i]) continue;
    const Tensor& tensor = instance.params_[i] = own.at(params_[i]);
    const TensorType& type = interface_.type(find_param(interface_, params_[i])->id);
    require(tensor.is_writable() && tensor.type() == type, "parameter \"{}\" needs a writable tensor of {}", params_[i],
            type);
  }
  return instance;
}

void Program::Instance::run(const Feeds& feeds, std::span<const Tensor> outputs, Plan* profile) const {
  CallLists lists;
  SeedSource seeds;
  program_->gather_inputs(feeds, seeds, lists.given, lists.inputs);
  program_->check_outputs(lists.inputs, outputs);
  if (profile) *profile = program_->plan();
  program_->executable_->run({lists.inputs, params_, outputs, profile});
}

Plan Program::plan() const {
  Plan plan = executable_->plan();
  const Graph& prologue = prologue_->graph();
  for (const auto& output : prologue.outputs()) plan.hoisted_bytes += prologue.type(output.id).byte_count();
  return plan;
}

size_t Program::resident_bytes() const {
  constexpr size_t kBytesPerNode = 512;  // with its types, names and table entries
  const size_t nodes = interface_.nodes().size() + prologue_->graph().nodes().size() +
                       (fallback_.lowered ? fallback_.lowered->nodes().size() : 0);
  return executable_->resident_bytes() + nodes * kBytesPerNode;
}

}  // namespace cotan
