// From a name to a path: the environment's settings, the hub's newest commit or else the cache's, and its files.
#include <algorithm>
#include <cstdlib>

#include "download.h"
#include "selection.h"

namespace cotan::hub {
namespace {

constexpr size_t kMostAnswerBytes = 64 << 20;
constexpr int kMostPages = 200;
constexpr long kDefaultTimeoutSeconds = 30;

std::string variable(const char* name, const std::string& otherwise = "") {
  const char* value = std::getenv(name);
  return value && *value ? value : otherwise;
}

bool is_on(const char* name) {
  std::string value = variable(name);
  std::ranges::transform(value, value.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

fs::path path_variable(const char* name, const fs::path& otherwise) {
  std::string path = variable(name, otherwise.string());
  if (path == "~" || path.starts_with("~/")) {
    if (variable("HOME").empty()) refuse("neither HF_HOME nor HOME is set, so there is no place for the cache");
    path.replace(0, 1, variable("HOME"));
  }
  return path;
}

fs::path home() { return fs::path(variable("HF_HOME", variable("XDG_CACHE_HOME", "~/.cache") + "/huggingface")); }

/// HF_TOKEN, or what `hf auth login` has stored.
std::string token() {
  if (is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return "";
  std::string text = variable("HF_TOKEN");
  if (text.empty()) text = read_text(path_variable("HF_TOKEN_PATH", home() / "token")).value_or("");
  text.erase(text.find_last_not_of(" \t\r\n") + 1);
  return text.erase(0, text.find_first_not_of(" \t\r\n"));
}

long timeout_seconds() {
  const long seconds = std::strtol(variable("HF_HUB_DOWNLOAD_TIMEOUT").c_str(), nullptr, 10);
  return seconds > 0 ? seconds : kDefaultTimeoutSeconds;
}

class Fetch {
 public:
  explicit Fetch(const Request& request)
      : request_(request),
        name_(parse_name(request.name)),
        cache_(path_variable("HF_HUB_CACHE", home() / "hub"), name_.repository) {}

  fs::path run() {
    const std::optional<std::string> cached = cache_.commit_of(name_.revision);
    if (is_on("HF_HUB_OFFLINE")) {
      if (!cached) refuse("it is not in the cache, and HF_HUB_OFFLINE is set");
      return from_cache(*cached, "HF_HUB_OFFLINE is set");
    }
    try {
      return from_hub();
    } catch (const Unreachable& error) {
      if (!cached) throw;
      fs::path path = from_cache(*cached, error.what());
      if (request_.on_remark)
        request_.on_remark(fmt::format("{}; taking {} from the cache", error.what(), request_.name));
      return path;
    }
  }

 private:
  fs::path from_cache(const std::string& commit, std::string_view reason) const {
    const std::optional<Listing> stored = cache_.listing_of(commit);
    return select(commit, stored ? *stored : cache_.files_in(commit), [&](const std::string& path, const File&) {
      refuse("{} is not in the cache, and {}", path, reason);
    });
  }

  fs::path from_hub() {
    Endpoint endpoint(variable("HF_ENDPOINT", "https://huggingface.co"), token(), timeout_seconds());
    const std::string api = endpoint.url_of("api/models/" + name_.repository);
    const std::string commit = is_commit(name_.revision)
                                   ? name_.revision
                                   : read_commit(ask(endpoint, api + "/revision/" + escape(name_.revision)).text);
    std::optional<Listing> listing = cache_.listing_of(commit);
    if (!listing) {
      listing = list(endpoint, fmt::format("{}/tree/{}?recursive=true", api, commit));
      cache_.set_listing(commit, *listing);
    }
    fs::path result = select(commit, *listing, [&](const std::string& path, const File& file) {
      const std::string url = endpoint.url_of(fmt::format("{}/resolve/{}/{}", name_.repository, commit, path));
      download(endpoint, url, path, file, cache_, [&](int64_t done) { report({path, done, file.size}); });
    });
    cache_.set_commit(name_.revision, commit);  // last, so that a broken update leaves the old model in use
    return result;
  }

  /// `supply` must put a missing file's blob into the cache.
  fs::path select(const std::string& commit, const Listing& listing,
                  const std::function<void(const std::string&, const File&)>& supply) const {
    const fs::path snapshot = cache_.snapshot(commit);
    const std::string chosen = get_needed(listing, name_.file, request_.wanted, [&](const std::string& path) {
      const File& file = listing.at(path);
      if (is_whole(snapshot / path, file)) return snapshot / path;
      if (!is_whole(cache_.blob(file), file)) supply(path, file);
      cache_.link(commit, path, file);
      return snapshot / path;
    });
    return chosen.empty() ? snapshot : snapshot / chosen;
  }

  struct Page {
    std::string text;
    std::optional<std::string> next;
  };

  Page ask(Endpoint& endpoint, const std::string& url) const {
    Page page;
    const auto on_data = [&](int64_t /*offset*/, std::string_view piece) {
      page.text += piece;
      if (page.text.size() > kMostAnswerBytes) refuse("the hub's answer is over {} bytes", kMostAnswerBytes);
    };
    page.next = endpoint.get(url, 0, {on_data, [&] { report({}); }});
    return page;
  }

  Listing list(Endpoint& endpoint, std::string url) const {
    Listing listing;
    for (int pages = 0; pages < kMostPages; ++pages) {
      const Page page = ask(endpoint, url);
      listing.merge(read_listing_page(page.text));
      if (!page.next) return listing;
      url = *page.next;
    }
    refuse("the hub's list of files has over {} pages", kMostPages);
  }

  void report(const Progress& progress) const {
    if (request_.on_progress) request_.on_progress(progress);
  }

  const Request& request_;
  Name name_;
  Cache cache_;
};

}  // namespace
}  // namespace cotan::hub

void cotan_hub_fetch(const cotan::hub::Request& request, std::filesystem::path& result) {
  using namespace cotan;
  try {
    result = hub::Fetch(request).run();
  } catch (const Error& error) {
    throw Error(error.kind(), request.name + ": " + error.what());
  } catch (const std::filesystem::filesystem_error& error) {
    hub::refuse("{}: {}: {}", request.name, error.path1().string(), error.code().message());
  }
}
