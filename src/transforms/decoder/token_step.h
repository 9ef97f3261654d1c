// What a decoder does with one token, apart from the length of its past. Shapes are static, so this comes from probes:
//
//   1. The probe with the longest past is made to read its length at run time (length.h), and joined (join.h).
//   2. Probes at other lengths are only joined, and must compute the same there. Among them is one beyond each branch.
//
// A step for many tokens is then a batch of this one (spread.h).
#pragma once

#include "ir/ties.h"
#include "ops/rewrite.h"
#include "transforms/decoder/join.h"

namespace cotan::decoder {

/// i64[]: how many tokens a row has once its prompt is in. An input of a step that `combine` has made.
inline constexpr const char* kTotal = "#total";

struct TokenStep : Joined {
  std::vector<Tie> ties;
  int64_t shortest = 1, longest = 0;  ///< The pasts that it is right for.
};

/// The step for `rows` rows. Its longest past is `at_most`, unless the model's tables end before that. Its shortest is
/// 1, unless the model branches at some length. Throws, with the cause, if there is no such step.
TokenStep derive_token_step(const Model& model, int64_t rows, int64_t at_most);

/// The same for one row of a model that takes no past, with its logits alone. It comes from the longest prompt that
/// the model takes, up to a limit, and is held to a short one.
TokenStep derive_step_from_prompts(const Model& model, int64_t at_most);

/// One step from two that follow each other and differ only in their tables. A row that is too long for the earlier one
/// takes the later one's for all its tokens.
TokenStep combine(const TokenStep& earlier, const TokenStep& later);

/// Declares the step's parameters in the rewriter's target, and gives the inputs their values. What is encoded becomes
/// an input there.
void bind_step(const TokenStep& step, Rewriter& rewriter, const Value& tokens, const Value& length,
               const Value& total = {});

}  // namespace cotan::decoder
