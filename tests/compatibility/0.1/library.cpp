// All of version 0.1's C++ interface but the ops. It writes its files to the working folder.
#include <cotan/cotan.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>

using namespace cotan;

namespace {

#define CHECK(...) ((__VA_ARGS__) ? void() : (std::printf("line %d: %s\n", __LINE__, #__VA_ARGS__), std::abort()))

bool holds(const Tensor& tensor, const std::vector<float>& expected) {
  return std::ranges::equal(tensor.to_vector<float>(), expected,
                            [](float a, float b) { return std::abs(a - b) < 1e-4; });
}

void types_and_tensors() {
  using enum DType;
  std::string names;
  for (const DType dtype : {F32, F16, BF16, F64, Bool, I8, I16, I32, I64, U8, U16, U32, U64}) names += to_string(dtype);
  CHECK(names == "f32f16bf16f64booli8i16i32i64u8u16u32u64");
  CHECK(is_float(BF16) && is_integer(U8) && !is_signed_integer(U8) && size_of(I16) == 2 && dtype_of<int>() == I32);
  CHECK(Scalar(2.5).as<int>() == 2 && Scalar(2).dtype() == I64 && to_string(Scalar(2)) == "2");
  const Shape shape{2, 3};
  CHECK(shape.rank() == 2 && shape[-1] == 3 && shape.with(0, 4).element_count() == 12 &&
        shape.to_vector() == Ints{2, 3});
  CHECK(kMaxRank >= 8 && to_string(shape) == "[2,3]" && to_string(Dims{Dim("batch"), 3}) == "[batch,3]");

  const Tensor x({1.F, 2.F, 3.F, 4.F, 5.F, 6.F}, shape);
  CHECK(x && !Tensor() && x.type() == TensorType{shape, F32} && x.byte_count() == 24 && x.device() == Device::Cpu);
  CHECK(x.rows(1, 2).reshape({3}).cast(I32).data<int>()[2] == 6 && x.to(Device::Cpu).raw() == x.mutable_raw());
  CHECK(x.is_writable() && !x.frozen().is_writable() && x.clone().raw() != x.raw() && !to_string(x).empty());
  float own = 0;
  Tensor::wrap(&own, {{}, F32}).mutable_data<float>()[0] = Tensor::full({}, 7).item<float>();
  CHECK(own == 7 && holds(Tensor::zeros({2}), {0, 0}) && Tensor::empty({3}, U8).dtype() == U8);

  const TensorFile file{.tensors = {{"x", x}}, .metadata = {{"key", "value"}}};
  save_tensors(file, "x.safetensors");
  save_npy(x, "x.npy");
  CHECK(load_tensors("x.safetensors", {.map_files = true}).metadata == file.metadata &&
        load_npy("x.npy").shape() == shape);
  CHECK(load_tensors(to_safetensors(file)).feeds()[0].name == "x" &&
        load_tensors(to_npz({file.tensors})).tensors.size() == 1);
  CHECK(holds(load_npy(to_npy(x)), {1, 2, 3, 4, 5, 6}));
}

Graph squares() {
  Graph g("squares");
  const Value x = g.input("x", {2}),
              w = g.param("w", {2}, DType::F32, {.trainable = true, .aliases = {"a"}, .note = "n"});
  const NameScope scope(g, "square");
  const Value y = x * x * w + g.input("shift", {}, DType::F32, {.fill = 0});
  g.label("inner", y);
  g.bind(w, {1, 2});
  g.add_output("y", y);
  CHECK(&y.graph() == &g && y.node().name == "square" && y.rank() == 1 && g.value(y.id()).type() == g.type(y.id()));
  return g;
}

void graphs_and_transforms() {
  const Graph g = squares();
  verify(g);
  CHECK(g.name() == "squares" && g.inputs()[0].name == "x" && g.params()[0].note == "n" && g.outputs()[0].name == "y");
  const Node& last = g.nodes()[g.find("inner").id().node];
  CHECK(last.kind == OpKind::Add && to_string(last.kind) == "add" && last.operands.size() == 2 &&
        last.results.size() == 1);
  CHECK(!to_string(g).empty() && to_dot(g).starts_with("digraph") && count_flops(g) == 0);

  const auto last_of = [](const Graph& graph, const Feeds& feeds) {
    return Session(Device::Reference).compile(graph).run(feeds).back();
  };
  const Feed x{"x", {3, 4}}, tangent{"tangent.x", {1, 1}};
  CHECK(holds(last_of(grad_with_loss(g, {"x"}, {.output = "y"}), {x, {"d_output", {1, 2}}}), {6, 32}));
  CHECK(holds(last_of(decompose_backward_ops_except(grad_with_loss(g, {"w"}), {OpKind::ReluBackward}), {x}), {9, 16}));
  CHECK(holds(last_of(jvp(g, {"x"}), {x, tangent}), {6, 16}) && holds(last_of(hvp(g, {"x"}), {x, tangent}), {2, 4}));
  CHECK(holds(last_of(jacobian(g, {"x"}), {x}), {6, 0, 0, 16}));
  CHECK(holds(last_of(vmap(g, {"x"}, 2), {{"x", {1, 2, 3, 4}}}), {1, 8, 9, 32}));

  Graph custom;
  const Value input = custom.input("x", {2});
  const auto straight_through = [](const Values&, const Value&, const Value& dy) { return Values{dy}; };
  custom.set_outputs({custom_gradient(round(input), {input}, straight_through)});
  CHECK(holds(last_of(grad_with_loss(custom, {input}), {x}), {1, 1}) &&
        holds(known_value(custom.full({}, 2) + 1), {3}));
}

void sessions() {
  const Session session =
      Session(Device::Cpu).with_policy(PrecisionPolicy::Tf32).with_threads(1).with_compute_units(ComputeUnits::All);
  CHECK(session.device().kind == DeviceKind::Cpu && session.policy() == parse_policy("tf32") &&
        session.threads() == 1 && session.compute_units() == ComputeUnits::All);
  Graph counter;
  const Value count = counter.param("count", Tensor::zeros({}));
  counter.update(count, count + 1);
  counter.set_outputs({count * 2});
  CompiledGraph compiled = session.compile(counter);
  compiled.set_param("count", {5});
  const std::vector outputs{Tensor::empty({})};
  compiled.run({}, outputs);
  CHECK(holds(outputs[0], {10}) && holds(compiled.param(count), {6}) && counter.updates()[0].param == count.id());
  CHECK(compiled.device() == Device::Cpu && compiled.output_names()[0] == "output0" &&
        compiled.output_types().size() == 1);
  const Plan plan = compiled.plan();
  const Plan::Step step = compiled.profile().steps[0];
  CHECK(plan.arena_bytes + plan.hoisted_bytes < 1 << 20 && !step.kernel.empty() &&
        step.start_seconds + step.seconds >= 0 && step.nodes.size() + step.operands.size() + step.results.size() > 0);

  std::string names;
  for (const Device device : {Device::Cpu, Device::Reference, Device::Cuda, Device::Gpu, Device::Metal, Device::Mlx,
                              Device::Ane, Device::Auto})
    names += to_string(device);
  for (const PrecisionPolicy policy :
       {PrecisionPolicy::AlwaysF32, PrecisionPolicy::AutoMixed, PrecisionPolicy::AutoMixedBf16, PrecisionPolicy::F64})
    names += to_string(policy);
  CHECK(names == "cpureferencecudagpumetalmlxaneautof32mixedmixed-bf16f64" &&
        parse_device("cuda:1") == Device::Cuda.with_index(1));
  const DeviceStatus cpu = devices()[0];
  CHECK(cpu.device.index == 0 && cpu.available && !cpu.emulated && !cpu.detail.empty() && is_available(Device::Cpu));
  CHECK(supports(Device::Ane, OpKind::ReluBackward) && supports_graph(Device::Cuda, counter));
  const auto refused = first_unsupported_op(Device::Ane, squares(), PrecisionPolicy::F64);
  CHECK(refused && refused->node == 0 && refused->kind == OpKind::Input && refused->name == "x" &&
        !refused->reason.empty());
  try {
    compiled.run({{"absent", {1}}});
    CHECK(false);
  } catch (const JobError&) {
    CHECK(false);
  } catch (const Error& error) {
    CHECK(error.kind() == ErrorKind::InvalidArgument && this_rank() == 0 && rank_count() == 1);
  }
}

void funcs() {
  const Func f = Func("f",
                      [](Graph& g) {
                        const Value x = g.input("x", {Dim("batch")});
                        g.label("square", x * x);
                        return x * x * g.param("w", {});
                      })
                     .with_param("w", {1})
                     .with_params({{"w", {3}}});
  const Feeds x{{"x", {1, 2}}}, with_tangent{x[0], {"tangent.x", {1, 1}}};
  const InputSpec input = f.inputs()[0];
  CHECK(f.name() == "f" && input.name == "x" && input.shape[0].is_dynamic && input.dtype == DType::F32 &&
        !input.is_optional);
  CHECK(holds(f.run(x)[0], {3, 12}) && holds(f.with_outputs({"square"}).run_on(Device::Cpu, x)[0], {1, 4}));
  CHECK(holds(f.run_sharded(std::vector{Device::Cpu, Device::Reference}, x, {.shares = {1, 1}, .inputs = {"x"}})[0],
              {3, 12}));
  CHECK(holds(f.grad({"w"}).run(x)[0], {5}) && holds(f.value_and_grad({"x"}).run(x)[1], {6, 12}));
  CHECK(holds(f.jvp({"x"}).run(with_tangent)[1], {6, 12}) && holds(f.hvp({"x"}).run(with_tangent).back(), {6, 6}));
  CHECK(holds(f.jacobian({"w"}).run(x).back(), {1, 4}) &&
        holds(f.vmap({"x"}).run({{"x", Tensor::full({2, 1}, 1)}})[0], {3, 3}));
  const Func twice("twice", [f](Graph& g) { return f.call(g, {{"x", f.call(g)[0]}}); });
  CHECK(holds(twice.run(x)[0], {27, 432}) && cache_bytes() > 0);
  set_cache_limit(1 << 30);
  clear_cache();

  const Graph graph = f.graph({}, {{"batch", 2}});
  save_onnx(f, "f.onnx"), save_onnx(graph, "graph.onnx");
  for (const Func& loaded : {load_onnx("f.onnx", {.trainable = {"w"}, .map_files = true}), load_onnx("graph.onnx"),
                             load_onnx(to_onnx(f)), load_onnx(to_onnx(graph))})
    CHECK(holds(loaded.run(x)[0], {3, 12}));
  save_coreml(graph, "f.mlpackage", {.policy = PrecisionPolicy::AutoMixed, .inputs = {"w"}});
  CHECK(std::filesystem::exists("f.mlpackage/Manifest.json"));
}

Func network() {
  return {"network", [](Graph& g) {
            Value x = matmul(g.input("x", {Dim("batch"), 4}), g.param("w", Tensor::normal({4, 4}, 1)));
            x = dropout_layer(batch_norm_layer(x, "norm", {.eps = 1e-3, .momentum = 0.2, .frozen = false}), 0.1,
                              "dropout");
            if (is_training(g)) x = x + random_normal(random_key(g, "noise"), x.shape()) / 100;
            return matmul(tanh(x), g.param("head", Tensor::normal({4, 4}, 2)));
          }};
}
const Feeds& data() {
  static const Feeds feeds{{"x", Tensor::normal({4, 4}, 3)}, {"y", Tensor(Ints{0, 1, 2, 0}, {4})}};
  return feeds;
}

void expect_to_learn(Trainer trainer, const Feeds& batch = data()) {
  const double first = trainer.step(batch).loss();
  for (int step = 0; step < 30; ++step) CHECK(!trainer.step(batch).skipped());
  CHECK(trainer.step(batch).loss() < first);
}

void losses_and_optimizers() {
  const Loss labels = cross_entropy_loss("y", {.ignore_index = -1, .label_smoothing = 0.1});
  const Optimizer own(
      "own", 0.1, [](ParamStep& p) { return p.param - p.lr * p.keep("sum", p.state("sum") + p.gradient) / p.count; });
  for (const Optimizer& optimizer :
       std::vector<Optimizer>{own, SGD{.lr = 0.1, .momentum = 0.5, .nesterov = true, .weight_decay = 0},
                              Adam{.lr = 0.1, .beta1 = 0.8, .beta2 = 0.9, .eps = 1e-6, .weight_decay = 0},
                              AdamW{.lr = 0.1, .beta1 = 0.8, .beta2 = 0.9, .eps = 1e-6, .weight_decay = 0},
                              Lion{.lr = 0.02, .beta1 = 0.8, .beta2 = 0.9, .weight_decay = 0},
                              Muon{.lr = 0.1, .momentum = 0.9, .weight_decay = 0, .adamw_for = {"head"}}})
    expect_to_learn({network(), labels, optimizer});

  const Loss absolute("absolute",
                      [](Graph& g, const Values& out) { return abs(out[0] - g.input("y", out[0].shape())); });
  const Loss terms("terms", [](Graph& g, const Values& out) {
    return LossTerms{.sum = sum(abs(out[0] - g.input("y", out[0].shape()))), .count = g.full({}, 1), .correct = {}};
  });
  for (const Loss& loss : {mse_loss("y"), bce_loss("y"), absolute, terms})
    expect_to_learn({network(), loss, Adam{0.1}}, {data()[0], {"y", Tensor::full({4, 4}, 1)}});
  const Func bigrams("bigrams", [](Graph& g) {
    return gather(g.param("table", Tensor::zeros({3, 3})), g.input("y", {1, 4}, DType::I64));
  });
  expect_to_learn({bigrams, next_token_loss("y"), Adam{0.1}}, {{"y", {0, 1, 2, 0}}});
  expect_to_learn({with_new_head(network(), 3, {.pooling = Pooling::None, .seed = 1}),
                   labels,
                   Adam{0.1},
                   {.devices = {Device::Cpu, Device::Cpu}, .shares = {1, 1}}});
}

void trainers() {
  const TrainerOptions options{
      .device = Device::Cpu,
      .policy = PrecisionPolicy::AlwaysF32,
      .threads = 1,
      .seed = 1,
      .schedule = {.warmup_steps = 1, .decay = Decay::Linear, .decay_steps = 10, .decay_to = 0.5},
      .clip_norm = 1,
      .accumulate = 2,
      .train_only = {"w"},
      .freeze = {"norm*"},
      .unfreeze = {"head"},
      .lora = {.rank = 2, .alpha = 4},
      .update_statistics = true,
      .recompute = true,
      .across_ranks = false};
  CHECK(options.schedule.factor(100) == 0.5);
  Trainer trainer(network(), cross_entropy_loss("y"), AdamW{}, options),
      resumed(network(), cross_entropy_loss("y"), AdamW{}, options);
  int calls = 0;
  const auto count = [&](const Progress& at) {
    calls += at.epoch > 0 && at.step <= at.total_steps && at.samples == 4 && at.lr > 0 && at.result.loss() > 0;
  };
  CHECK(trainer.fit(data(), {.epochs = 3,
                             .batch = 2,
                             .shuffle = false,
                             .checkpoint = "run",
                             .checkpoint_seconds = 60,
                             .stop = {},
                             .on_step = count,
                             .on_epoch = count}));
  CHECK(calls == 6 && trainer.steps() == 3 && trainer.device() == Device::Cpu && !trainer.weights().empty());
  const TrainedParam param = trainer.trained()[0];
  const Worker worker = trainer.workers()[0];
  CHECK(!param.name.empty() && param.type.dtype == DType::F32 && worker.rank == 0 && worker.share == 1 &&
        !worker.uses_nccl);
  trainer.save_checkpoint("saved.safetensors");
  resumed.load_checkpoint("saved.safetensors");
  resumed.load_checkpoint(trainer.save_checkpoint());
  const Metrics metrics = trainer.evaluate(data(), {.batch = 2, .stop = {}});
  CHECK(metrics.accuracy && std::abs(metrics.loss - resumed.evaluate(data()).loss) < 1e-5);
  trainer.set_lr(0.5);
  CHECK(!trainer.prepare(data()).steps.empty() && !trainer.profile(data()).steps.empty() &&
        !trainer.step_graph(data()).updates().empty());
  CHECK(trainer.model().run({data()[0]})[0].shape() == Shape{4, 4});
}

}  // namespace

int main() {
  for (const auto part : {types_and_tensors, graphs_and_transforms, sessions, funcs, losses_and_optimizers, trainers})
    part();
}
