// Puts a kernel's WGSL together: its own definitions, and all that they use of the prelude and of its memories.
//
// Every binding is an array of words, so each type can be stored on any adapter, and values that share a place share a
// binding. Kernels see none of that. For a memory `x` they call these, with offsets in elements:
//
//   x_get(at)   x_put(at, value)   x_add(at, value), which is atomic, for types of one word
//   x_get_lanes(at)   x_put_lanes(at, values), where the offset is a multiple of the lanes
#pragma once

#include "backends/webgpu/abilities.h"
#include "backends/webgpu/prelude.h"
#include "compiler/schedule.h"

namespace cotan::webgpu {

/// Memory that has no buffer yet: in the arena, a parameter or a constant.
struct Region {
  Place place;
  size_t bytes = 0;
};

struct Memory {
  Region region;
  DType dtype = DType::F32;
  int64_t offset = 0;
};

struct Dispatch {
  std::string source;
  std::vector<int32_t> numbers;  ///< Binding 0.
  std::vector<Region> regions;   ///< The other bindings.
  uint32_t groups_across = 1, groups_down = 1;
};

class Shader {
 public:
  Shader& memory(std::string name, const Memory& memory, int lanes = 1);
  /// As `numbers.name`. Kernels that differ only in these are compiled once.
  Shader& number(std::string_view name, int64_t value);
  Shader& constant(std::string_view name, int64_t value);
  Shader& flag(std::string_view name, bool value);
  /// A name that is already defined keeps its meaning. These come before the accessors and the prelude.
  Shader& define(std::string_view text);

  /// Each thread calls `entry(thread, group)`. `fault` is bound only if it may be reported to.
  Dispatch link(std::string_view entry, int64_t groups, int group_size, const Abilities& abilities,
                const Region& fault) const;

 private:
  friend class Linker;
  struct Named {
    Memory memory;
    int lanes;
  };

  std::map<std::string, Named, std::less<>> memories_;
  std::map<std::string, int32_t, std::less<>> numbers_;
  Definitions definitions_;
};

/// An expression for the offset, from the view's own, of a row-major position in it.
std::string offset_in(const View& view, std::string_view position);

}  // namespace cotan::webgpu
