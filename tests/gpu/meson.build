# These run unchanged on a real GPU, so they never link the simulated driver.
gpu_test_names = ['fingerprints', 'kernels']

gpu_tests = []
foreach name : gpu_test_names
  program = executable(
    'test_gpu_' + name,
    'test_@0@.c'.format(name),
    c_args: fixture_args,
    link_with: kernel_fixtures,
    dependencies: [gpu, kernels, cmocka],
  )
  gpu_tests += program
  test(name, on_sim, args: [sim_directory, program], depends: sim, suite: 'gpu', timeout: 300)
endforeach
