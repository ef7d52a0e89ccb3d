if have_cuda
  gpu_sources = ['device.c', 'driver.c', 'memory.c', 'work.c', fatbin_source]
  gpu_needs = [cuda_headers, dependency('dl')]
  gpu_args = []
else
  gpu_sources = ['absent.c']
  gpu_needs = []
  gpu_args = ['-DGRADD_WITHOUT_CUDA']
endif

gpu = declare_dependency(
  link_with: static_library(
    'gpu',
    gpu_sources,
    c_args: gpu_args,
    dependencies: [common, gpu_needs],
    pic: true,
  ),
  compile_args: gpu_args,
  dependencies: common,
)
