// Declares the shared flags, and makes sessions of them.
#include "shared_flags.h"

#include <algorithm>
#include <limits>

#include "terminal.h"

namespace cotan::cli {
namespace {

/// In the order of `ComputeUnits`.
Strings unit_names() { return {"auto", "cpu", "cpu-gpu", "cpu-ane", "all"}; }

}  // namespace

std::vector<Flag> SharedFlags::after(std::vector<Flag> flags) {
  if (std::ranges::count(flags, "MODEL", &Flag::name) > 0) {
    flags.push_back(
        {"--adapter", &adapter, "PATH", "LoRA's updates for the model: a PEFT folder, a GGUF file, or hf:NAME"});
    flags.push_back({"--ignore-setting", &ignored_settings, "NAME",
                     "A setting of the model that cotan does not know, and that makes no difference; repeats"});
  }
  flags.push_back({"--device", &device, "DEVICE", "cpu, reference, cuda, cuda:1, gpu, metal, mlx, ane or auto"});
  flags.push_back({.name = "--precision",
                   .target = &precision,
                   .help = "The precision to compute in",
                   .choices = {"f32", "f64", "tf32", "mixed", "mixed-bf16"}});
  flags.push_back({.name = "--compute-units",
                   .target = &compute_units,
                   .help = "The parts of an Apple chip that the device ane may use",
                   .choices = unit_names()});
  flags.push_back({"--threads", &threads, "N", "Threads on the CPU (default one for each core)"});
  flags.push_back({"--shape", &shapes, "NAME=1x128", "The shape of an input, or the size of a dynamic axis; repeats"});
  flags.push_back({"--json", &json, "", "Print the result as JSON"});
  return flags;
}

Flag SharedFlags::cut_flag() {
  return {"--cut", &cut, "TENSOR", "Make this tensor an output, and leave out what follows it; repeats"};
}

ModelOptions SharedFlags::for_model(ModelOptions options) const {
  options.outputs = cut;
  options.ignored_settings = ignored_settings;
  options.adapter = adapter;
  return options;
}

std::vector<Session> SharedFlags::sessions() const {
  const int thread_count = static_cast<int>(std::min<int64_t>(threads, std::numeric_limits<int>::max()));
  const Strings names = unit_names();
  const auto units = static_cast<ComputeUnits>(std::ranges::find(names, compute_units) - names.begin());
  std::vector<Session> result;
  try {
    for (const std::string& name : split(device, ',')) {
      const Session session = Session(parse_device(name)).with_policy(parse_policy(precision));
      result.push_back(session.with_threads(thread_count).with_compute_units(units));
    }
  } catch (const Error& error) {
    throw UsageError(error.what());
  }
  return result;
}

Session SharedFlags::session() const {
  const std::vector<Session> all = sessions();
  if (all.size() != 1) throw UsageError("--device takes one device here, not a list");
  return all[0];
}

}  // namespace cotan::cli
