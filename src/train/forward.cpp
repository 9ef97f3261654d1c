#include "train/forward.h"

#include "ir/ceil_div.h"
#include "ir/flat_numbers.h"
#include "ir/graph_state.h"
#include "ir/same_data.h"
#include "ops/building.h"
#include "ops/open_sizes.h"
#include "ops/rewrite.h"
#include "runtime/func_state.h"
#include "transforms/passes.h"
#include "transforms/random_keys.h"
#include "transforms/supplied_inputs.h"

namespace cotan {
namespace {

const TensorArg* find_feed(const Feeds& batch, std::string_view name) {
  const auto feed = std::find_if(batch.begin(), batch.end(), [&](const Feed& f) { return f.name == name; });
  return feed == batch.end() ? nullptr : &feed->value;
}

/// The shape that flat numbers have under a declaration, if only their first axis is in doubt.
Shape shape_under(const TensorArg& given, const Dims& declared) {
  if (has_shape(given) || declared.empty()) return given.tensor.shape();
  Ints sizes{1};
  for (size_t axis = 1; axis < declared.size(); ++axis) sizes.push_back(declared[axis].size);
  const int64_t row = Shape(sizes).element_count();
  if (row == 0 || given.tensor.element_count() % row != 0) return given.tensor.shape();
  return Shape(sizes).with(0, given.tensor.element_count() / row);
}

/// How a batch is cut into parts for a model that was exported at one batch size.
struct Partition {
  int64_t rows = 0;
  int64_t part_rows = 0;
  std::map<std::string, Shape> inputs;  ///< Those that are cut, with their whole shapes.

  int64_t parts() const { return ceil_div(rows, part_rows); }
};

std::optional<Partition> partition(const std::vector<InputSpec>& inputs, const Feeds& batch) {
  std::vector<std::pair<const InputSpec*, Shape>> fed;
  Partition cut;
  for (const InputSpec& input : inputs) {
    const TensorArg* given = find_feed(batch, input.name);
    if (!given || input.shape.empty()) continue;
    const Shape shape = shape_under(*given, input.shape);
    if (shape.rank() != std::ssize(input.shape)) continue;
    fed.emplace_back(&input, shape);
    const Dim& first = input.shape[0];
    if (cut.rows == 0 && !first.is_dynamic && first.size > 0 && first.size != shape[0]) cut = {shape[0], first.size};
  }
  if (cut.rows == 0) return std::nullopt;
  for (const auto& [input, shape] : fed) {
    const Dim& first = input->shape[0];
    if (shape[0] == cut.rows && (first.is_dynamic || first.size == cut.part_rows)) cut.inputs[input->name] = shape;
  }
  return cut;
}

void refuse_raw_pixels(const std::vector<InputSpec>& inputs, const Feeds& batch) {
  for (const InputSpec& input : inputs) {
    const TensorArg* given = find_feed(batch, input.name);
    require(!given || given->tensor.dtype() != DType::U8 || !is_float(input.dtype),
            "input \"{}\" takes {}, but the data is uint8. Convert it, and normalise it as the model's training data "
            "was: for images usually (pixel / 255 - mean) / deviation",
            input.name, input.dtype);
  }
}

Graph call_model(const Func& model, Graph graph) {
  graph.set_outputs(model.call(graph, supply_absent(graph, model.inputs())));
  end_staging(graph);
  return graph;
}

/// [rows, ...] as [parts, part_rows, ...]. Copies of the last row fill the last part.
Value cut_into_parts(const Value& whole, const Partition& cut) {
  const Ints none(whole.rank(), 0);
  Ints filler = none;
  filler[0] = cut.parts() * cut.part_rows - cut.rows;
  Ints sizes = whole.shape().with(0, cut.part_rows).to_vector();
  sizes.insert(sizes.begin(), cut.parts());
  return reshape(filler[0] > 0 ? pad(whole, none, filler, {.mode = PadMode::Edge}) : whole, sizes);
}

Value join_parts(const Value& parts, const Partition& cut) {
  if (parts.rank() < 2 || parts.shape()[1] != cut.part_rows) {
    require(cut.part_rows == 1, "the model takes {} rows and not {}, and has an output without a row for each",
            cut.part_rows, cut.rows);
    return parts;  // the exporter squeezed the batch axis away
  }
  Ints sizes(parts.shape().begin() + 1, parts.shape().end());
  sizes[0] *= cut.parts();
  const Value whole = reshape(parts, sizes);
  return sizes[0] == cut.rows ? whole : slice(whole, 0, {0, cut.rows});
}

/// Gives a graph that was mapped over the parts the inputs and outputs of the whole batch.
Graph over_whole_batch(const Graph& mapped, const Partition& cut) {
  Graph whole(mapped.name());
  Rewriter rewriter(mapped, whole);
  for (const Graph::Input& input : mapped.inputs()) {
    const TensorType& type = mapped.type(input.id);
    if (input.name == kKeyInput) {
      rewriter[input.id] = random_bits(whole.input(kKeyInput, {2}, DType::U32), type.shape);  // a key for each part
    } else if (const auto shape = cut.inputs.find(input.name); shape != cut.inputs.end()) {
      rewriter[input.id] = cut_into_parts(whole.input(input.name, shape->second, type.dtype), cut);
    }
  }
  rewriter.declare_sources();
  rewriter.run();
  Values outputs = rewriter.outputs();
  for (Value& output : outputs) output = join_parts(output, cut);
  whole.set_outputs(outputs);
  return whole;
}

}  // namespace

BatchSignature::BatchSignature(const Feeds& batch) {
  for (const auto& [name, value] : batch) {
    require(bool(value.tensor), "the batch's \"{}\" is a null tensor", name);
    entries.push_back({name, value.tensor.type(), value.is_flat});
  }
}

bool BatchSignature::matches(const Feeds& batch) const {
  return batch.size() == entries.size() && std::all_of(entries.begin(), entries.end(), [&](const Entry& entry) {
           const TensorArg* given = find_feed(batch, entry.name);
           if (!given || given->tensor.type() != entry.type || given->is_flat != entry.is_flat) return false;
           return !entry.value || same_data(given->tensor, entry.value);
         });
}

bool BatchSignature::is_lone_row_beside(const BatchSignature& other) const {
  const auto rows = [](const Entry& entry) { return entry.type.shape.rank() > 0 ? entry.type.shape[0] : 0; };
  return std::ranges::any_of(entries, [&](const Entry& entry) {
    const auto same = std::ranges::find(other.entries, entry.name, &Entry::name);
    return rows(entry) == 1 && same != other.entries.end() && rows(*same) > 1;
  });
}

Feeds BatchSignature::example() const {
  Feeds batch;
  for (const Entry& entry : entries) {
    batch.push_back({entry.name, entry.value ? entry.value : Tensor::zeros(entry.type.shape, entry.type.dtype)});
    batch.back().value.is_flat = entry.is_flat;
  }
  return batch;
}

Feeds BatchSignature::decisive() const {
  Feeds read;
  for (const Entry& entry : entries) {
    if (entry.value) read.push_back({entry.name, entry.value});
  }
  return read;
}

std::optional<Staging> BatchSignature::replay() const {
  if (answers.empty()) return std::nullopt;
  const auto answer = [given = answers, next = std::make_shared<size_t>()](const Inquiry& inquiry) -> Answer {
    const Value& wanted = inquiry.questions[0].decisive;
    require(*next < given.size() && given[*next].type() == wanted.type(),
            "the model reads the result of {}, which it did not for the first batch", describe_node(wanted.node()));
    return {given[(*next)++]};
  };
  return Staging{.answer = answer, .is_eager = true};
}

void show_batch(Graph& graph, const Feeds& batch, BatchSignature& signature) {
  for (BatchSignature::Entry& entry : signature.entries) {
    const auto read = [&entry, tensor = find_feed(batch, entry.name)->tensor] {
      return entry.value = tensor.to(Device::Cpu).frozen();
    };
    state_of(graph).frames[0].arguments[entry.name] = {entry.type, entry.is_flat, read};
  }
}

Graph build_forward(const Func& model, const Feeds& batch, BatchSignature& signature, const TrainerOptions& options,
                    bool training, Form form, std::optional<Staging> staging) {
  const auto in_form = [&](Graph built) { return form == Form::AsBuilt ? std::move(built) : raise(simplify(built)); };
  const std::vector<InputSpec> inputs = model.inputs();
  refuse_raw_pixels(inputs, batch);
  Graph graph(model.name());
  show_batch(graph, batch, signature);
  const std::optional<Partition> cut = partition(inputs, batch);
  if (training) begin_training(graph, options, cut ? Mode::Statistics::Later : Mode::Statistics::Now);
  if (staging && !cut) set_staging(graph, std::move(*staging));
  if (!training && std::ranges::count(inputs, kSeedInput, &InputSpec::name) > 0) assume_seed(graph, options.seed);
  if (!cut) return in_form(call_model(model, std::move(graph)));

  set_staging(graph, {[&cut](const Inquiry& /*inquiry*/) -> Answer {
                fail(ErrorKind::Unsupported, "it depends on computed data, so the model trains only at batch {}",
                     cut->part_rows);
              }});
  Names mapped;
  if (training) mapped.emplace_back(kKeyInput);
  for (const auto& [name, shape] : cut->inputs) {
    mapped.emplace_back(name);
    Argument& argument = state_of(graph).frames[0].arguments[name];
    argument.type.shape =
        has_shape(argument) ? shape.with(0, cut->part_rows) : Shape{shape.with(0, cut->part_rows).element_count()};
    argument.read = [name = name, &cut]() -> Tensor {
      fail(ErrorKind::Unsupported, "the values of input \"{}\" decide a shape, so the model trains only at batch {}",
           name, cut->part_rows);
    };
  }
  const Graph part = in_form(call_model(model, std::move(graph)));
  require(cut->rows % cut->part_rows == 0 || !has_waiting_batch_norms(part),
          "the model takes {} rows and uses their statistics, so a batch must be a multiple of that, not {}",
          cut->part_rows, cut->rows);
  Graph whole = complete_batch_norms(over_whole_batch(vmap(part, mapped, cut->parts()), *cut));
  return form == Form::AsBuilt ? std::move(whole) : simplify(whole);
}

Func wrapped(const Func& model, std::function<void(Mode&)> prepare, std::function<void(Graph&)> inspect) {
  Func wrapper{model.name(), [model, prepare = std::move(prepare), inspect = std::move(inspect)](Graph& graph) {
                 if (prepare) prepare(mode_of(graph));
                 model.call(graph);
                 std::vector<Frame>& frames = state_of(graph).frames;
                 frames.back().set_outputs(frames.back().returned);
                 if (inspect && !frames.front().is_probe) inspect(graph);
                 mark_size_free(graph);
               }};
  Func::State::of(wrapper).definition->inputs = model.inputs();  // or each new shape would build it once more
  return wrapper;
}

}  // namespace cotan
