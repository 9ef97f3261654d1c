// Fourier transforms by cuFFT.
#pragma once

#include "backends/cuda/site.h"

namespace cotan::cuda {

/// Why this card lacks cuFFT, such as "was not found". The first call loads it.
std::optional<std::string> cufft_problem(const CardFacts& card);

/// For what `fit_transforms` leaves, in f32 or f64.
void lower_fourier(Site& site);

}  // namespace cotan::cuda
