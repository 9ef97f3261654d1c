#include "step_log.h"

#include <fmt/core.h>
#include <unistd.h>

#include <cerrno>
#include <cinttypes>
#include <cstring>
#include <fstream>

#include "json.h"
#include "verb.h"

namespace cotan::cli {
namespace {

constexpr std::string_view kLineStart = "{\"step\": ";
constexpr size_t kLongestLine = 256;

/// A file that standard output or standard error has been sent to is only added to, as a pipe is.
bool is_own_file(const std::string& path) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  return fs::is_regular_file(path, ignored) && !fs::equivalent(path, "/dev/stdout", ignored) &&
         !fs::equivalent(path, "/dev/stderr", ignored);
}

/// Nothing for a line that has other keys than a log's, as another program's log does.
std::optional<int64_t> step_of(const char* line) {
  int64_t step = 0;
  int length = 0;
  // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): the width bounds it, and `length` shows a match
  std::sscanf(line, R"({"step": %18)" SCNd64 R"(, "epoch": %*[0-9], "loss": %*[-+.0-9enul], "lr": %*[-+.0-9enul]%n)",
              &step, &length);
  const std::string_view rest = line + length;
  return length > 0 && (rest == "}" || rest == R"(, "skipped": true})") ? std::optional(step) : std::nullopt;
}

/// What a kill or a full disk leaves of the last line. After a power cut it may be zeros.
bool is_cut_short(std::string_view line) {
  return (line.starts_with(kLineStart) || kLineStart.starts_with(line)) && line.find('}') == std::string_view::npos;
}

/// The size of the whole lines before that of `step`. Nothing if the file is no log up to there.
std::optional<size_t> bytes_before(const std::string& path, int64_t step) {
  std::ifstream log(path);
  size_t bytes = 0;
  char line[kLongestLine] = {};
  for (; log.getline(line, sizeof line).good(); bytes += log.gcount()) {
    const std::optional<int64_t> logged = step_of(line);
    if (!logged) return std::nullopt;
    if (*logged >= step) return bytes;
  }
  const bool ends_in_zeros = bytes > 0 && line[0] == '\0';
  const bool ends_as_log = log.eof() && (step_of(line) || is_cut_short({line, static_cast<size_t>(log.gcount())}));
  return ends_in_zeros || ends_as_log ? std::optional(bytes) : std::nullopt;
}

}  // namespace

void check_log(const std::string& path) {
  require_usage(!is_own_file(path) || bytes_before(path, INT64_MAX),
                fmt::format("--log would overwrite {}, which is not a log of cotan's; choose another name", path));
}

StepLog::StepLog(std::string path) : path_(std::move(path)), file_(std::fopen(path_.c_str(), "a"), std::fclose) {
  check(file_ != nullptr);
}

void StepLog::start_at(int64_t step) {
  if (!is_own_file(path_)) return;
  if (const std::optional<size_t> kept = bytes_before(path_, step)) check(ftruncate(fileno(file_.get()), *kept) == 0);
}

void StepLog::add(const StepReport& step) {
  Json::Fields fields{{"step", step.step}, {"epoch", step.epoch}, {"loss", step.loss}, {"lr", step.lr}};
  if (step.skipped) fields.emplace_back("skipped", true);
  check(std::fputs((Json::object(fields).text() + "\n").c_str(), file_.get()) >= 0);
}

void StepLog::flush() { check(std::fflush(file_.get()) == 0); }

void StepLog::check(bool succeeded) const {
  if (succeeded) return;
  throw Error(ErrorKind::BadFile, fmt::format("{}: cannot write the log: {}", path_, std::strerror(errno)));
}

}  // namespace cotan::cli
