// A process's place among those that `mpirun` or `srun` started, whose `Trainer`s train one model together.
#pragma once

#include "cotan/error.h"

namespace COTAN_PUBLIC cotan {

// These read what the launcher left in the environment, and do not start MPI.

/// From 0. Let rank 0 alone print and write files.
int this_rank();
/// 1 without a launcher.
int rank_count();

/// An error that every rank throws at the same point, so that it is enough for rank 0 to report it.
class JobError : public Error {
 public:
  using Error::Error;
};

}  // namespace cotan
