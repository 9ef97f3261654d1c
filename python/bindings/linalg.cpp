// The functions of cotan/linalg.h, with the keywords of NumPy and JAX.
#include <cotan/linalg.h>

#include "operands.h"

COTAN_RECORD(cotan::SignedLogarithm, SignedLogarithm, it.sign, it.logabsdet);
COTAN_RECORD(cotan::Eigensystem, Eigensystem, it.eigenvalues, it.eigenvectors);
COTAN_RECORD(cotan::LeastSquares, LeastSquares, it.solution, it.residuals, it.rank, it.singular_values);

namespace bindings {
namespace {

/// Which of the `choices` a keyword has.
size_t choice_of(const std::string& given, const char* keyword, const Strings& choices) {
  const auto found = std::ranges::find(choices, given);
  if (found != choices.end()) return found - choices.begin();
  std::string message = std::string(keyword) + " is \"" + given + "\", but must be one of:";
  for (const std::string& choice : choices) message += " " + choice;
  throw Error(ErrorKind::InvalidArgument, message);
}

/// SciPy's `trans`. For real matrices its conjugate transpose is the plain one.
bool transposes(nb::handle trans) {
  if (nb::isinstance<nb::bool_>(trans)) return nb::cast<bool>(trans);
  return choice_of(nb::str(trans).c_str(), "solve_triangular: trans", {"0", "N", "1", "T", "2", "C"}) >= 2;
}

void bind_solvers(nb::module_& module) {
  module.def(
      "solve",
      [](const AnyOperand& a, const AnyOperand& b) {
        const Values system = to_values({a, b});
        return solve(system[0], system[1]);
      },
      "a"_a, "b"_a, "The x for which a @ x is b, or NaN where `a` is singular. `b` is a vector if it has one axis.");
  module.def("inv", &inv, "a"_a, "The inverse of each matrix, or NaN where it is singular.");
  module.def(
      "solve_triangular",
      [](const AnyOperand& a, const AnyOperand& b, const COTAN_TYPED("int | str") & trans, bool lower,
         bool unit_diagonal) {
        const Values system = to_values({a, b});
        return solve_triangular(system[0], system[1],
                                {.trans = transposes(trans.object), .lower = lower, .unit_diagonal = unit_diagonal});
      },
      "a"_a, "b"_a, "trans"_a = 0, "lower"_a = false, "unit_diagonal"_a = false,
      "Solves with one triangle of `a`, or with its transpose if `trans` is 1 or \"T\".\n"
      "`b` holds vectors if it has one axis, or one fewer than `a`.");
  module.def("det", &det, "a"_a, "The determinant of each matrix.");
  module.def("slogdet", &slogdet, "a"_a,
             "The determinant's sign, and the logarithm of its size. A singular matrix gives 0 and minus infinity.");
  module.def(
      "lstsq",
      [](const AnyOperand& a, const AnyOperand& b, std::optional<double> rcond) {
        const Values system = to_values({a, b});
        return lstsq(system[0], system[1], {rcond});
      },
      "a"_a, "b"_a, "rcond"_a = nb::none(),
      "The shortest x that brings a @ x nearest to b, with the residuals, the rank and the singular values.\n"
      "Values up to `rcond` times the largest count as zero.");
}

void bind_factorizations(nb::module_& module) {
  module.def(
      "cholesky",
      [](const Value& a, bool upper, bool symmetrize_input) {
        const Triangle own = upper ? Triangle::Upper : Triangle::Lower;
        return cholesky(a, {.upper = upper, .reads = symmetrize_input ? Triangle::Both : own});
      },
      "a"_a, nb::kw_only(), "upper"_a = false, "symmetrize_input"_a = true,
      "The lower triangle L for which `a` is L @ L.T, or its transpose. It is NaN unless `a` is positive definite.\n"
      "Without `symmetrize_input`, only the same triangle of `a` is read.");
  module.def(
      "qr",
      [](const Value& a, const std::string& mode) -> COTAN_TYPED("typing.Any") {
        choice_of(mode, "qr: mode", {"reduced", "complete", "r"});
        const auto [q, r] = qr(a, {.complete = mode == "complete"});
        return {mode == "r" ? nb::cast(r) : make_record("QrFactors", q, r)};
      },
      "a"_a, "mode"_a = "reduced",
      "Gives `QrFactors`, whose Q is square if `mode` is \"complete\". With \"r\", gives R alone.");
  module.def(
      "eigh",
      [](const Value& a, const std::optional<std::string>& triangle, bool symmetrize_input) {
        if (!triangle && symmetrize_input) return eigh(a);
        const bool is_lower = choice_of(triangle.value_or("L"), "eigh: UPLO", {"L", "U"}) == 0;
        return eigh(a, {.reads = is_lower ? Triangle::Lower : Triangle::Upper});
      },
      "a"_a, "UPLO"_a = nb::none(), "symmetrize_input"_a = true,
      "The eigenvalues and vectors of symmetric matrices. `UPLO` names the one triangle to read, \"L\" or \"U\".\n"
      "The first of each vector's largest elements is positive. Vectors that nothing reads are not computed.");
  module.def(
      "svd",
      [](const Value& a, bool full_matrices, bool compute_uv) -> COTAN_TYPED("typing.Any") {
        const auto [u, s, vh] = svd(a, {.full_matrices = full_matrices && compute_uv});
        return {compute_uv ? make_record("SvdFactors", u, s, vh) : nb::cast(s)};
      },
      "a"_a, "full_matrices"_a = true, "compute_uv"_a = true,
      "Gives `SvdFactors`, whose U and Vh are square with `full_matrices`. Without `compute_uv`, gives S alone.");
}

}  // namespace

void bind_linalg(nb::module_& module) {
  bind_solvers(module);
  bind_factorizations(module);
}

}  // namespace bindings
