// cotan devices: each device, available or not.
#include <cotan/session.h>

#include "json.h"
#include "terminal.h"

namespace cotan::cli {
namespace {

void list_devices(bool as_json) {
  std::vector<Strings> rows;
  std::vector<Json> entries;
  for (const auto& [device, available, detail, emulated] : devices()) {
    rows.push_back({to_string(device), available ? "available" : "unavailable", detail});
    entries.push_back(Json::object({{"device", to_string(device)}, {"available", available}, {"detail", detail}}));
  }
  if (as_json) return print(Json::object({{"devices", entries}}).text());
  print_table(rows, "");
}

}  // namespace

Verb devices_verb() {
  auto as_json = std::make_shared<bool>(false);
  return {.name = "devices",
          .summary = "List each device: available, or why not and what to install",
          .example = "cotan devices",
          .flags = {{"--json", as_json.get(), "", "Print the result as JSON"}},
          .run = [as_json] { list_devices(*as_json); }};
}

}  // namespace cotan::cli
