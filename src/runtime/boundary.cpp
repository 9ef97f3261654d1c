// A Func's boundary, which lies with its builder.
#include "cotan/boundary.h"

#include "runtime/func_state.h"

namespace cotan {

const Boundary& Func::State::boundary_of(const Func& func) { return func.state_->definition->boundary; }

Func Func::State::with_boundary(const Func& func, Boundary boundary) {
  auto definition = std::make_shared<Definition>(func.name(), func.state_->definition->build);
  definition->boundary = std::move(boundary);
  return Func(std::make_shared<State>(std::move(definition), func.state_->weights));
}

const Boundary& boundary_of(const Func& model) { return Func::State::boundary_of(model); }
Func with_boundary(const Func& model, Boundary boundary) {
  return Func::State::with_boundary(model, std::move(boundary));
}

}  // namespace cotan
