// GGUF files, as a dictionary of tensors and one of metadata.
#include <cotan/conversion.h>
#include <nanobind/stl/filesystem.h>

#include "conversions.h"

namespace bindings {
namespace {

using Tensors = COTAN_TYPED("collections.abc.Mapping[str, cotan.records.GgufTensor | numpy.typing.ArrayLike]");
using Metadata = COTAN_TYPED("collections.abc.Mapping[str, object]");
using File = COTAN_TYPED("cotan.records.GgufFile");

constexpr int kDeepestList = 64;  // past the library's limit; it only ends a list that holds itself

nb::object helpers() { return nb::module_::import_("cotan._gguf"); }

nb::object from_value(const GgufValue& value) {
  if (const auto* text = std::get_if<std::string>(&value.contents)) return nb::cast(*text);
  if (const auto* texts = std::get_if<GgufValue::Texts>(&value.contents)) return nb::cast(*texts);
  if (const auto* numbers = std::get_if<Tensor>(&value.contents))
    return numbers->shape().rank() == 0 ? helpers().attr("number")(*numbers) : nb::cast(*numbers);
  nb::list lists;
  for (const GgufValue& list : std::get<GgufValue::Lists>(value.contents)) lists.append(from_value(list));
  return lists;
}

bool is_list(nb::handle object) { return nb::isinstance<nb::list>(object) || nb::isinstance<nb::tuple>(object); }

GgufValue to_value(nb::handle object, int depth = 0) {
  if (nb::isinstance<nb::str>(object)) return nb::cast<std::string>(object);
  if (Strings texts; is_list(object) && nb::try_cast(object, texts)) return texts;
  const bool has_lists = is_list(object) && (is_list(object[0]) || nb::hasattr(object[0], "__dlpack__"));
  if (!has_lists) return to_tensor(helpers().attr("typed")(object));
  if (depth == kDeepestList) refuse(object, "lists that nest less deeply");
  GgufValue::Lists lists;
  for (const nb::handle list : object) lists.push_back(to_value(list, depth + 1));
  return lists;
}

File from_file(const GgufFile& file) {
  nb::dict tensors, metadata;
  for (const auto& [name, data, format] : file.tensors)
    tensors[nb::cast(name)] = make_record("GgufTensor", data, format);
  for (const auto& [key, value] : file.metadata) metadata[nb::cast(key)] = from_value(value);
  return {make_record("GgufFile", tensors, metadata)};
}

GgufTensor to_stored(std::string name, nb::handle object) {
  if (!nb::isinstance(object, nb::module_::import_("cotan.records").attr("GgufTensor")))
    return {std::move(name), to_tensor(object)};
  const nb::object format = object.attr("format");
  return {std::move(name), to_tensor(object.attr("data")),
          format.is_none() ? std::nullopt : std::optional(*Like<BlockFormat>{format})};
}

GgufFile to_file(const Tensors& tensors, const Metadata& metadata) {
  if (!nb::hasattr(tensors.object, "keys")) refuse(tensors.object, "a mapping from names to arrays");
  if (!nb::hasattr(metadata.object, "keys")) refuse(metadata.object, "a mapping from keys to values");
  GgufFile file;
  for (const nb::handle name : tensors.object)
    file.tensors.push_back(to_stored((*Like<Name>{name}).text, tensors.object[name]));
  for (const nb::handle key : metadata.object) {
    const std::string name = (*Like<Name>{key}).text;
    try {
      file.metadata.emplace_back(name, to_value(metadata.object[key]));
    } catch (const Error& error) {
      throw Error(error.kind(),
                  "metadata \"" + name + "\" must be a str, a number or a list of one kind: " + error.what());
    }
  }
  return file;
}

}  // namespace

void bind_gguf(nb::module_& module) {
  module.def(
      "load_gguf",
      [](Like<Source> source, bool map_files) {
        const Source from = *source;
        return from_file(
            without_gil([&] { return from.bytes ? load_gguf(*from.bytes) : load_gguf(from.path, {map_files}); }));
      },
      "source"_a, nb::kw_only(), "map_files"_a = false,
      "Reads a path, with any other parts of a split file, or bytes. Quantized tensors stay as they are stored.");
  module.def(
      "save_gguf",
      [](const Tensors& tensors, Like<Path> path, const Metadata& metadata) {
        without_gil(save_gguf, to_file(tensors, metadata), *path);
      },
      "tensors"_a, "path"_a, nb::kw_only(), "metadata"_a = nb::dict(),
      "Writes it whole or not at all, in parts if the name ends as -00001-of-00003.gguf does. In the metadata, "
      "NumPy's\n"
      "numbers and loaded ones keep their types. Python's own become f32, and u32 or in a list i32 where they fit.");
  module.def(
      "to_gguf",
      [](const Tensors& tensors, const Metadata& metadata) {
        return to_bytes(without_gil(to_gguf, to_file(tensors, metadata)));
      },
      "tensors"_a, nb::kw_only(), "metadata"_a = nb::dict(), "The bytes of a GGUF file.");
  module.def(
      "gguf_parts", [](Like<Path> path) { return gguf_parts(*path); }, "path"_a,
      "The paths that a name stands for: those of all the parts, or just itself.");
  module.def(
      "quantize_gguf",
      [](const Tensors& tensors, Like<BlockFormat> format, const Metadata& metadata) {
        const bool is_mix = format.object.equal(nb::str("q4_k_m"));
        const std::string name = is_mix ? "q4_k_m" : to_string(*format);
        const GgufFile file = to_file(tensors, metadata);
        return from_file(without_gil([&] { return quantize_gguf(file, name); }));
      },
      "tensors"_a, "format"_a, nb::kw_only(), "metadata"_a = nb::dict(),
      "Stores the matrices in `format`, or in one with shorter blocks where their rows need that, if it makes them\n"
      "smaller. In a model, the small tables that llama.cpp needs as floats stay, and \"q4_k_m\" is its mix of "
      "formats.");
}

}  // namespace bindings
