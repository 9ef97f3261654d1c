// Reads samples for calibrating, and works out the inputs that they lack.
#include "training_data.h"

#include <cotan/tuning.h>

#include "inputs.h"
#include "terminal.h"

namespace cotan::cli {

Feeds read_samples(const std::string& path, const Func& model) {
  const std::vector<InputSpec> inputs = model.inputs();
  Feeds data = convert_inputs(load_samples(path, model, {}, say), inputs);
  std::vector<InputSpec> absent;
  for (const InputSpec& input : inputs)
    if (!input.is_optional && !find_named(data, input.name)) absent.push_back(input);
  if (absent.empty()) return data;

  // A run supplies what it lacks, so this gives back what the model would get.
  const Func echo(model.name(), [inputs, absent](Graph& graph) {
    for (const InputSpec& input : inputs) {
      if (input.is_optional) continue;
      const Value value = graph.input(input.name, input.shape, input.dtype);
      if (find_named(absent, input.name)) graph.add_output(input.name, value);
    }
  });
  const std::vector<Tensor> supplied = echo.run_on(Device::Cpu, data);
  for (size_t i = 0; i < absent.size(); ++i) data.push_back({absent[i].name, supplied[i]});
  return data;
}

}  // namespace cotan::cli
