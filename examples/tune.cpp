// Tunes a model on chats, a table or a folder of pictures, saves it, and asks it something.
//   tune smol-q4_0.gguf chats.jsonl tuned.gguf "What is our refund policy?"
//   tune all-MiniLM-L6-v2 reviews.csv topics.onnx "The parcel never came" review topic
//   tune dinov2-small photos/ birds.onnx robin.jpg
#include <cotan/cotan.h>
#include <cotan/tuning.h>

#include <iostream>

using namespace cotan;

namespace {

struct Arguments {
  std::filesystem::path model, data, output;
  std::string question;
};

TrainOptions telling(TrainOptions options) {
  options.on_remark = [](const std::string& remark) { std::cout << remark << '\n'; };
  options.on_epoch = [](const EpochReport& it) { std::cout << "epoch " << it.epoch << ": loss " << it.loss << '\n'; };
  return options;
}

void teach(const Pipeline& model, const Arguments& given) {
  train(model, given.data, telling({.trainer = {.lora = {.rank = 8}}, .adapter_output = given.output}));
  Generator chat(load_language_model(given.model, {.adapter = given.output}));
  std::cout << "answer: " << chat.reply(given.question).text << '\n';
}

void classify(const Pipeline& model, const Arguments& given, const DataOptions& columns) {
  const Tuning tuning = train(model, given.data, telling({.data = columns, .output = given.output}));
  const Pipeline tuned = load_pipeline(given.output);
  const Prediction answer = is_directory(given.data) ? predict(tuned, examples_of_pictures({given.question}, tuned))[0]
                                                     : predict(tuned, given.question);
  std::cout << "kept epoch " << tuning.report().kept_epoch << "\nanswer: " << answer.label << '\n';
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 5 && argc != 7)
    throw std::runtime_error("usage: tune MODEL DATA OUTPUT QUESTION [TEXT_COLUMN TARGET_COLUMN]");
  const Arguments given{argv[1], argv[2], argv[3], argv[4]};
  const Pipeline model = load_pipeline(given.model);
  if (argc == 7) {
    classify(model, given, {.text = {argv[5]}, .target = {argv[6]}});
  } else {
    model.is_decoder() ? teach(model, given) : classify(model, given, {});
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
