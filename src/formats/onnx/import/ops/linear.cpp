// Importers for matrix products, einsum and determinants.
#include "formats/onnx/import/ops/linear.h"

namespace cotan::onnx {
namespace {

Value scaled(const Value& x, double factor) {
  if (factor == 1) return x;
  return is_float(x.dtype()) ? x * factor : cast(cast(x, DType::F64) * factor, x.dtype());
}

Value gemm(const Call& op) {
  const auto oriented = [&](const Value& x, const char* swaps) {
    return op.integer(swaps, 0) != 0 && x.rank() > 1 ? transpose(x) : x;
  };
  const Value& a = op.opset < 29 ? op.of_rank(0, 2) : op[0];
  Value product = scaled_matmul(oriented(a, "transA"), oriented(op.of_rank(1, 2), "transB"), op.real("alpha", 1));
  if (!op.has_input(2) || op.real("beta", 1) == 0) return product;
  return product + broadcast_to(scaled(op[2], op.real("beta", 1)), product.shape());
}

/// An operand of an einsum, with a letter for each axis. Digits stand for the axes of "...", counted from the last.
struct Term {
  Value value;
  std::string letters;

  bool has(char letter) const { return letters.find(letter) != std::string::npos; }
  int64_t size(char letter) const { return value.shape()[letters.find(letter)]; }

  /// Transposed so that the groups of letters follow each other.
  Value ordered(const std::string& order) const {
    Ints axes;
    for (const char letter : order) axes.push_back(letters.find(letter));
    return transpose(value, axes);
  }
  int64_t count(const std::string& group) const {
    int64_t product = 1;
    for (const char letter : group) product *= size(letter);
    return product;
  }
};

std::string expand_ellipsis(std::string letters, int64_t axes) {
  const size_t dots = letters.find("...");
  if (dots == std::string::npos) return letters;
  std::string digits;
  for (int64_t i = std::clamp<int64_t>(axes, 0, kMaxRank) - 1; i >= 0; --i) digits += static_cast<char>('0' + i);
  return letters.replace(dots, 3, digits);
}

/// Takes the diagonal of each letter that repeats, and sums over those that are not in `needed`.
Term reduce_term(Term term, const std::string& needed, const Check& check) {
  for (int64_t axis = std::ssize(term.letters) - 1; axis >= 0; --axis) {
    const int64_t first = term.letters.find(term.letters[axis]);
    if (first < axis) {
      const int64_t size = term.value.shape()[axis];
      check(size == term.value.shape()[first], "the axes named {} differ in size", term.letters[axis]);
      const Value diagonal = along_axis(term.value.graph().iota({size}), first, term.value.rank());
      term.value = squeeze(gather_along(term.value, diagonal, axis), {axis});
    } else if (needed.find(term.letters[axis]) == std::string::npos) {
      term.value = sum(term.value, {axis});
    } else {
      continue;
    }
    term.letters.erase(axis, 1);
  }
  return term;
}

/// One batched matmul. The letters that both terms have are its batch if still `needed`, and otherwise are summed.
Term contract(Term a, Term b, const std::string& needed) {
  std::string batch, inner, rows, columns;
  for (const char letter : a.letters) {
    (!b.has(letter) ? rows : needed.find(letter) == std::string::npos ? inner : batch) += letter;
    if (!b.has(letter) || a.size(letter) == b.size(letter)) continue;
    Term& smaller = a.size(letter) == 1 ? a : b;
    const int64_t size = (a.size(letter) == 1 ? b : a).size(letter);
    smaller.value = broadcast_to(smaller.value, smaller.value.shape().with(smaller.letters.find(letter), size));
  }
  for (const char letter : b.letters) {
    if (!a.has(letter)) columns += letter;
  }
  const Value left = reshape(a.ordered(batch + rows + inner), {a.count(batch), a.count(rows), a.count(inner)});
  const Value right = reshape(b.ordered(batch + inner + columns), {b.count(batch), b.count(inner), b.count(columns)});
  Ints sizes;
  for (const char letter : batch + rows + columns) sizes.push_back((a.has(letter) ? a : b).size(letter));
  return {reshape(inner.empty() ? left * right : matmul(left, right), sizes), batch + rows + columns};
}

Value einsum(const Call& op) {
  std::string equation = op.text("equation");
  std::erase(equation, ' ');
  const size_t arrow = equation.find("->");
  std::string remaining = equation.substr(0, arrow) + ",", all;
  std::vector<Term> terms;
  int64_t ellipsis_axes = 0;
  for (const Value& operand : op.tensors()) {
    const std::string text = remaining.substr(0, remaining.find(','));
    op.check(!remaining.empty(), "\"{}\" has fewer terms than there are inputs", equation);
    remaining.erase(0, text.size() + 1);
    const int64_t unnamed = text.find("...") == std::string::npos ? 0 : operand.rank() - (std::ssize(text) - 3);
    terms.push_back({operand, expand_ellipsis(text, unnamed)});
    op.check(terms.back().letters.size() == operand.rank(), "\"{}\" does not suit {}", text, operand.shape());
    ellipsis_axes = std::max(ellipsis_axes, unnamed);
    all += terms.back().letters;
  }
  op.check(remaining.empty(), "\"{}\" has more terms than there are inputs", equation);

  std::string output = arrow == std::string::npos ? "..." : equation.substr(arrow + 2);
  for (char letter = 'A'; arrow == std::string::npos && letter <= 'z'; ++letter) {
    if (std::count(all.begin(), all.end(), letter) == 1) output += letter;
  }
  output = expand_ellipsis(output, ellipsis_axes);
  for (const char letter : output) op.check(all.find(letter) != std::string::npos, "no input has the axis {}", letter);

  const auto needed_from = [&](size_t term) {
    std::string letters = output;
    for (; term < terms.size(); ++term) letters += terms[term].letters;
    return letters;
  };
  // Unless one matmul does all the summing, what lies between the steps may overflow f16.
  const auto is_summed_alone = [&](char letter) { return std::ranges::count(all + output, letter) == 1; };
  if (op[0].dtype() == DType::F16 && (terms.size() > 2 || std::ranges::any_of(all, is_summed_alone))) {
    for (Term& term : terms) term.value = widen(term.value);
  }
  Term result = reduce_term(terms[0], needed_from(1), op.check);
  for (size_t i = 1; i < terms.size(); ++i) {
    const std::string needed = needed_from(i + 1);
    result = contract(result, reduce_term(terms[i], needed + result.letters, op.check), needed);
  }
  return cast(result.ordered(output), op[0].dtype());
}

/// Gaussian elimination with partial pivoting, a column at a time for all matrices at once.
Value determinant(const Call& op) {
  constexpr int64_t kMaxSize = 1024;  // each column adds some twenty nodes
  const Shape& shape = op[0].shape();
  op.check(shape.rank() >= 2 && shape[-1] == shape[-2], "{} does not end in square matrices", shape);
  if (shape[-1] > kMaxSize) op.refuse(fmt::format("matrices are larger than the limit, {} rows", kMaxSize));
  Value rest = widen(op[0]);
  Value product = op.graph.full(shape.with(-1, 1).with(-2, 1), 1, rest.dtype());
  for (int64_t size = shape[-1]; size > 0; --size) {
    const Value best = argmax(abs(slice(rest, -1, {0, 1})), -2, {.keep_dims = true});
    const Value rows = along_axis(op.graph.iota({size}), shape.rank() - 2, shape.rank());
    rest = gather_along(rest, where(equal(rows, 0), best, where(equal(rows, best), 0, rows)), -2);
    const Value top = slice(rest, -2, {0, 1}), below = slice(rest, -2, {1}), pivot = slice(top, -1, {0, 1});
    product = product * where(equal(best, 0), pivot, -pivot);
    const Value factors = slice(below, -1, {0, 1}) / where(equal(pivot, 0), 1, pivot);
    rest = slice(below, -1, {1}) - factors * slice(top, -1, {1});
  }
  return cast(squeeze(product, {-2, -1}), op[0].dtype());
}

constexpr Importer kImporters[] = {
    {"Det", determinant},
    {"Einsum", einsum, "...", "equation"},
    {"Gemm", gemm, "a b c", "alpha beta transA transB"},
    {"MatMul", [](const Call& op) { return matmul(op[0], op[1]); }, "a b"},
};

}  // namespace

Value scaled_matmul(const Value& a, const Value& b, double factor) {
  if (a.dtype() != DType::F16 || factor == 1) return scaled(matmul(a, b), factor);
  return cast(matmul(widen(a), widen(b)) * factor, DType::F16);
}

Importers linear_importers() { return kImporters; }

}  // namespace cotan::onnx
