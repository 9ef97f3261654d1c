// How raw data becomes a model's inputs, and what the model's outputs mean.
#pragma once

#include "cotan/pictures.h"
#include "cotan/tokenizer.h"

namespace COTAN_PUBLIC cotan {

/// What a model learns to give.
enum class Objective {
  Classes,    ///< One of several labels.
  Numbers,    ///< One for each target column.
  Pairs,      ///< An embedding that is near its match's.
  NextToken,  ///< In a conversation or a completion, only the answers count.
};

/// A column of numbers, which the model sees as (x - mean) / deviation.
struct NumberColumn {
  std::string name;
  double mean = 0, deviation = 1;
  bool operator==(const NumberColumn&) const = default;
};

/// A tuned model is saved with all of this. What is empty is settled by the data that it is first trained on.
struct Preprocessing {
  std::optional<Tokenizer> tokenizer;
  int64_t max_length = 0;    ///< In tokens. Longer rows are cut. 0 is no limit.
  bool lowers_case = false;  ///< Before the tokenizer, as some of sentence-transformers' models ask.
  std::optional<PictureSettings> pictures;
  std::string unreadable;  ///< Why the model's tokenizer or its settings for pictures could not be read, if so.

  std::vector<std::string> text_columns;
  std::vector<NumberColumn> number_columns;  ///< Those that feed a model without text.

  std::optional<Objective> objective;
  std::vector<NumberColumn> targets;  ///< For `Classes` there is one, and only its name counts.
  std::vector<std::string> labels;    ///< By class.
  bool is_multi_label = false;        ///< Each label has a sigmoid of its own.
};

}  // namespace cotan
