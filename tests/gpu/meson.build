# These run unchanged on a real GPU, so they never link the simulated driver.
gpu_test_names = ['codec', 'fingerprints', 'kernels']

gpu_tests = []
foreach name : gpu_test_names
  program = executable(
    'test_gpu_' + name,
    'test_@0@.c'.format(name),
    c_args: fixture_args,
    link_with: kernel_fixtures,
    dependencies: [codec, gpu, kernels, cmocka],
  )
  gpu_tests += program
  test(name, on_sim, args: [sim_directory, program], depends: sim, suite: 'gpu', timeout: 300)
endforeach

# These train through libgradd and a daemon: the one in argv[1], or else the one on PATH.
training = declare_dependency(
  link_with: [
    static_library(
      'training',
      'node.c',
      'trainer.c',
      c_args: fixture_args,
      dependencies: [gpu, cmocka],
    ),
    kernel_fixtures,
  ],
  dependencies: [client, gpu, kernels, jansson, cmocka, libm],
)
foreach name : [
  'checkpoints',
  'commit',
  'deaths',
  'failed_calls',
  'full_gpu',
  'offload',
  'parking',
  'payloads',
  'pools',
  'refusals',
  'same_bits',
]
  program = executable('test_gpu_' + name, 'test_@0@.c'.format(name), dependencies: training)
  gpu_tests += program
  test(name, on_sim, args: [sim_directory, program, gradd], depends: sim, suite: 'gpu', timeout: 300)
endforeach
