// A small CNN, trained from scratch to over 90% on Fashion-MNIST.
//   fashion_mnist [FOLDER]   reads the four idx files, by default from where Debian's dataset-fashion-mnist puts them
//   fashion_mnist --short    trains on a tenth of them, once
#include <cotan/cotan.h>
#include <zlib.h>

#include <cmath>
#include <cstdio>

using namespace cotan;

namespace {

Tensor read_idx(const std::string& path, const Shape& shape) {
  Tensor bytes = Tensor::empty(shape, DType::U8);
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rb"), gzclose);
  const long header = shape.rank() == 1 ? 8 : 16;
  if (!file || gzseek(file.get(), header, SEEK_SET) != header ||
      gzfread(bytes.mutable_raw(), bytes.byte_count(), 1, file.get()) != 1) {
    throw std::runtime_error("cannot read " + path + "; install dataset-fashion-mnist");
  }
  return bytes;
}

Feeds read_set(const std::string& prefix, int64_t count) {
  const Tensor images = read_idx(prefix + "-images-idx3-ubyte.gz", {count, 1, 28, 28}).cast(DType::F32);
  for (float& pixel : images.mutable_data<float>()) pixel = (pixel / 255 - 0.286f) / 0.353f;
  return {{"image", images}, {"label", read_idx(prefix + "-labels-idx1-ubyte.gz", {count})}};
}

Value cnn(Graph& g) {
  const auto weight = [&](const std::string& name, const Shape& shape, int64_t inputs) {
    return g.param(name, Tensor::normal(shape, std::hash<std::string>()(name), std::sqrt(1.0 / inputs)));
  };
  const auto block = [&](const Value& x, const std::string& name, int64_t channels) {
    const Value filters = weight(name, {channels, x.shape()[1], 3, 3}, 9 * x.shape()[1]);
    return maxpool2d(relu(batch_norm_layer(conv2d(x, filters, {.padding = {1}}), name + ".norm")), {.window = {2}});
  };
  const auto linear = [&](const Value& x, const std::string& name, int64_t size) {
    return matmul(x, weight(name, {x.shape()[1], size}, x.shape()[1])) + g.param(name + ".bias", Tensor::zeros({size}));
  };
  const Value features = block(block(g.input("image", {Dim("batch"), 1, 28, 28}), "conv1", 32), "conv2", 64);
  return linear(dropout_layer(relu(linear(flatten(features, 1), "hidden", 128)), 0.2, "hidden"), "classes", 10);
}

}  // namespace

int main(int argc, char** argv) try {
  const bool is_short = argc > 1 && argv[1] == std::string("--short");
  const std::string folder = argc > 1 && !is_short ? argv[1] : "/usr/share/datasets/fashion-mnist";
  const Feeds train = read_set(folder + "/train", is_short ? 6000 : 60000);
  const Feeds test = read_set(folder + "/t10k", is_short ? 1000 : 10000);

  Trainer trainer(Func("cnn", cnn), cross_entropy_loss("label"), AdamW{.lr = 2e-3},
                  {.schedule = {.warmup_steps = 20, .decay = Decay::Cosine}});
  double accuracy = 0;
  trainer.fit(train, {.epochs = is_short ? 1 : 3, .batch = 64, .on_epoch = [&](const Progress& progress) {
                        accuracy = *trainer.evaluate(test, {.batch = 250}).accuracy;
                        std::printf("epoch %d: test accuracy %.2f%%\n", static_cast<int>(progress.epoch),
                                    100 * accuracy);
                      }});
  return accuracy >= (is_short ? 0.78 : 0.90) ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
