// Read-only mappings of files, which are the only ones that `release_mapped_pages` takes.
#pragma once

#include <cstddef>

namespace cotan {

/// Maps the start of a file, or gives null. Reading one byte may bring in a whole large page of the file, and these
/// mappings share no large page with other memory, so that it can be given back whole too.
void* map_pages(int descriptor, size_t bytes);
void unmap_pages(void* start, size_t bytes);

}  // namespace cotan
