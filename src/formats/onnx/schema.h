// The field numbers of onnx.proto, which reader and writer share.
#pragma once

#include <cstdint>

namespace cotan::onnx {

// clang-format off
namespace model_field {
enum : uint32_t { kIrVersion = 1, kProducerName = 2, kGraph = 7, kOpset = 8, kMetadata = 14, kFunction = 25 };
}
namespace opset_field { enum : uint32_t { kDomain = 1, kVersion = 2 }; }
namespace entry_field { enum : uint32_t { kKey = 1, kValue = 2 }; }
namespace graph_field {
enum : uint32_t {
  kNode = 1, kName = 2, kInitializer = 5, kInput = 11, kOutput = 12, kValueInfo = 13, kSparseInitializer = 15,
};
}
namespace node_field {
enum : uint32_t {
  kInput = 1, kOutput = 2, kName = 3, kOpType = 4, kAttribute = 5, kDomain = 7, kOverload = 8, kMetadata = 9,
};
}
namespace attribute_field {
enum : uint32_t {
  kName = 1, kFloat = 2, kInt = 3, kString = 4, kTensor = 5, kGraph = 6, kFloats = 7, kInts = 8, kStrings = 9,
  kType = 20, kReference = 21,
};
}
namespace tensor_field {
enum : uint32_t {
  kDims = 1, kType = 2, kFloats = 4, kInt32s = 5, kStrings = 6, kInt64s = 7, kName = 8, kRaw = 9, kDoubles = 10,
  kUint64s = 11, kExternal = 13, kLocation = 14,
};
}
namespace value_info_field { enum : uint32_t { kName = 1, kType = 2 }; }
namespace type_field { enum : uint32_t { kTensor = 1, kSequence = 4, kMap = 5, kOptional = 9 }; }
namespace container_type_field { enum : uint32_t { kElement = 1 }; }  // of a sequence or an optional
namespace map_type_field { enum : uint32_t { kValue = 2 }; }
namespace tensor_type_field { enum : uint32_t { kElement = 1, kShape = 2 }; }
namespace shape_field { enum : uint32_t { kDim = 1 }; }
namespace dim_field { enum : uint32_t { kSize = 1, kName = 2 }; }
namespace function_field {
enum : uint32_t {
  kName = 1, kInput = 4, kOutput = 5, kNode = 7, kOpset = 9, kDomain = 10, kDefault = 11, kOverload = 13,
};
}
// clang-format on

/// The value of `tensor_field::kLocation` for data in another file.
inline constexpr int64_t kExternalLocation = 1;

}  // namespace cotan::onnx
