#include <cmath>

#include "train/trainer_state.h"

namespace cotan {
namespace {

using Best = Ratings::Best;
using Weights = std::map<std::string, Tensor>;

Weights stored_weights(const Trainer::State& state) {
  Weights weights;
  for (const auto& [name, type] : state.variables) {
    if (is_weight(name)) weights[name] = state.store().get(name);
  }
  return weights;
}

/// Puts `weights` in the stores, and gives those that were there.
Weights exchange_weights(Trainer::State& state, const Weights& weights) {
  Weights before = stored_weights(state);
  for (const auto& [name, value] : weights) state.set_variable(name, value);
  return before;
}

}  // namespace

void Ratings::add(int64_t epochs, double rating) {
  const bool is_best = std::isfinite(rating) && std::ranges::none_of(values, [&](double old) { return old <= rating; });
  values.resize(epochs - 1, NAN);
  values.push_back(std::isfinite(rating) ? rating : NAN);
  if (!is_best) return;
  best = Best::Latest;
  others.clear();
}

void Ratings::forget() {
  values.clear();
  if (best != Best::Shown) *this = {};
}

bool Ratings::has_any() const {
  return std::ranges::any_of(values, [](double rating) { return std::isfinite(rating); });
}

void Trainer::State::show_best() {
  Ratings& ratings = position.ratings;
  if (ratings.best != Best::Aside) return;
  ratings.others = exchange_weights(*this, ratings.others);
  ratings.best = Best::Shown;
}

void Trainer::State::return_to_latest() {
  Ratings& ratings = position.ratings;
  if (ratings.best != Best::Shown) return;
  ratings.others = exchange_weights(*this, ratings.others);
  ratings.best = Best::Aside;
  if (!ratings.has_any()) ratings.forget();
}

void Trainer::State::set_best_aside() {
  return_to_latest();
  Ratings& ratings = position.ratings;
  if (ratings.best != Best::Latest) return;
  ratings.others = stored_weights(*this);
  ratings.best = Best::Aside;
}

std::vector<double> Trainer::ratings() const { return state_->position.ratings.values; }

}  // namespace cotan
