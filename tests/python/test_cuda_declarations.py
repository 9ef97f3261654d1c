"""cotan declares the interfaces of NVIDIA's libraries itself. This holds those declarations to NVIDIA's headers."""

import os
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = ROOT / "src/backends/cuda"
TOOLKITS = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda", "/usr"]

# For each library: its header, and the file that declares it.
LIBRARIES = {
    "driver": ("cuda.h", "driver.h"),
    "nvrtc": ("nvrtc.h", "nvrtc.cpp"),
    "cublas": ("cublasLt.h", "cublas.cpp"),
    "cudnn": ("cudnn.h", "cudnn.cpp"),
    "cublas_solvers": ("cublas_v2.h", "cublas_solvers.cpp"),
    "cusolver": ("cusolverDn.h", "cusolver.cpp"),
    "cufft": ("cufftXt.h", "cufft.cpp"),
    "nccl": ("nccl.h", "nccl.cpp"),
}

# Each line has an enum of cotan's or the file of some constants, what NVIDIA's names for them begin with, and then
# pairs of names. Every member of a declaring file's enums must be here.
NUMBERS = {
    "driver": """
    Result CUDA_ Success=SUCCESS OutOfMemory=ERROR_OUT_OF_MEMORY NotReady=ERROR_NOT_READY
    CardAttribute CU_DEVICE_ATTRIBUTE_ Processors=MULTIPROCESSOR_COUNT MajorVersion=COMPUTE_CAPABILITY_MAJOR
      MinorVersion=COMPUTE_CAPABILITY_MINOR SharedBytes=MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
      HasMemoryPools=MEMORY_POOLS_SUPPORTED
    driver.h CU_MEM_ allocation_type=ALLOCATION_TYPE_PINNED handle_types=HANDLE_TYPE_NONE
      location_type=LOCATION_TYPE_DEVICE
    driver.cpp CU_ kNonBlockingStream=STREAM_NON_BLOCKING kUntimedEvent=EVENT_DISABLE_TIMING
    card.cpp CU_LAUNCH_ kDependentLaunchAttribute=ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
      kCooperativeAttribute=ATTRIBUTE_COOPERATIVE
      kArgumentsFollow=PARAM_BUFFER_POINTER_AS_INT kTheirSizeFollows=PARAM_BUFFER_SIZE_AS_INT
    capture.cpp CU_ kRelaxedCapture=STREAM_CAPTURE_MODE_RELAXED kReplaceDependencies=STREAM_SET_CAPTURE_DEPENDENCIES
      kRecordInReplays=EVENT_RECORD_EXTERNAL
    kernel_store.cpp CU_FUNC_ATTRIBUTE_ kMostThreadsAttribute=MAX_THREADS_PER_BLOCK
      kStaticSharedBytesAttribute=SHARED_SIZE_BYTES kMostSharedBytesAttribute=MAX_DYNAMIC_SHARED_SIZE_BYTES
      kCarveOutAttribute=PREFERRED_SHARED_MEMORY_CARVEOUT
    pool.cpp CU_MEMPOOL_ATTR_ kKeptBytesAttribute=RELEASE_THRESHOLD kReservedBytesAttribute=RESERVED_MEM_CURRENT
      kUsedBytesAttribute=USED_MEM_CURRENT
    calls/product_sum.cpp CU_TENSOR_MAP_ kSixteenBits=DATA_TYPE_UINT16 kSwizzleOf128Bytes=SWIZZLE_128B
      kFetchOf128Bytes=L2_PROMOTION_L2_128B
    """,
    "cublas": """
    Attribute CUBLASLT_ TransposesA=MATMUL_DESC_TRANSA TransposesB=MATMUL_DESC_TRANSB Epilogue=MATMUL_DESC_EPILOGUE
      Bias=MATMUL_DESC_BIAS_POINTER BatchCount=MATRIX_LAYOUT_BATCH_COUNT BatchStride=MATRIX_LAYOUT_STRIDED_BATCH_OFFSET
      WorkspaceBytes=MATMUL_PREF_MAX_WORKSPACE_BYTES Reductions=MATMUL_PREF_REDUCTION_SCHEME_MASK
      FirstAlignment=MATMUL_PREF_MIN_ALIGNMENT_A_BYTES FirstAlignment+3=MATMUL_PREF_MIN_ALIGNMENT_D_BYTES
    cublas.cpp CUBLAS_ kComputeF32=COMPUTE_32F kComputeF64=COMPUTE_64F kComputeTf32=COMPUTE_32F_FAST_TF32
      kAllocationFailed=STATUS_ALLOC_FAILED
    cublas.cpp CUBLASLT_ kReduceInComputeType=REDUCTION_SCHEME_COMPUTE_TYPE kNoEpilogue=EPILOGUE_DEFAULT
      kReluEpilogue=EPILOGUE_RELU kBiasEpilogue=EPILOGUE_BIAS
    cublas.cpp CUDA_R_ kCodes[0]=32F kCodes[1]=16F kCodes[2]=16BF kCodes[3]=64F
    """,
    "cudnn": """
    Type CUDNN_BACKEND_ Pointwise=POINTWISE_DESCRIPTOR Convolution=CONVOLUTION_DESCRIPTOR Engine=ENGINE_DESCRIPTOR
      EngineConfig=ENGINECFG_DESCRIPTOR Heuristics=ENGINEHEUR_DESCRIPTOR Plan=EXECUTION_PLAN_DESCRIPTOR
      Graph=OPERATIONGRAPH_DESCRIPTOR Pointers=VARIANT_PACK_DESCRIPTOR Tensor=TENSOR_DESCRIPTOR
      Matmul=MATMUL_DESCRIPTOR Reduction=REDUCTION_DESCRIPTOR
    Type CUDNN_BACKEND_OPERATION_ ConvForwardOp=CONVOLUTION_FORWARD_DESCRIPTOR
      ConvWeightOp=CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR ConvInputOp=CONVOLUTION_BACKWARD_DATA_DESCRIPTOR
      PointwiseOp=POINTWISE_DESCRIPTOR MatmulOp=MATMUL_DESCRIPTOR ReductionOp=REDUCTION_DESCRIPTOR
      ReshapeOp=RESHAPE_DESCRIPTOR
    Holds CUDNN_TYPE_ Handle=HANDLE DataType=DATA_TYPE Bool=BOOLEAN Int64=INT64 Float=FLOAT Double=DOUBLE
      Pointer=VOID_PTR ConvMode=CONVOLUTION_MODE HeuristicMode=HEUR_MODE NanMode=NAN_PROPOGATION
      NumericalNote=NUMERICAL_NOTE PointwiseMode=POINTWISE_MODE Descriptor=BACKEND_DESCRIPTOR
      ReductionMode=REDUCTION_OPERATOR_TYPE BehaviorNote=BEHAVIOR_NOTE
    Attribute CUDNN_ATTR_ kPointwiseMode=POINTWISE_MODE kPointwiseType=POINTWISE_MATH_PREC
      kPointwiseNan=POINTWISE_NAN_PROPAGATION kPointwiseAxis=POINTWISE_AXIS kHeuristicsMode=ENGINEHEUR_MODE
      kHeuristicsGraph=ENGINEHEUR_OPERATION_GRAPH kHeuristicsResults=ENGINEHEUR_RESULTS kConfigEngine=ENGINECFG_ENGINE
      kPlanHandle=EXECUTION_PLAN_HANDLE kPlanConfig=EXECUTION_PLAN_ENGINE_CONFIG
      kPlanWorkspace=EXECUTION_PLAN_WORKSPACE_SIZE kGraphHandle=OPERATIONGRAPH_HANDLE
      kGraphOperations=OPERATIONGRAPH_OPS kPointersIds=VARIANT_PACK_UNIQUE_IDS
      kPointersAddresses=VARIANT_PACK_DATA_POINTERS kPointersWorkspace=VARIANT_PACK_WORKSPACE
      kEngineNumericalNotes=ENGINE_NUMERICAL_NOTE kEngineBehaviorNotes=ENGINE_BEHAVIOR_NOTE
      kMatmulType=MATMUL_COMP_TYPE kReductionMode=REDUCTION_OPERATOR kReductionType=REDUCTION_COMP_TYPE
    Attribute CUDNN_ATTR_CONVOLUTION_ kConvType=COMP_TYPE kConvMode=CONV_MODE kConvDilation=DILATIONS
      kConvStride=FILTER_STRIDES kConvAfter=POST_PADDINGS kConvBefore=PRE_PADDINGS kConvRank=SPATIAL_DIMS
    Attribute CUDNN_ATTR_TENSOR_ kTensorAlignment=BYTE_ALIGNMENT kTensorType=DATA_TYPE kTensorSizes=DIMENSIONS
      kTensorStrides=STRIDES kTensorId=UNIQUE_ID kTensorIsVirtual=IS_VIRTUAL kTensorIsByValue=IS_BY_VALUE
    Attribute CUDNN_ATTR_OPERATION_CONVOLUTION_ kConvForwardAlpha=FORWARD_ALPHA kConvForwardAlpha+3=FORWARD_W
      kConvForwardAlpha+5=FORWARD_Y kConvInputAlpha=BWD_DATA_ALPHA kConvInputAlpha+3=BWD_DATA_W
      kConvInputAlpha+5=BWD_DATA_DY kConvWeightAlpha=BWD_FILTER_ALPHA kConvWeightAlpha+3=BWD_FILTER_DW
      kConvWeightAlpha+5=BWD_FILTER_DY
    Attribute CUDNN_ATTR_OPERATION_
      kPointwiseOp=POINTWISE_PW_DESCRIPTOR kPointwiseFirst=POINTWISE_XDESC kPointwiseSecond=POINTWISE_BDESC
      kPointwiseResult=POINTWISE_YDESC kPointwiseThird=POINTWISE_TDESC kMatmulLeft=MATMUL_ADESC
      kMatmulRight=MATMUL_BDESC kMatmulResult=MATMUL_CDESC kMatmulOp=MATMUL_DESC kReductionOperand=REDUCTION_XDESC
      kReductionResult=REDUCTION_YDESC kReductionOp=REDUCTION_DESC kReshapeOperand=RESHAPE_XDESC
      kReshapeResult=RESHAPE_YDESC
    NumericalNote CUDNN_NUMERICAL_NOTE_ kTensorCores=TENSOR_CORE kNarrowsInputs=DOWN_CONVERT_INPUTS
      kNarrowsSums=REDUCED_PRECISION_REDUCTION kFft=FFT kWinograd=WINOGRAD
    cudnn.h CUDNN_POINTWISE_ Add=ADD Mul=MUL Div=DIV Sub=SUB Exp=EXP Log=LOG Identity=IDENTITY Relu=RELU_FWD
      AtLeast=CMP_GE Index=GEN_INDEX Select=BINARY_SELECT
    cudnn.h CUDNN_REDUCE_TENSOR_ Sum=ADD Max=MAX
    cudnn.cpp CUDNN_ kCompilesNote=BEHAVIOR_NOTE_RUNTIME_COMPILATION kCrossCorrelation=CROSS_CORRELATION
      kPassNan=PROPAGATE_NAN kQuickHeuristics=HEUR_MODE_A kFallbackHeuristics=HEUR_MODE_FALLBACK
    cudnn.cpp CUDNN_DATA_ kCodes[0]=FLOAT kCodes[1]=HALF kCodes[2]=BFLOAT16 kCodes[3]=DOUBLE kCodes[4]=BOOLEAN
      kCodes[7]=INT32
    """,
    "cublas_solvers": """
    Side CUBLAS_SIDE_ Left=LEFT Right=RIGHT
    Half CUBLAS_FILL_MODE_ Lower=LOWER Upper=UPPER
    Turn CUBLAS_OP_ None=N Transpose=T
    Diagonal CUBLAS_DIAG_ Stored=NON_UNIT Ones=UNIT
    cublas_solvers.cpp CUBLAS_STATUS_ kAllocationFailed=ALLOC_FAILED
    """,
    "cusolver": """
    Half CUBLAS_FILL_MODE_ Lower=LOWER
    Job CUSOLVER_EIG_MODE_ Values=NOVECTOR Vectors=VECTOR
    Real CUDA_R_ F32=32F F64=64F
    cusolver.cpp CUSOLVER_STATUS_ kAllocationFailed=ALLOC_FAILED
    """,
    "cufft": """
    Transform CUFFT_ Complex=C2C FromReals=R2C ToReals=C2R WideComplex=Z2Z WideFromReals=D2Z WideToReals=Z2D
    Direction CUFFT_ Forward=FORWARD Inverse=INVERSE
    cufft.cpp CUFFT_ kAllocationFailed=ALLOC_FAILED kInvalidSize=INVALID_SIZE
    """,
    "nccl": "nccl.cpp nccl kSum=Sum kF32=Float32 kF64=Float64",
}

# A struct of cotan's, NVIDIA's, and pairs of their members.
LAYOUTS = {
    "driver": """
    PoolProperties CUmemPoolProps handle_types=handleTypes location_type=location.type card=location.id
    LaunchAttribute CUlaunchAttribute id=id value=value
    LaunchConfig CUlaunchConfig blocks=gridDimX threads=blockDimX shared_bytes=sharedMemBytes stream=hStream
      attributes=attrs attribute_count=numAttrs
    TileMap CUtensorMap opaque=opaque
    """,
    "cublas": "Heuristic cublasLtMatmulHeuristicResult_t algorithm=algo workspace_bytes=workspaceSize status=state",
    "nccl": "GroupId ncclUniqueId bytes=internal",
}

# Two types agree if they are passed alike, and if what they point to does, where both say what that is.
AGREEMENT = """
#include <cstddef>
#include <cstdint>
#include <type_traits>
template <class T> constexpr bool is_known = requires { sizeof(T); };
template <class A, class B> constexpr bool agree() {
  if constexpr (!is_known<A> || !is_known<B>) return true;
  else if constexpr (std::is_pointer_v<A> && std::is_pointer_v<B>)
    return agree<std::remove_pointer_t<A>, std::remove_pointer_t<B>>();
  else return sizeof(A) == sizeof(B) && std::is_floating_point_v<A> == std::is_floating_point_v<B> &&
              std::is_class_v<A> == std::is_class_v<B>;
}
template <class R, class... A, class S, class... B> constexpr bool agree(R (*)(A...), S (*)(B...)) {
  return std::is_void_v<R> == std::is_void_v<S> && agree<R, S>() && (agree<A, B>() && ...);
}
#define __CUDA_API_VERSION_INTERNAL  // each function under the name that it is exported by, older ones too
"""
# What the comparison must notice.
WRONG = [
    f"static_assert(!agree(static_cast<{pointer}>(nullptr), &::cuDeviceGetAttribute));"
    for pointer in ("int (*)(size_t*, int, int)", "int (*)(int*, long, int)", "void (*)(int*, int, int)")
]


def rows_of(table):
    for first, second, pairs in re.findall(r"(\S+) +([^\s=]+)((?:\s+\S+=\S+)+)", table):
        yield from ((first, second, *pair.split("=")) for pair in pairs.split())


def text_of(file):
    return re.sub(r"//.*", "", (SOURCES / file).read_text())


def types_in(file):
    """The aliases, enums and plain structs that come before the table of functions, and that table's own aliases."""
    text = text_of(file).partition("Library library")[0]
    patterns = [r"^ *using \w+ = (?!std::|\w+::).*?;", r"^enum [^;]*?\};", r"^struct [^{}]*\{(?:[^{}]|\{\})*\};"]
    found = re.findall("|".join(patterns), text.replace("CudnnGraph::Descriptor", "void*"), re.MULTILINE | re.DOTALL)
    return "\n".join(found)


def functions_in(file):
    """For each function of the library, its name and the type that cotan calls it by."""
    text = text_of(file)
    for result, parameters, name in re.findall(r'([\w *]+) \(\*\w+\)(\([^;"]*\)) =\s+\w+\["(\w+)"\]', text):
        yield name, f"{result} (*){parameters}"
    yield from re.findall(r'(?=Setter \w+ = library\["(\w+)"\])(Setter)', text)
    for signature, *names in re.findall(r'Twins<([^>]*)>\s+\w+\{\s*library\["(\w+)"\],\s+library\["(\w+)"\]', text):
        yield from ((name, f"std::add_pointer_t<{signature}>") for name in names)
    for size, contents in re.findall(r'Product \w+\{library\["(\w+)"\], library\["(\w+)"\]\}', text):
        yield from ((size, "int (*)(Program, size_t*)"), (contents, "int (*)(Program, char*)"))


def value_of(owner, name):
    if "." not in owner:
        member, plus, offset = name.partition("+")
        return f"int({owner}::{member}){plus}{offset}"
    if "[" in name:
        array, index = name[:-1].split("[")
        return re.search(rf"\b{array}\[\] = \{{(.*?)\}}", text_of(owner))[1].split(",")[int(index)]
    return re.search(rf"\b{name} = (\d+)", text_of(owner))[1]


def checks_for(library):
    for name, pointer in functions_in(LIBRARIES[library][1]):
        yield f'#undef {name}\nstatic_assert(agree(static_cast<{pointer}>(nullptr), &::{name}), "{name}");'
    for owner, prefix, ours, theirs in rows_of(NUMBERS.get(library, "")):
        yield f'static_assert({value_of(owner, ours)} == int({prefix}{theirs}), "{ours}");'
    for ours, theirs, own_member, their_member in rows_of(LAYOUTS.get(library, "")):
        yield f"static_assert(sizeof({ours}) == sizeof({theirs}) && alignof({ours}) >= alignof({theirs}));"
        yield f"static_assert(offsetof({ours}, {own_member}) == offsetof({theirs}, {their_member}));"


@pytest.mark.parametrize("library", LIBRARIES)
def test_every_function_and_enum_is_checked(library):
    file = LIBRARIES[library][1]
    assert sorted(name for name, _ in functions_in(file)) == sorted(re.findall(r'\w\["(\w+)"\]', text_of(file)))
    listed = {(owner, name) for owner, _, name, _ in rows_of(NUMBERS.get(library, ""))}
    for owner, members in re.findall(r"(\w+) : int \{(.*?)\}", types_in(file), re.DOTALL):
        assert not {(owner, name) for name in re.findall(r"[A-Za-z]\w*", members)} - listed, "add these to NUMBERS"


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_declarations_agree_with_the_header(library):
    header, file = LIBRARIES[library]
    folders = [Path(toolkit, "include") for toolkit in TOOLKITS if toolkit]
    flags = [f"-I{folder}" for folder in folders if (folder / "cuda.h").exists()]
    if not flags or not any((folder / header).exists() for folder in folders):
        pytest.skip(f"{header} is not installed, with the CUDA toolkit's headers, in CUDA_HOME or /usr/local/cuda")
    own = "" if library == "driver" else "using Stream = struct OpaqueStream*;\nenum class Result : int {};"
    lines = [AGREEMENT, f"#include <cuda.h>\n#include <{header}>\nnamespace cotan {{", own, types_in(file)]
    lines += [*checks_for(library), *WRONG, "}"]
    words = ["c++", "-std=c++20", "-fsyntax-only", "-w", *flags, "-xc++", "-"]
    done = subprocess.run(words, input="\n".join(lines), text=True, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr
