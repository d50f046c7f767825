#include "cudnn/classic.h"

#include <climits>

namespace torchconv {
namespace {

std::vector<int> narrow(const Sizes& sizes) {
  for (int64_t size : sizes) {
    if (size > INT_MAX) throw LibraryError("the classic algorithms take 32-bit sizes");
  }
  return {sizes.begin(), sizes.end()};
}

}  // namespace

auto ClassicPlan::describe_tensor(const Tensor& tensor, cudnnDataType_t dtype)
    -> Owned<cudnnTensorStruct> {
  Owned<cudnnTensorStruct> owned(nullptr, CUDNN_FUNCTION(cudnnDestroyTensorDescriptor));
  cudnnTensorDescriptor_t raw;
  CUDNN_CALL(cudnnCreateTensorDescriptor, &raw);
  owned.reset(raw);
  auto shape = narrow(tensor.shape), strides = narrow(tensor.strides);
  CUDNN_CALL(cudnnSetTensorNdDescriptor, raw, dtype, int(shape.size()), shape.data(),
             strides.data());
  return owned;
}

auto ClassicPlan::describe_filter(const Convolution& convolution) -> Owned<cudnnFilterStruct> {
  Owned<cudnnFilterStruct> owned(nullptr, CUDNN_FUNCTION(cudnnDestroyFilterDescriptor));
  cudnnFilterDescriptor_t raw;
  CUDNN_CALL(cudnnCreateFilterDescriptor, &raw);
  owned.reset(raw);
  auto shape = narrow(convolution.weight.shape);
  auto format = convolution.channels_last ? CUDNN_TENSOR_NHWC : CUDNN_TENSOR_NCHW;
  CUDNN_CALL(cudnnSetFilterNdDescriptor, raw, convolution.dtype, format, int(shape.size()),
             shape.data());
  return owned;
}

auto ClassicPlan::describe_geometry(const Convolution& convolution, bool tensor_cores)
    -> Owned<cudnnConvolutionStruct> {
  Owned<cudnnConvolutionStruct> owned(nullptr, CUDNN_FUNCTION(cudnnDestroyConvolutionDescriptor));
  cudnnConvolutionDescriptor_t raw;
  CUDNN_CALL(cudnnCreateConvolutionDescriptor, &raw);
  owned.reset(raw);
  auto stride = narrow(convolution.stride), padding = narrow(convolution.padding),
       dilation = narrow(convolution.dilation);
  CUDNN_CALL(cudnnSetConvolutionNdDescriptor, raw, int(stride.size()), padding.data(),
             stride.data(), dilation.data(), CUDNN_CROSS_CORRELATION, convolution.accumulate);
  CUDNN_CALL(cudnnSetConvolutionGroupCount, raw, int(convolution.groups));
  // For float32, tensor cores mean TF32. Neither math type lets cuDNN convert to float16.
  CUDNN_CALL(cudnnSetConvolutionMathType, raw,
             tensor_cores ? CUDNN_TENSOR_OP_MATH : CUDNN_FMA_MATH);
  return owned;
}

ClassicPlan::ClassicPlan(const Convolution& convolution, int algorithm, bool tensor_cores)
    : device_(convolution.device),
      algorithm_(algorithm),
      direction_(convolution.direction),
      is_double_(convolution.dtype == CUDNN_DATA_DOUBLE),
      input_(describe_tensor(convolution.input, convolution.dtype)),
      output_(describe_tensor(convolution.output, convolution.dtype)),
      weight_(describe_filter(convolution)),
      geometry_(describe_geometry(convolution, tensor_cores)) {
  PlanningHandle handle(device_);
  switch (direction_) {
    case Direction::kForward:
      CUDNN_CALL(cudnnGetConvolutionForwardWorkspaceSize, handle, input_.get(), weight_.get(),
                 geometry_.get(), output_.get(), cudnnConvolutionFwdAlgo_t(algorithm_),
                 &workspace_bytes_);
      break;
    case Direction::kGradInput:
      CUDNN_CALL(cudnnGetConvolutionBackwardDataWorkspaceSize, handle, weight_.get(), output_.get(),
                 geometry_.get(), input_.get(), cudnnConvolutionBwdDataAlgo_t(algorithm_),
                 &workspace_bytes_);
      break;
    case Direction::kGradWeight:
      CUDNN_CALL(cudnnGetConvolutionBackwardFilterWorkspaceSize, handle, input_.get(),
                 output_.get(), geometry_.get(), weight_.get(),
                 cudnnConvolutionBwdFilterAlgo_t(algorithm_), &workspace_bytes_);
      break;
  }
}

void ClassicPlan::run(uintptr_t stream, const Buffers& buffers) {
  static const float floats[] = {1, 0};
  static const double doubles[] = {1, 0};
  const void* one = is_double_ ? static_cast<const void*>(&doubles[0]) : &floats[0];
  const void* zero = is_double_ ? static_cast<const void*>(&doubles[1]) : &floats[1];

  std::lock_guard<std::mutex> lock(running_);
  Handle handle(device_, stream);
  switch (direction_) {
    case Direction::kForward:
      CUDNN_CALL(cudnnConvolutionForward, handle, one, input_.get(), buffers.first, weight_.get(),
                 buffers.second, geometry_.get(), cudnnConvolutionFwdAlgo_t(algorithm_),
                 buffers.workspace, workspace_bytes_, zero, output_.get(), buffers.result);
      break;
    case Direction::kGradInput:
      CUDNN_CALL(cudnnConvolutionBackwardData, handle, one, weight_.get(), buffers.second,
                 output_.get(), buffers.first, geometry_.get(),
                 cudnnConvolutionBwdDataAlgo_t(algorithm_), buffers.workspace, workspace_bytes_,
                 zero, input_.get(), buffers.result);
      break;
    case Direction::kGradWeight:
      CUDNN_CALL(cudnnConvolutionBackwardFilter, handle, one, input_.get(), buffers.second,
                 output_.get(), buffers.first, geometry_.get(),
                 cudnnConvolutionBwdFilterAlgo_t(algorithm_), buffers.workspace, workspace_bytes_,
                 zero, weight_.get(), buffers.result);
      break;
  }
}

}  // namespace torchconv
