// cuDNN's classic algorithms, such as CUDNN_CONVOLUTION_FWD_ALGO_FFT.
#pragma once

#include <memory>
#include <mutex>

#include "cudnn/api.h"
#include "cudnn/convolution.h"

namespace torchconv {

class ClassicPlan {
 public:
  // `algorithm` is a value of the direction's algorithm enum. Throws if cuDNN refuses it.
  ClassicPlan(const Convolution& convolution, int algorithm, bool tensor_cores);

  size_t workspace_bytes() const { return workspace_bytes_; }
  void run(uintptr_t stream, const Buffers& buffers);

 private:
  template <typename T>
  using Owned = std::unique_ptr<T, cudnnStatus_t(CUDNNWINAPI*)(T*)>;

  static Owned<cudnnTensorStruct> describe_tensor(const Tensor& tensor, cudnnDataType_t dtype);
  static Owned<cudnnFilterStruct> describe_filter(const Convolution& convolution);
  static Owned<cudnnConvolutionStruct> describe_geometry(const Convolution& convolution,
                                                         bool tensor_cores);

  int device_, algorithm_;
  Direction direction_;
  bool is_double_;
  Owned<cudnnTensorStruct> input_, output_;
  Owned<cudnnFilterStruct> weight_;
  Owned<cudnnConvolutionStruct> geometry_;
  size_t workspace_bytes_ = 0;
  std::mutex running_;
};

}  // namespace torchconv
