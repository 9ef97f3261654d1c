// Keeps a thread's helpers together from one parallel loop to the next.
#pragma once

namespace cotan::cpu {

/// While it lives, all the loops that this thread starts go to one team, which is booked at the first of them. Other
/// callers still get their share of the cores at once. Scopes may nest.
class TeamScope {
 public:
  TeamScope();
  TeamScope(const TeamScope&) = delete;
  TeamScope& operator=(const TeamScope&) = delete;
  ~TeamScope();
};

}  // namespace cotan::cpu
