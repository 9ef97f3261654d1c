// Every public type, field and enumerator of version 0.1, by name. The other programs here call the functions.
#include <cotan/cotan.h>

using namespace cotan;

template <class... Types>
void use(const auto&... /*values*/) {}

int main() {
  use<Scalar, Error, Func, Value, Graph, NameScope, Values, Names, JobError, CompiledGraph, Session, Dims, Shape, Ints,
      Tensor, Feeds, StepResult, Trainer, GradientRule, Loss::Terms, Optimizer::Rule>();

  use(&CoreMlOptions::policy, &CoreMlOptions::inputs);
  use(&Device::kind, &Device::index);
  use(&InputSpec::name, &InputSpec::shape, &InputSpec::dtype, &InputSpec::is_optional);
  use(&ShardOptions::shares, &ShardOptions::inputs);
  use(&ValueId::node, &ValueId::result);
  use(&Node::kind, &Node::operands, &Node::results, &Node::name, &Node::attributes);
  use(&Name::text);
  use(&InputOptions::fill);
  use(&ParamOptions::trainable, &ParamOptions::aliases, &ParamOptions::note);
  use(&Graph::Input::name, &Graph::Input::id);
  use(&Graph::Param::name, &Graph::Param::id, &Graph::Param::value);
  use(&Graph::Output::name, &Graph::Output::id);
  use(&Graph::Update::param, &Graph::Update::value);
  use(&BatchNormLayerOptions::eps, &BatchNormLayerOptions::momentum, &BatchNormLayerOptions::frozen);
  use(&HeadOptions::pooling, &HeadOptions::seed);
  use(&LossTerms::sum, &LossTerms::count, &LossTerms::correct);
  use(&Loss::name, &Loss::terms);
  use(&CrossEntropyLossOptions::ignore_index, &CrossEntropyLossOptions::label_smoothing);
  use(&ActivationOptions::alpha, &ActivationOptions::beta);
  use(&CrossEntropyOptions::ignore_index);
  use(&NormOptions::eps, &NormOptions::axis);
  use(&GroupNormOptions::groups, &GroupNormOptions::eps);
  use(&BatchNormOptions::eps);
  use(&AdaNormOptions::kind, &AdaNormOptions::eps);
  use(&ConvOptions::stride, &ConvOptions::padding, &ConvOptions::dilation, &ConvOptions::groups);
  use(&ConvTransposeOptions::stride, &ConvTransposeOptions::padding, &ConvTransposeOptions::output_padding,
      &ConvTransposeOptions::dilation, &ConvTransposeOptions::groups);
  use(&PoolOptions::window, &PoolOptions::stride, &PoolOptions::padding, &PoolOptions::dilation,
      &PoolOptions::ceil_mode, &PoolOptions::count_padding);
  use(&ResizeOptions::mode, &ResizeOptions::align_corners);
  use(&AttentionOptions::scale, &AttentionOptions::causal, &AttentionOptions::window, &AttentionOptions::query_offset,
      &AttentionOptions::mask, &AttentionOptions::bias, &AttentionOptions::dropout, &AttentionOptions::dropout_key);
  use(&RotaryOptions::interleaved);
  use(&OnnxOptions::trainable, &OnnxOptions::map_files);
  use(&Operand::value, &Operand::scalar);
  use(&ReduceOptions::keep_dims);
  use(&SortOptions::axis, &SortOptions::descending);
  use(&Range::start, &Range::stop, &Range::step);
  use(&PadOptions::mode, &PadOptions::value);
  use(&SGD::lr, &SGD::momentum, &SGD::nesterov, &SGD::weight_decay);
  use(&Adam::lr, &Adam::beta1, &Adam::beta2, &Adam::eps, &Adam::weight_decay);
  use(&AdamW::lr, &AdamW::beta1, &AdamW::beta2, &AdamW::eps, &AdamW::weight_decay);
  use(&Lion::lr, &Lion::beta1, &Lion::beta2, &Lion::weight_decay);
  use(&Muon::lr, &Muon::momentum, &Muon::weight_decay, &Muon::adamw_for);
  use(&ParamStep::name, &ParamStep::param, &ParamStep::gradient, &ParamStep::lr, &ParamStep::count, &ParamStep::kept);
  use(&Optimizer::name, &Optimizer::lr, &Optimizer::rule);
  use(&Schedule::warmup_steps, &Schedule::decay, &Schedule::decay_steps, &Schedule::decay_to);
  use(&Plan::steps, &Plan::arena_bytes, &Plan::hoisted_bytes);
  use(&BatchNormResults::y, &BatchNormResults::mean, &BatchNormResults::variance);
  use(&AdaNormGradients::dx, &AdaNormGradients::dscale, &AdaNormGradients::dshift);
  use(&AttentionGradients::dq, &AttentionGradients::dk, &AttentionGradients::dv, &AttentionGradients::dbias);
  use(&Plan::Step::kernel, &Plan::Step::nodes, &Plan::Step::operands, &Plan::Step::results, &Plan::Step::start_seconds,
      &Plan::Step::seconds);
  use(&DeviceStatus::device, &DeviceStatus::available, &DeviceStatus::detail, &DeviceStatus::emulated);
  use(&UnsupportedOp::node, &UnsupportedOp::kind, &UnsupportedOp::name, &UnsupportedOp::reason);
  use(&TensorType::shape, &TensorType::dtype);
  use(&Dim::size, &Dim::name, &Dim::is_dynamic);
  use(&TensorArg::tensor, &TensorArg::is_flat);
  use(&Feed::name, &Feed::value);
  use(&TensorFile::tensors, &TensorFile::metadata);
  use(&TensorFileOptions::map_files);
  use(&LoraOptions::rank, &LoraOptions::alpha);
  use(&TrainerOptions::device, &TrainerOptions::policy, &TrainerOptions::threads, &TrainerOptions::seed,
      &TrainerOptions::schedule, &TrainerOptions::clip_norm, &TrainerOptions::accumulate, &TrainerOptions::train_only,
      &TrainerOptions::freeze, &TrainerOptions::unfreeze, &TrainerOptions::lora, &TrainerOptions::update_statistics,
      &TrainerOptions::recompute, &TrainerOptions::devices, &TrainerOptions::shares, &TrainerOptions::across_ranks);
  use(&Metrics::loss, &Metrics::accuracy);
  use(&Progress::epoch, &Progress::step, &Progress::total_steps, &Progress::samples, &Progress::lr, &Progress::result);
  use(&FitOptions::epochs, &FitOptions::batch, &FitOptions::shuffle, &FitOptions::checkpoint,
      &FitOptions::checkpoint_seconds, &FitOptions::stop, &FitOptions::on_step, &FitOptions::on_epoch);
  use(&EvaluateOptions::batch, &EvaluateOptions::stop);
  use(&TrainedParam::name, &TrainedParam::type, &TrainedParam::aliases);
  use(&Worker::rank, &Worker::device, &Worker::share, &Worker::uses_nccl);
  use(&GradOptions::output);

  use(DeviceKind::Cpu, DeviceKind::Reference, DeviceKind::Cuda, DeviceKind::Gpu, DeviceKind::Metal, DeviceKind::Mlx,
      DeviceKind::Ane, DeviceKind::Auto);
  use(PrecisionPolicy::AlwaysF32, PrecisionPolicy::Tf32, PrecisionPolicy::AutoMixed, PrecisionPolicy::AutoMixedBf16,
      PrecisionPolicy::F64);
  use(ComputeUnits::Auto, ComputeUnits::CpuOnly, ComputeUnits::CpuAndGpu, ComputeUnits::CpuAndNeuralEngine,
      ComputeUnits::All);
  use(DType::F32, DType::F16, DType::BF16, DType::F64, DType::Bool, DType::I8, DType::I16, DType::I32, DType::I64,
      DType::U8, DType::U16, DType::U32, DType::U64);
  use(ErrorKind::InvalidArgument, ErrorKind::BadFile, ErrorKind::Unsupported, ErrorKind::Device, ErrorKind::OutOfMemory,
      ErrorKind::Internal);
  use(Pooling::None, Pooling::Mean, Pooling::First);
  use(Activation::Relu, Activation::Gelu, Activation::GeluTanh, Activation::Silu, Activation::Sigmoid, Activation::Tanh,
      Activation::Exp, Activation::Log, Activation::Sqrt, Activation::Rsqrt, Activation::Neg, Activation::Abs,
      Activation::Reciprocal, Activation::Sin, Activation::Cos, Activation::Tan, Activation::Atan, Activation::Erf,
      Activation::Round, Activation::Floor, Activation::Ceil, Activation::Sign, Activation::Softplus, Activation::Elu,
      Activation::LeakyRelu, Activation::HardSwish, Activation::HardSigmoid, Activation::Mish, Activation::Softsign,
      Activation::LogSigmoid, Activation::Clip);
  use(AdaNormKind::LayerNorm, AdaNormKind::RmsNorm);
  use(ResizeMode::Nearest, ResizeMode::Linear);
  use(AttentionLayout::BHSD, AttentionLayout::BSHD);
  use(MaskKind::None, MaskKind::Causal, MaskKind::CausalTopLeft);
  {
    using enum OpKind;
    use(Input, Parameter, Constant, Fill, Iota, Neg, Abs, Sign, Exp, Expm1, Log, Log1p, Sqrt, Rsqrt, Sin, Cos, Tan,
        Atan, Tanh, Sigmoid, Erf, Floor, Ceil, Round, Not, Add, Sub, Mul, Div, Rem, Pow, Max, Min, And, Or, Xor,
        ShiftLeft, ShiftRight, Equal, Less, LessEqual, Select, Cast, ReduceSum, ReduceProd, ReduceMax, ReduceMin,
        ArgMax, ArgMin, CumSum, ArgSort, Reshape, Transpose, Broadcast, Slice, Reverse, Pad, Concat, Gather, Scatter,
        MatMul, Conv, ConvBackwardInput, ConvBackwardWeight, WindowSum, WindowArgMax, StopGradient, Barrier, Relu,
        ReluBackward, Activation, ActivationBackward, Softmax, SoftmaxBackward, SoftmaxCrossEntropy,
        SoftmaxCrossEntropyBackward, LayerNorm, LayerNormBackward, RmsNorm, RmsNormBackward, GroupNorm,
        GroupNormBackward, BatchNorm, BatchNormBackward, AdaLayerNorm, AdaLayerNormBackward, MaxPool, MaxPoolBackward,
        Attention, AttentionBackward, Rotary, RandomBits, CustomGradient, AllReduce);
  }
  use(PadMode::Constant, PadMode::Edge, PadMode::Reflect, PadMode::Wrap);
  use(ScatterMode::Replace, ScatterMode::Add, ScatterMode::Mul, ScatterMode::Max, ScatterMode::Min);
  use(Decay::None, Decay::Cosine, Decay::Linear, Decay::Step);
}
