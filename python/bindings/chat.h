// How messages and a template's variables cross to Python and back.
#pragma once

#include <cotan/tokenizer.h>

#include "conversions.h"

namespace bindings {

using TemplateVariables = COTAN_TYPED("collections.abc.Mapping[str, object]");

/// Each value as JSON.
std::map<std::string, std::string> to_json_texts(const TemplateVariables& variables);
/// From a `Message`, another pair, or a mapping with only "role" and "content".
Message to_message(nb::handle object);

}  // namespace bindings

template <>
struct nb::detail::type_caster<cotan::Message> {
  NB_TYPE_CASTER(cotan::Message,
                 io_name("cotan.records.Message | collections.abc.Mapping[str, str]", "cotan.records.Message"))

  bool from_python(handle source, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    try {
      value = bindings::to_message(source);
      return true;
    } catch (const std::exception&) {
      return false;
    }
  }
  static handle from_cpp(const cotan::Message& message, rv_policy /*policy*/, cleanup_list* /*cleanup*/) noexcept {
    try {
      return bindings::make_record("Message", message.role, message.content).release();
    } catch (python_error& error) {
      error.restore();
      return {};
    }
  }
};
