// Gives an image classifier a new head, and tunes it on a folder that has a subfolder of images for each class.
//   new_head resnet18.onnx photos/ tuned.onnx
#include <cotan/cotan.h>

#define STB_IMAGE_IMPLEMENTATION
#define STBI_ONLY_JPEG
#define STBI_ONLY_PNG
#define STBI_ONLY_PNM
#include <stb_image.h>

#include <cstdio>
#include <set>

using namespace cotan;
namespace fs = std::filesystem;

namespace {

/// The image as [3, height, width], normalised as ImageNet's were. Empty if the file is no image.
std::vector<float> read_image(const fs::path& path, int64_t height, int64_t width) {
  constexpr float kMean[] = {0.485f, 0.456f, 0.406f}, kDeviation[] = {0.229f, 0.224f, 0.225f};
  int columns = 0, rows = 0, channels = 0;
  const std::unique_ptr<uint8_t[], void (*)(void*)> rgb(stbi_load(path.c_str(), &columns, &rows, &channels, 3),
                                                        stbi_image_free);
  std::vector<float> image;
  for (int64_t i = 0; rgb && i < 3 * height * width; ++i) {
    const int64_t c = i / (height * width), y = i / width % height * rows / height, x = i % width * columns / width;
    image.push_back((rgb[(y * columns + x) * 3 + c] / 255.0f - kMean[c]) / kDeviation[c]);
  }
  return image;
}

std::set<fs::path> sorted_entries(const fs::path& folder) { return {fs::directory_iterator(folder), {}}; }

struct Samples {
  std::vector<float> pixels;
  Ints labels;
};

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4) throw std::runtime_error("usage: new_head MODEL.onnx FOLDER TUNED.onnx");
  const Func pretrained = load_onnx(argv[1]);
  const InputSpec input = pretrained.inputs().at(0);
  const auto side = [&](size_t axis) { return input.shape.at(axis).is_dynamic ? 224 : input.shape[axis].size; };

  Samples train, held_out;
  int64_t classes = 0, count = 0;
  for (const fs::path& folder : sorted_entries(argv[2])) {
    if (!fs::is_directory(folder)) continue;
    std::printf("class %d is %s\n", static_cast<int>(classes), folder.filename().c_str());
    for (const fs::path& file : sorted_entries(folder)) {
      const std::vector<float> image = read_image(file, side(2), side(3));
      if (image.empty()) continue;
      Samples& samples = ++count % 5 == 0 ? held_out : train;
      samples.pixels.insert(samples.pixels.end(), image.begin(), image.end());
      samples.labels.push_back(classes);
    }
    ++classes;
  }
  const auto feeds = [&](const Samples& samples) -> Feeds {
    return {{input.name, Tensor(samples.pixels, {std::ssize(samples.labels), 3, side(2), side(3)})},
            {"label", samples.labels}};
  };

  // First the head alone, so that its early errors cannot disturb the features; then everything, gently.
  Func model = with_new_head(pretrained, classes, {.pooling = Pooling::Mean});
  for (const bool head_only : {true, false}) {
    Trainer trainer(model, cross_entropy_loss("label"), AdamW{.lr = head_only ? 1e-2 : 1e-4},
                    {.train_only = {head_only ? "new_head.*" : "*"}});
    trainer.fit(feeds(train), {.epochs = 3, .batch = 16});
    std::printf("%s: held-out accuracy %.0f%%\n", head_only ? "head" : "whole model",
                100 * *trainer.evaluate(feeds(held_out)).accuracy);
    model = trainer.model();
  }
  save_onnx(model, argv[3]);
  std::printf("saved %s\n", argv[3]);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
