// Getting one file into the cache: resumed, tried again, and checked against its hash.
#pragma once

#include "cache.h"
#include "endpoint.h"

namespace cotan::hub {

/// Afterwards the cache has the file's blob. If another process is downloading it, this waits for that.
/// `name` is for errors, and `report` gets the bytes that are there so far.
void download(Endpoint& endpoint, const std::string& url, const std::string& name, const File& file, const Cache& cache,
              const std::function<void(int64_t)>& report);

}  // namespace cotan::hub
