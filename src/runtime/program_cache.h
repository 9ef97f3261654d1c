// The programs that every Func of the process has compiled, by signature, and the stages that its calls have taken.
#pragma once

#include "cotan/func.h"
#include "ir/digest.h"

namespace cotan {

class Program;
struct Stage;

/// What an entry is found by. Of the feeds, that is their names and types, and the values of the decisive ones.
struct CacheKey {
  const void* owner;
  const Session& session;
  const Feeds& feeds;
  Digest part = {};  ///< Of a call in stages: the path to one, or the structure of its program.
};

/// Null if there is none. A hit allocates nothing.
std::shared_ptr<const Program> find_compiled(const CacheKey& key);
/// Compiles the graph, unless the cache has a program by now. `decisive` are the feeds whose values its builder read.
/// Two callers that need the same program wait for one compile, and no other caller waits for it.
std::shared_ptr<const Program> add_program(const CacheKey& key, const Feeds& decisive, Graph graph);

/// Builds the graph for a call, and adds to `decisive` each feed whose value it looked at.
using BuildForCall = std::function<Graph(Feeds& decisive)>;
/// The program that `owner` has for a call, built and compiled if need be.
std::shared_ptr<const Program> find_program(const void* owner, const Session& session, const Feeds& feeds,
                                            const BuildForCall& build);

/// Null if there is none.
std::shared_ptr<const Stage> find_stage(const CacheKey& key);
void cache_stage(const CacheKey& key, const Feeds& decisive, std::shared_ptr<const Stage> stage, size_t bytes);

void forget_programs(const void* owner);

}  // namespace cotan
