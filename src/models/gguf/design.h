// A decoder's design as the metadata of a GGUF file, and back.
#pragma once

#include "cotan/gguf.h"
#include "models/gguf/architectures.h"

namespace cotan::models {

/// From the keys of the architecture, and from which tensors there are. A key that cotan does not know is refused,
/// unless it is `ignored`. `origin` stands for the file in errors.
DecoderDesign read_design(const GgufFile& file, const Architecture& architecture, const std::string& origin,
                          std::span<const std::string> ignored);

/// Adds those keys, and the tensors of the rotation, to a file that has the weights. What `read_design` would then give
/// otherwise throws `ErrorKind::Unsupported`, with its name. But the scale of the scores is left to the caller.
void write_design(GgufFile& file, const DecoderDesign& design, const Architecture& architecture);

/// By which llama.cpp multiplies the scores.
double implied_attention_scale(const DecoderDesign& design, const Architecture& architecture);

/// No key says how scores are scaled. So where a model does not scale them as llama.cpp will, its queries make up for
/// it, by this factor.
double query_factor(const DecoderDesign& design, const Architecture& architecture, int64_t layer);
/// Whether some layer's is not 1, or the model came from a file in which that was so.
bool scales_queries(const DecoderDesign& design, const Architecture& architecture);
/// Set in such a file, since an adapter of the original would not fit its queries.
inline constexpr const char* kScaledQueriesKey = "cotan.scaled_queries";

/// What `read` lacks of `design`, as in "its rotary scaling", or nothing. Sizes and the scale of scores are not
/// compared.
std::string_view first_difference(const DecoderDesign& design, const DecoderDesign& read);

}  // namespace cotan::models
