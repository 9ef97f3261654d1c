// The MLX call for each instruction.
#include "backends/mlx/module/operations.h"

#include <mlx/fast.h>

#include <utility>

namespace cotan::mlx {
namespace {

template <class List>
List narrowed(std::span<const int64_t> values) {
  List list;
  for (const int64_t value : values) {
    if (!std::in_range<int32_t>(value)) throw std::length_error(std::to_string(value) + " is too large a size");
    list.push_back(static_cast<int32_t>(value));
  }
  return list;
}

std::vector<int> ints(const Ints& values) { return narrowed<std::vector<int>>(values); }

class Operation {
 public:
  Operation(const Instruction& instruction, const Arrays& operands, mx::Stream stream)
      : instruction_(instruction), x_(operands), shape_(shape_for(instruction.type.shape)), s_(stream) {}

  mx::array result() const {
    using enum OpKind;
    switch (instruction_.kind) {
      case Fill: return filled(details<Element>());
      case Iota: return iota();
      case Cast: return x_[0];  // `apply` gives every result its type

      case Neg: return mx::negative(x_[0], s_);
      case Abs: return mx::abs(x_[0], s_);
      case Sign: return mx::sign(x_[0], s_);
      case Exp: return mx::exp(precise(x_[0]), s_);
      case Expm1: return mx::expm1(x_[0], s_);
      case Log: return mx::log(x_[0], s_);
      case Log1p: return mx::log1p(x_[0], s_);
      case Sqrt: return mx::sqrt(x_[0], s_);
      case Rsqrt: return mx::rsqrt(x_[0], s_);
      case Sin: return mx::sin(x_[0], s_);
      case Cos: return mx::cos(x_[0], s_);
      case Tan: return mx::tan(x_[0], s_);
      case Atan: return mx::arctan(x_[0], s_);
      case Tanh: return mx::tanh(x_[0], s_);
      case Sigmoid: return mx::sigmoid(x_[0], s_);
      case Erf: return mx::erf(precise(x_[0]), s_);
      case Floor: return mx::floor(x_[0], s_);
      case Ceil: return mx::ceil(x_[0], s_);
      case Round: return mx::round(x_[0], s_);
      case Not: return x_[0].dtype() == mx::bool_ ? mx::logical_not(x_[0], s_) : mx::bitwise_invert(x_[0], s_);

      case Add: return mx::add(x_[0], x_[1], s_);
      case Sub: return mx::subtract(x_[0], x_[1], s_);
      case Mul: return mx::multiply(x_[0], x_[1], s_);
      case Div: return is_float(dtype()) ? mx::divide(x_[0], x_[1], s_) : mx::floor_divide(x_[0], x_[1], s_);
      case Rem: return mx::remainder(x_[0], x_[1], s_);
      case Pow: return mx::power(x_[0], x_[1], s_);
      case Max: return mx::maximum(x_[0], x_[1], s_);
      case Min: return mx::minimum(x_[0], x_[1], s_);
      case And: return mx::bitwise_and(x_[0], x_[1], s_);
      case Or: return mx::bitwise_or(x_[0], x_[1], s_);
      case Xor: return mx::bitwise_xor(x_[0], x_[1], s_);
      case ShiftLeft: return mx::left_shift(x_[0], x_[1], s_);
      case ShiftRight: return mx::right_shift(x_[0], x_[1], s_);
      case Equal: return mx::equal(x_[0], x_[1], s_);
      case Less: return mx::less(x_[0], x_[1], s_);
      case LessEqual: return mx::less_equal(x_[0], x_[1], s_);
      case Select: return mx::where(x_[0], x_[1], x_[2], s_);

      case ReduceSum: return mx::sum(precise(x_[0]), axes(), true, s_);
      case ReduceProd: return mx::prod(x_[0], axes(), true, s_);
      case ReduceMax: return mx::max(x_[0], axes(), true, s_);
      case ReduceMin: return mx::min(x_[0], axes(), true, s_);
      case ArgMax: return mx::argmax(x_[0], axis<AxisAttributes>(), true, s_);
      case ArgMin: return mx::argmin(x_[0], axis<AxisAttributes>(), true, s_);
      case CumSum: return mx::cumsum(precise(x_[0]), axis<AxisAttributes>(), false, true, s_);
      case ArgSort: return mx::argsort(x_[0], axis<SortAttributes>(), s_);

      case Reshape: return mx::reshape(x_[0], shape_, s_);
      case Transpose: return mx::transpose(x_[0], ints(details<TransposeAttributes>().order), s_);
      case Broadcast: return mx::broadcast_to(x_[0], shape_, s_);
      case Slice: return slice();
      case Reverse: return mx::flip(x_[0], axes(), s_);
      case Pad: return pad();
      case Concat: return mx::concatenate(x_, axis<AxisAttributes>(), s_);
      case Gather: return mx::take_along_axis(x_[0], x_[1], axis<IndexAttributes>(), s_);
      case Scatter: return scatter();
      case Barrier: return mx::depends({x_[0]}, {x_.begin() + 1, x_.end()})[0];

      case MatMul: return mx::matmul(x_[0], x_[1], s_);
      case Softmax: return mx::softmax(x_[0], -1, true, s_);
      case LayerNorm: return mx::fast::layer_norm(x_[0], optional(1), optional(2), eps(), s_);
      case RmsNorm: return mx::fast::rms_norm(x_[0], optional(1), eps(), s_);
      default: return std::visit([this](const auto& details) { return own(details); }, instruction_.details);
    }
  }

 private:
  template <class T>
  const T& details() const {
    return std::get<T>(instruction_.details);
  }
  template <class T>
  int axis() const {
    return static_cast<int>(details<T>().axis);
  }
  std::vector<int> axes() const { return ints(details<AxesAttributes>().axes); }
  float eps() const { return static_cast<float>(details<NormAttributes>().eps); }
  DType dtype() const { return instruction_.type.dtype; }
  std::optional<mx::array> optional(size_t operand) const {
    return operand < x_.size() ? std::optional(x_[operand]) : std::nullopt;
  }

  /// In f32, MLX's CPU kernels sum in one running total, overflow in exp from 88 on, and lose the digits of a small
  /// erf.
  mx::array precise(const mx::array& x) const {
    return is_float(dtype()) && s_.device == mx::Device::cpu ? mx::astype(x, mx::float64, s_) : x;
  }

  mx::array filled(const Element& value) const {
    return mx::broadcast_to(copy_of(value.bytes, {{}, dtype()}), shape_, s_);
  }

  mx::array iota() const {
    const int along = axis<AxisAttributes>();
    mx::Shape line(shape_.size(), 1);
    line[along] = shape_[along];
    const mx::array positions = mx::astype(mx::arange(shape_[along], s_), dtype_for(dtype()), s_);
    return mx::broadcast_to(mx::reshape(positions, line, s_), shape_, s_);
  }

  /// Where `counts` elements lie, from `first` on and `steps` apart.
  struct Region {
    Region(const Ints& first, Ints steps, const mx::Shape& counts) : start(shape_for(first)), stop(start) {
      for (size_t axis = 0; axis < counts.size(); ++axis) {
        if (counts[axis] == 1) steps[axis] = 1;  // it may be of any size then
        stop[axis] += static_cast<int>((counts[axis] - 1) * steps[axis] + 1);
      }
      strides = shape_for(steps);
    }
    mx::Shape start, stop, strides;
  };

  mx::array slice() const {
    const Region region(details<SliceAttributes>().start, details<SliceAttributes>().step, shape_);
    return mx::slice(x_[0], region.start, region.stop, region.strides, s_);
  }

  mx::array pad() const {
    const auto& padding = details<Padding>();
    Ints steps = padding.interior;
    for (int64_t& step : steps) ++step;
    const Region region(padding.before, steps, x_[0].shape());
    return mx::slice_update(filled(padding.value), x_[0], region.start, region.stop, region.strides, s_);
  }

  /// A sum goes along any axis. The other modes have flat operands.
  mx::array scatter() const {
    // MLX's GPU scatters need atomics, which 64-bit types lack. Its CPU shares the memory.
    const mx::StreamOrDevice where = size_of(dtype()) == 8 ? mx::StreamOrDevice(mx::Device::cpu) : s_;
    const ScatterMode mode = details<IndexAttributes>().mode;
    if (mode == ScatterMode::Add) return mx::scatter_add_axis(x_[0], x_[1], x_[2], axis<IndexAttributes>(), where);
    const mx::array updates = mx::expand_dims(x_[2], 1, s_);
    if (mode == ScatterMode::Mul) return mx::scatter_prod(x_[0], x_[1], updates, 0, where);
    return mode == ScatterMode::Max ? mx::scatter_max(x_[0], x_[1], updates, 0, where)
                                    : mx::scatter_min(x_[0], x_[1], updates, 0, where);
  }

  mx::array own(const Dense& /*dense*/) const { return mx::contiguous(x_[0], false, s_); }

  mx::array own(const Convolution& c) const {
    return mx::conv_general(x_[0], x_[1], ints(c.stride), ints(c.before), ints(c.after), ints(c.dilation),
                            ints(c.input_dilation), static_cast<int>(c.groups), false, s_);
  }

  mx::array own(const Windows& windows) const {
    const size_t rank = x_[0].ndim();
    mx::Strides strides(shape_.size(), 1);
    for (size_t axis = rank - 1; axis-- > 0;) strides[axis] = strides[axis + 1] * x_[0].shape()[axis + 1];
    for (size_t i = 0; i < windows.stride.size(); ++i) {
      strides[rank + i] = strides[1 + i] * windows.dilation[i];
      strides[1 + i] *= windows.stride[i];
    }
    return mx::as_strided(x_[0], shape_, strides, 0, s_);
  }

  mx::array own(const CheckedIndices& check) const {
    const mx::array &indices = x_[0], zero(0, indices.dtype()), length(check.length, indices.dtype());
    const mx::array wrapped = mx::where(mx::less(indices, zero, s_), mx::add(indices, length, s_), indices, s_);
    return mx::clip(wrapped, zero, mx::array(check.length - 1, indices.dtype()), s_);
  }

  mx::array own(const FusedAttention& attention) const {
    return mx::fast::scaled_dot_product_attention(x_[0], x_[1], x_[2], static_cast<float>(attention.scale), -1,
                                                  attention.causal ? "causal" : "", optional(3), {}, false, s_);
  }

  mx::array own(const auto& /*details*/) const { throw std::logic_error("an instruction has no lowering"); }

  const Instruction& instruction_;
  const Arrays& x_;
  mx::Shape shape_;
  mx::Stream s_;
};

}  // namespace

mx::Dtype dtype_for(DType dtype) {
  constexpr mx::Dtype kDtypes[] = {mx::float32, mx::float16, mx::bfloat16, mx::float64, mx::bool_,
                                   mx::int8,    mx::int16,   mx::int32,    mx::int64,   mx::uint8,
                                   mx::uint16,  mx::uint32,  mx::uint64};
  return kDtypes[static_cast<int>(dtype)];
}

mx::Shape shape_for(std::span<const int64_t> sizes) { return narrowed<mx::Shape>(sizes); }

mx::array copy_of(const void* data, const TensorType& type) {
  mx::array copy(mx::allocator::malloc(type.byte_count()), shape_for(type.shape), dtype_for(type.dtype));
  if (copy.size() > 0) std::memcpy(copy.data<void>(), data, copy.nbytes());
  return copy;
}

mx::array apply(const Instruction& instruction, const Arrays& operands, mx::Stream stream) {
  const mx::array result = Operation(instruction, operands, stream).result();
  // The library copies as many bytes as it expects.
  if (result.shape() != shape_for(instruction.type.shape)) throw std::logic_error("a result has the wrong shape");
  return mx::astype(result, dtype_for(instruction.type.dtype), stream);
}

}  // namespace cotan::mlx
