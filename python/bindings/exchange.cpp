// The part of DLPack's C exchange interface that a borrower needs. Its functions give 0, or else set a Python error.
#include "exchange.h"

#include <nanobind/ndarray.h>

namespace bindings {
namespace {

constexpr const char *kTableName = "dlpack_exchange_api", *kCapsuleName = "dltensor_versioned";
constexpr uintptr_t kLegacyDefaultStream = 1;  // another name for the null one

struct Version {
  uint32_t major, minor;
};

/// The start of `DLManagedTensorVersioned`.
struct ManagedTensor {
  Version version;
  void* context;
  void (*release)(ManagedTensor*);
};

/// Whoever takes a capsule's tensor renames the capsule.
void release_unless_taken(PyObject* capsule) {
  if (!PyCapsule_IsValid(capsule, kCapsuleName)) return;
  auto* tensor = static_cast<ManagedTensor*>(PyCapsule_GetPointer(capsule, kCapsuleName));
  if (tensor->release) tensor->release(tensor);
}

/// A function of _arrays.py, which `kept` then holds for good: looking it up takes as long as calling it. The GIL
/// guards that. An import may release the GIL, so a static's initialiser could deadlock.
nb::handle python_function(nb::handle& kept, const char* name) {
  if (!kept.is_valid()) kept = nb::object(nb::module_::import_("cotan._arrays").attr(name)).release();
  return kept;
}

}  // namespace

struct Lender::Table {
  Version version;
  const Table* older;
  void* allocate;
  int (*give)(PyObject* array, ManagedTensor**);
  void *take, *show;
  int (*current_stream)(int32_t device_type, int32_t card, void** stream);
};

Lender::Lender(nb::handle array) : array_(array) {
  const nb::object capsule = nb::getattr(array.type(), "__dlpack_c_exchange_api__", nb::none());
  if (!PyCapsule_IsValid(capsule.ptr(), kTableName)) return;
  table_ = static_cast<const Table*>(PyCapsule_GetPointer(capsule.ptr(), kTableName));
  while (table_ && table_->version.major != nb::dlpack::major_version) table_ = table_->older;
}

nb::object Lender::exported() const {
  if (!table_) {
    static nb::handle torch_capsule;
    const bool is_torch = nb::hasattr(array_, "record_stream");
    return is_torch ? python_function(torch_capsule, "torch_capsule")(array_) : nb::borrow(array_);
  }
  ManagedTensor* tensor = nullptr;
  if (table_->give(array_.ptr(), &tensor) != 0) {
    PyErr_Clear();
    return nb::borrow(array_);
  }
  PyObject* capsule = PyCapsule_New(tensor, kCapsuleName, release_unless_taken);
  if (!capsule) throw nb::python_error();
  return nb::steal(capsule);
}

bool Lender::is_on_default_stream(int card) const {
  void* stream = nullptr;
  if (!table_) return false;
  if (table_->current_stream(nb::device::cuda::value, card, &stream) != 0) throw nb::python_error();
  return reinterpret_cast<uintptr_t>(stream) <= kLegacyDefaultStream;
}

std::shared_ptr<const void> Lender::lend(int card) const {
  static nb::handle borrow;
  nb::object loan = python_function(borrow, "borrow")(array_, card, is_on_default_stream(card));
  if (loan.is_none()) return nullptr;
  return {loan.release().ptr(), [](PyObject* ended) {
            if (nb::is_alive()) with_gil([&] { Py_DECREF(ended); });
          }};
}

}  // namespace bindings
