add_languages('cpp', native: false)

# Plain Python loads the library too, so it has no sanitizer's runtime, whatever the build's is.
sim_options = ['b_sanitize=none', 'optimization=2', 'cpp_std=c++17']

# These make the compiler call access.c at each load and store.
sim_checks = ['-fsanitize=kernel-address,alignment', '-fsanitize-recover=kernel-address,alignment']
foreach setting : ['asan-instrumentation-with-call-threshold=0', 'asan-stack=0', 'asan-globals=0']
  if meson.get_compiler('cpp').get_id() == 'clang'
    sim_checks += ['-mllvm', '-' + setting]
  else
    sim_checks += '--param=' + setting
  endif
endforeach

# They take long to compile, and are the same in every build.
sim_kernels = ['shim.cc']
sim_kernel_objects = []
if get_option('simulator') != ''
  sim_kernels = []
  sim_kernel_objects = files(get_option('simulator') / 'libcuda.so.1.p/shim.cc.o')
endif

sim = shared_library(
  'cuda',
  'access.c',
  'addresses.c',
  'allocations.c',
  'call.c',
  'contexts.c',
  'controls.c',
  'copies.c',
  'devices.c',
  'errors.c',
  'fiber.c',
  'grid.c',
  'guests.c',
  'modules.c',
  'pins.c',
  'queue.c',
  'streams.c',
  sim_kernels,
  objects: sim_kernel_objects,
  soversion: '1',
  link_language: 'cpp',
  # fiber.c's switch cannot keep a shadow stack, so the library must not claim to.
  c_args: cc.get_supported_arguments('-fcf-protection=none'),
  cpp_args: kernel_args + sim_checks + [
    '-fno-exceptions',
    '-fno-strict-aliasing',
    '-fno-stack-protector',
    '-U_FORTIFY_SOURCE',
  ],
  # Lazy binding would run the loader on a kernel's small stack.
  link_args: ['-Wl,-z,now', '-Wl,--no-undefined'],
  include_directories: root,
  dependencies: [cuda_headers, libm, dependency('threads')],
  gnu_symbol_visibility: 'hidden',
  override_options: sim_options,
)

if have_nccl
  sim_nccl = shared_library(
    'nccl',
    'nccl/collectives.c',
    'nccl/communicators.c',
    'nccl/rounds.c',
    'nccl/transfers.c',
    soversion: '2',
    link_with: sim,
    include_directories: root,
    dependencies: nccl_headers,
    gnu_symbol_visibility: 'hidden',
    override_options: sim_options,
  )
endif

if have_cublas
  sim_cublas = shared_library(
    'cublas',
    'cublas/products.c',
    soversion: cc.get_define('CUBLAS_VER_MAJOR', prefix: '#include <cublas_v2.h>', dependencies: cublas_headers),
    link_with: sim,
    include_directories: root,
    dependencies: cublas_headers,
    gnu_symbol_visibility: 'hidden',
    override_options: sim_options,
  )
endif

# For test(on_sim, args: [sim_directory, PROGRAM], depends: sim).
on_sim = find_program('run.sh')
sim_directory = meson.current_build_dir()

test(
  'strict',
  on_sim,
  args: [
    sim_directory,
    executable(
      'test_strict',
      'test_strict.c',
      link_with: sim,
      include_directories: root,
      dependencies: [cuda_headers, cmocka, dependency('threads')],
    ),
  ],
  suite: 'gpu',
  timeout: 120,
)

if have_nccl
  test(
    'strict_nccl',
    on_sim,
    args: [
      sim_directory,
      executable(
        'test_strict_nccl',
        'nccl/test_strict.c',
        link_with: sim_nccl,
        dependencies: [nccl_headers, gpu, cmocka],
      ),
    ],
    suite: 'gpu',
  )
endif
