// The programs that every Func of the process has compiled, by signature.
#pragma once

#include "cotan/func.h"

namespace cotan {

class Program;

/// Builds the graph for a call, and adds to `decisive` each feed whose value it looked at.
using BuildForCall = std::function<Graph(Feeds& decisive)>;

/// The program that `owner` has for a call, built and compiled if need be. A hit allocates nothing.
/// Two callers that need the same program wait for one compile, and no other caller waits for it.
std::shared_ptr<const Program> find_program(const void* owner, const Session& session, const Feeds& feeds,
                                            const BuildForCall& build);

void forget_programs(const void* owner);

}  // namespace cotan
