// The C++ that version 0.1's manual and examples show. It needs the files that package.py leaves in the working folder.
#include <cotan/cotan.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>

using namespace cotan;

namespace {

#define CHECK(...) ((__VA_ARGS__) ? void() : (std::printf("line %d: %s\n", __LINE__, #__VA_ARGS__), std::abort()))

bool holds(const Tensor& tensor, const std::vector<float>& wanted) {
  const std::vector<float> found = tensor.to_vector<float>();
  return std::ranges::equal(found, wanted, [](float x, float y) { return std::abs(x - y) < 1e-4; });
}

void graphs_and_transforms() {
  Graph g("squares");
  const Value x = g.input("x", {2}), w = g.param("w", Tensor({1.F, 2.F}, {2}));
  g.set_outputs({x * x * w});
  const auto last_of = [](const Graph& graph, const Feeds& feeds) {
    return Session(Device::Cpu).compile(graph).run(feeds).back();
  };
  const Feeds point{{"x", {3, 4}}}, direction{point[0], {"tangent.x", {1, 1}}};
  CHECK(holds(last_of(grad_with_loss(g, {x}, {.output = "output0"}), {point[0], {"d_output", {1, 2}}}), {6, 32}));
  CHECK(holds(last_of(decompose_backward_ops_except(grad_with_loss(g, {"w"}), {}), point), {9, 16}));
  CHECK(holds(last_of(jvp(g, {"x"}), direction), {6, 16}) && holds(last_of(hvp(g, {"x"}), direction), {2, 4}));
  CHECK(holds(last_of(jacobian(g, {"x"}), point), {6, 0, 0, 16}));
  CHECK(holds(last_of(vmap(g, {"x"}, 2), {{"x", {1, 2, 3, 4}}}), {1, 8, 9, 32}));

  const auto straight_through = [](const Values&, const Value&, const Value& cotangent) { return Values{cotangent}; };
  g.set_outputs({custom_gradient(round(x), {x}, straight_through)});
  CHECK(holds(last_of(grad_with_loss(g, {x}), point), {1, 1}));
}

void compiled_graphs() {
  Graph counter;
  const Value count = counter.param("count", {});
  counter.update(count, count + 1);
  counter.set_outputs({count * 2});
  CompiledGraph compiled = Session(Device::Cpu).compile(counter);
  compiled.set_param("count", {5});
  const std::vector outputs{Tensor::zeros({})};
  compiled.run({}, outputs);
  CHECK(holds(outputs[0], {10}) && holds(compiled.run({})[0], {12}) && compiled.plan().arena_bytes < 1 << 20);
  try {
    compiled.run({{"absent", {1}}});
    CHECK(false);
  } catch (const JobError&) {
    CHECK(false);
  } catch (const Error&) {
    CHECK(this_rank() == 0 && rank_count() == 1);
  }
}

void layers() {
  const auto result = [](const auto& build) { return Func("layer", build).run()[0]; };
  const auto image = [](Graph& g) { return reshape(g.iota({16}, 0, DType::F32), {1, 1, 4, 4}); };
  CHECK(holds(result([=](Graph& g) { return flatten(maxpool2d(image(g), {.window = {2, 2}}), 1); }), {5, 7, 13, 15}));
  CHECK(holds(
      result([=](Graph& g) { return conv2d(image(g), g.param("w", Tensor({2.F}, {1, 1, 1, 1})), {.stride = {2, 2}}); }),
      {0, 4, 16, 20}));
  CHECK(holds(result([=](Graph& g) {
                const Value v = reshape(g.iota({3}, 0, DType::F32), {1, 3, 1, 1});
                return attention(v * 0, v, v, AttentionLayout::BSHD, MaskKind::Causal);
              }),
              {0, 0.5, 1}));
  CHECK(holds(result([=](Graph& g) { return sum(softmax(silu(gelu(relu(image(g))))), {-1}); }), {1, 1, 1, 1}));
}

void funcs() {
  const Func f = Func("f", [](Graph& g) {
                   const Value x = g.input("x", {Dim("batch")});
                   return x * x * g.param("w", {});
                 }).with_param("w", {3});
  const Feeds x{{"x", {1, 2}}};
  CHECK(holds(f.run(x)[0], {3, 12}) && holds(f.with_params({{"w", {1}}}).run_on(Device::Cpu, x)[0], {1, 4}));
  CHECK(holds(f.run_sharded(std::vector{Device::Cpu, Device::Cpu}, x, {.shares = {1, 1}})[0], {3, 12}));
  CHECK(holds(f.grad({"w"}).run(x)[0], {5}) &&
        holds(f.vmap({"x"}).run({{"x", Tensor({1.F, 1.F}, {2, 1})}})[0], {3, 3}));
  const Func twice("twice", [f](Graph& g) { return f.call(g, {{"x", f.call(g)[0]}}); });
  CHECK(holds(twice.run(x)[0], {27, 432}));
  set_cache_limit(1 << 30);
  clear_cache();

  save_onnx(f, "f.onnx"), save_onnx(f.graph(x), "graph.onnx");
  for (const Func& loaded : {load_onnx("f.onnx", {.trainable = {"w"}, .map_files = true}), load_onnx("graph.onnx"),
                             load_onnx(to_onnx(f)).with_outputs({"output0"})})
    CHECK(holds(loaded.run(x)[0], {3, 12}));
  save_coreml(f.graph(x), "f.mlpackage");
  CHECK(std::filesystem::exists("f.mlpackage/Manifest.json"));
}

Func network() {
  return {"network", [](Graph& g) {
            Value x = matmul(g.input("x", {Dim("batch"), 4}), g.param("w", Tensor::normal({4, 4}, 1)));
            x = dropout_layer(batch_norm_layer(x, "norm"), 0.1, "dropout");
            if (is_training(g)) x = x + random_normal(random_key(g, "noise"), x.shape()) / 100;
            return matmul(gelu(x), g.param("head", Tensor::normal({4, 4}, 2)));
          }};
}

void expect_to_learn(Trainer trainer, const Feeds& batch) {
  const double first = trainer.step(batch).loss();
  for (int step = 0; step < 30; ++step) CHECK(!trainer.step(batch).skipped());
  CHECK(trainer.step(batch).loss() < first);
}

void losses_and_optimizers(const Feeds& data) {
  const Optimizer rmsprop("rmsprop", 1e-2, [](ParamStep& p) {
    const Value square = p.keep("square", 0.99 * p.state("square") + 0.01 * p.gradient * p.gradient);
    return p.param - p.lr * p.gradient / (sqrt(square) + 1e-8);
  });
  for (const Optimizer& optimizer :
       std::vector<Optimizer>{rmsprop, SGD{.lr = 0.1, .momentum = 0.5, .nesterov = true}, AdamW{.lr = 0.1}})
    expect_to_learn({network(), cross_entropy_loss("y"), optimizer}, data);

  const Loss absolute("absolute",
                      [](Graph& g, const Values& out) { return abs(out[0] - g.input("y", out[0].shape())); });
  for (const Loss& loss : {mse_loss("y"), bce_loss("y"), absolute})
    expect_to_learn({network(), loss, AdamW{.lr = 0.1}}, {data[0], {"y", Tensor::zeros({4, 4})}});
  const Func bigrams("bigrams", [](Graph& g) {
    const Value tokens = g.input("y", {1, 4});
    return matmul(reshape(tokens, {1, 4, 1}), g.param("table", Tensor::zeros({1, 3})));
  });
  expect_to_learn({bigrams, next_token_loss("y"), AdamW{.lr = 0.1}}, {{"y", {0, 1, 2, 0}}});
  expect_to_learn({with_new_head(network(), 3),
                   cross_entropy_loss("y"),
                   AdamW{.lr = 0.1},
                   {.devices = {Device::Cpu, Device::Cpu}, .shares = {1, 1}}},
                  data);
}

void trainers(const Feeds& data) {
  Trainer trainer(network(), cross_entropy_loss("y"), AdamW{.lr = 1e-4},
                  {.device = Device::Cpu,
                   .seed = 1,
                   .schedule = {.warmup_steps = 1, .decay = Decay::Cosine},
                   .clip_norm = 1,
                   .train_only = {"w"},
                   .freeze = {"norm*"},
                   .unfreeze = {"head"},
                   .lora = {.rank = 2, .alpha = 4},
                   .update_statistics = true,
                   .recompute = true,
                   .across_ranks = false});
  int calls = 0;
  const auto count = [&](const Progress& at) { calls += at.epoch > 0 && at.step > 0 && at.result.loss() > 0; };
  CHECK(trainer.fit(data, {.epochs = 3, .batch = 4, .checkpoint = "run", .on_step = count, .on_epoch = count}));
  CHECK(calls == 6 && trainer.steps() == 3 && trainer.workers()[0].share == 1 && trainer.evaluate(data).accuracy);
  trainer.set_lr(0.5);
  trainer.save_checkpoint("saved.safetensors");
  save_onnx(trainer.model(), "trained.onnx");
  CHECK(holds(load_onnx("trained.onnx").run({data[0]})[0],
              network().with_params(trainer.weights()).run({data[0]})[0].to_vector<float>()));
}

}  // namespace

int main() {
  for (const auto part : {graphs_and_transforms, compiled_graphs, layers, funcs}) part();
  const Feeds data = load_tensors("data.npz").feeds();
  losses_and_optimizers(data);
  trainers(data);
}
