// Grows a graph by random moves, each of which takes a recent value and makes any other operands that it needs.
#include "support/random_graph.h"

#include <cmath>
#include <numeric>

#include "cotan/nn.h"
#include "cotan/session.h"
#include "ir/fail.h"
#include "ir/format.h"
#include "transforms/differentiate.h"

namespace cotan::test {
namespace {

class Grower {
 public:
  explicit Grower(uint64_t seed) : state_(seed) {
    // A few graphs are large enough for several tiles and threads.
    budget_ = chance(8) ? 24000 : 1500;
    has_empty_axes_ = chance(10);
  }

  RandomGraph grow() && {
    values_.push_back(fresh(random_shape(), true));
    for (int64_t moves = 3 + below(16); moves > 0; --moves) {
      const Value next = move(pick());
      if (next.shape().element_count() <= 2 * budget_) values_.push_back(next);
    }
    Values outputs{values_.back()};
    for (int64_t extra = below(3); extra > 0; --extra) outputs.push_back(values_[below(std::ssize(values_))]);
    if (chance(4)) outputs.push_back(chance(2) ? pick() > 0.1137 : whole_numbers(unsqueeze(pick(), {0})));
    if (!chance(3)) add_gradients(outputs);
    result_.graph.set_outputs(outputs);
    return std::move(result_);
  }

 private:
  uint64_t next() {
    uint64_t bits = state_ += 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
  }
  int64_t below(int64_t count) { return static_cast<int64_t>(next() % count); }
  bool chance(int64_t one_in) { return below(one_in) == 0; }
  int64_t one_of(const Ints& choices) { return choices[below(std::ssize(choices))]; }

  Value pick() { return chance(4) ? values_[below(std::ssize(values_))] : values_.back(); }

  Shape random_shape() {
    Ints sizes(1 + below(4));
    int64_t room = budget_;
    for (auto size = sizes.rbegin(); size != sizes.rend(); ++size) {
      do *size = one_of({1, 2, 3, 4, 5, 6, 8, 12, 16, 17, 33, 64, 128, 300, 2100});
      while (*size > room);
      room /= *size;
    }
    if (has_empty_axes_) sizes[below(std::ssize(sizes))] = 0;
    return sizes;
  }

  Value fresh(const Shape& shape, bool is_input, double deviation = 1) {
    const std::string name = fmt::format("v{}", sources_.size());
    const Tensor data = Tensor::normal(shape, next(), deviation);
    if (is_input) result_.feeds.push_back({name, data});
    sources_.push_back(is_input ? result_.graph.input(name, shape) : result_.graph.param(name, data));
    return sources_.back();
  }

  /// Something that broadcasts to `x`.
  Value partner(const Value& x) {
    for (int attempt = 0; attempt < 3; ++attempt)
      if (const Value& other = values_[below(std::ssize(values_))]; other.shape() == x.shape() && other.id() != x.id())
        return other;
    Ints sizes = x.shape().to_vector();
    for (int64_t& size : sizes) size = chance(2) ? size : 1;
    return fresh(sizes, chance(3));
  }

  Ints some_axes(int rank) {
    Ints axes;
    for (int axis = 0; axis < rank; ++axis)
      if (chance(2)) axes.push_back(axis);
    return axes.empty() ? Ints{below(rank)} : axes;
  }

  Value move(const Value& x) {
    if (x.rank() == 0) return x * fresh(random_shape(), true);
    switch (below(12)) {
      case 0:
      case 1: return unary(x);
      case 2:
      case 3: return binary(x, partner(x));
      case 4:
      case 5: return view(x);
      case 6: return joined(x);
      case 7: return reduced(x);
      case 8: return indexed(x);
      case 9: return product(x);
      case 10: return windowed(x);
      default: return normalized(x);
    }
  }

  Value unary(const Value& x) {
    switch (below(9)) {
      case 0: return tanh(x);
      case 1: return gelu(x);
      case 2: return relu(x);
      case 3: return silu(x);
      case 4: return exp(-x * x);
      case 5: return sqrt(x * x + 1);
      case 6: return clip(x, -0.7, 0.9);
      case 7: return gelu_tanh(x);
      default: return 0.25 - x * 0.5;
    }
  }

  Value binary(const Value& a, const Value& b) {
    switch (below(7)) {
      case 0: return a * tanh(b);
      case 1: return b - a;
      case 2: return a / (b * b + 1);
      case 3: return maximum(a, b);
      case 4: return where(b > 0.3137, a, b * 0.5);
      case 5: return a + cast(whole_numbers(a), DType::F32) * 0.1;
      default: return a + b;
    }
  }

  /// Integers of x's shape that do not depend on rounding.
  Value whole_numbers(const Value& x) {
    const DType dtype = chance(2) ? DType::I64 : DType::I32;
    const Value counted = result_.graph.iota(x.shape(), below(x.rank()), dtype);
    const Value fed = cast(fresh(x.shape(), true, 3), dtype);
    const Value mixed = where(fed < 1, remainder(counted, 5), fed * 2 - (counted & 3));
    return chance(2) ? mixed : remainder(mixed + sum(mixed, some_axes(x.rank()), {.keep_dims = true}), 7);
  }

  Value view(const Value& x) {
    const int64_t axis = below(x.rank()), size = x.shape()[axis];
    Ints list(x.rank());
    switch (below(6)) {
      case 0: return slice(x, axis, {below(size / 2 + 1), size - below(size / 3 + 1), one_of({1, 1, 2, 3})});
      case 1: return reverse(x, some_axes(x.rank()));
      case 2:
        return x.rank() < 5 ? broadcast_to(unsqueeze(x, {axis}), unsqueeze(x, {axis}).shape().with(axis, 3))
                            : flatten(x, 1);
      case 3: return x.shape().element_count() > 0 ? reshape(x, factors(x.shape().element_count())) : x;
      default:
        std::iota(list.begin(), list.end(), 0);
        for (int64_t last = x.rank() - 1; last > 0; --last) std::swap(list[last], list[below(last + 1)]);
        return transpose(x, list);
    }
  }

  Ints factors(int64_t count) {
    Ints sizes;
    for (int64_t axes = below(4); axes > 0; --axes) {
      sizes.push_back(std::gcd(count, one_of({2, 3, 4, 6, 8, 15, 16, 64})));
      count /= sizes.back();
    }
    sizes.insert(sizes.begin() + below(std::ssize(sizes) + 1), count);
    return sizes;
  }

  Value joined(const Value& x) {
    if (chance(2)) return concat({unary(x), broadcast_to(partner(x), x.shape())}, below(x.rank()));
    Ints before(x.rank()), after(x.rank());
    for (const int64_t axis : some_axes(x.rank())) before[axis] = below(3), after[axis] = below(2);
    return pad(x, before, after, {.value = 0.5});
  }

  Value reduced(const Value& x) {
    const Ints axes = some_axes(x.rank());
    const ReduceOptions options{.keep_dims = !chance(3)};
    if (x.shape().element_count() == 0) return sum(x, axes, options);
    const Value total = chance(4) ? reduce_max(x, axes, options) : mean(x, axes, options);
    return options.keep_dims && !chance(3) ? x - unary(total) : total;
  }

  Value normalized(const Value& x) {
    if (x.shape().element_count() == 0) return cumsum(x, below(x.rank()));
    const Ints axes = some_axes(x.rank());
    const Value centred = x - mean(x, axes, {.keep_dims = true});
    switch (below(5)) {
      case 0: return softmax(x, below(x.rank()));
      case 1: return layer_norm(x, fresh({x.shape()[-1]}, false), fresh({x.shape()[-1]}, false), {.eps = 0.1});
      case 2: return log_softmax(x, below(x.rank()));
      case 3: return cumsum(x, axes[0]) / std::sqrt(x.shape()[axes[0]]);
      default: return centred * rsqrt(mean(centred * centred, axes, {.keep_dims = true}) + 0.1) + partner(x);
    }
  }

  Value indexed(const Value& x) {
    const int64_t axis = below(x.rank()), length = x.shape()[axis];
    if (length == 0) return x;
    Ints sizes(x.rank(), 1);
    for (const int64_t other : some_axes(x.rank())) sizes[other] = chance(2) ? x.shape()[other] : 1;
    sizes[axis] = 1 + below(length + 2);
    Ints positions(Shape(sizes).element_count());
    for (int64_t& position : positions) position = below(2 * length) - length;
    const std::string name = fmt::format("indices{}", result_.feeds.size());
    const Tensor indices = Tensor(positions, sizes).cast(chance(2) ? DType::I64 : DType::I32);
    result_.feeds.push_back({name, indices});
    const Value at = result_.graph.input(name, indices.shape(), indices.dtype());
    if (!chance(3)) return gather_along(x, at, axis);
    return scatter_along(x, at, fresh(x.shape().with(axis, sizes[axis]), false), axis,
                         chance(2) ? ScatterMode::Add : ScatterMode::Replace);
  }

  Value product(const Value& x) {
    const int64_t depth = x.shape()[-1], width = one_of({1, 3, 8, 20, 64, 70});
    if (x.shape().element_count() / std::max<int64_t>(depth, 1) * width > 2 * budget_) return unary(x);
    if (x.rank() >= 2 && chance(4) && x.shape()[-2] <= 64) return matmul(x, transpose(tanh(x))) / std::sqrt(depth + 1);
    const double deviation = 1 / std::sqrt(depth + 1);
    const Value w =
        chance(2) ? fresh({depth, width}, false, deviation) : transpose(fresh({width, depth}, chance(3), deviation));
    return followed(matmul(x, w), {width});
  }

  /// What usually comes after a matmul or convolution.
  Value followed(Value y, const Shape& channels) {
    if (chance(2)) y = y + fresh(channels, false);
    if (chance(3)) y = y * fresh(channels, false) - fresh(channels, false);
    if (chance(3)) y = y + partner(y);
    return chance(2) ? unary(y) : y;
  }

  Value windowed(const Value& image) {
    if (image.shape().element_count() == 0 || image.shape().element_count() > 4000) return unary(image);
    Value x = image;
    while (x.rank() < 3) x = unsqueeze(x, {below(x.rank() + 1)});
    if (x.rank() > 5) return x;
    const int64_t channels = x.shape()[1], window = one_of({1, 2, 3, 3}), stride = one_of({1, 1, 2});
    const PoolOptions pool{.window = {window}, .stride = {stride}, .padding = {window / 2}};
    switch (below(6)) {
      case 0: return maxpool(x, pool);
      case 1: return avgpool(x, pool);
      case 2: return batch_norm_training(x, fresh({channels}, false), fresh({channels}, false), {.eps = 0.1}).y;
      default: break;
    }
    const int64_t groups = chance(3) ? channels : 1, outputs = groups == 1 ? one_of({1, 4, 9, 16}) : groups;
    Ints filter(x.rank(), window), per_channel(x.rank() - 1, 1);
    filter[0] = per_channel[0] = outputs;
    filter[1] = channels / groups;
    const Value w = fresh(filter, false, 1 / std::sqrt(Shape(filter).element_count() / outputs));
    return followed(conv(x, w, {.stride = {stride}, .padding = {window / 2}, .groups = groups}), per_channel);
  }

  void add_gradients(Values& outputs) {
    const Values wrt = sources_;
    const Values gradients = append_gradients(outputs[0], fresh(outputs[0].shape(), true), wrt);
    const bool updates = chance(2);
    for (size_t index = 0; index < wrt.size(); ++index) {
      const bool is_updated = updates && wrt[index].node().kind == OpKind::Parameter && !chance(4);
      if (is_updated) result_.graph.update(wrt[index], wrt[index] - tanh(gradients[index]) * 0.01);
      if (!is_updated || chance(4)) outputs.push_back(chance(8) ? wrt[index] : gradients[index]);
    }
  }

  uint64_t state_;
  int64_t budget_;
  bool has_empty_axes_;
  Values values_, sources_;
  RandomGraph result_;
};

std::string compare(const Tensor& actual, const Tensor& expected, const std::string& name) {
  if (actual.type() != expected.type()) return fmt::format("{} is {}, not {}", name, actual.type(), expected.type());
  const std::vector<double> got = actual.to_vector<double>(), wanted = expected.to_vector<double>();
  const double precision = actual.dtype() == DType::F64 ? 1e-10 : is_float(actual.dtype()) ? 1e-3 : 0;
  for (size_t index = 0; index < got.size(); ++index) {
    const double tolerance = precision * (1 + std::abs(wanted[index]));
    if (!(std::abs(got[index] - wanted[index]) <= tolerance))
      return fmt::format("element {} of {} is {}, not {}", index, name, got[index], wanted[index]);
  }
  return "";
}

}  // namespace

RandomGraph make_random_graph(uint64_t seed) { return Grower(seed).grow(); }

std::string disagreement_with_reference(const RandomGraph& random, Device device, int threads, bool in_f64) {
  const auto compile = [&](const Session& session) {
    return (in_f64 ? session.with_policy(PrecisionPolicy::F64) : session).compile(random.graph);
  };
  const CompiledGraph tested = compile(Session(device).with_threads(threads)), oracle = compile(Device::Reference);
  for (int run = 0; run < (random.graph.updates().empty() ? 1 : 2); ++run) {
    const std::vector<Tensor> actual = tested.run(random.feeds), expected = oracle.run(random.feeds);
    for (size_t index = 0; index < actual.size(); ++index)
      if (std::string found = compare(actual[index], expected[index], oracle.output_names()[index]); !found.empty())
        return found;
    for (const Graph::Param& param : random.graph.params())
      if (std::string found = compare(tested.param(param.name), oracle.param(param.name), param.name); !found.empty())
        return found;
  }
  return "";
}

}  // namespace cotan::test
