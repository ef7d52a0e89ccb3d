gpu_args = ['-DGRADD_WITHOUT_CUDA']
gpu = declare_dependency(
  link_with: static_library('gpu', 'absent.c', c_args: gpu_args, dependencies: common),
  compile_args: gpu_args,
  dependencies: common,
)
