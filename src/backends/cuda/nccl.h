// All-reduce between cards, by NCCL. It is a call in the step's CUDA graph, and so runs beside the backward pass.
#pragma once

#include "ops/all_reduce.h"

namespace cotan::cuda {

class Site;

/// What tells the card from every other in a job, or "" if there is no NCCL to reach it with.
std::string nccl_address(const std::string& host, int card);

/// One worker makes this, and all of them join with it.
std::string new_nccl_group();
/// Returns once all `count` workers have called it, each with another card.
std::shared_ptr<Collective> join_nccl_group(const std::string& group, int count, int worker, int card);

/// Whether the node starts an all-reduce in such a group.
bool is_nccl_call(const Node& node);
/// The result may have the memory of the first operand.
void lower_all_reduce(Site& site);

}  // namespace cotan::cuda
