// ONNX cannot say that a tensor is no weight. cotan says so in its doc string, for the parameters that it saves.
#pragma once

#include <protozero/pbf_writer.hpp>

#include "formats/onnx/fields.h"
#include "formats/onnx/model.h"

namespace cotan::onnx {

inline constexpr uint32_t kTensorDocField = 12;
inline constexpr std::string_view kUntrained = "cotan: not trained: ";

inline void mark_untrained(StoredTensor& tensor, const std::string& note) {
  protozero::pbf_writer(tensor.other_fields).add_string(kTensorDocField, std::string(kUntrained) + note);
}

/// Nothing for a tensor without the mark.
inline std::optional<std::string> untrained_note(const StoredTensor& tensor) {
  for (Fields field(tensor.other_fields); field.next();) {
    if (field.number() != kTensorDocField || !field.is_message()) {
      field.skip();
    } else if (const std::string_view doc = field.bytes(); doc.starts_with(kUntrained)) {
      return std::string(doc.substr(kUntrained.size()));
    }
  }
  return std::nullopt;
}

}  // namespace cotan::onnx
