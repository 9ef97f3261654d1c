// A compiled graph's plan as a table, as JSON and as a trace.
#pragma once

#include <cotan/bounds.h>

#include "json.h"

namespace cotan::cli {

/// Each step with its results and the model's nodes in it, and then the memory.
void print_plan(const Plan& plan);
Json plan_json(const Plan& plan);

/// The time in each kernel, the largest first, and then the steps that lose most time against their bounds.
void print_profile(const Plan& profile, const Peaks& peaks);
Json profile_json(const Plan& profile, const Peaks& peaks);
void print_peaks(const Peaks& peaks);
Json peaks_json(const Peaks& peaks);
/// Throws `UsageError` if there is a file at `path` that is no trace.
void check_trace(const std::string& path);
/// Writes Chrome's trace format, which chrome://tracing and Perfetto open.
void write_trace(const Plan& profile, const std::string& path);

}  // namespace cotan::cli
