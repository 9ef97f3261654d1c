// Finds the weighted sums of gathered rows, which the interpreter would take a column at a time.
#pragma once

#include "cotan/graph.h"

namespace cotan::cpu {

Graph sum_gathered_rows_in_place(Graph graph);

}  // namespace cotan::cpu
