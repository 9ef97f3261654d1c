// The cotan command.
#include "downloads.h"

namespace cotan::cli {
namespace {

std::vector<Verb> all_verbs() {
  return {
      devices_verb(),
      with_downloads(inspect_verb()),
      with_downloads(run_verb()),
      with_downloads(grad_verb()),
      with_downloads(check_verb()),
      with_downloads(bench_verb()),
      with_downloads(train_verb()),
      with_downloads(eval_verb()),
      with_downloads(predict_verb()),
      with_downloads(convert_verb()),
      with_downloads(tokenize_verb(), hub::Wanted::Tokenizer),
      with_downloads(generate_verb()),
      demo_verb(),
  };
}

}  // namespace
}  // namespace cotan::cli

int main(int count, char** words) {
  using namespace cotan::cli;
  return run_command({"cotan", "cotan runs, differentiates and trains models.", all_verbs()}, count, words);
}
