// Compiles, loads and runs a package with Apple's framework. This file has not been run on Apple hardware.
#import <CoreML/CoreML.h>

#include "backends/coreml/runner.h"
#include "ir/elements.h"
#include "ir/fail.h"

namespace cotan::coreml {
namespace {

void check(bool succeeded, const char* action, NSError* error) {
  if (succeeded) return;
  const char* cause = error ? error.localizedDescription.UTF8String : "it gave no reason";
  fail(ErrorKind::Device, "Core ML could not {}: {}", action, cause);
}

NSURL* url_of(const std::filesystem::path& folder) {
  return [NSURL fileURLWithFileSystemRepresentation:folder.c_str() isDirectory:YES relativeToURL:nil];
}

NSArray<NSNumber*>* to_numbers(const Ints& values) {
  NSMutableArray<NSNumber*>* numbers = [NSMutableArray array];
  for (const int64_t value : values) [numbers addObject:@(value)];
  return numbers;
}

Ints to_ints(NSArray<NSNumber*>* numbers) {
  Ints values;
  for (NSNumber* number in numbers) values.push_back(number.longLongValue);
  return values;
}

API_AVAILABLE(macos(14.0), ios(17.0)) MLMultiArray* borrow(const Tensor& tensor) {
  const MLMultiArrayDataType floats = tensor.dtype() == DType::F16 ? MLMultiArrayDataTypeFloat16 : MLMultiArrayDataTypeFloat32;
  NSError* error = nil;
  MLMultiArray* array = [[MLMultiArray alloc] initWithDataPointer:const_cast<void*>(tensor.raw())
                                                            shape:to_numbers(tensor.shape().to_vector())
                                                         dataType:is_float(tensor.dtype()) ? floats : MLMultiArrayDataTypeInt32
                                                          strides:to_numbers(strides_of(tensor.shape()))
                                                      deallocator:nil
                                                            error:&error];
  check(array != nil, "take an input", error);
  return array;
}

API_AVAILABLE(macos(14.0), ios(17.0)) Tensor copy_out(MLMultiArray* array) {
  check(array != nil, "give an output", nil);
  DType dtype = DType::F32;
  if (array.dataType == MLMultiArrayDataTypeFloat16) dtype = DType::F16;
  if (array.dataType == MLMultiArrayDataTypeDouble) dtype = DType::F64;
  if (array.dataType == MLMultiArrayDataTypeInt32) dtype = DType::I32;
  __block Tensor result;
  __block std::exception_ptr failure;  // must not unwind through the framework
  [array getBytesWithHandler:^(const void* bytes, NSInteger size) {
    try {
      result = copy_strided({static_cast<const std::byte*>(bytes), static_cast<size_t>(size)},
                            {to_ints(array.shape), dtype}, to_ints(array.strides));
    } catch (...) {
      failure = std::current_exception();
    }
  }];
  if (failure) std::rethrow_exception(failure);
  return result;
}

class API_AVAILABLE(macos(14.0), ios(17.0)) SystemModel final : public Model {
 public:
  explicit SystemModel(MLModel* model) : model_(model) {}

  std::vector<Tensor> predict(const std::vector<Input>& inputs, const std::vector<std::string>& outputs) override {
    @autoreleasepool {
      NSMutableDictionary<NSString*, id>* arrays = [NSMutableDictionary dictionary];
      for (const Input& input : inputs) arrays[@(input.name.c_str())] = borrow(input.value);
      NSError* error = nil;
      MLDictionaryFeatureProvider* given = [[MLDictionaryFeatureProvider alloc] initWithDictionary:arrays error:&error];
      check(given != nil, "take the inputs", error);
      id<MLFeatureProvider> found = [model_ predictionFromFeatures:given error:&error];
      check(found != nil, "run the program", error);
      std::vector<Tensor> results;
      for (const std::string& name : outputs) {
        results.push_back(copy_out([found featureValueForName:@(name.c_str())].multiArrayValue));
      }
      return results;
    }
  }

 private:
  MLModel* model_;
};

class API_AVAILABLE(macos(14.0), ios(17.0)) SystemRunner final : public Runner {
 public:
  std::string system() const override {
    @autoreleasepool {
      return fmt::format("Core ML, system {}", NSProcessInfo.processInfo.operatingSystemVersionString.UTF8String);
    }
  }

  void compile(const std::filesystem::path& package, const std::filesystem::path& compiled) const override {
    @autoreleasepool {
      NSError* error = nil;
      NSURL* made = [MLModel compileModelAtURL:url_of(package) error:&error];
      check(made != nil, "compile the program", error);
      const BOOL moved = [NSFileManager.defaultManager moveItemAtURL:made toURL:url_of(compiled) error:&error];
      check(moved, "keep the compiled program", error);
    }
  }

  std::unique_ptr<Model> load(const std::filesystem::path& compiled, ComputeUnits units) const override {
    @autoreleasepool {
      MLModelConfiguration* configuration = [[MLModelConfiguration alloc] init];
      switch (units) {
        case ComputeUnits::CpuOnly: configuration.computeUnits = MLComputeUnitsCPUOnly; break;
        case ComputeUnits::CpuAndGpu: configuration.computeUnits = MLComputeUnitsCPUAndGPU; break;
        case ComputeUnits::CpuAndNeuralEngine: configuration.computeUnits = MLComputeUnitsCPUAndNeuralEngine; break;
        default: configuration.computeUnits = MLComputeUnitsAll; break;
      }
      NSError* error = nil;
      MLModel* model = [MLModel modelWithContentsOfURL:url_of(compiled) configuration:configuration error:&error];
      check(model != nil, "load the program", error);
      return std::make_unique<SystemModel>(model);
    }
  }
};

}  // namespace

const Runner* system_runner() {
  if (@available(macOS 14.0, iOS 17.0, *)) {
    static const Runner* const runner = new SystemRunner;
    return runner;
  }
  return nullptr;
}

}  // namespace cotan::coreml
