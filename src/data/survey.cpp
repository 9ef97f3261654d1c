// Reads all rows, in runs on the machine's cores, and joins what the runs found.
#include "data/survey.h"

#include "data/in_parallel.h"
#include "ir/fail.h"

namespace cotan::data {
namespace {

/// The rows to which something happened.
struct Count {
  int64_t rows = 0, first = 0;

  void add(const Count& later) {
    if (rows == 0) first = later.first;
    rows += later.rows;
  }
};

struct Findings {
  std::vector<Facts> facts;
  std::vector<uint64_t> text_keys;
  Count cut, left_out, divided;
  /// Of a decoder's tokens it has only those that are taught, since a template may put today's date before them.
  uint64_t digest = 0;

  void add(const Row& row, int64_t index) {
    if (row.examples.empty()) left_out.add({1, index});
    if (row.examples.size() > 1) divided.add({1, index});
    if (row.was_cut && !row.examples.empty()) cut.add({1, index});
    for (int32_t part = 0; const Example& example : row.examples) {
      Facts each{.key = row.key, .row = index, .part = part++, .label = example.label};
      for (const Sequence& sequence : example.sequences) {
        each.length = std::max(each.length, static_cast<int32_t>(sequence.tokens.size()));
        if (example.sequences.size() > 1) text_keys.push_back(hash_of(sequence.tokens));
        Tokens decisive = sequence.labels.empty() ? sequence.tokens : sequence.labels;
        std::erase(decisive, kIgnored);
        digest += hash_of(decisive, digest ^ index);
      }
      facts.push_back(each);
    }
  }

  void add(Findings later) {
    facts.insert(facts.end(), later.facts.begin(), later.facts.end());
    text_keys.insert(text_keys.end(), later.text_keys.begin(), later.text_keys.end());
    cut.add(later.cut);
    left_out.add(later.left_out);
    divided.add(later.divided);
    digest += later.digest;
  }
};

void remark_on_lengths(const Findings& found, int64_t rows, Corpus& corpus) {
  const auto remark = [&](const Count& count, const std::string& fate) {
    if (count.rows == 0) return;
    corpus.remarks.push_back(fmt::format("{} of {} {} {}{} {}", count.rows, counted(rows, "row"),
                                         count.rows == 1 ? "was" : "were", fate, count.rows == 1 ? ":" : ", first",
                                         corpus.place(count.first)));
  };
  remark(found.cut, fmt::format("cut to {} tokens", corpus.length_limit()));
  remark(found.left_out, fmt::format("left out, with no answer in the first {} tokens", corpus.length_limit()));
  remark(found.divided, "made into several examples, since the chat template rewrites earlier turns");
}

}  // namespace

void survey(int64_t rows, RowReader read_row, const Pipeline& model, Corpus& corpus) {
  std::vector<Findings> runs(run_count(rows));
  in_runs(rows, [&](int64_t run, int64_t row) { runs[run].add(read_row(row), row); });
  Findings found;
  for (Findings& run : runs) found.add(std::move(run));
  if (found.facts.empty() && rows > 0) {
    fail(ErrorKind::InvalidArgument,
         "{}: neither this row nor any other has an answer in its first {} tokens; raise max_length (--max-length)",
         corpus.place(0), corpus.length_limit());
  }

  remark_on_lengths(found, rows, corpus);
  corpus.facts = std::move(found.facts);
  corpus.text_keys = std::move(found.text_keys);
  corpus.read = [read_row = std::move(read_row), place = corpus.place](const Facts& facts, std::optional<uint64_t>) {
    std::vector<Example> examples = read_row(facts.row).examples;
    require(facts.part < std::ssize(examples), "{}: the chat template no longer gives what it did", place(facts.row));
    return std::move(examples[facts.part]);
  };
  if (corpus.inputs.kind != ModelInputs::Kind::Tokens) return;
  corpus.identity["tokens"] = fmt::format("{:016x}", found.digest);
  settle_longest_row(model, corpus);
}

void settle_longest_row(const Pipeline& model, Corpus& corpus) {
  const int64_t own_limit = model.preprocessing().max_length;
  int64_t longest = 0;
  for (const Facts& facts : corpus.facts) longest = std::max<int64_t>(longest, facts.length);
  const bool is_past_own_limit = own_limit > 0 && longest > own_limit;
  if (is_past_own_limit && !corpus.inputs.fixed_length()) require_takes_length(model, corpus.inputs, longest);
  corpus.longest_row = std::max(longest, std::min(own_limit, corpus.length_limit()));
}

}  // namespace cotan::data
