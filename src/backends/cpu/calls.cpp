// The table of lowerings, and the two ways of running a node that is not f32 or has no lowering.
#include "backends/cpu/calls.h"

#include <cstring>
#include <utility>

#include "backends/cpu/all_reduce.h"
#include "backends/cpu/fused/fused_kernel.h"
#include "backends/cpu/thread_pool.h"
#include "compiler/unpacking.h"

namespace cotan::cpu {
namespace {

bool has_half(const Types& types) { return std::ranges::any_of(types, is_half, &TensorType::dtype); }

bool suits_kernels(const TensorType& type) { return type.dtype != DType::F64 && type.shape.element_count() > 0; }

Types widened(Types types) {
  for (TensorType& type : types)
    if (is_half(type.dtype)) type.dtype = DType::F32;
  return types;
}

Node widened(Node node) {
  node.results = widened(node.results);
  return node;
}

/// A lowering's errors do not know their node.
Routine naming_errors(Routine routine, const Node& node) {
  routine.run = [run = std::move(routine.run), description = describe_node(node)](const Invocation& call) {
    try {
      run(call);
    } catch (const Error& error) {
      fail(error.kind(), "{}: {}", description, error.what());
    }
  };
  return routine;
}

/// An operand or result that a routine sees as f32, in scratch memory.
struct Conversion {
  size_t index, offset;
  FusedKernel kernel;
};

FusedKernel cast_kernel(const Shape& shape, DType from, DType to, int threads) {
  const View view = coalesced(dense_view(shape));
  Kernel kernel{.domain = view.shape, .accesses = {{0, from, 0, view.strides}, {1, to, 0, view.strides}}};
  kernel.instructions = {{.opcode = Opcode::Load, .dtype = from, .access = 0},
                         {.opcode = Opcode::Compute, .dtype = to, .op = OpKind::Cast, .operands = {0, -1, -1}},
                         {.opcode = Opcode::Store, .dtype = to, .operands = {1, -1, -1}, .access = 1}};
  const Buffer apart[] = {{.place = {Storage::Input}}, {.place = {Storage::Output}}};
  return {kernel, apart, threads};
}

/// Runs an f32 lowering between conversions from and to the node's 16-bit types.
Routine lower_with_conversions(const Lowering& lowering, const Site& site) {
  std::vector<Conversion> before, after;
  size_t copies_bytes = 0, work_bytes = 0;
  const auto convert = [&](std::vector<Conversion>& list, size_t index, const Shape& shape, DType from, DType to) {
    list.push_back({index, copies_bytes, cast_kernel(shape, from, to, site.threads)});
    copies_bytes += round_up(shape.element_count() * sizeof(float), kCacheLineBytes);
    work_bytes = std::max(work_bytes, list.back().kernel.scratch_bytes());
  };
  const Node node = widened(site.node);
  Site wide{node, site.operands, site.dtypes, site.threads};
  for (size_t index = 0; index < site.operands.size(); ++index)
    if (is_half(site.dtypes[index]))
      convert(before, index, site.operands[index].shape, std::exchange(wide.dtypes[index], DType::F32), DType::F32);
  for (size_t index = 0; index < node.results.size(); ++index)
    if (const auto& [shape, dtype] = site.node.results[index]; is_half(dtype))
      convert(after, index, shape, DType::F32, dtype);

  Routine inner = lowering.lower(wide);
  const auto run = [before, after, copies_bytes, operand_count = site.operands.size(),
                    result_count = node.results.size(), run = inner.run](const Invocation& call) {
    char* const copies = static_cast<char*>(call.scratch);
    const void* operands[kMaxCallTensors];
    void* results[kMaxCallTensors];
    std::copy_n(call.operands, operand_count, operands);
    std::copy_n(call.results, result_count, results);
    for (const auto& [index, offset, kernel] : before) {
      void* const pointers[] = {const_cast<void*>(std::exchange(operands[index], copies + offset)), copies + offset};
      kernel.run(pointers, copies + copies_bytes);
    }
    for (const Conversion& result : after) results[result.index] = copies + result.offset;
    run({operands, results, copies + copies_bytes, call.epilogue});
    for (const auto& [index, offset, kernel] : after) {
      void* const pointers[] = {copies + offset, call.results[index]};
      kernel.run(pointers, copies + copies_bytes);
    }
  };
  return {inner.name + " (in f32)", copies_bytes + std::max(work_bytes, inner.scratch_bytes), run};
}

Routine lower_plainly(const Node& node, Types types) {
  const auto run = [node, types = std::move(types)](const Invocation& call) {
    Tensors operands;
    for (size_t index = 0; index < types.size(); ++index) {
      const auto& [shape, dtype] = types[index];
      operands.push_back(shape.element_count() > 0 ? Tensor::wrap(call.operands[index], types[index])
                                                   : Tensor::empty(shape, dtype));
    }
    const Tensors results = evaluate(node, operands);
    for (size_t index = 0; index < results.size(); ++index)
      if (results[index].element_count() > 0)
        std::memcpy(call.results[index], results[index].raw(), results[index].byte_count());
  };
  return {to_string(node.kind) + " (plain)", 0, run};
}

}  // namespace

Values emit_step(std::string identity, Lowering lowering, const Values& operands, Types results) {
  Graph& graph = operands.at(0).graph();
  StepAttributes step{std::move(identity), lowering.unpack};
  step.code = std::move(lowering);
  return append(graph, {.kind = OpKind::BackendOp,
                        .operands = ids_of(operands, graph),
                        .results = std::move(results),
                        .attributes = make_attributes(std::move(step))});
}

const Lowering* lowering_for(OpKind kind) {
  static const auto& table = *[] {
    auto* by_kind = new std::array<Lowering, static_cast<size_t>(OpKind::BackendOp) + 1>;
    for (const std::vector<Lowering>& family : {all_reduce_lowerings(), indexing_lowerings(), kernel_lowerings()})
      for (const Lowering& lowering : family) (*by_kind)[static_cast<size_t>(lowering.kind)] = lowering;
    return by_kind;
  }();
  const Lowering& lowering = table[static_cast<size_t>(kind)];
  return lowering.lower ? &lowering : nullptr;
}

const Lowering* find_lowering(const Graph& graph, const Node& node) {
  if (const auto* step = find_attributes<StepAttributes>(node)) return std::any_cast<Lowering>(&step->code);
  const Lowering* lowering = lowering_for(node.kind);
  if (!lowering) return nullptr;
  const Types operands = operand_types(graph, node);
  if (!std::ranges::all_of(operands, suits_kernels) || !std::ranges::all_of(node.results, suits_kernels))
    return nullptr;
  if (!lowering->accepts) return lowering;
  const bool is_taken = has_half(node.results) ? lowering->accepts(widened(node), widened(operands))
                                               : lowering->accepts(node, widened(operands));
  return is_taken ? lowering : nullptr;
}

const Lowering* find_direct_lowering(const Graph& graph, const Node& node) {
  const auto has_half_type = [&](ValueId operand) { return is_half(graph.type(operand).dtype); };
  if (node.kind != OpKind::BackendOp && (has_half(node.results) || std::ranges::any_of(node.operands, has_half_type)))
    return nullptr;
  return find_lowering(graph, node);
}

Routine lower_call(const Graph& graph, const Site& site) {
  if (const Lowering* lowering = find_direct_lowering(graph, site.node))
    return naming_errors(lowering->lower(site), site.node);
  if (const Lowering* lowering = find_lowering(graph, site.node))
    return naming_errors(lower_with_conversions(*lowering, site), site.node);
  return lower_plainly(site.node, operand_types(graph, site.node));
}

}  // namespace cotan::cpu
