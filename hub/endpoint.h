// Requests to the hub, through libcurl, and who may see the user's token.
#pragma once

#include <cotan/error.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

namespace cotan::hub {

/// A failure that may pass: no connection, one that broke, or a server that is in trouble.
struct Unreachable : Error {
  explicit Unreachable(const std::string& message) : Error(ErrorKind::BadFile, message) {}
};

struct Receiver {
  /// A piece of the body, with its place. A server may start at 0 whatever it was asked.
  std::function<void(int64_t offset, std::string_view piece)> on_data;
  std::function<void()> on_wait;  ///< Called at least once a second.
};

/// The token goes with a request to the endpoint's own scheme, host and port, and never along a redirect. Only where
/// the endpoint leads to itself and then refuses, as for a gated model's small files, is that address asked with the
/// token.
class Endpoint {
 public:
  Endpoint(std::string url, std::string token, long timeout_seconds);

  /// `path` is escaped here.
  std::string url_of(std::string_view path) const;
  /// Gets the body from byte `from` on. Gives the URL of the next page, if the answer names one.
  std::optional<std::string> get(std::string url, int64_t from, const Receiver& receiver);

 private:
  struct Answer;
  Answer ask(const std::string& url, bool with_token, int64_t from, const Receiver& receiver);
  [[noreturn]] void refuse_answer(const Answer& answer, const std::string& host) const;

  std::string url_, origin_, token_;
  long timeout_seconds_;
  std::unique_ptr<void, void (*)(void*)> curl_;
};

/// For one part of a path, in which a slash is no separator.
std::string escape(std::string_view text);

}  // namespace cotan::hub
