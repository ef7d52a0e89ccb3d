project(
  'gradd',
  'c',
  version: '0.1.0',
  license: 'Apache-2.0',
  meson_version: '>=1.0',
  default_options: ['c_std=gnu11', 'buildtype=release', 'warning_level=2'],
)

cc = meson.get_compiler('c')
add_project_arguments(
  '-D_GNU_SOURCE',
  '-DGRADD_VERSION="@0@"'.format(meson.project_version()),
  cc.get_supported_arguments('-Wshadow', '-Wstrict-prototypes', '-Wmissing-prototypes', '-Wvla'),
  language: 'c',
)

if get_option('crash_points')
  add_project_arguments('-DGRADD_CRASH_POINTS', language: 'c')
endif

root = include_directories('.', 'client/include')
libm = cc.find_library('m')

subdir('kernels')
if not get_option('kernels_only')
  grpc = dependency('grpc_unsecure')
  grpc_tls = [dependency('grpc'), dependency('libcrypto')] # for the daemon alone
  add_languages('cpp', native: false)
  gloo = meson.get_compiler('cpp').find_library('gloo', has_headers: 'gloo/transport/context.h')
  jansson = dependency('jansson', version: '>=2.14')
  libsystemd = dependency('libsystemd')
  xxhash = dependency('libxxhash', version: '>=0.8')
  liburing = dependency('liburing', version: '>=2.0')
  libuv = dependency('libuv')
  protobuf_c = dependency('libprotobuf-c', version: '>=1.4')

  subdir('proto')
  subdir('common')
  subdir('kernels/cuda')
  subdir('gpu')
  subdir('daemon')
  subdir('client')
  subdir('examples')
  if get_option('tests')
    subdir('bench')
  endif
endif
if get_option('tests')
  subdir('tests/c')
  if not get_option('kernels_only') and have_cuda
    subdir('tests/sim')
    subdir('tests/gpu')
  endif
endif
