#include "downloads.h"

#include <algorithm>
#include <optional>

#include "terminal.h"

namespace cotan::cli {
namespace {

std::string fetch(const std::string& name, hub::Wanted wanted) {
  constexpr int kMebibyteBits = 20;
  std::string file;
  std::optional<ProgressBar> bar;
  const auto show = [&](const hub::Progress& progress) {
    if (progress.file.empty()) return;
    const int64_t done = progress.done >> kMebibyteBits;
    if (progress.file != file) bar.emplace(file = progress.file, progress.total >> kMebibyteBits, done);
    bar->update(done, "MiB");
  };
  return hub::fetch({.name = name, .wanted = wanted, .on_progress = show, .on_remark = say});
}

}  // namespace

Verb with_downloads(Verb verb, hub::Wanted wanted) {
  std::string* model = std::get<std::string*>(std::ranges::find(verb.flags, "MODEL", &Flag::name)->target);
  const auto flag = std::ranges::find(verb.flags, "--adapter", &Flag::name);
  std::string* adapter = flag == verb.flags.end() ? nullptr : std::get<std::string*>(flag->target);
  verb.run = [run = std::move(verb.run), model, adapter, wanted] {
    if (adapter) *adapter = fetch(*adapter, hub::Wanted::Adapter);
    *model = fetch(*model, wanted);
    run();
  };
  return verb;
}

}  // namespace cotan::cli
