// A binary search, in ops. A row is found by its hash, and then compared whole.
#include "formats/onnx/import/key_table.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <map>
#include <random>

namespace cotan::onnx {

KeyTable::KeyTable(const Tensor& keys) : count_(keys.shape()[0]), place_of_nan_(count_) {
  if (keys.shape().rank() == 2) {
    rows_ = keys.frozen();
    hash_rows();
  } else if (is_float(keys.dtype())) {
    sort_keys(keys.to_vector<double>());
    if (sorted_) sorted_ = sorted_.cast(keys.dtype()).frozen();
  } else {
    sort_keys(keys.to_vector<int64_t>());
  }
}

template <class T>
void KeyTable::sort_keys(const std::vector<T>& keys) {
  std::map<T, int64_t> by_key;
  for (int64_t place = 0; place < count_; ++place)
    (std::isnan(keys[place]) ? place_of_nan_ : by_key[keys[place]]) = place;
  if (by_key.empty()) return;
  std::vector<T> sorted;
  Ints places;
  for (const auto& [key, place] : by_key) {
    sorted.push_back(key);
    places.push_back(place);
  }
  sorted.resize(std::bit_ceil(sorted.size()), sorted.back());
  places.resize(sorted.size(), places.back());
  sorted_ = Tensor(sorted, {std::ssize(sorted)}).frozen();
  places_ = Tensor(places, {std::ssize(places)}).frozen();
}

/// A hash is a row's product with random numbers, modulo 2^64. Only keys that were made to collide do.
void KeyTable::hash_rows() {
  const int64_t width = rows_.shape()[1];
  Ints multipliers(width), hashes(count_);
  std::mt19937_64 random;  // NOLINT(bugprone-random-generator-seed): every build must get the same numbers
  for (int64_t& multiplier : multipliers) multiplier = static_cast<int64_t>(random() | 1);
  std::unordered_map<uint64_t, int64_t> seen;
  for (int64_t place = 0; place < count_; ++place) {
    const Ints row = rows_.rows(place, place + 1).to_vector<int64_t>();
    uint64_t hash = 0;
    for (int64_t i = 0; i < width; ++i) hash += static_cast<uint64_t>(row[i]) * static_cast<uint64_t>(multipliers[i]);
    const auto [other, is_new] = seen.try_emplace(hash, place);
    if (!is_new && row != rows_.rows(other->second, other->second + 1).to_vector<int64_t>())
      fail(ErrorKind::Unsupported, "its keys {} and {} differ, but have one hash", other->second, place);
    hashes[place] = static_cast<int64_t>(hash);
  }
  multipliers_ = Tensor(multipliers, {width}).frozen();
  sort_keys(hashes);
}

Value KeyTable::find_number(const Value& x) const {
  Graph& graph = x.graph();
  Value place = graph.full(x.shape(), count_, DType::I64);
  if (sorted_) {
    const Value sorted = graph.constant(sorted_), number = cast(x, sorted_.dtype());
    Value at = graph.full({}, 0, DType::I32);
    for (int64_t step = sorted_.element_count() / 2; step > 0; step /= 2) {
      const Value further = at + step;
      at = where(gather(sorted, further) <= number, further, at);
    }
    place = where(equal(gather(sorted, at), number), gather(graph.constant(places_), at), place);
  }
  return place_of_nan_ < count_ ? where(is_nan(x), place_of_nan_, place) : place;
}

Value KeyTable::find(const Value& x) const {
  if (!rows_) return find_number(x);
  Graph& graph = x.graph();
  const Value hashed = cast(with_width(x, rows_.shape()[1]), DType::I64);
  Value place = find_number(sum(hashed * graph.constant(multipliers_), {-1}));
  if (count_ == 0) return place;
  return where(equal_rows(gather(graph.constant(rows_), minimum(place, count_ - 1)), x), place, count_);
}

Value with_width(const Value& rows, int64_t width) {
  if (width <= rows.shape()[-1]) return slice(rows, -1, {0, width});
  Ints after(rows.rank());
  after.back() = width - rows.shape()[-1];
  return pad(rows, Ints(rows.rank()), after);
}

Value equal_rows(const Value& a, const Value& b) {
  const int64_t width = std::max(a.shape()[-1], b.shape()[-1]);
  return reduce_min(equal(with_width(a, width), with_width(b, width)), {-1});
}

}  // namespace cotan::onnx
