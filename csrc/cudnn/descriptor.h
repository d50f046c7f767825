// A descriptor of cuDNN's backend API: set its attributes, finalize it, then read from it.
#pragma once

#include <memory>
#include <type_traits>
#include <vector>

#include "cudnn/api.h"

namespace torchconv {

template <typename T>
constexpr cudnnBackendAttributeType_t attribute_type() {
  using std::is_same_v;
  if constexpr (is_same_v<T, int64_t>) return CUDNN_TYPE_INT64;
  else if constexpr (is_same_v<T, bool>) return CUDNN_TYPE_BOOLEAN;
  else if constexpr (is_same_v<T, float>) return CUDNN_TYPE_FLOAT;
  else if constexpr (is_same_v<T, double>) return CUDNN_TYPE_DOUBLE;
  else if constexpr (is_same_v<T, void*>) return CUDNN_TYPE_VOID_PTR;
  else if constexpr (is_same_v<T, cudnnHandle_t>) return CUDNN_TYPE_HANDLE;
  else if constexpr (is_same_v<T, cudnnDataType_t>) return CUDNN_TYPE_DATA_TYPE;
  else if constexpr (is_same_v<T, cudnnConvolutionMode_t>) return CUDNN_TYPE_CONVOLUTION_MODE;
  else if constexpr (is_same_v<T, cudnnPointwiseMode_t>) return CUDNN_TYPE_POINTWISE_MODE;
  else if constexpr (is_same_v<T, cudnnNanPropagation_t>) return CUDNN_TYPE_NAN_PROPOGATION;
  else if constexpr (is_same_v<T, cudnnBackendHeurMode_t>) return CUDNN_TYPE_HEUR_MODE;
  else if constexpr (is_same_v<T, cudnnBackendKnobType_t>) return CUDNN_TYPE_KNOB_TYPE;
  else if constexpr (is_same_v<T, cudnnBackendNumericalNote_t>) return CUDNN_TYPE_NUMERICAL_NOTE;
  else if constexpr (is_same_v<T, cudnnBackendBehaviorNote_t>) return CUDNN_TYPE_BEHAVIOR_NOTE;
  else static_assert(sizeof(T) == 0, "no cuDNN attribute has this type");
}

// Copies share the descriptor. It keeps alive the descriptors that were set on it.
class Descriptor {
 public:
  using Attribute = cudnnBackendAttributeName_t;

  explicit Descriptor(cudnnBackendDescriptorType_t type) : state_(std::make_shared<State>()) {
    CUDNN_CALL(cudnnBackendCreateDescriptor, type, &state_->raw);
  }

  cudnnBackendDescriptor_t raw() const { return state_->raw; }

  template <typename T>
  Descriptor& set(Attribute name, const T* values, size_t count) {
    CUDNN_CALL(cudnnBackendSetAttribute, raw(), name, attribute_type<T>(), int64_t(count), values);
    return *this;
  }
  template <typename T>
  Descriptor& set(Attribute name, const T& value) {
    return set(name, &value, 1);
  }
  template <typename T>
  Descriptor& set(Attribute name, const std::vector<T>& values) {
    return set(name, values.data(), values.size());
  }
  Descriptor& set(Attribute name, const std::vector<Descriptor>& parts) {
    auto raws = unwrap(parts);
    CUDNN_CALL(cudnnBackendSetAttribute, raw(), name, CUDNN_TYPE_BACKEND_DESCRIPTOR,
               int64_t(raws.size()), raws.data());
    state_->parts.insert(state_->parts.end(), parts.begin(), parts.end());
    return *this;
  }
  Descriptor& set(Attribute name, const Descriptor& part) {
    return set(name, std::vector<Descriptor>{part});
  }

  Descriptor& finalize() {
    CUDNN_CALL(cudnnBackendFinalize, raw());
    return *this;
  }

  template <typename T>
  std::vector<T> get_all(Attribute name, int64_t most) const {
    std::vector<T> values(most);
    int64_t count = 0;
    CUDNN_CALL(cudnnBackendGetAttribute, raw(), name, attribute_type<T>(), most, &count,
               values.data());
    if (count < most) values.resize(count);
    return values;
  }
  template <typename T>
  T get(Attribute name) const {
    return get_all<T>(name, 1).at(0);
  }

  // cuDNN fills descriptors that the caller has created, so the count is asked for first.
  std::vector<Descriptor> get_parts(Attribute name, cudnnBackendDescriptorType_t type) const {
    int64_t count = 0;
    CUDNN_CALL(cudnnBackendGetAttribute, raw(), name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 0, &count,
               nullptr);
    return get_parts(name, type, count);
  }
  std::vector<Descriptor> get_parts(Attribute name, cudnnBackendDescriptorType_t type,
                                    int64_t most) const {
    std::vector<Descriptor> parts;
    if (most == 0) return parts;
    for (int64_t i = 0; i < most; ++i) parts.emplace_back(type);
    auto raws = unwrap(parts);
    int64_t count = 0;
    CUDNN_CALL(cudnnBackendGetAttribute, raw(), name, CUDNN_TYPE_BACKEND_DESCRIPTOR, most, &count,
               raws.data());
    if (count < most) parts.erase(parts.begin() + count, parts.end());
    return parts;
  }

 private:
  struct State {
    cudnnBackendDescriptor_t raw = nullptr;
    std::vector<Descriptor> parts;
    ~State() {
      if (raw) CUDNN_FUNCTION(cudnnBackendDestroyDescriptor)(raw);
    }
  };

  static std::vector<cudnnBackendDescriptor_t> unwrap(const std::vector<Descriptor>& parts) {
    std::vector<cudnnBackendDescriptor_t> raws;
    for (const Descriptor& part : parts) raws.push_back(part.raw());
    return raws;
  }

  std::shared_ptr<State> state_;
};

}  // namespace torchconv
