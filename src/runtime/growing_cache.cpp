// Lengths fall into buckets, each twice as long as the last, with one program whose caches have that capacity. Each
// call copies its pasts in, and copies its presents out to new tensors. So nothing is carried from call to call, and
// callers may edit, reorder and reuse pasts as they like.
#include "runtime/growing_cache.h"

#include <bit>
#include <cstring>

#include "backends/cpu/thread_pool.h"
#include "ops/cached_attention.h"
#include "runtime/func_state.h"
#include "runtime/program.h"
#include "runtime/program_cache.h"
#include "transforms/decoder/annotations.h"
#include "transforms/decoder/token_step.h"

namespace cotan {
namespace {

using decoder::kLength;
using decoder::kTokens;
using decoder::Role;

constexpr int64_t kLeastCapacity = 256;  // a bucket costs as much as compiling for five lengths
constexpr size_t kMostBuckets = 64;      // each length of an encoder's text has its own

/// What the feeds of a generating loop say.
struct LoopCall {
  Tensor tokens;
  int64_t length = 0;  ///< Of the pasts.
};

Role role_of(const Feed& feed) {
  return decoder::role_of(feed.name, feed.value.tensor.shape().rank(), feed.value.tensor.dtype());
}

const Tensor& fed(const Feeds& feeds, std::string_view name) {
  return std::ranges::find(feeds, name, &Feed::name)->value.tensor;
}

bool is_all(const Tensor& tensor, int64_t number) {
  return std::ranges::count(tensor.to_vector<double>(), static_cast<double>(number)) == tensor.element_count();
}

/// The step may differ from the model where a query sees no key.
bool shows_each_row(const Tensor& mask) {
  if (mask.shape().rank() != 2) return false;
  for (int64_t row = 0; row < mask.shape()[0]; ++row) {
    if (is_all(mask.rows(row, row + 1), 0)) return false;
  }
  return true;
}

/// Whether the feed is what a probe of that call has in its place.
bool is_as_probed(const Feed& feed, const LoopCall& call) {
  const Tensor& tensor = feed.value.tensor;
  const Shape& shape = tensor.shape();
  const int64_t rows = call.tokens.shape()[0];
  switch (role_of(feed)) {
    case Role::Tokens: return rows > 0 && shape[1] == 1;
    case Role::Past: return shape[0] == rows && shape[2] == call.length;
    case Role::Mask: return shape == Shape{rows, call.length + 1} && is_all(tensor, 1);
    case Role::Positions:
      return shape == (shape.rank() == 1 ? Shape{1} : Shape{rows, 1}) && is_all(tensor, call.length);
    case Role::UsesPast:
    case Role::KeptLogits: return shape.element_count() == 1 && is_all(tensor, 1);
    case Role::Encoded: return shape.element_count() > 0 && (!feed.name.ends_with("mask") || shows_each_row(tensor));
    case Role::Unknown: break;
  }
  return false;
}

/// It allocates nothing for feeds that have no tokens or no past.
std::optional<LoopCall> read_call(const Feeds& feeds) {
  LoopCall call;
  for (const Feed& feed : feeds) {
    const Tensor& tensor = feed.value.tensor;
    if (!tensor || feed.value.is_flat || tensor.device() != Device::Cpu) return std::nullopt;
    const Role role = role_of(feed);
    if (role == Role::Tokens) call.tokens = tensor;
    if (role == Role::Past) call.length = tensor.shape()[2];
  }
  const auto is_expected = [&](const Feed& feed) { return is_as_probed(feed, call); };
  const bool is_step = call.tokens && call.length > 0 && std::ranges::all_of(feeds, is_expected);
  return is_step ? std::optional(call) : std::nullopt;
}

std::string signature_of(const Feeds& feeds, int64_t capacity) {
  std::string signature = std::to_string(capacity);
  for (const Feed& feed : feeds) {
    TensorType type = feed.value.tensor.type();
    if (role_of(feed) == Role::Past) type.shape = type.shape.with(2, 0);
    if (role_of(feed) == Role::Mask) type.shape = type.shape.with(1, 0);
    signature += fmt::format(" {}:{}{}", feed.name.size(), feed.name, type);
  }
  return signature;
}

/// Throws if the `Func` is no decoder that these feeds can be served for.
decoder::TokenStep derive_step(const Func& func, const Feeds& feeds, int64_t capacity) {
  decoder::Model model{.call =
                           [&](Graph& graph, const std::map<std::string, Value>& arguments) {
                             func.call(graph, arguments);
                             const auto* imported = find_annotation<decoder::ShowsItsBranches>(graph);
                             if (!imported || imported->callers != 1) decoder::refuse("its builder may branch unseen");
                           },
                       .may_have_biases = true};
  for (const auto& [name, value] : feeds) {
    require(&fed(feeds, name) == &value.tensor, "input \"{}\" is given twice", name);
    model.inputs.push_back({name, value.tensor.shape(), value.tensor.dtype()});
  }
  decoder::TokenStep step = decoder::derive_token_step(model, fed(feeds, kTokens).shape()[0], capacity - 1);
  for (const decoder::JoinedLayer& layer : step.layers) {
    const bool is_one_type = fed(feeds, layer.keys.input).dtype() == fed(feeds, layer.values.input).dtype();
    if (layer.keys.is_cast || layer.values.is_cast || !is_one_type) decoder::refuse("its pasts change type");
  }
  return step;
}

/// One past on its way to its half of a cache, [B, 2, H, capacity, D], and to its present.
struct Transfer {
  const decoder::JoinedPast& joined;
  Tensor past, present, cache;
  int64_t half;

  void copy_past() const {
    for_each_head([&](const std::byte* from, std::byte* held, std::byte* to, size_t bytes, size_t /*place_bytes*/) {
      std::memcpy(held, from, bytes);
      std::memcpy(to, from, bytes);
    });
  }
  void copy_token() const {
    for_each_head([&](const std::byte*, const std::byte* held, std::byte* to, size_t bytes, size_t place_bytes) {
      std::memcpy(to + bytes, held + bytes, place_bytes);
    });
  }

  void for_each_head(const auto& visit) const {
    const Shape& shape = past.shape();
    const size_t place_bytes = shape[3] * size_of(past.dtype()), bytes = shape[2] * place_bytes;
    for (int64_t head = 0; head < shape[0] * shape[1]; ++head) {
      const int64_t in_cache = (head / shape[1] * 2 + half) * shape[1] + head % shape[1];
      visit(static_cast<const std::byte*>(past.raw()) + head * bytes,
            static_cast<std::byte*>(cache.mutable_raw()) + in_cache * cache.shape()[3] * place_bytes,
            static_cast<std::byte*>(present.mutable_raw()) + head * (bytes + place_bytes), bytes, place_bytes);
    }
  }
};

std::string cache_name(size_t layer) { return fmt::format("#cache.{}", layer); }

}  // namespace

/// A program with caches of its own.
struct GrowingCache::Workspace {
  std::shared_ptr<const Program> program;
  Program::Instance instance;
  std::map<std::string, Tensor> caches;
};

class GrowingCache::Bucket {
 public:
  Bucket(const Func& func, const Weights& weights, const Feeds& feeds, int64_t capacity) {
    try {
      step_ = derive_step(func, feeds, capacity);
    } catch (const Error&) {
      return;  // the ordinary way runs such a model, or says what is wrong with the call
    }
    // A store knows nothing of a parameter's second names.
    const auto is_param = [&](const auto& entry) { return find_param(step_->graph, entry.first) != nullptr; };
    if (!std::ranges::all_of(weights.values, is_param)) step_.reset();
  }
  Bucket(const Bucket&) = delete;
  Bucket& operator=(const Bucket&) = delete;
  ~Bucket() { forget_programs(this); }

  bool serves(int64_t length) const { return step_ && length >= step_->shortest && length <= step_->longest; }

  Tensors run(const Weights& weights, const Session& session, const Feeds& feeds, const LoopCall& call,
              std::unique_ptr<Workspace>& workspace) const {
    Feeds own{{kTokens, call.tokens}, {kLength, Tensor::full({}, call.length, DType::I64)}};
    std::ranges::copy_if(feeds, std::back_inserter(own),
                         [](const Feed& feed) { return role_of(feed) == Role::Encoded; });
    const auto program = find_program(this, session, own, [&](Feeds&) { return build(feeds); });
    if (!workspace || workspace->program != program) {
      workspace.reset();
      workspace = make_workspace(program, store_for(weights, program->options()));
    }

    std::vector<Transfer> transfers = plan_transfers(feeds, *workspace);
    cpu::parallel_for(program->options().threads, std::ssize(transfers),
                      [&](int64_t task, int) { transfers[task].copy_past(); });
    Tensors outputs;
    for (const TensorType& type : program->output_types()) outputs.push_back(Tensor::empty(type.shape, type.dtype));
    workspace->instance.run(own, outputs);

    std::map<size_t, Tensor> presents;
    for (const Transfer& transfer : transfers) {
      transfer.copy_token();
      for (const size_t place : transfer.joined.presents)
        presents[place] = place == transfer.joined.presents[0] ? transfer.present : transfer.present.clone();
    }
    for (const auto& [place, present] : presents)
      outputs.insert(outputs.begin() + static_cast<ptrdiff_t>(place), present);
    return outputs;
  }

 private:
  Graph build(const Feeds& feeds) const {
    Graph graph(step_->graph.name());
    Rewriter rewriter(step_->graph, graph);
    const Tensor& tokens = fed(feeds, kTokens);
    const Value length = graph.input(kLength, {}, DType::I64);
    decoder::bind_step(*step_, rewriter, graph.input(kTokens, tokens.shape(), tokens.dtype()), length);
    rewriter.run([&](Application op, size_t) -> Values {
      if (op.node.kind != OpKind::CachedAttention) return {};
      const size_t layer = graph.updates().size();
      const Value cache = graph.param(cache_name(layer), op[kCache].shape().with(3, step_->longest + 1),
                                      fed(feeds, step_->layers[layer].keys.input).dtype());
      op.operands[kCache] = cache;
      op.operands[kStarts] = broadcast_to(cast(length, DType::I32), op[kStarts].shape());
      Values results = emit_all(op.node.kind, op.operands, op.node.attributes);
      graph.update(cache, results[0]);
      return results;
    });
    for (const auto& [name, id] : step_->graph.outputs()) graph.add_output(name, rewriter[id]);
    return graph;
  }

  std::unique_ptr<Workspace> make_workspace(const std::shared_ptr<const Program>& program,
                                            ParameterStore& store) const {
    std::map<std::string, Tensor> caches;
    for (size_t layer = 0; layer < step_->layers.size(); ++layer) {
      const TensorType& type = program->interface().find(cache_name(layer)).type();
      caches[cache_name(layer)] = Tensor::empty(type.shape, type.dtype);
    }
    return std::make_unique<Workspace>(Workspace{program, program->instantiate(store, caches), caches});
  }

  std::vector<Transfer> plan_transfers(const Feeds& feeds, const Workspace& workspace) const {
    std::vector<Transfer> transfers;
    for (size_t layer = 0; layer < step_->layers.size(); ++layer) {
      for (const int64_t half : {0, 1}) {
        const decoder::JoinedPast& joined = half == 0 ? step_->layers[layer].keys : step_->layers[layer].values;
        const Tensor past = Stowage::lease(fed(feeds, joined.input));
        transfers.push_back({joined, past, Tensor::empty(past.shape().with(2, past.shape()[2] + 1), past.dtype()),
                             workspace.caches.at(cache_name(layer)), half});
      }
    }
    return transfers;
  }

  std::optional<decoder::TokenStep> step_;
};

GrowingCache::GrowingCache() = default;
GrowingCache::~GrowingCache() = default;

std::optional<Tensors> GrowingCache::run(const Func& func, const Weights& weights, const Session& session,
                                         const Feeds& feeds) {
  const std::optional<LoopCall> call = read_call(feeds);
  if (!call || session.device() != Device::Cpu || session.policy() == PrecisionPolicy::F64) return std::nullopt;

  const auto capacity = static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max(call->length + 1, kLeastCapacity)));
  std::unique_lock lock(mutex_);
  std::string signature = signature_of(feeds, capacity);
  if (const auto found = std::ranges::find(buckets_, signature, &Entry::signature); found != buckets_.end()) {
    buckets_.splice(buckets_.begin(), buckets_, found);
  } else {
    auto bucket = std::make_shared<Bucket>(func, weights, feeds, capacity);
    buckets_.push_front({std::move(signature), std::move(bucket)});
    if (buckets_.size() > kMostBuckets) buckets_.pop_back();
  }
  const std::shared_ptr<const Bucket> known = buckets_.front().bucket;
  if (!known->serves(call->length)) return std::nullopt;
  std::unique_ptr<Workspace> workspace = std::move(spare_);
  lock.unlock();

  Tensors outputs = known->run(weights, session, feeds, *call, workspace);
  lock.lock();
  spare_ = std::move(workspace);
  return outputs;
}

}  // namespace cotan
