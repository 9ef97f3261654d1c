// The cotan command.
#include "verb.h"

namespace cotan::cli {
namespace {

std::vector<Verb> all_verbs() {
  return {
      devices_verb(), inspect_verb(), run_verb(),     grad_verb(), check_verb(),
      bench_verb(),   train_verb(),   convert_verb(), demo_verb(),
  };
}

}  // namespace
}  // namespace cotan::cli

int main(int count, char** words) {
  using namespace cotan::cli;
  return run_command({"cotan", "cotan runs, differentiates and trains ONNX models.", all_verbs()}, count, words);
}
