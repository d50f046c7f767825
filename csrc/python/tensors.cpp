#include "python/tensors.h"

#include <ATen/dlpack.h>

#include <string>

#include "python/function.h"

namespace py = pybind11;

namespace torchconv {
namespace {

struct Torch {
  py::handle tensor_type, is_neg, dtype_name;
  const DLPackExchangeAPI* api;
};

// Filled under the GIL. A static's own guard would deadlock if the import let go of that.
const Torch& torch() {
  static Torch found{};
  if (found.api) return found;
  py::object type = py::module_::import("torch").attr("Tensor");
  auto table = type.attr("__dlpack_c_exchange_api__").cast<py::capsule>();
  auto* header = table.get_pointer<DLPackExchangeAPIHeader>();
  while (header && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
  auto* api = reinterpret_cast<const DLPackExchangeAPI*>(header);
  if (!api || !api->dltensor_from_py_object_no_sync) {
    throw py::import_error("this torch lacks the DLPack interface that torchconv was built for");
  }
  py::object is_neg = type.attr("is_neg");
  return found = {type.release(), is_neg.release(), PyUnicode_InternFromString("dtype"), api};
}

// Sets a Python error if it fails. The view lasts until the tensor changes.
bool view(py::handle tensor, DLTensor& viewed) {
  const Torch& found = torch();
  if (PyObject_TypeCheck(tensor.ptr(), reinterpret_cast<PyTypeObject*>(found.tensor_type.ptr()))) {
    return found.api->dltensor_from_py_object_no_sync(tensor.ptr(), &viewed) == 0;
  }
  PyErr_Format(PyExc_TypeError, "expected a tensor, not %s", Py_TYPE(tensor.ptr())->tp_name);
  return false;
}

uintptr_t start_of(const DLTensor& viewed) {
  return reinterpret_cast<uintptr_t>(viewed.data) + viewed.byte_offset;
}

template <typename Value>
void append(std::string& bytes, const Value* values, size_t count = 1) {
  if (count) bytes.append(reinterpret_cast<const char*>(values), count * sizeof(Value));
}

bool append_fingerprint(py::handle tensor, uintptr_t alignment, std::string& bytes) {
  bytes += !tensor.is_none();
  if (tensor.is_none()) return true;
  DLTensor viewed;
  if (!view(tensor, viewed)) return PyErr_Clear(), false;
  // DLPack gives several of torch's other devices one code.
  if (viewed.device.device_type != kDLCUDA && viewed.device.device_type != kDLCPU) return false;
  if (!viewed.data) return false;
  append(bytes, &viewed.ndim);
  append(bytes, viewed.shape, viewed.ndim);
  append(bytes, viewed.strides, viewed.ndim);
  append(bytes, &viewed.dtype);
  if (viewed.dtype.code == kDLInt || viewed.dtype.code == kDLUInt) {
    // It gives torch.int4 and its kin the codes of a byte. Each dtype is one object.
    PyObject* dtype = tensor.attr(torch().dtype_name).ptr();
    append(bytes, &dtype);
  }
  append(bytes, &viewed.device);
  bytes += char(start_of(viewed) % alignment);
  auto negated = py::reinterpret_steal<py::object>(
      PyObject_CallOneArg(torch().is_neg.ptr(), tensor.ptr()));
  if (!negated) throw py::error_already_set();
  bytes += negated.ptr() == Py_True;
  return true;
}

}  // namespace

void* address_of(py::handle tensor) {
  if (tensor.is_none()) return nullptr;
  DLTensor viewed;
  if (!view(tensor, viewed)) throw py::error_already_set();
  return reinterpret_cast<void*>(start_of(viewed));
}

uintptr_t current_stream(int device) {
  void* stream = nullptr;
  if (torch().api->current_work_stream(kDLCUDA, device, &stream)) throw py::error_already_set();
  return reinterpret_cast<uintptr_t>(stream);
}

py::object fingerprinter(uintptr_t alignment, py::object otherwise) {
  return make_function([alignment, otherwise](Arguments tensors, size_t count) -> py::object {
    std::string bytes;
    bytes.reserve(count * 104);
    for (size_t i = 0; i < count; ++i) {
      if (append_fingerprint(tensors[i], alignment, bytes)) continue;
      PyObject* result = PyObject_Vectorcall(otherwise.ptr(), tensors, count, nullptr);
      if (!result) throw py::error_already_set();
      return py::reinterpret_steal<py::object>(result);
    }
    return py::bytes(bytes);
  });
}

}  // namespace torchconv
