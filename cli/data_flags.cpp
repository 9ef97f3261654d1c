// Declares the data flags, and makes `DataOptions` of them.
#include "data_flags.h"

#include "terminal.h"

namespace cotan::cli {
namespace {

Strings columns_in(const Strings& lists, const std::string& flag) {
  Strings columns;
  for (const std::string& list : lists) {
    for (std::string& column : split(list, ',')) {
      require_usage(!column.empty(), flag + " takes the names of columns, not \"" + list + "\"");
      columns.push_back(std::move(column));
    }
  }
  return columns;
}

}  // namespace

std::vector<Flag> DataFlags::after(std::vector<Flag> flags) {
  flags.push_back({"--text", &text, "COLUMN", "A table's column of texts, or A,B for a pair"});
  flags.push_back({"--features", &features, "A,B", "A table's columns of numbers, for a model without text"});
  flags.push_back({"--target", &target, "NAME", "The column to predict, A,B for several numbers, or a tensor's name"});
  flags.push_back({"--encoding", &encoding, "NAME", "Of data that is not UTF-8, such as windows-1252 or utf-16"});
  flags.push_back({.name = "--max-length",
                   .target = &max_length,
                   .value = "TOKENS",
                   .help = "Cut longer texts to this (default: the model's own limit)",
                   .minimum = 1});
  return flags;
}

DataOptions DataFlags::options() const {
  return {.text = columns_in(text, "--text"),
          .features = columns_in(features, "--features"),
          .target = columns_in(target, "--target"),
          .max_length = max_length > 0 ? std::optional(max_length) : std::nullopt,
          .encoding = encoding};
}

std::string DataFlags::tensor_target() const {
  require_usage(text.empty() && features.empty() && encoding.empty() && max_length == 0,
                "--text, --features, --encoding and --max-length are for tables and texts, not for tensors");
  require_usage(target.size() <= 1, "--target takes one entry of a file of tensors");
  return target.empty() ? "" : target[0];
}

}  // namespace cotan::cli
