// Tunes a sentence encoder so that the two texts of each pair come close, and prints the held-out loss before and
// after.
//   contrastive ENCODER.onnx TRAIN.npz HELD_OUT.npz TUNED.onnx, where the data has "a.INPUT" and "b.INPUT" for each
//   input
#include <cotan/cotan.h>

#include <cstdio>

using namespace cotan;

int main(int count, char** words) try {
  if (count != 5) return 2;
  const Func encoder = load_onnx(words[1]);
  const auto embed = [encoder](Graph& g, const std::string& side) {
    std::map<std::string, Value> arguments;
    for (const InputSpec& input : encoder.inputs()) {
      arguments[input.name] = g.input(side + input.name, {Dim("batch"), Dim(side + "length")}, input.dtype);
    }
    const Value mask = unsqueeze(cast(arguments["attention_mask"], DType::F32), {2});
    const Value pooled = sum(encoder.call(g, arguments)[0] * mask, {1});
    return pooled * rsqrt(sum(pooled * pooled, {1}, {.keep_dims = true}));
  };
  const Func pairs("pairs", [embed](Graph& g) { return Values{embed(g, "a."), embed(g, "b.")}; });
  const Loss in_batch_negatives("contrastive", [](Graph& g, const Values& out) {
    return softmax_cross_entropy_with_logits(20 * matmul(out[0], transpose(out[1])), g.iota({out[0].shape()[0]}));
  });

  const Feeds held_out = load_tensors(words[3]).feeds();
  Trainer trainer(pairs, in_batch_negatives, AdamW{.lr = 1e-4});
  const double before = trainer.evaluate(held_out, {.batch = 8}).loss;
  trainer.fit(load_tensors(words[2]).feeds(), {.epochs = 2, .batch = 8});
  std::printf("%f %f\n", before, trainer.evaluate(held_out, {.batch = 8}).loss);
  save_onnx(encoder.with_params(trainer.weights()), words[4]);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
