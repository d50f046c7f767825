#include "cudnn/operations.h"

#include <optional>

namespace torchconv {
namespace {

// Python copies any tensor that is less aligned than this.
constexpr int64_t kAlignment = 16;

Descriptor describe_tensor(const Tensor& tensor, cudnnDataType_t dtype, int64_t uid) {
  return Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
      .set(CUDNN_ATTR_TENSOR_DATA_TYPE, dtype)
      .set(CUDNN_ATTR_TENSOR_DIMENSIONS, tensor.shape)
      .set(CUDNN_ATTR_TENSOR_STRIDES, tensor.strides)
      .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, uid)
      .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, kAlignment)
      .set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, uid >= kFirstVirtual)
      .finalize();
}

Tensor by_channel(int64_t channels, size_t rank, bool channels_last) {
  Tensor tensor{Sizes(rank, 1), Sizes(rank, channels_last ? channels : 1)};
  tensor.shape[1] = tensor.strides[0] = channels;
  tensor.strides[1] = 1;
  return tensor;
}

// Each direction is an operation of its own, with its own names for the same attributes.
struct Attributes {
  cudnnBackendDescriptorType_t operation;
  cudnnBackendAttributeName_t geometry, first, second, result, alpha, beta;
};

#define ATTRIBUTES(OPERATION, PREFIX, FIRST, SECOND, RESULT)     \
  {CUDNN_BACKEND_OPERATION_CONVOLUTION_##OPERATION##_DESCRIPTOR, \
   CUDNN_ATTR_OPERATION_CONVOLUTION_##PREFIX##_CONV_DESC,        \
   CUDNN_ATTR_OPERATION_CONVOLUTION_##PREFIX##_##FIRST,          \
   CUDNN_ATTR_OPERATION_CONVOLUTION_##PREFIX##_##SECOND,         \
   CUDNN_ATTR_OPERATION_CONVOLUTION_##PREFIX##_##RESULT,         \
   CUDNN_ATTR_OPERATION_CONVOLUTION_##PREFIX##_ALPHA,            \
   CUDNN_ATTR_OPERATION_CONVOLUTION_##PREFIX##_BETA}

// In the order of `Direction`.
constexpr Attributes kAttributes[] = {
    ATTRIBUTES(FORWARD, FORWARD, X, W, Y),
    ATTRIBUTES(BACKWARD_DATA, BWD_DATA, DY, W, DX),
    ATTRIBUTES(BACKWARD_FILTER, BWD_FILTER, DY, X, DW),
};

Descriptor describe_convolution(const Convolution& c, const Descriptor& result) {
  const Sizes& after = c.uneven.empty() ? c.padding : c.uneven;
  Descriptor geometry = Descriptor(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
                            .set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, c.accumulate)
                            .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_CROSS_CORRELATION)
                            .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, int64_t(c.stride.size()))
                            .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, c.stride)
                            .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, c.padding)
                            .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, after)
                            .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, c.dilation)
                            .finalize();
  const Tensor& first = c.direction == Direction::kForward ? c.input : c.output;
  const Tensor& second = c.direction == Direction::kGradWeight ? c.input : c.weight;
  const Attributes& names = kAttributes[int(c.direction)];
  Descriptor operation(names.operation);
  operation.set(names.geometry, geometry)
      .set(names.first, describe_tensor(first, c.dtype, kFirst))
      .set(names.second, describe_tensor(second, c.dtype, kSecond))
      .set(names.result, result);
  if (c.dtype == CUDNN_DATA_DOUBLE) {
    operation.set(names.alpha, 1.0).set(names.beta, 0.0);
  } else {
    operation.set(names.alpha, 1.0f).set(names.beta, 0.0f);
  }
  return operation.finalize();
}

Descriptor pointwise(cudnnPointwiseMode_t mode, cudnnDataType_t math) {
  return Descriptor(CUDNN_BACKEND_POINTWISE_DESCRIPTOR)
      .set(CUDNN_ATTR_POINTWISE_MODE, mode)
      .set(CUDNN_ATTR_POINTWISE_MATH_PREC, math);
}

Descriptor describe_activation(const Epilogue& epilogue, cudnnDataType_t math) {
  auto relu = [&] {
    return pointwise(CUDNN_POINTWISE_RELU_FWD, math)
        .set(CUDNN_ATTR_POINTWISE_NAN_PROPAGATION, CUDNN_PROPAGATE_NAN);
  };
  switch (epilogue.activation) {
    case Activation::kRelu:
      return relu();
    case Activation::kRelu6:
      return relu().set(CUDNN_ATTR_POINTWISE_RELU_UPPER_CLIP, 6.0);
    case Activation::kLeakyRelu:
      return relu().set(CUDNN_ATTR_POINTWISE_RELU_LOWER_CLIP_SLOPE, epilogue.slope);
    case Activation::kGelu:
      return pointwise(CUDNN_POINTWISE_GELU_FWD, math);
    case Activation::kGeluTanh:
      return pointwise(CUDNN_POINTWISE_GELU_APPROX_TANH_FWD, math);
    case Activation::kSilu:
      return pointwise(CUDNN_POINTWISE_SWISH_FWD, math);
    default:
      throw std::invalid_argument("no such activation");
  }
}

Descriptor describe_step(Descriptor function, const Descriptor& value,
                         const std::optional<Descriptor>& operand, const Descriptor& result) {
  Descriptor operation(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
  operation.set(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, function.finalize())
      .set(CUDNN_ATTR_OPERATION_POINTWISE_XDESC, value)
      .set(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, result);
  if (operand) operation.set(CUDNN_ATTR_OPERATION_POINTWISE_BDESC, *operand);
  return operation.finalize();
}

}  // namespace

std::vector<Descriptor> describe_operations(const Convolution& c, const Epilogue& epilogue) {
  const Tensor& result = c.direction == Direction::kForward     ? c.output
                         : c.direction == Direction::kGradInput ? c.input
                                                                : c.weight;
  auto math = c.dtype == CUDNN_DATA_DOUBLE ? CUDNN_DATA_DOUBLE : CUDNN_DATA_FLOAT;
  Scaling scaling = epilogue.scaling.value_or(Scaling{0, 0, 0, c.dtype, c.dtype});
  auto sums = epilogue.scaling ? c.accumulate : math;
  auto coefficients = [&](int64_t count, Uid uid) {
    return describe_tensor(by_channel(count, result.shape.size(), c.channels_last),
                           epilogue.scaling ? math : c.dtype, uid);
  };
  int64_t next_virtual = kFirstVirtual;
  std::vector<Descriptor> operations;

  // cuDNN's precompiled fused engines match this order alone: residual, bias, activation.
  std::vector<std::pair<Descriptor, std::optional<Descriptor>>> steps;
  if (scaling.scale) {
    steps.emplace_back(pointwise(CUDNN_POINTWISE_MUL, math), coefficients(scaling.scale, kScale));
  }
  if (epilogue.residual) {
    Descriptor residual = describe_tensor(result, scaling.residual, kResidual);
    if (scaling.residual_scale) {
      Descriptor scaled = describe_tensor(result, math, next_virtual++);
      operations.push_back(describe_step(pointwise(CUDNN_POINTWISE_MUL, math), residual,
                                         coefficients(scaling.residual_scale, kResidualScale),
                                         scaled));
      residual = scaled;
    }
    steps.emplace_back(pointwise(CUDNN_POINTWISE_ADD, math), residual);
  }
  if (epilogue.bias) {
    steps.emplace_back(pointwise(CUDNN_POINTWISE_ADD, math), coefficients(result.shape[1], kBias));
  }
  if (epilogue.activation != Activation::kNone) {
    steps.emplace_back(describe_activation(epilogue, math), std::nullopt);
  }
  if (scaling.out_scale) {
    steps.emplace_back(pointwise(CUDNN_POINTWISE_DIV, math),
                       coefficients(scaling.out_scale, kOutScale));
  }

  auto value_after = [&](size_t steps_done) {
    if (steps_done == steps.size()) return describe_tensor(result, scaling.result, kResult);
    return describe_tensor(result, steps_done ? math : sums, next_virtual++);
  };
  Descriptor value = value_after(0);
  operations.insert(operations.begin(), describe_convolution(c, value));
  for (size_t i = 0; i < steps.size(); ++i) {
    Descriptor next = value_after(i + 1);
    operations.push_back(describe_step(steps[i].first, value, steps[i].second, next));
    value = next;
  }
  return operations;
}

}  // namespace torchconv
