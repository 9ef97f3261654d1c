// Answers a builder's questions without running anything.
#include "transforms/guesses.h"

#include "ir/fail.h"
#include "ir/node.h"

namespace cotan {

Staging guessing(bool guesses_values, std::function<void()> on_guess) {
  constexpr int kMostGuesses = 1024;  // a builder may loop until a value changes
  return {[guesses_values, on_guess = std::move(on_guess), guesses = std::make_shared<int>()](const Inquiry& inquiry) {
    const Value& wanted = inquiry.questions[0].decisive;
    if ((!inquiry.room && !guesses_values) || ++*guesses > kMostGuesses) {
      fail(ErrorKind::Unsupported, "the result of {} is needed when compiling, but depends on data that was not given",
           describe_node(wanted.node()));
    }
    on_guess();
    return Answer{Tensor::full(wanted.shape(), inquiry.room.value_or(1), wanted.dtype())};
  }};
}

}  // namespace cotan
