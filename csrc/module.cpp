// torchconv._C. Python allocates and checks every tensor that it is given.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cublas/gemm.h"
#include "cuda/kernel.h"
#include "cudnn/graph.h"
#include "python/steps.h"

#ifdef TORCHCONV_CLASSIC
#include "cudnn/classic.h"
#endif

namespace py = pybind11;
using namespace torchconv;

namespace {

using WithoutGil = py::call_guard<py::gil_scoped_release>;

// A RelaxedCapture that lasts for a `with` block.
struct RelaxedBlock {
  std::optional<RelaxedCapture> guard;
};

template <typename Plan>
auto bind_plan(py::module_& module, const char* name) {
  return py::class_<Plan, std::shared_ptr<Plan>>(module, name)
      .def_property_readonly("workspace_bytes", &Plan::workspace_bytes)
      .def("step", [](std::shared_ptr<Plan> plan, int device) {
        return export_step(std::make_shared<PlanStep<Plan>>(std::move(plan)), device);
      });
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  library_error =
      py::register_local_exception<LibraryError>(module, "LibraryError", PyExc_RuntimeError);
  module.def("fingerprinter", &fingerprinter);
  module.def("cudnn_version", [] { return CUDNN_FUNCTION(cudnnGetVersion)(); });
  module.def("use_cublas", &use_cublas);
  module.def("cublas_version", [] { return CUBLAS_FUNCTION(cublasLtGetVersion)(); });
  py::class_<RelaxedBlock>(module, "RelaxedCapture")
      .def(py::init<>())
      .def("__enter__", [](RelaxedBlock& block) { block.guard.emplace(); })
      .def("__exit__", [](RelaxedBlock& block, const py::args&) { block.guard.reset(); });

  py::enum_<Direction>(module, "Direction")
      .value("forward", Direction::kForward)
      .value("grad_input", Direction::kGradInput)
      .value("grad_weight", Direction::kGradWeight);
  py::enum_<Activation>(module, "Activation")
      .value("none", Activation::kNone)
      .value("relu", Activation::kRelu)
      .value("relu6", Activation::kRelu6)
      .value("leaky_relu", Activation::kLeakyRelu)
      .value("gelu", Activation::kGelu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("silu", Activation::kSilu);
  // Local, as other extensions bind cuDNN's enums too.
  py::enum_<cudnnDataType_t>(module, "DataType", py::module_local())
      .value("float64", CUDNN_DATA_DOUBLE)
      .value("float32", CUDNN_DATA_FLOAT)
      .value("float16", CUDNN_DATA_HALF)
      .value("bfloat16", CUDNN_DATA_BFLOAT16)
      .value("int8", CUDNN_DATA_INT8)
      .value("int32", CUDNN_DATA_INT32)
      .value("float8_e4m3fn", CUDNN_DATA_FP8_E4M3);
  py::enum_<cudnnBackendHeurMode_t>(module, "Heuristic", py::module_local())
      .value("a", CUDNN_HEUR_MODE_A)
      .value("b", CUDNN_HEUR_MODE_B)
      .value("fallback", CUDNN_HEUR_MODE_FALLBACK);

  py::class_<Tensor>(module, "Tensor").def(py::init<Sizes, Sizes>());
  py::class_<Convolution>(module, "Convolution")
      .def(py::init<int, Direction, Tensor, Tensor, Tensor, Sizes, Sizes, Sizes, int64_t, bool,
                    cudnnDataType_t, cudnnDataType_t>())
      .def_readwrite("uneven", &Convolution::uneven);
  py::class_<Scaling>(module, "Scaling")
      .def(py::init<int64_t, int64_t, int64_t, cudnnDataType_t, cudnnDataType_t>());
  py::class_<Epilogue>(module, "Epilogue")
      .def(py::init<bool, bool, Activation, double>())
      .def_readwrite("scaling", &Epilogue::scaling);

#ifdef TORCHCONV_CLASSIC
  bind_plan<ClassicPlan>(module, "ClassicPlan")
      .def(py::init([](const Convolution& convolution, int algorithm, bool tensor_cores) {
        py::gil_scoped_release release;
        return std::make_shared<ClassicPlan>(convolution, algorithm, tensor_cores);
      }));
#else
  module.def("ClassicPlan", [](const Convolution&, int, bool) {
    throw LibraryError("torchconv was built against a cuDNN without the classic algorithms");
  });
#endif

  py::class_<Notes>(module, "Notes")
      .def_readonly("tensor_cores", &Notes::tensor_cores)
      .def_readonly("down_converts", &Notes::down_converts)
      .def_readonly("reduced_precision_reduction", &Notes::reduced_precision_reduction)
      .def_readonly("fft", &Notes::fft)
      .def_readonly("winograd", &Notes::winograd)
      .def_readonly("nondeterministic", &Notes::nondeterministic)
      .def_readonly("compiles", &Notes::compiles);
  py::class_<Graph>(module, "Graph")
      .def(py::init<Convolution, Epilogue>())
      .def("engine_count", &Graph::engine_count, WithoutGil())
      .def("notes", &Graph::notes, WithoutGil())
      .def("suggest", &Graph::suggest, WithoutGil());
  bind_plan<GraphPlan>(module, "GraphPlan")
      .def(py::init([](const Graph& graph, const EngineConfig& config) {
        py::gil_scoped_release release;
        return std::make_shared<GraphPlan>(graph, config);
      }));

  py::enum_<cudaDataType_t>(module, "MatrixType", py::module_local())
      .value("float64", CUDA_R_64F)
      .value("float32", CUDA_R_32F)
      .value("float16", CUDA_R_16F)
      .value("bfloat16", CUDA_R_16BF);
  py::class_<Matrix>(module, "Matrix")
      .def(py::init<int64_t, int64_t, bool, int64_t, cudaDataType_t>());
  py::class_<Gemm>(module, "Gemm")
      .def(py::init<int, int, Matrix, Matrix, Matrix, bool, std::optional<bool>, bool, bool,
                    bool, bool>());
  bind_plan<GemmPlan>(module, "GemmPlan")
      .def(py::init([](const Gemm& gemm, int rank, uint64_t workspace_limit) {
        py::gil_scoped_release release;
        return std::make_shared<GemmPlan>(gemm, rank, workspace_limit);
      }))
      .def_property_readonly("tensor_cores", &GemmPlan::tensor_cores);

  py::class_<Kernel>(module, "Kernel").def(py::init<int, std::string, std::string, int, int>());
  module.def("launch", [](const Kernel& kernel, std::array<unsigned, 3> grid, size_t pointers,
                          std::vector<uint64_t> scalars, bool scratch) {
    Launch launch(kernel, grid, pointers, std::move(scalars), scratch);
    return export_step(std::make_shared<LaunchStep>(std::move(launch)), kernel.device);
  });
}
