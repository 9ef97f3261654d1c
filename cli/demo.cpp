// cotan demo: trains a small transformer on text, samples from it, saves it, and runs the saved file on each device.
#include <cotan/cotan.h>
#include <cotan/output_files.h>
#include <fmt/core.h>

#include <cmath>
#include <fstream>
#include <numeric>
#include <random>

#include "json.h"
#include "loss_curve.h"
#include "run_files.h"
#include "shared_flags.h"
#include "terminal.h"

namespace cotan::cli {

/// The README and the docs. The build generates it.
const char* built_in_text();

namespace {

// Sized to learn spelling in some twenty seconds on two cores.
constexpr int64_t kContext = 64;
constexpr int64_t kWidth = 96;
constexpr int64_t kHeads = 3;
constexpr int kLayers = 3;
constexpr int64_t kBatch = 16;
constexpr int64_t kSampleLength = 400;
constexpr double kTemperature = 0.7;

struct Settings {
  std::string text, output;
  int64_t steps = 600, seed = 0;
  SharedFlags shared;
};

struct Corpus {
  Strings alphabet;  ///< Whole UTF-8 characters.
  Ints tokens;
};

Corpus read_corpus(const std::string& path) {
  std::string text = built_in_text();
  if (!path.empty()) {
    std::ifstream file(path, std::ios::binary);
    if (!file || std::filesystem::is_directory(path)) throw Error(ErrorKind::BadFile, path + ": cannot be read");
    text.assign(std::istreambuf_iterator<char>(file), {});
  }
  Corpus corpus;
  std::map<std::string, int64_t> numbers;
  for (size_t start = 0, end = 1; start < text.size(); start = end++) {
    while (end < text.size() && (text[end] & 0xC0) == 0x80) ++end;
    const auto [entry, is_new] = numbers.try_emplace(text.substr(start, end - start), std::ssize(numbers));
    if (is_new) corpus.alphabet.push_back(entry->first);
    corpus.tokens.push_back(entry->second);
  }
  if (std::ssize(corpus.tokens) <= kContext || corpus.alphabet.size() < 2) {
    throw Error(ErrorKind::InvalidArgument,
                fmt::format("{}: the text needs over {} characters, not all the same", path, kContext));
  }
  return corpus;
}

/// A pre-norm transformer with rotary positions, from tokens [batch, kContext] to logits for each next one.
Func transformer(int64_t vocabulary, uint64_t seed) {
  return {"transformer", [=](Graph& g) {
            const auto weight = [&](const std::string& name, const Shape& shape, double deviation) {
              return g.param(name, Tensor::normal(shape, seed + std::hash<std::string>()(name), deviation));
            };
            const auto linear = [&](const Value& x, const std::string& name, int64_t size) {
              const int64_t width = x.shape()[-1];
              return matmul(x, weight(name, {width, size}, 0.5 / std::sqrt(width)));
            };
            const auto norm = [&](const Value& x, const std::string& name) {
              return rms_norm(x, g.param(name, Tensor::full({kWidth}, 1)));
            };
            const Shape pairs{kContext, 1, kWidth / kHeads / 2};
            const Value angles = g.iota(pairs, 0, DType::F32) * exp(g.iota(pairs, 2, DType::F32) * -0.35);

            const Value tokens = g.input("tokens", {Dim("batch"), kContext}, DType::I64);
            Value x = gather(weight("embedding", {vocabulary, kWidth}, 1), tokens);
            for (int i = 0; i < kLayers; ++i) {
              const std::string layer = fmt::format("layer{}.", i);
              const Value normed = norm(x, layer + "attention_norm");
              const auto heads = [&](const char* name) {
                return reshape(linear(normed, layer + name, kWidth), {-1, kContext, kHeads, kWidth / kHeads});
              };
              const Value q = rotary_embedding(heads("query"), cos(angles), sin(angles));
              const Value k = rotary_embedding(heads("key"), cos(angles), sin(angles));
              const Value mixed = attention(q, k, heads("value"), AttentionLayout::BSHD, MaskKind::Causal);
              x = x + linear(reshape(mixed, {-1, kContext, kWidth}), layer + "mix", kWidth);
              const Value hidden = gelu(linear(norm(x, layer + "mlp_norm"), layer + "up", 4 * kWidth));
              x = x + linear(hidden, layer + "down", kWidth);
            }
            g.add_output("logits", linear(norm(x, "final_norm"), "head", vocabulary));
          }};
}

Feeds random_batch(const Corpus& corpus, std::mt19937_64& random) {
  Ints tokens, next;
  for (int64_t row = 0; row < kBatch; ++row) {
    const auto start = corpus.tokens.begin() + static_cast<int64_t>(random() % (corpus.tokens.size() - kContext));
    tokens.insert(tokens.end(), start, start + kContext);
    next.insert(next.end(), start + 1, start + kContext + 1);
  }
  return {{"tokens", Tensor(tokens, {kBatch, kContext})}, {"next", Tensor(next, {kBatch, kContext})}};
}

/// Gives each step's loss.
std::vector<double> train(Trainer& trainer, const Corpus& corpus, int64_t steps, std::mt19937_64& random) {
  constexpr int64_t kStepsBetweenReads = 10;  // reading a loss waits for the device
  ProgressBar bar("training", steps);
  std::vector<StepResult> results;
  for (int64_t step = 1; step <= steps; ++step) {
    results.push_back(trainer.step(random_batch(corpus, random)));
    if (step % kStepsBetweenReads == 0) bar.update(step, fmt::format("loss {:.3f}", results.back().loss()));
  }
  std::vector<double> losses;
  for (const StepResult& result : results) losses.push_back(result.loss());
  return losses;
}

/// Goes on from the start of the corpus.
std::string sample(const Func& model, const Session& session, const Corpus& corpus, std::mt19937_64& random) {
  Ints window(corpus.tokens.begin(), corpus.tokens.begin() + kContext);
  std::string text;
  for (int64_t i = 0; i < kSampleLength; ++i) {
    const auto logits = model.run_on(session, {{"tokens", Tensor(window, {1, kContext})}})[0].to_vector<double>();
    std::vector<double> weights(logits.end() - std::ssize(corpus.alphabet), logits.end());
    const double largest = *std::max_element(weights.begin(), weights.end());
    for (double& weight : weights) weight = std::exp((weight - largest) / kTemperature);
    window.erase(window.begin());
    window.push_back(std::discrete_distribution<int64_t>(weights.begin(), weights.end())(random));
    text += corpus.alphabet[window.back()];
  }
  return text;
}

Func save_and_reload(const Func& model, const std::string& output) {
  if (output.empty()) return load_onnx(to_onnx(model));
  save_onnx(model, output);
  return load_onnx(output);
}

/// The largest difference, as a share of the largest expected value.
double relative_error(const Tensor& actual, const Tensor& expected) {
  const std::vector<double> a = actual.to_vector<double>(), b = expected.to_vector<double>();
  double error = 0, scale = 0;
  for (size_t i = 0; i < b.size(); ++i) {
    error = std::isfinite(a.at(i)) ? std::max(error, std::abs(a[i] - b[i])) : INFINITY;
    scale = std::max(scale, std::abs(b[i]));
  }
  return error / scale;
}

void run_demo(const Settings& settings) {
  constexpr double kTolerance = 1e-3;
  const auto tell = [&](const std::string& lines) {
    for (const std::string& line : split(lines, '\n')) settings.shared.json ? say(line) : print(line);
  };
  const Session session = settings.shared.session();
  RunFiles files;
  files.reads("--text", settings.text);
  files.writes("--output", settings.output);
  if (!settings.output.empty()) check_output(settings.output, {FileKind::Model});
  const Corpus corpus = read_corpus(settings.text);
  std::mt19937_64 random(settings.seed);
  Trainer trainer(transformer(std::ssize(corpus.alphabet), settings.seed), cross_entropy_loss("next"),
                  AdamW{.lr = 6e-3, .beta2 = 0.99},
                  {.device = session.device(),
                   .policy = session.policy(),
                   .threads = session.threads(),
                   .schedule = {settings.steps / 20, Decay::Cosine, settings.steps, 0.05}});
  tell(fmt::format("Training a transformer of {} layers on {} characters of {}, on {}.", kLayers, corpus.tokens.size(),
                   settings.text.empty() ? "cotan's own docs" : settings.text, to_string(session.device())));
  std::fflush(stdout);
  const double start = now();
  const std::vector<double> losses = train(trainer, corpus, settings.steps, random);
  const double seconds = now() - start;
  tell(fmt::format("\nThe loss went from {:.2f} to {:.2f} in {}:\n{}", losses.front(), losses.back(),
                   format_seconds(seconds), join(draw_curve(losses), "\n")));

  const Func model = trainer.model();
  const std::string text = sample(model, session, corpus, random);
  tell("\nA sample of its text:\n" + text);

  const Func reloaded = save_and_reload(model, settings.output);
  tell(fmt::format("\nSaved as ONNX {} and loaded again. Its difference from the trained model:",
                   settings.output.empty() ? "in memory (--output keeps it)" : "in " + settings.output));
  const Feeds probe{{"tokens", random_batch(corpus, random)[0].value.tensor.rows(0, 2)}};
  const Tensor expected = model.run_on(session.device(), probe)[0];
  Json::Fields differences;
  for (const DeviceStatus& status : devices()) {
    if (!status.available) continue;
    const double error = relative_error(reloaded.run_on(status.device, probe)[0], expected);
    tell(fmt::format("  {:<10} {:.1e}", to_string(status.device), error));
    if (!(error < kTolerance))
      throw Error(ErrorKind::Device, "the reloaded model differs on " + to_string(status.device));
    differences.emplace_back(to_string(status.device), error);
  }
  if (!settings.shared.json) return;
  print(Json::object(
            {{"seconds", seconds}, {"losses", losses}, {"sample", text}, {"differences", Json::object(differences)}})
            .text());
}

}  // namespace

Verb demo_verb() {
  auto settings = std::make_shared<Settings>();
  return {.name = "demo",
          .summary = "Train a small transformer on text, save it as ONNX, and run it on each device",
          .example = "cotan demo --text book.txt --steps 3000 --output book.onnx",
          .flags = settings->shared.after({
              {"--text", &settings->text, "FILE", "The text to learn (default: cotan's own docs)"},
              {"--steps", &settings->steps, "N", "Training steps", false, {}, 1},
              {"--seed", &settings->seed, "N", "Seeds the weights, the batches and the sample"},
              {"--output", &settings->output, "FILE", "Keep the trained model as this ONNX file"},
          }),
          .run = [settings] { run_demo(*settings); }};
}

}  // namespace cotan::cli
