// Follows redirects itself, so that it decides where the token goes.
#include "endpoint.h"

#include <curl/curl.h>

#include <algorithm>
#include <cstdlib>
#include <exception>
#include <filesystem>
#include <utility>

#include "repository.h"

namespace cotan::hub {
namespace {

constexpr int kMostRedirects = 10;
constexpr long kConnectSeconds = 10;
constexpr long kBufferBytes = 512 << 10;

std::string taken(char* text) {
  const std::unique_ptr<char, decltype(&curl_free)> owner(text, curl_free);
  return text ? text : "";
}

class Url {
 public:
  /// A relative one goes on from what this is.
  bool go_to(const std::string& url) {
    return curl_url_set(parsed_.get(), CURLUPART_URL, url.c_str(), CURLU_NON_SUPPORT_SCHEME) == CURLUE_OK;
  }
  std::string part(CURLUPart which, unsigned flags = 0) const {
    char* text = nullptr;
    curl_url_get(parsed_.get(), which, &text, flags);
    return taken(text);
  }

 private:
  std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> parsed_{curl_url(), curl_url_cleanup};
};

/// The scheme, host and port. Messages show no more, since the rest of a URL may hold a secret.
std::string origin_of(const std::string& text) {
  Url url;
  if (!url.go_to(text)) return "";
  const std::string port = url.part(CURLUPART_PORT, CURLU_NO_DEFAULT_PORT);
  return fmt::format("{}://{}{}{}", url.part(CURLUPART_SCHEME), url.part(CURLUPART_HOST), port.empty() ? "" : ":",
                     port);
}

/// Empty if it is no URL.
std::string resolved(const std::string& base, const std::string& relative) {
  Url url;
  return url.go_to(base) && url.go_to(relative) ? url.part(CURLUPART_URL) : "";
}

long status_of(CURL* curl) {
  long status = 0;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
  return status;
}

std::string header_of(CURL* curl, const char* name) {
  curl_header* header = nullptr;
  return curl_easy_header(curl, name, 0, CURLH_HEADER, -1, &header) == CURLHE_OK ? header->value : "";
}

/// From a header such as `<URL>; rel="next"`.
std::optional<std::string> next_page(const std::string& link) {
  const size_t relation = link.find("rel=\"next\""), open = link.rfind('<', relation), close = link.find('>', open);
  if (relation == std::string::npos || close > relation) return std::nullopt;
  return link.substr(open + 1, close - open - 1);
}

/// Hands libcurl's calls on to a `Receiver`, and keeps what that throws.
struct Transfer {
  CURL* curl;
  const Receiver& receiver;
  int64_t from, received = 0;
  std::exception_ptr error;

  template <class Call>
  bool succeeds(const Call& call) noexcept {
    try {
      call();
    } catch (...) {
      error = std::current_exception();
    }
    return !error;
  }

  static size_t on_data(char* data, size_t /*one*/, size_t count, Transfer* self) {
    const long status = status_of(self->curl);
    if (status != 200 && status != 206) return 0;  // the text of an error or a redirect is not worth waiting for
    const int64_t offset = (status == 206 ? self->from : 0) + std::exchange(self->received, self->received + count);
    return self->succeeds([&] { self->receiver.on_data(offset, {data, count}); }) ? count : 0;
  }

  static int on_wait(Transfer* self, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
    return self->receiver.on_wait && !self->succeeds(self->receiver.on_wait);
  }
};

}  // namespace

std::string escape(std::string_view text) {
  return taken(curl_easy_escape(nullptr, text.data(), static_cast<int>(text.size())));
}

struct Endpoint::Answer {
  long status;
  std::string location, link, cause;
};

Endpoint::Endpoint(std::string url, std::string token, long timeout_seconds)
    : url_(std::move(url)),
      origin_(origin_of(url_)),
      token_(std::move(token)),
      timeout_seconds_(timeout_seconds),
      curl_(curl_easy_init(), curl_easy_cleanup) {
  while (url_.ends_with('/')) url_.pop_back();
  if (!origin_.starts_with("http://") && !origin_.starts_with("https://"))
    refuse("HF_ENDPOINT is no http or https URL");
  if (!std::ranges::all_of(token_, [](char letter) { return letter > ' ' && letter <= '~'; })) {
    refuse("the token has a space, or a character that no token has");
  }
  if (!curl_) refuse("libcurl did not start");
}

std::string Endpoint::url_of(std::string_view path) const {
  std::string url = url_;
  for (const std::filesystem::path& part : std::filesystem::path(path)) url += "/" + escape(part.string());
  return url;
}

std::optional<std::string> Endpoint::get(std::string url, int64_t from, const Receiver& receiver) {
  bool has_left = false;
  for (int redirects = 0; redirects <= kMostRedirects; ++redirects) {
    const std::string origin = origin_of(url);
    has_left |= origin != origin_;
    const bool may_have_token = !has_left && !token_.empty();
    Answer answer = ask(url, may_have_token && redirects == 0, from, receiver);
    const bool wants_token = answer.status == 401 || answer.status == 403 || answer.status == 404;
    if (wants_token && may_have_token && redirects > 0) answer = ask(url, true, from, receiver);
    if (answer.status == 416) answer = ask(url, may_have_token && redirects == 0, from = 0, receiver);
    if (answer.status == 200 || answer.status == 206) return next_page(answer.link);
    if (answer.location.empty()) refuse_answer(answer, origin);
    url = answer.location;
  }
  refuse("{} redirects without end", origin_);
}

Endpoint::Answer Endpoint::ask(const std::string& url, bool with_token, int64_t from, const Receiver& receiver) {
  CURL* curl = curl_.get();
  Transfer transfer{curl, receiver, from};
  char cause[CURL_ERROR_SIZE] = "";
  curl_easy_reset(curl);
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, origin_.starts_with("https") ? "https" : "http,https");
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "cotan/" COTAN_VERSION);
  if (const char* authorities = std::getenv("SSL_CERT_FILE")) curl_easy_setopt(curl, CURLOPT_CAINFO, authorities);
  if (with_token) {
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, token_.c_str());
  }
  if (from > 0) curl_easy_setopt(curl, CURLOPT_RANGE, fmt::format("{}-", from).c_str());
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, timeout_seconds_);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, kBufferBytes);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, cause);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, Transfer::on_data);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, Transfer::on_wait);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &transfer);
  const CURLcode code = curl_easy_perform(curl);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, nullptr);

  if (transfer.error) std::rethrow_exception(transfer.error);
  const long status = status_of(curl);
  if (code == CURLE_UNSUPPORTED_PROTOCOL) refuse("{} leads to an address that is less safe than its own", origin_);
  if (code != CURLE_OK && status < 300) {
    throw Unreachable(fmt::format("{}: {}", origin_of(url), *cause ? cause : curl_easy_strerror(code)));
  }
  Answer answer{.status = status, .link = header_of(curl, "Link"), .cause = header_of(curl, "X-Error-Message")};
  if (const std::string location = header_of(curl, "Location"); status / 100 == 3 && !location.empty()) {
    answer.location = resolved(url, location);
  }
  return answer;
}

void Endpoint::refuse_answer(const Answer& answer, const std::string& host) const {
  const std::string said = fmt::format("{} answered {}{}", host, answer.status,
                                       answer.cause.empty() ? "" : fmt::format(" ({:.200})", answer.cause));
  if (answer.status >= 500 || answer.status == 429) throw Unreachable(said);
  if (answer.status == 404) refuse("{}: there is no such model or revision", said);
  if (answer.status != 401 && answer.status != 403) refuse("{}", said);
  refuse("{}: there is no such model, or it is private or gated{}", said,
         token_.empty() ? "; HF_TOKEN gives a token" : " and the token does not open it");
}

}  // namespace cotan::hub
