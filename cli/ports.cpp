// Types and contents of strings, sequences and maps, as text and as JSON.
#include "ports.h"

#include <fmt/core.h>

#include "terminal.h"

namespace cotan::cli {
namespace {

bool has_strings(const Port* port, const Dims& shape) { return port && port->has_strings && !shape.empty(); }
bool is_kind(const Port* port, Port::Kind kind) { return port && port->kind == kind; }

std::string show(const std::string& text) { return '"' + text + '"'; }
std::string show(int64_t number) { return std::to_string(number); }

}  // namespace

std::string describe_type(const Port* port, DType dtype, Dims shape) {
  if (has_strings(port, shape)) {
    shape.pop_back();
    return "string" + to_string(shape);
  }
  const char* role = is_kind(port, Port::Kind::Maps)       ? " as maps"
                     : is_kind(port, Port::Kind::Sequence) ? " of a sequence"
                                                           : "";
  return to_string(dtype) + to_string(shape) + role;
}

Json::Fields type_fields(const Port* port, DType dtype, const Dims& shape) {
  std::vector<Json> sizes;
  for (const Dim& dim : shape) sizes.push_back(dim.is_dynamic ? Json(dim.name) : Json(dim.size));
  if (has_strings(port, shape)) sizes.pop_back();
  Json::Fields fields{{"dtype", has_strings(port, shape) ? "string" : to_string(dtype)}, {"shape", sizes}};
  if (is_kind(port, Port::Kind::Sequence)) fields.emplace_back("kind", "sequence");
  if (is_kind(port, Port::Kind::Maps)) {
    fields.emplace_back("kind", "maps");
    fields.emplace_back("keys", std::visit([](const auto& keys) { return Json(keys); }, port->keys));
  }
  return fields;
}

std::optional<std::string> describe_contents(const Port* port, const Tensor& tensor, size_t most) {
  Strings shown;
  if (has_strings(port, tensor.shape())) {
    const Strings strings = to_strings(tensor);
    for (size_t i = 0; i < std::min(strings.size(), most); ++i) shown.push_back(show(strings[i]));
    return join(shown, " ") + (strings.size() > most ? " ..." : "");
  }
  if (!is_kind(port, Port::Kind::Maps) || tensor.element_count() == 0) return std::nullopt;
  const std::vector<double> first = tensor.rows(0, 1).to_vector<double>();
  std::visit(
      [&](const auto& keys) {
        for (size_t i = 0; i < std::min({keys.size(), first.size(), most}); ++i)
          shown.push_back(fmt::format("{}: {:.6g}", show(keys[i]), first[i]));
      },
      port->keys);
  return fmt::format("{{{}{}}}{}", join(shown, ", "), first.size() > most ? ", ..." : "",
                     tensor.shape()[0] > 1 ? " ..." : "");
}

}  // namespace cotan::cli
