// How long each step of a profile had to take on its device, and which steps took much longer.
//
//   const Plan profile = compiled.profile(feeds);
//   const Bounds bounds = find_bounds(profile, measure_peaks(session, profile));
#pragma once

#include "cotan/session.h"

namespace COTAN_PUBLIC cotan {

/// What a device does at its best, by the clock of its profiles.
struct Peaks {
  struct Product {
    DType dtype;  ///< `I8` stands for all 8-bit integers.
    double flops_per_second;
  };
  struct Bandwidth {
    size_t bytes;  ///< Read and written in all. Few stay in a cache.
    double bytes_per_second;
  };

  double launch_seconds = 0;  ///< Of a step with next to nothing to do.
  std::vector<Product> products;
  std::vector<Bandwidth> bandwidths;  ///< By ascending size.
};

/// Times matmuls, copies and sums on the session's device, in the types and up to the sizes that the plan has.
Peaks measure_peaks(const Session& session, const Plan& plan);

enum class Bottleneck { Launch, Arithmetic, Memory };
/// "launch", "arithmetic" or "memory".
std::string to_string(Bottleneck bottleneck);

/// A launch, and then the longer of a step's arithmetic and its traffic. A step can beat this by doing fewer operations
/// than are counted, as Winograd's convolution does.
struct StepBound {
  double seconds = 0;
  Bottleneck bottleneck = Bottleneck::Launch;  ///< The largest of the three.
};

/// Steps with one kernel and the same types, which together take longer than their bounds.
struct Cliff {
  std::vector<size_t> steps;  ///< Indices into the plan's.
  double seconds = 0;
  double bound_seconds = 0;
};

struct Bounds {
  std::vector<StepBound> steps;  ///< For each of the plan's.
  std::vector<Cliff> cliffs;     ///< The one that loses most time first.
  double seconds = 0;            ///< Of all the steps that were timed.
  double bound_seconds = 0;      ///< Of the same steps.
};

/// Throws if `peaks` lacks what the plan needs.
Bounds find_bounds(const Plan& profile, const Peaks& peaks);

}  // namespace cotan
