// Giving a cache to a decoder that takes no past, by following one token of a prompt.
#pragma once

#include "transforms/decoder/join.h"

namespace cotan::decoder {

/// What a probe of one row does with its token at `kLength`, as far as its logits. Throws unless the tokens meet
/// only in causal attentions. The layers name no pasts.
Joined single_out_token(Graph probe);

}  // namespace cotan::decoder
