// A hash of the weights would not survive quantizing them, and a tuned model differs from its base by less than four
// bits do. So an adapter keeps samples, a line of "KEY NUMBER..." for each, and they are compared by what they are:
//
//   vectors    No format quantizes norms and biases. They must be equal, but for rounding to 16 bits.
//   matrices   Quantized neighbours lie on a grid, also after they were made floats again. The least gap among them
//              bounds its step, and two copies of a weight are within a step of each other.
#include "models/adapters/identity.h"

#include <fmt/ranges.h>

#include <cfloat>
#include <cmath>
#include <sstream>

#include "formats/tensor_formats.h"
#include "ir/stowage.h"

namespace cotan::models {
namespace {

using Numbers = std::vector<float>;

constexpr int64_t kRun = 16;  // neighbours in a row, which every format gives one scale
constexpr int64_t kRows = 2;
constexpr int64_t kVectorSample = 32;
constexpr size_t kMatrices = 48, kVectors = 16;
constexpr size_t kLongestText = 1 << 20;  // cotan writes about 25 kB

constexpr double kBf16Rounding = 0x1p-8, kF16Rounding = 0x1p-11;
constexpr double kNegligible = 1e-6;  // f16's subnormals, and the 1 that GGUF adds to Gemma's norms

/// The first run of each of the first rows.
Numbers runs_of(const Tensor& rows) {
  Numbers numbers;
  for (int64_t row = 0; row < kRows; ++row)
    std::ranges::copy(rows.data<float>().subspan(row * rows.shape()[1], kRun), std::back_inserter(numbers));
  return numbers;
}

/// Empty for a weight that has none, as for one that is too small.
Numbers sample_matrix(const AdapterBase& base, const Site& site) {
  if (site.first_row > 0 || site.rows < kRows || site.weight.shape[1] < kRun) return {};
  const Tensor rows = leading_rows(site.weight, base.params, kRows);
  return rows ? runs_of(rows) : Numbers();
}

Numbers sample_vector(const Tensor& tensor) {
  if (tensor.shape().rank() != 1 || !is_float(tensor.dtype())) return {};
  return Stowage::lease(tensor).to(Device::Cpu).rows(0, std::min(tensor.shape()[0], kVectorSample)).to_vector<float>();
}

/// Adds lines for up to `most` of the keys, which are spread over the layers and over the kinds of module.
void add_lines(std::vector<std::string> keys, size_t most, const std::function<Numbers(const std::string&)>& sample,
               std::string& text) {
  const auto scrambled = [](const std::string& key) {
    uint32_t hash = 0;
    for (const unsigned char letter : key) hash = (hash ^ hash >> 15 ^ letter) * 0x9e3779b1;
    return hash;
  };
  std::ranges::sort(keys, {}, scrambled);
  for (const std::string& key : keys) {
    const Numbers numbers = key.find_first_of(" \n") == std::string::npos ? sample(key) : Numbers();
    if (numbers.empty()) continue;
    text += fmt::format("{} {}\n", key, fmt::join(numbers, " "));
    if (--most == 0) return;
  }
}

/// By what share each number may have been rounded.
double rounding_of(const Numbers& numbers) {
  const Tensor tensor(numbers, {std::ssize(numbers)});
  if (tensor.cast(DType::BF16).to_vector<float>() == numbers) return kBf16Rounding;
  return tensor.cast(DType::F16).to_vector<float>() == numbers ? kF16Rounding : 0;
}

bool vectors_differ(const Numbers& then, const Numbers& now) {
  const double first = rounding_of(then), second = rounding_of(now), share = first == second ? first : first + second;
  return !std::ranges::equal(then, now, [&](double a, double b) {
    return std::abs(a - b) <= share * std::min(std::abs(a), std::abs(b)) + kNegligible;
  });
}

/// Infinite if they are all alike.
double least_gap(std::span<const float> run) {
  Numbers sorted(run.begin(), run.end());
  std::erase_if(sorted, [](float number) { return std::isnan(number); });
  std::ranges::sort(sorted);
  double least = HUGE_VAL;
  for (size_t i = 1; i < sorted.size(); ++i)
    if (sorted[i] > sorted[i - 1]) least = std::min<double>(least, sorted[i] - sorted[i - 1]);
  return least;
}

/// Rounding to a grid errs by 0.29 steps on average, so a whole step is far more than two copies differ by.
bool runs_differ(std::span<const float> then, std::span<const float> now) {
  double squared_distance = 0, squared_size = 0;
  for (int64_t i = 0; i < kRun; ++i) {
    squared_distance += std::pow(then[i] - now[i], 2) / kRun;
    squared_size += std::pow(then[i], 2) / kRun;
  }
  return squared_distance >
         std::pow(least_gap(then), 2) + std::pow(least_gap(now), 2) + squared_size * kBf16Rounding * kBf16Rounding;
}

struct Tally {
  int64_t compared = 0, different = 0;
  std::string example;

  void add(const std::string& key, bool differs) {
    ++compared;
    different += differs;
    if (differs && example.empty()) example = key;
  }
  /// A few may differ in the same model: a GGUF file can have the scale of attention in its queries.
  bool is_other_model() const { return 2 * different > compared; }
};

class Comparison {
 public:
  Comparison(const AdapterBase& base, const AdapterFile& adapter) : base_(base), adapter_(adapter) {
    for (const auto& [module, update] : adapter.updates) updates_[key_of(module)] = &update;
  }

  void add(const std::string& key, const Numbers& then) {
    if (const Site* site = base_.site(key)) {
      if (const Numbers now = sample_matrix(base_, *site); now.size() == then.size()) add_matrix(key, then, now);
    } else if (base_.tensors.contains(key)) {
      const Numbers now = sample_vector(base_.params.at(base_.tensors.at(key)));
      if (now.size() == then.size()) vectors_.add(key, vectors_differ(then, now));
    }
  }

  /// Empty if the model is the same.
  std::string verdict() const {
    constexpr double kLeastExplained = 0.75;  // of the squared distance, which no rounding errors would point along
    if (squared_distance_ > 0 && squared_rest_ < (1 - kLeastExplained) * squared_distance_)
      return "already has this adapter merged into its weights";
    for (const Tally* tally : {&matrices_, &vectors_}) {
      if (tally->is_other_model())
        return fmt::format(
            "is another model than the adapter was trained on: it has the same shapes, but other "
            "weights, as in \"{}\"",
            tally->example);
    }
    return "";
  }

 private:
  void add_matrix(const std::string& key, std::span<const float> then, std::span<const float> now) {
    for (size_t at = 0; at < then.size(); at += kRun)
      matrices_.add(key, runs_differ(then.subspan(at, kRun), now.subspan(at, kRun)));
    if (!updates_.contains(key)) return;
    const auto& [a, b] = *updates_.at(key);
    const Numbers change = runs_of(LowRankUpdate{a, b}.leading_rows(kRows));
    for (size_t i = 0; i < then.size(); ++i) {
      squared_distance_ += std::pow(now[i] - then[i], 2);
      squared_rest_ += std::pow(now[i] - then[i] - change[i] * adapter_.alpha / a.shape()[0], 2);
    }
  }

  const AdapterBase& base_;
  const AdapterFile& adapter_;
  std::map<std::string, const LoraAdapter::Update*> updates_;
  Tally matrices_, vectors_;
  double squared_distance_ = 0, squared_rest_ = 0;  ///< From the samples, and from their sums with the updates.
};

}  // namespace

std::string sample_base(const AdapterBase& base, const AdapterFile& adapter) {
  std::set<std::string> replaced;
  for (const auto& [name, tensor] : adapter.trained) replaced.insert(key_of(name));
  std::vector<std::string> matrices, vectors;
  for (const auto& [key, site] : base.sites)
    if (!site.is_renamed && !replaced.contains(key + ".weight")) matrices.push_back(key);
  for (const auto& [key, param] : base.tensors)
    if (key == key_of(param) && !replaced.contains(key) && (key.ends_with(".weight") || key.ends_with(".bias")))
      vectors.push_back(key);

  std::string text;
  add_lines(matrices, kMatrices, [&](const std::string& key) { return sample_matrix(base, base.sites.at(key)); }, text);
  add_lines(
      vectors, kVectors, [&](const std::string& key) { return sample_vector(base.params.at(base.tensors.at(key))); },
      text);
  return text;
}

void require_same_base(const AdapterBase& base, const AdapterFile& adapter) {
  expect(adapter.base_samples.size() <= kLongestText, "its \"{}\" is past the limit of {} bytes", kBaseSamplesKey,
         kLongestText);
  Comparison comparison(base, adapter);
  std::istringstream lines(adapter.base_samples);
  std::string line;
  for (size_t count = 0; count < kMatrices + kVectors && std::getline(lines, line); ++count) {
    std::istringstream words(line);
    words.imbue(std::locale::classic());
    std::string key;
    words >> key;
    Numbers numbers;
    for (double number = 0; words >> number;)
      numbers.push_back(static_cast<float>(std::clamp<double>(number, -FLT_MAX, FLT_MAX)));
    if (!numbers.empty()) comparison.add(key, numbers);
  }
  const std::string verdict = comparison.verdict();
  expect(verdict.empty(), "\"{}\" {}. To apply it all the same, name {} in ignored_settings (--ignore-setting {})",
         base.name, verdict, kBaseSetting, kBaseSetting);
}

}  // namespace cotan::models
