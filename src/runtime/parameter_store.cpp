// Parameters on a device, shared by every program that runs against them.
#include "runtime/parameter_store.h"

#include "ir/elements.h"
#include "ir/fail.h"
#include "ir/same_data.h"

namespace cotan {

ParameterStore::ParameterStore(const ParameterStore& other) : device_(other.device_) {
  const std::shared_lock contents(other.contents_);
  const std::lock_guard tables(other.tables_);
  epoch_ = other.epoch_;
  entries_ = other.entries_;
  for (auto& [name, entry] : entries_) entry.value.tensor = entry.value.tensor.frozen();
  hoisted_ = other.hoisted_;
  for (const auto& [key, value] : hoisted_) inherited_.push_back(value.lock());
}

void ParameterStore::set(const std::string& name, TensorArg value) {
  require(bool(value.tensor), "parameter \"{}\" was given a null tensor", name);
  value.tensor = std::move(value.tensor).frozen();
  const std::lock_guard contents(contents_);
  const std::lock_guard tables(tables_);
  entries_.insert_or_assign(name, Entry{std::move(value), ++epoch_});
}

Tensor ParameterStore::get(const std::string& name) const {
  const std::shared_lock contents(contents_);
  return peek(name).frozen();
}

Tensor ParameterStore::peek(const std::string& name) const {
  const std::lock_guard tables(tables_);
  const auto found = entries_.find(name);
  return found == entries_.end() ? Tensor() : found->second.value.tensor.to(Device::Cpu);
}

ParameterStore::Entry& ParameterStore::declared(const std::string& name, const TensorType& type, const Tensor& initial,
                                                bool widen) {
  auto found = entries_.find(name);
  if (found == entries_.end()) {
    require(bool(initial), "parameter \"{}\" has no value; give it one with set_param or with_param", name);
    found = entries_.emplace(name, Entry{initial, 0, initial}).first;
  }
  Entry& entry = found->second;
  const uint64_t serial = Stowage::serial(initial);
  if (entry.initial && initial && !entry.equals.contains(serial)) {  // comparing may have to recover a stowed tensor
    require(same_data(entry.initial, initial),
            "parameter \"{}\" is shared by all signatures, but the builder gave it different initial values", name);
    if (serial && !Stowage::coincide(entry.initial, initial)) entry.equals.insert(serial);
  }
  Tensor conformed = conform(entry.value, type, "parameter", name, widen);
  entry.value = Stowage::coincide(conformed, entry.value.tensor) ? conformed : std::move(conformed).frozen();
  return entry;
}

void ParameterStore::move_to_device(Entry& entry) const {
  const Tensor moved = entry.value.tensor.to(device_);
  if (Stowage::coincide(moved, entry.value.tensor)) return;
  Stowage::drop_if_mapped(entry.value.tensor);
  // Nobody else has the copy, so it can be frozen as it is.
  entry.value = Tensor::wrap(moved.raw(), moved.type(), std::make_shared<Tensor>(moved), moved.device());
}

std::shared_ptr<const ParameterStore::Hoisted> ParameterStore::find_hoisted(
    const std::string& key, const std::vector<uint64_t>& versions) const {
  const auto found = hoisted_.find(key);
  auto value = found == hoisted_.end() ? nullptr : found->second.lock();
  return value && value->versions == versions ? value : nullptr;
}

std::shared_ptr<ParameterStore::Binding> ParameterStore::find_binding(const Program* program) const {
  const std::lock_guard tables(tables_);
  const auto found = bindings_.find(program);
  // A new program may have the address of one that is gone.
  const bool is_good = found != bindings_.end() && found->second->epoch == epoch_ && !found->second->program.expired();
  return is_good ? found->second : nullptr;
}

void ParameterStore::add_binding(const Program* program, const std::shared_ptr<Binding>& binding) {
  const std::lock_guard tables(tables_);
  bindings_[program] = binding;
  inherited_.clear();
  std::erase_if(bindings_, [](const auto& entry) { return entry.second->program.expired(); });
  std::erase_if(hoisted_, [](const auto& entry) { return entry.second.expired(); });
}

}  // namespace cotan
