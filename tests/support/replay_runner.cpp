// Talks to the replaying process, and puts it behind `Device::Ane` when the tests are asked for that off a Mac.
#include "support/replay_runner.h"

#include <sys/socket.h>
#include <unistd.h>

#include <mutex>

#include "cotan/tensor_files.h"
#include "platform/library.h"
#include "support/testing.h"

namespace cotan::testing {
namespace {

namespace fs = std::filesystem;

/// Starts the process, which ends when this one does, and gives the socket to it.
int start_replay() {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends) != 0) fail(ErrorKind::Device, "no socket for the replay");
  if (fork() == 0) {
    ::close(ends[0]);
    dup2(ends[1], STDIN_FILENO);
    dup2(ends[1], STDOUT_FILENO);
    constexpr const char* kPython = COTAN_SOURCE_DIR "/.venv/test/bin/python";
    execl(kPython, kPython, COTAN_SOURCE_DIR "/tests/python/coreml_replay.py", nullptr);
    _exit(1);
  }
  ::close(ends[1]);
  return ends[0];
}

void ask_replay(const std::string& request) {
  static std::mutex mutex;
  const std::lock_guard one_at_a_time(mutex);
  static const int socket = start_replay();
  send(socket, request.data(), request.size(), MSG_NOSIGNAL);
  std::string fault;
  for (char letter = 0; letter != '\n'; fault += letter) {
    if (recv(socket, &letter, 1, 0) != 1) fail(ErrorKind::Device, "the replay has ended; `make test` installs it");
  }
  if (fault != "\n") fail(ErrorKind::Device, "the replay failed: {}", fault);
}

class ReplayedModel final : public coreml::Model {
 public:
  explicit ReplayedModel(fs::path package) : package_(std::move(package)) {}

  std::vector<Tensor> predict(const std::vector<Input>& inputs, const std::vector<std::string>& outputs) override {
    const ScratchFolder scratch(fs::temp_directory_path());
    const fs::path path = scratch / "tensors.npz";
    TensorFile file;
    for (const auto& [name, value] : inputs) file.tensors[name] = value;
    save_tensors(file, path);
    ask_replay(fmt::format("{}\t{}\n", package_.string(), path.string()));
    file = load_tensors(path);
    std::vector<Tensor> results;
    for (const std::string& name : outputs) results.push_back(file.tensors.at(name).clone());
    return results;
  }

 private:
  fs::path package_;
};

class ReplayWhenNamed final : public ::testing::Environment {
  void SetUp() override {
    if (is_named(Device::Ane) && !coreml::system_runner()) runner_.emplace();
  }
  void TearDown() override { runner_.reset(); }

  std::optional<ReplayRunner> runner_;
};
[[maybe_unused]] const auto* const kEnvironment = ::testing::AddGlobalTestEnvironment(new ReplayWhenNamed);

}  // namespace

ReplayRunner::ReplayRunner()
    : previous_(coreml::exchange_runner(this)), previous_cache_(environment_variable("COTAN_CACHE")) {
  setenv("COTAN_CACHE", (cache / "").c_str(), 1);  // NOLINT(concurrency-mt-unsafe)
}

ReplayRunner::~ReplayRunner() {
  clear_cache();
  coreml::exchange_runner(previous_);
  setenv("COTAN_CACHE", previous_cache_.c_str(), 1);  // NOLINT(concurrency-mt-unsafe)
}

void ReplayRunner::compile(const fs::path& package, const fs::path& compiled) const {
  ++compilations;
  fs::copy(package, compiled, fs::copy_options::recursive);
}

std::unique_ptr<coreml::Model> ReplayRunner::load(const fs::path& compiled, ComputeUnits units) const {
  if (!fs::exists(compiled / "Manifest.json")) fail(ErrorKind::Device, "{} is damaged", compiled.string());
  last_units = units;
  return std::make_unique<ReplayedModel>(compiled);
}

}  // namespace cotan::testing
