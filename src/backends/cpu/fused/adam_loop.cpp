// Reads a kernel backwards from its stores, and holds it against the formulas in kernels/adam.h.
#include "backends/cpu/fused/adam_loop.h"

#include <algorithm>

#include "backends/cpu/kernels/adam.h"

namespace cotan::cpu {

/// Values are indices of instructions. Each `match` fills in its part of the loop, and says whether that fits.
class AdamLoop::Matcher {
 public:
  Matcher(const Kernel& kernel, AdamLoop& loop) : kernel_(kernel), loop_(loop) {}

  /// weight * decay - mean * rate / (sqrt(square) + epsilon)
  bool match_update(int value) {
    if (!is(value, OpKind::Sub) || !is(operand(value, 1), OpKind::Div)) return false;
    const int move = operand(value, 1), divisor = operand(move, 1);
    if (!is(divisor, OpKind::Add)) return false;
    const auto [root, epsilon] = beside_number(divisor);
    if (!is(root, OpKind::Sqrt)) return false;
    const auto [weight, decay] = scaled(operand(value, 0));
    const auto [mean, rate] = scaled(operand(move, 0));
    loop_.weight_ = array_in(weight), loop_.next_weight_ = array_for(value);
    loop_.decay_ = decay, loop_.rate_ = rate, loop_.epsilon_ = epsilon;
    return loop_.weight_ >= 0 && loop_.next_weight_ >= 0 && match_moments(mean, operand(root, 0));
  }

 private:
  struct WithNumber {
    int value;
    Number number;
  };

  bool match_moments(int mean, int square) {
    const auto is_square = [&](int x) { return is(x, OpKind::Mul) && operand(x, 0) == operand(x, 1); };
    const std::optional<int> squared = match_blend(square, is_square, loop_.square_);
    if (!squared) return false;
    const int g = operand(*squared, 0);
    return match_blend(mean, [&](int x) { return x == g; }, loop_.mean_) && match_gradient(g);
  }

  /// array * keep + fresh * take, which is stored. Gives `fresh`.
  template <class Predicate>
  std::optional<int> match_blend(int value, const Predicate& is_fresh, Moment& moment) const {
    const auto terms = terms_of(value, is_fresh);
    if (!terms) return std::nullopt;
    const auto [old, fresh] = *terms;
    moment = {.before = array_in(old.value), .after = array_for(value), .keep = old.number, .take = fresh.number};
    return moment.before >= 0 && moment.after >= 0 ? std::optional(fresh.value) : std::nullopt;
  }

  /// array * clip, with or without weight * penalty
  bool match_gradient(int value) {
    const auto terms = terms_of(value, [&](int x) { return array_in(x) == loop_.weight_; });
    const auto [gradient, clip] = terms ? terms->first : scaled(value);
    if (terms) loop_.penalty_ = terms->second.number;
    loop_.gradient_ = array_in(gradient), loop_.clip_ = clip;
    return loop_.gradient_ >= 0;
  }

  /// Of a sum, in the order that makes the second one's value pass a test.
  template <class Predicate>
  std::optional<std::pair<WithNumber, WithNumber>> terms_of(int value, const Predicate& is_second) const {
    if (!is(value, OpKind::Add)) return std::nullopt;
    const WithNumber left = scaled(operand(value, 0)), right = scaled(operand(value, 1));
    if (is_second(right.value)) return std::pair(left, right);
    return is_second(left.value) ? std::optional(std::pair(right, left)) : std::nullopt;
  }

  WithNumber scaled(int value) const { return is(value, OpKind::Mul) ? beside_number(value) : WithNumber{value}; }

  /// The operands of a binary op if one is a number, and else the value itself and 1.
  WithNumber beside_number(int value) const {
    for (const int side : {0, 1}) {
      const Instruction& number = kernel_.instructions[operand(value, side)];
      const int other = operand(value, 1 - side);
      if (number.opcode == Opcode::Constant) return {other, {.constant = number.constant.as<float>()}};
      if (number.opcode == Opcode::Load && stride_of(number) == 0) return {other, {.access = number.access}};
    }
    return {value};
  }

  /// The access of the contiguous array that a value is loaded from, or -1.
  int array_in(int value) const {
    const Instruction& load = kernel_.instructions[value];
    return load.opcode == Opcode::Load && stride_of(load) == 1 ? load.access : -1;
  }

  /// The same for the one that it is stored to.
  int array_for(int value) const {
    for (const Instruction& store : kernel_.instructions)
      if (store.opcode == Opcode::Store && store.operands[0] == value && stride_of(store) == 1) return store.access;
    return -1;
  }

  bool is(int value, OpKind op) const {
    const Instruction& instruction = kernel_.instructions[value];
    return instruction.opcode == Opcode::Compute && instruction.op == op && instruction.dtype == DType::F32;
  }
  int operand(int value, int place) const { return kernel_.instructions[value].operands[place]; }
  int64_t stride_of(const Instruction& instruction) const { return kernel_.accesses[instruction.access].strides[0]; }

  const Kernel& kernel_;
  AdamLoop& loop_;
};

std::optional<AdamLoop> AdamLoop::from(const Kernel& kernel) {
  if (kernel.domain.rank() != 1 || std::ranges::count(kernel.instructions, Opcode::Store, &Instruction::opcode) != 3)
    return std::nullopt;
  for (const Instruction& store : kernel.instructions) {
    AdamLoop loop;
    loop.count_ = kernel.domain[0];
    if (store.opcode == Opcode::Store && Matcher(kernel, loop).match_update(store.operands[0])) return loop;
  }
  return std::nullopt;
}

void AdamLoop::run(void* const* pointers, int threads) const {
  const auto at = [&](int access) { return static_cast<float*>(pointers[access]); };
  const auto read = [&](const Number& number) { return number.access < 0 ? number.constant : *at(number.access); };
  adam_update({.gradient = at(gradient_),
               .weight = at(weight_),
               .mean = at(mean_.before),
               .square = at(square_.before),
               .next_weight = at(next_weight_),
               .next_mean = at(mean_.after),
               .next_square = at(square_.after)},
              {.clip = read(clip_),
               .keep_mean = read(mean_.keep),
               .take_mean = read(mean_.take),
               .keep_square = read(square_.keep),
               .take_square = read(square_.take),
               .decay = read(decay_),
               .rate = read(rate_),
               .epsilon = read(epsilon_),
               .penalty = penalty_ ? std::optional(read(*penalty_)) : std::nullopt},
              count_, threads);
}

}  // namespace cotan::cpu
