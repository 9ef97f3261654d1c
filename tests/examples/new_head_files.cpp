// Writes what the new_head example needs: a classifier fixed at batch 1, and a folder of noisy images of three colours.
#include <cotan/cotan.h>

#include <fstream>

using namespace cotan;

int main(int count, char** words) {
  if (count != 3) return 2;
  Graph g("classifier");
  const Value filters = g.param("filters", Tensor::normal({8, 3, 3, 3}, 1, 0.3));
  const Value features = mean(relu(conv2d(g.input("image", {1, 3, 16, 16}), filters)), {2, 3});
  g.add_output("probabilities", softmax(matmul(features, g.param("head", Tensor::normal({8, 10}, 2)))));
  save_onnx(g, words[1]);

  const char* const colours[] = {"red", "green", "blue"};
  for (int image = 0; image < 60; ++image) {
    const std::filesystem::path folder = std::filesystem::path(words[2]) / colours[image % 3];
    std::filesystem::create_directories(folder);
    std::ofstream file(folder / (std::to_string(image) + ".ppm"), std::ios::binary);
    file << "P6 20 24 255\n";
    const std::vector<float> noise = Tensor::normal({24, 20, 3}, image, 10).to_vector<float>();
    for (int i = 0; i < std::ssize(noise); ++i)
      file.put(static_cast<uint8_t>(noise[i] + (i % 3 == image % 3 ? 180 : 70)));
  }
}
