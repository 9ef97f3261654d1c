#include <cmath>
#include <utility>

#include "train/trainer_state.h"

namespace cotan {
namespace {

using Best = Ratings::Best;

/// One at a time, so that there is never a third set.
void swap_with_stores(Trainer::State& state, std::map<std::string, Tensor>& weights) {
  for (auto& [name, value] : weights) state.set_variable(name, std::exchange(value, state.store().get(name)));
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
  swap_with_stores(*this, ratings.others);
  ratings.best = Best::Shown;
}

void Trainer::State::return_to_latest() {
  Ratings& ratings = position.ratings;
  if (ratings.best != Best::Shown) return;
  swap_with_stores(*this, ratings.others);
  ratings.best = Best::Aside;
  if (!ratings.has_any()) ratings.forget();
}

void Trainer::State::set_best_aside() {
  return_to_latest();
  Ratings& ratings = position.ratings;
  if (ratings.best != Best::Latest) return;
  for (const auto& [name, type] : variables) {
    if (is_weight(name)) ratings.others[name] = store().get(name);
  }
  ratings.best = Best::Aside;
}

std::vector<double> Trainer::ratings() const { return state_->position.ratings.values; }

}  // namespace cotan
