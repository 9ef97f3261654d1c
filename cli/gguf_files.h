// What `cotan inspect` and `cotan convert` do with GGUF and other files of tensors.
#pragma once

#include <cotan/gguf.h>

#include "json.h"
#include "verb.h"

namespace cotan::cli {

/// By its contents or its name.
bool is_gguf_file(const std::string& path);

/// Prints the metadata and the tensors, or gives them as fields of the JSON.
Json::Fields inspect_gguf(const std::string& path, bool as_json);

/// The names that `quantize_gguf` takes.
Strings gguf_quantizations();

/// Writes the format that `output` names, and says what that cannot hold. For GGUF, `quantize` may be one of those.
/// It prints what was quantized, or gives that as fields of the JSON.
Json::Fields write_tensors(GgufFile file, const std::string& output, const std::string& quantize, bool as_json);

/// The fields of the JSON for a file that was written. It also `prints` how much there is of each type.
Json::Fields report_tensors(const GgufFile& file, bool prints);

}  // namespace cotan::cli
