// einsum: reading its subscripts, choosing an order for its products, and making each of them one batched matmul.
#include <bit>
#include <cmath>

#include "cotan/numerics.h"
#include "ir/bare.h"
#include "ops/building.h"
#include "ops/open_sizes.h"

namespace cotan {
namespace {

/// Digits stand for the axes of "...", counted from the last.
constexpr std::string_view kLabels = "01234567ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
constexpr std::string_view kLetters = kLabels.substr(kMaxRank), kEllipsis = "...";
static_assert(kLetters[0] == 'A');

/// A set, with a bit for each of `kLabels`.
using Labels = uint64_t;
using Sizes = std::array<int64_t, kLabels.size()>;

Labels set_of(std::string_view labels) {
  Labels set = 0;
  for (const char label : labels) set |= Labels{1} << kLabels.find(label);
  return set;
}

bool has(Labels set, char label) { return (set >> kLabels.find(label) & 1) != 0; }

/// An operand, with a label for each axis.
struct Term {
  Value value;
  std::string labels;

  int64_t size(char label) const { return value.shape()[labels.find(label)]; }
  int64_t count(const std::string& group) const {
    int64_t product = 1;
    for (const char label : group) product *= size(label);
    return product;
  }
  Value ordered(const std::string& order) const {
    Ints axes;
    for (const char label : order) axes.push_back(labels.find(label));
    return transpose(value, axes);
  }
};
using Terms = std::vector<Term>;

struct Equation {
  Terms terms;
  std::string output;
};

/// The labels of one term, in which "..." stands for so many axes.
std::string labels_of(std::string_view text, int64_t unnamed, const Check& check) {
  const size_t dots = std::min(text.find(kEllipsis), text.size());
  const std::string_view before = text.substr(0, dots);
  const std::string_view after = text.substr(std::min(dots + kEllipsis.size(), text.size()));
  for (const std::string_view part : {before, after})
    check(part.find_first_not_of(kLetters) == part.npos, "\"{}\" may have only letters and one \"...\"", text);
  const std::string_view digits = kLabels.substr(0, dots < text.size() ? std::max<int64_t>(unnamed, 0) : 0);
  return std::string(before).append(digits.rbegin(), digits.rend()).append(after);
}

Equation parse(std::string subscripts, const Values& operands, const Check& check) {
  std::erase(subscripts, ' ');
  const size_t arrow = subscripts.find("->");
  const std::string_view inputs = std::string_view(subscripts).substr(0, arrow);
  const size_t count = std::ranges::count(inputs, ',') + 1;
  check(count == operands.size(), "\"{}\" has {} terms, but there are {} operands", subscripts, count, operands.size());

  Equation equation;
  std::string all;
  size_t start = 0;
  for (const Value& operand : operands) {
    const std::string_view text = inputs.substr(start, inputs.find(',', start) - start);
    start += text.size() + 1;
    const int64_t unnamed = std::min<int64_t>(operand.rank() + std::ssize(kEllipsis) - std::ssize(text), kMaxRank);
    const Term& term = equation.terms.emplace_back(Term{operand, labels_of(text, unnamed, check)});
    check(term.labels.size() == operand.rank(), "\"{}\" does not suit {}", text, operand.shape());
    all += term.labels;
  }

  std::string output(arrow == subscripts.npos ? kEllipsis : std::string_view(subscripts).substr(arrow + 2));
  for (const char letter : kLetters) {
    if (arrow == subscripts.npos && std::ranges::count(all, letter) == 1) output += letter;
  }
  equation.output = labels_of(output, std::popcount(set_of(all) & ~set_of(kLetters)), check);
  for (const char label : equation.output) {
    check(all.find(label) != all.npos, "no operand has the axis {}", label);
    check(std::ranges::count(equation.output, label) == 1, "the result has the axis {} twice", label);
  }
  return equation;
}

/// Each label's size, to which axes of size 1 are broadcast.
Sizes sizes_of(const Terms& terms, const Check& check) {
  Sizes sizes;
  sizes.fill(1);
  for (const auto& [value, labels] : terms) {
    for (size_t axis = 0; axis < labels.size(); ++axis) {
      const size_t label = kLabels.find(labels[axis]);
      const int64_t size = value.shape()[axis], first = value.shape()[labels.find(labels[axis])];
      const std::string_view name = label < kMaxRank ? kEllipsis : kLabels.substr(label, 1);
      check(size == first, "the axes named {} of {} differ in size", name, value.shape());
      check(size == 1 || sizes[label] == 1 || size == sizes[label], "the axes named {} have the sizes {} and {}", name,
            sizes[label], size);
      if (size != 1) sizes[label] = size;
    }
  }
  return sizes;
}

/// Leaves each label once: it takes the diagonal of those that repeat, and drops those that would be broadcast.
Term with_distinct_labels(Term term, const Sizes& sizes) {
  for (int64_t axis = std::ssize(term.labels) - 1; axis >= 0; --axis) {
    const int64_t first = term.labels.find(term.labels[axis]), size = term.value.shape()[axis];
    if (first < axis) {
      const Value diagonal = along_axis(term.value.graph().iota({size}), first, term.value.rank());
      term.value = gather_along(term.value, diagonal, axis);
    } else if (size == sizes[kLabels.find(term.labels[axis])]) {
      continue;
    }
    term.value = squeeze(term.value, {axis});
    term.labels.erase(axis, 1);
  }
  return term;
}

Term summed_to(const Term& term, Labels needed) {
  Ints axes;
  std::string kept;
  for (size_t axis = 0; axis < term.labels.size(); ++axis)
    has(needed, term.labels[axis]) ? kept.push_back(term.labels[axis]) : axes.push_back(axis);
  return {sum(term.value, axes), kept};
}

/// One batched matmul. The labels that both terms have are its batch if still `needed`, and otherwise are summed.
Term contract(const Term& a, const Term& b, Labels needed) {
  const Labels shared = set_of(a.labels) & set_of(b.labels);
  std::string batch, inner, rows, columns;
  for (const char label : a.labels) (!has(shared, label) ? rows : has(needed, label) ? batch : inner) += label;
  for (const char label : b.labels) {
    if (!has(shared, label)) columns += label;
  }
  const Value left = reshape(a.ordered(batch + rows + inner), {a.count(batch), a.count(rows), a.count(inner)});
  const Value right = reshape(b.ordered(batch + inner + columns), {b.count(batch), b.count(inner), b.count(columns)});
  Ints sizes;
  for (const char label : batch + rows) sizes.push_back(a.size(label));
  for (const char label : columns) sizes.push_back(b.size(label));
  return {reshape(inner.empty() ? left * right : matmul(left, right), sizes), batch + rows + columns};
}

/// Chooses the order of the products, by their multiply-adds.
class Planner {
 public:
  Planner(const Terms& terms, Labels output, const Sizes& sizes) : output_(output), sizes_(sizes) {
    for (const Term& term : terms) terms_.push_back(set_of(term.labels));
    Labels seen = 0;
    for (const Labels term : terms_) {
      thrice_ |= twice_ & term;
      twice_ |= seen & term;
      seen |= term;
    }
  }

  /// The labels of a term that the result or another term has.
  Labels needed(size_t term) const { return terms_[term] & (output_ | twice_); }
  /// The same for the product of two.
  Labels needed(size_t a, size_t b) const {
    return (terms_[a] | terms_[b]) & (output_ | thrice_ | (twice_ & ~(terms_[a] & terms_[b])));
  }

  /// The two terms to multiply first, in their order.
  std::pair<size_t, size_t> next_pair() const {
    if (sizes_are_open()) return {0, 1};  // a file has one order for all sizes
    return terms_.size() <= kMostSearched ? start_of_best_order() : cheapest_pair();
  }

 private:
  static constexpr size_t kMostSearched = 8;   // trying every order takes 3^n steps
  static constexpr size_t kMostCompared = 32;  // keeps a great many terms from taking cubic time

  /// Of a product that reads these labels and leaves those. One that leaves too many axes is a last resort.
  double cost(Labels read, Labels left) const {
    double work = std::popcount(left) > kMaxRank ? 1e30 : 1;
    for (; read != 0; read &= read - 1) work *= static_cast<double>(sizes_[std::countr_zero(read)]);
    return work;
  }

  /// Greedy. An outer product is taken only if there is no other, since a cheap one can make the rest dear.
  std::pair<size_t, size_t> cheapest_pair() const {
    std::tuple<bool, double, size_t, size_t> best{true, HUGE_VAL, 0, 1};
    for (size_t b = 1; b < std::min(terms_.size(), kMostCompared); ++b) {
      for (size_t a = 0; a < b; ++a)
        best = std::min(best, {(terms_[a] & terms_[b]) == 0, cost(terms_[a] | terms_[b], needed(a, b)), a, b});
    }
    return {std::get<2>(best), std::get<3>(best)};
  }

  /// Finds the best way to split each group of terms in two, from the small groups up. A group is a set of bits.
  std::pair<size_t, size_t> start_of_best_order() const {
    struct Group {
      Labels labels = 0;
      double cost = 0;
      uint32_t part = 0;
    };
    const uint32_t all = (1U << terms_.size()) - 1;
    std::vector<Group> groups(all + 1);
    for (uint32_t group = 1; group <= all; ++group)
      groups[group].labels = groups[group & (group - 1)].labels | terms_[std::countr_zero(group)];
    const auto left_by = [&](uint32_t group) { return groups[group].labels & (output_ | groups[all ^ group].labels); };

    for (uint32_t group = 1; group <= all; ++group) {
      Group& best = groups[group];
      for (uint32_t part = (group - 1) & group; part > (group ^ part); part = (part - 1) & group) {
        const uint32_t rest = group ^ part;
        const double total =
            groups[part].cost + groups[rest].cost + cost(left_by(part) | left_by(rest), left_by(group));
        if (best.part == 0 || total <= best.cost) best = {best.labels, total, part};  // a tie goes left to right
      }
    }
    uint32_t group = all;
    while (std::popcount(group) > 2) {
      const uint32_t part = groups[group].part;
      group = std::popcount(group ^ part) > 1 ? group ^ part : part;
    }
    return {std::countr_zero(group), std::bit_width(group) - 1};
  }

  std::vector<Labels> terms_;
  Labels output_, twice_ = 0, thrice_ = 0;  // the last two: in at least so many terms
  const Sizes& sizes_;
};

}  // namespace

Value einsum(std::string_view subscripts, const Values& operands) {
  require(!operands.empty(), "einsum: has no operand");
  const Check check("einsum", operands[0]);
  auto [terms, output] = parse(std::string(subscripts), unified(operands, "einsum"), check);
  const TensorType first = terms[0].value.type();
  const Sizes sizes = sizes_of(terms, check);
  for (Term& term : terms) {
    check(term.value.dtype() == first.dtype, "types differ: {} and {}; cast one of them", first, term.value.type());
    term = with_distinct_labels(term, sizes);
  }

  const Planner alone(terms, set_of(output), sizes);
  // Unless one matmul does all the summing, what lies between the steps may overflow f16.
  bool has_steps = terms.size() > 2;
  for (size_t i = 0; i < terms.size(); ++i) has_steps |= alone.needed(i) != set_of(terms[i].labels);
  for (size_t i = 0; i < terms.size(); ++i) {
    if (has_steps && first.dtype == DType::F16) terms[i].value = widen(terms[i].value);
    terms[i] = summed_to(terms[i], alone.needed(i));
  }

  while (terms.size() > 1) {
    const Planner planner(terms, set_of(output), sizes);
    const auto [a, b] = planner.next_pair();
    terms[a] = contract(terms[a], terms[b], planner.needed(a, b));
    terms.erase(terms.begin() + b);
  }
  const Value result = terms[0].ordered(output);
  return result.dtype() == first.dtype ? result : cast(result, first.dtype);
}

}  // namespace cotan
