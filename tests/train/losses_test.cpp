// The built-in losses read what an output holds, and where its classes are, from the graph.
#include "train/models.h"

namespace cotan::training_test {
namespace {

using Ending = std::function<Value(const Value&)>;

double loss_of(const Func& model, const Loss& loss, const Feeds& data) {
  return Trainer(model, loss, SGD{}, {.device = Device::Cpu}).evaluate(data).loss;
}
std::vector<double> output_of(const Func& model, const Feeds& data) {
  return model.run({data[0]})[0].to_vector<double>();
}
Func ending_in(const Ending& ending) {
  return mlp(Dim("batch"), nullptr, [=](const Value& z) { return ending(z * 4); });
}
Value second_head(const Value& z) { return dense(z, "other", 3); }

/// The mean of -log(p) at the labels, for rows of three.
double surprise(const std::vector<double>& probabilities, const Feeds& data) {
  double total = 0;
  const Ints labels = data[1].value.tensor.to_vector<int64_t>();
  for (size_t row = 0; row < labels.size(); ++row) total -= std::log(probabilities[row * 3 + labels[row]]);
  return total / labels.size();
}

TEST(Losses, CrossEntropyScoresProbabilitiesBehindAnyArithmetic) {
  const std::vector<Ending> endings{
      [](auto& z) { return clip(softmax(z), 0.02, 0.98); },
      [](auto& z) { return (softmax(z) + softmax(second_head(z))) / 2; },
      [](auto& z) { return exp(z) / sum(exp(z), {1}, {true}); },
      [](auto& z) { return exp(log_softmax(z)); },
      [](auto& z) { return softmax(z) * 0.7 + 0.1; },
      [](auto& z) { return sigmoid(z) / sum(sigmoid(z), {1}, {true}); },
      [](auto& z) {
        const Value gate = sigmoid(dense(z, "gate", 1));
        return gate * softmax(z) + (1 - gate) * softmax(second_head(z));
      },
      [](auto& z) {
        const Value experts = stack({softmax(z), softmax(second_head(z))}, 1);
        return squeeze(matmul(unsqueeze(softmax(dense(z, "gate", 2)), {1}), experts), {1});
      },
  };
  for (const int64_t rows : {1, 3, 16}) {
    for (size_t i = 0; i < endings.size(); ++i) {
      const Func model = ending_in(endings[i]);
      const Feeds data = samples(rows);
      const double expected = surprise(output_of(model, data), data);
      EXPECT_NEAR(loss_of(model, cross_entropy_loss("y"), data), expected, 1e-4) << i;
      if (i == 0) continue;  // only probabilities that add up exactly stay the same when they are normalised
      const Func logarithms = ending_in([&](auto& z) { return log(endings[i](z)); });
      EXPECT_NEAR(loss_of(logarithms, cross_entropy_loss("y"), data), expected, 1e-4) << i;
      const Func percent = ending_in([&](auto& z) { return endings[i](z) * 100; });
      EXPECT_NEAR(loss_of(percent, cross_entropy_loss("y"), data), expected, 1e-4) << i;
    }
  }
}

TEST(Losses, CrossEntropyScoresSigmoidsByTheirShareOfTheSum) {
  const Feeds data = samples(8);
  const Func shares = ending_in([](auto& z) { return sigmoid(z) / sum(sigmoid(z), {1}, {true}); });
  EXPECT_NEAR(loss_of(ending_in([](auto& z) { return sigmoid(z); }), cross_entropy_loss("y"), data),
              surprise(output_of(shares, data), data), 1e-5);
}

TEST(Losses, BoundedOrGatedLogitsStayLogits) {
  const std::vector<Ending> endings{
      [](auto& z) { return relu(z); },
      [](auto& z) { return clip(z, 0, 6); },
      [](auto& z) { return tanh(z) * 3; },
      [](auto& z) { return z * sigmoid(z); },
      [](auto& z) { return -(z * z); },
      [](auto& z) { return relu(z) * 1e-4; },
      [](auto& z) { return dense(softmax(z), "after", 3); },
      [](auto& z) { return matmul(softmax(z), abs(weight(z.graph(), "positive", {3, 3})) / 4); },
  };
  const Feeds data = samples(8);
  for (size_t i = 0; i < endings.size(); ++i) {
    const Func probabilities = ending_in([&](auto& z) { return softmax(endings[i](z)); });
    EXPECT_NEAR(loss_of(ending_in(endings[i]), cross_entropy_loss("y"), data),
                surprise(output_of(probabilities, data), data), 1e-4)
        << i;
  }
}

TEST(Losses, BceScoresTheProbabilitiesThatTheModelGives) {
  const std::vector<Ending> endings{
      [](auto& z) { return softmax(z); },
      [](auto& z) { return clip(sigmoid(z), 0.01, 0.99); },
      [](auto& z) { return 1 / (1 + exp(-z)); },
      [](auto& z) { return (tanh(z / 2) + 1) / 2; },
      [](auto& z) { return slice(softmax(concat({z, second_head(z)}, 1)), 1, {0, 3}); },
      [](auto& z) { return concat({1 - sigmoid(slice(z, 1, {0, 1})), sigmoid(slice(z, 1, {1, 3}))}, 1); },
  };
  for (size_t i = 0; i < endings.size(); ++i) {
    Feeds data = samples(8);
    const std::vector<double> p = output_of(ending_in(endings[i]), data);
    std::vector<float> truth;
    double expected = 0;
    for (const double each : p) {
      truth.push_back(each > 0.5);
      expected -= std::log(each > 0.5 ? each : 1 - each) / p.size();
    }
    data[1].value = Tensor(truth, {8, 3});
    const std::vector<Ending> forms{endings[i], [&](auto& z) { return log(endings[i](z)); }};
    for (const Ending& form : forms) {
      const Metrics metrics = Trainer(ending_in(form), bce_loss("y"), SGD{}).evaluate(data);
      EXPECT_NEAR(metrics.loss, expected, 1e-4) << i;
      EXPECT_EQ(metrics.accuracy, 1) << i;
    }
  }
}

TEST(Losses, BceTakesNegatedDistancesForLogits) {
  const Feeds data{samples(8)[0], {"y", Tensor::full({8, 3}, 1)}};
  EXPECT_NEAR(loss_of(ending_in([](auto& z) { return -(z * z); }), bce_loss("y"), data),
              loss_of(ending_in([](auto& z) { return sigmoid(-(z * z)); }), bce_loss("y"), data), 1e-5);
}

TEST(Losses, AskWhereTheOutputCouldBeEither) {
  const Func scaled = ending_in([](auto& z) { return sigmoid(z) * 10; });
  const Feeds data = samples(8);
  expect_refusal([&] { loss_of(scaled, cross_entropy_loss("y"), data); }, "--scores");
  EXPECT_NEAR(loss_of(scaled, cross_entropy_loss("y", {.scores = Scores::Logits}), data),
              surprise(output_of(ending_in([](auto& z) { return softmax(sigmoid(z) * 10); }), data), data), 1e-4);

  const Func bare("bare", [](Graph& g) { return g.input("x", {Dim("n"), 3, 3, 2}) * weight(g, "w", {}); });
  const Feeds pixels{{"x", Tensor::normal({2, 3, 3, 2}, 1)}, {"y", Tensor::zeros({2, 3, 2}, DType::I64)}};
  expect_refusal([&] { loss_of(bare, cross_entropy_loss("y"), pixels); }, "--class-axis");
  EXPECT_NE(loss_of(bare, cross_entropy_loss("y", {.class_axis = 1}), pixels),
            loss_of(bare, cross_entropy_loss("y", {.class_axis = 2}), pixels));
}

TEST(Losses, TheClassesOfAConvolutionAreItsChannelsWhateverTheSizes) {
  const auto segmenter = [](const Ending& ending) {
    return Func("segmenter", [=](Graph& g) {
      return ending(resize(conv(g.input("x", {Dim("n"), 2, 2, 2}), weight(g, "w", {4, 2, 1, 1})), {4, 4}));
    });
  };
  Ints labels(64);
  for (size_t i = 0; i < labels.size(); ++i) labels[i] = i * 7 % 11 % 4;
  const Feeds data{{"x", Tensor::normal({4, 2, 2, 2}, 1)}, {"y", Tensor(labels, {4, 4, 4})}};
  const double expected = segmenter([&](const Value& z) {
                            const Value y = z.graph().constant(data[1].value.tensor);
                            return mean(softmax_cross_entropy_with_logits(move_axis(z, 1, -1), y));
                          })
                              .run({data[0]})[0]
                              .item<double>();
  for (const Ending& ending :
       std::vector<Ending>{[](auto& z) { return z; }, [](auto& z) { return move_axis(z, 1, -1); },
                           [](auto& z) { return clip(softmax(z, 1), 1e-9, 1); }}) {
    EXPECT_NEAR(loss_of(segmenter(ending), cross_entropy_loss("y"), data), expected, 1e-5);
  }
  const Feeds with_axis{data[0], {"y", Tensor(labels, {4, 1, 4, 4})}};
  EXPECT_NEAR(loss_of(segmenter([](auto& z) { return z; }), cross_entropy_loss("y"), with_axis), expected, 1e-5);
}

TEST(Losses, PassOverALabelToTheFirstOutputThatCanBeTrained) {
  const Feeds data = samples(8);
  for (const DType label_type : {DType::I64, DType::F32}) {
    const Func model("labelled", [=](Graph& g) {
      const Value probabilities = softmax(mlp().call(g)[0]);
      return Values{cast(argmax(probabilities), label_type), probabilities};
    });
    EXPECT_NEAR(loss_of(model, cross_entropy_loss("y"), data), loss_of(mlp(), cross_entropy_loss("y"), data), 1e-6);
  }
}

TEST(Targets, AreCheckedBeforeAnyStep) {
  const auto refuses = [](const Loss& loss, const Tensor& target, const std::string& words) {
    const Feeds data{samples(2)[0], {"y", target}};
    Trainer trainer(mlp(), loss, SGD{});
    expect_refusal([&] { trainer.fit(data, {.batch = 1, .shuffle = false}); }, words);
    expect_refusal([&] { trainer.evaluate(data); }, words);
    if (target.shape().rank() == 2) expect_refusal([&] { trainer.step(data); }, words);
    EXPECT_EQ(trainer.steps(), 0);
  };
  refuses(cross_entropy_loss("y"), Tensor(Ints{0, 3}, {2}), "row 1 of \"y\"");
  refuses(cross_entropy_loss("y"), Tensor(Ints{0, -1}, {2}), "-1 is out of range");
  refuses(cross_entropy_loss("y"), Tensor({0.0F, 1.5F}, {2}), "1.5 is out of range");
  refuses(cross_entropy_loss("y"), Tensor({1.0F, 0.0F, 0.0F, 1.0F, 1.0F, 0.0F}, {2, 3}), "add up to 1");
  refuses(bce_loss("y"), Tensor({1.0F, 0.0F, 0.0F, 1.0F, -1.0F, 0.0F}, {2, 3}), "from 0 to 1, not -1");
}

/// Each position's logits come from its own token and those before it.
Func language_model(const std::string& input, bool is_time_major = false) {
  return {"language", [=](Graph& g) {
            const Value tokens = g.input(input, {Dim("a"), Dim("b")}, DType::I64);
            return dense(cumsum(gather(weight(g, "table", {7, 4}), tokens), is_time_major ? 0 : 1), "head", 7);
          }};
}

TEST(Targets, AreShiftedOnceHoweverTheyAreGiven) {
  const Tensor tokens(Ints{1, 2, 3, 4, 6, 5, 0, 3, 2, 2}, {2, 5});
  const Tensor repeated(Ints{-100, -100, 3, 4, 6, -100, 0, 3, 2, 2}, {2, 5});
  const Tensor shifted(Ints{-100, 3, 4, 6, -100, 0, 3, 2, 2, -100}, {2, 5});
  for (const std::string input : {"input_ids", "idx"}) {
    const Func model = language_model(input);
    const auto with = [&](const Tensor& labels) { return Feeds{{input, tokens}, {"labels", labels}}; };
    const double expected = loss_of(model, cross_entropy_loss("labels", {.shift = false}), with(shifted));
    EXPECT_EQ(loss_of(model, cross_entropy_loss("labels"), with(shifted)), expected);
    EXPECT_EQ(loss_of(model, cross_entropy_loss("labels"), with(repeated)), expected);
    EXPECT_EQ(loss_of(model, next_token_loss("labels"), with(repeated)), expected);
    EXPECT_EQ(loss_of(model, next_token_loss("labels"), with(shifted)), expected);
    EXPECT_EQ(loss_of(model, next_token_loss(input), with(repeated)), expected);
    EXPECT_NE(loss_of(model, cross_entropy_loss("labels", {.shift = false}), with(repeated)), expected);

    Trainer trainer(model, cross_entropy_loss("labels"), SGD{.lr = 0});
    EXPECT_NEAR(trainer.step(with(repeated)).loss(), expected, 1e-6);
    expect_refusal([&] { trainer.step(with(shifted)); }, "--shift");
  }
  const Feeds by_time{{"input_ids", Tensor(Ints{1, 5, 2, 0, 3, 3, 4, 2, 6, 2}, {5, 2})}};
  Trainer time_major(language_model("input_ids", true), next_token_loss("input_ids"), SGD{});
  expect_refusal([&] { time_major.fit(by_time); }, "has its samples on axis 1");
  EXPECT_NEAR(time_major.step(by_time).loss(),
              loss_of(language_model("input_ids"), next_token_loss("input_ids"), {{"input_ids", tokens}}), 1e-6);
}

TEST(Targets, ThatNearlyRepeatTheTokensAreShiftedOrAskedAbout) {
  Ints tokens(40);
  for (size_t i = 0; i < tokens.size(); ++i) tokens[i] = i * i % 7;
  const auto changed_at = [&](size_t place) {
    Ints labels = tokens;
    labels[place] = (labels[place] + 1) % 7;
    return Feeds{{"input_ids", Tensor(tokens, {4, 10})}, {"labels", Tensor(labels, {4, 10})}};
  };
  const Func model = language_model("input_ids");
  EXPECT_EQ(loss_of(model, cross_entropy_loss("labels"), changed_at(19)),
            loss_of(model, cross_entropy_loss("labels", {.shift = true}), changed_at(19)));
  expect_refusal([&] { loss_of(model, cross_entropy_loss("labels"), changed_at(15)); }, "39 of the 40 labels");
}

}  // namespace
}  // namespace cotan::training_test
