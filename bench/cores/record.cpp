// Runs a workload on one core as it is cut for many, and prints the time of every task, for simulation.py.
//
//   cotan_bench_cores infer MODEL INPUTS.npz    ROUNDS THREADS...
//   cotan_bench_cores prompt MODEL KEPT+NEW     ROUNDS THREADS...     NEW tokens, after KEPT that are in the cache
//   cotan_bench_cores train NETWORK adamw       ROUNDS THREADS...
//
// The thread counts take turns. Each turn is one line of JSON.
#include <cotan/cotan.h>
#include <cotan/language_model.h>
#include <cotan/stages.h>
#include <fmt/format.h>

#include <chrono>

#include "../training_networks.h"
#include "recording_pool.h"

namespace cotan::cli {
namespace {

using Steps = std::vector<Plan::Step>;
/// Does the work once. If `profiles`, it gives the steps of all the programs that this ran.
using Job = std::function<Steps(bool profiles)>;
using Workload = std::function<Job(const Session&)>;

Workload inference(const std::string& path, const std::string& inputs) {
  Feeds feeds;
  for (const auto& [name, tensor] : load_tensors(inputs).tensors) feeds.push_back({name, tensor});
  return [feeds, model = load_model(path)](const Session& session) -> Job {
    return [=](bool profiles) {
      if (profiles) return profile(model, session, feeds).steps;
      model.run_on(session, feeds);
      return Steps();
    };
  };
}

Workload prompt(const std::string& path, const std::string& lengths) {
  const size_t kept = std::stoul(lengths), fresh = std::stoul(lengths.substr(lengths.find('+') + 1));
  return [=, model = load_language_model(path)](const Session& session) -> Job {
    const auto generator = std::make_shared<Generator>(model, GeneratorOptions{.device = session});
    return [=, tokens = Tokens(kept + fresh, 1)](bool profiles) mutable {
      Steps steps;
      ReplyOptions options{.max_tokens = 1};
      if (profiles)
        options.on_profile = [&](const Plan& run) { std::ranges::copy(run.steps, std::back_inserter(steps)); };
      ++tokens.at(kept);  // so that the cache serves no further
      generator->generate(tokens, options);
      return steps;
    };
  };
}

Workload training(const std::string& name) {
  const std::vector<Network> networks = all_networks();
  const auto network = std::ranges::find(networks, name, &Network::name);
  if (network == networks.end()) throw std::invalid_argument("there is no network called " + name);
  return [batch = network->batch({}), model = network->func({})](const Session& session) -> Job {
    const auto trainer = std::make_shared<Trainer>(model, cross_entropy_loss("labels"), AdamW{.lr = 1e-4},
                                                   TrainerOptions{.device = Device::Cpu, .threads = session.threads()});
    return [=](bool profiles) {
      if (profiles) return trainer->profile(batch).steps;
      trainer->step(batch).loss();
      return Steps();
    };
  };
}

/// What a warm call takes outside its programs. A profile would add its own work to that.
double host_seconds(const Job& job) {
  cpu::take_recording();
  const auto start = std::chrono::steady_clock::now();
  job(false);
  const std::chrono::duration<double> whole = std::chrono::steady_clock::now() - start;
  return whole.count() - cpu::take_recording().seconds;
}

/// Each loop goes to the step that its middle falls in.
std::string steps_as_json(const Steps& steps, const cpu::Recording& recording) {
  std::vector<std::string> texts;
  auto loop = recording.loops.begin();
  double end = 0;
  for (const Plan::Step& step : steps) {
    end += step.seconds;
    std::vector<std::string> loops;
    for (; loop != recording.loops.end() && std::midpoint(loop->start_seconds, loop->end_seconds) < end; ++loop) {
      const std::span tasks(&recording.task_seconds[loop->first_task], loop->end_task - loop->first_task);
      loops.push_back(fmt::format(R"({{"threads": {}, "tasks": [{:.4g}]}})", loop->threads, fmt::join(tasks, ", ")));
    }
    const std::string result = step.results.empty() ? "" : to_string(step.results[0]);
    texts.push_back(fmt::format(R"({{"name": {:?}, "bytes": {}, "seconds": {}, "loops": [{}]}})",
                                step.kernel + " " + result, step.bytes, step.seconds, fmt::join(loops, ", ")));
  }
  return fmt::format("[{}]", fmt::join(texts, ", "));
}

void record(const Workload& workload, int rounds, const std::vector<int>& thread_counts) {
  std::vector<Job> jobs;
  std::vector<double> host;
  for (const int threads : thread_counts) {
    const Job& job = jobs.emplace_back(workload(Session(Device::Cpu).with_threads(threads)));
    job(false);
    host.push_back(std::min(host_seconds(job), host_seconds(job)));
  }
  for (int round = 0; round < rounds; ++round) {
    for (size_t index = 0; index < jobs.size(); ++index) {
      const Steps steps = jobs[index](true);
      fmt::print("{{\"threads\": {}, \"host_seconds\": {}, \"steps\": {}}}\n", thread_counts[index], host[index],
                 steps_as_json(steps, cpu::take_recording()));
    }
  }
}

Workload workload_of(const std::string& kind, const std::string& subject, const std::string& detail) {
  if (kind == "infer") return inference(subject, detail);
  if (kind == "prompt") return prompt(subject, detail);
  if (kind == "train" && detail == "adamw") return training(subject);
  throw std::invalid_argument(kind + " is no kind of workload; record.cpp lists them");
}

}  // namespace
}  // namespace cotan::cli

int main(int count, char** words) try {
  if (count < 6) throw std::invalid_argument("too few arguments; record.cpp lists them");
  std::vector<int> thread_counts;
  for (int index = 5; index < count; ++index) thread_counts.push_back(std::stoi(words[index]));
  cotan::cli::record(cotan::cli::workload_of(words[1], words[2], words[3]), std::stoi(words[4]), thread_counts);
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "cotan_bench_cores: {}\n", error.what());
  return 1;
}
