// A reference to a callable, which unlike std::function never allocates.
#pragma once

#include <type_traits>

namespace cotan::cpu {

template <class Signature>
class FunctionRef;

/// Does not own the callable: one kept in a variable or a struct must refer to a named lambda, not to a temporary.
template <class Result, class... Arguments>
class FunctionRef<Result(Arguments...)> {
 public:
  FunctionRef() = default;

  template <class Callable>
    requires(!std::is_same_v<Callable, FunctionRef>)
  FunctionRef(const Callable& callable)
      : callable_(&callable), call_([](const void* target, Arguments... arguments) -> Result {
          return (*static_cast<const Callable*>(target))(arguments...);
        }) {}

  explicit operator bool() const { return call_ != nullptr; }
  Result operator()(Arguments... arguments) const { return call_(callable_, arguments...); }

 private:
  const void* callable_ = nullptr;
  Result (*call_)(const void*, Arguments...) = nullptr;
};

}  // namespace cotan::cpu
