if have_cuda
  gpu_sources = ['device.c', 'driver.c', 'figures.c', 'memory.c', 'work.c', fatbin_source]
  gpu_needs = [cuda_headers, dependency('dl')]
  gpu_args = []
else
  gpu_sources = ['absent.c']
  gpu_needs = []
  gpu_args = ['-DGRADD_WITHOUT_CUDA']
endif

# Only NCCL's header is needed: the toolkit's or the system's, or else one under NCCL_HOME.
nccl_headers = cuda_headers
have_nccl = have_cuda and cc.check_header('nccl.h', dependencies: nccl_headers)
nccl_home = run_command('sh', '-c', 'echo "$NCCL_HOME"', check: true).stdout().strip()
if have_cuda and not have_nccl and nccl_home != ''
  nccl_headers = declare_dependency(
    compile_args: '-isystem' + nccl_home / 'include',
    dependencies: cuda_headers,
  )
  have_nccl = cc.check_header('nccl.h', dependencies: nccl_headers)
endif
summary('NCCL', have_nccl, bool_yn: true)
if have_nccl
  gpu_sources += 'communicator.c'
  gpu_needs += nccl_headers
else
  gpu_sources += 'communicator_absent.c'
  gpu_args += '-DGRADD_WITHOUT_NCCL'
endif

# Likewise cuBLAS's. Its wheel has other headers beside it, which must not hide the toolkit's.
cublas_headers = cuda_headers
have_cublas = have_cuda and cc.check_header('cublas_v2.h', dependencies: cublas_headers)
cublas_home = run_command('sh', '-c', 'echo "$CUBLAS_HOME"', check: true).stdout().strip()
if have_cuda and not have_cublas and cublas_home != ''
  cublas_headers = declare_dependency(
    compile_args: '-idirafter' + cublas_home / 'include',
    dependencies: cuda_headers,
  )
  have_cublas = cc.check_header('cublas_v2.h', dependencies: cublas_headers)
endif
summary('cuBLAS', have_cublas, bool_yn: true)
if have_cublas
  gpu_sources += 'products.c'
  gpu_needs += cublas_headers
else
  gpu_sources += 'products_absent.c'
  gpu_args += '-DGRADD_WITHOUT_CUBLAS'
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
