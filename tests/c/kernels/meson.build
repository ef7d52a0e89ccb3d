# Without contraction, the seeded inputs have the same bits on every architecture.
fixture_args = ['-ffp-contract=off']

kernel_fixtures = static_library(
  'kernel_fixtures',
  'any_payload.c',
  'encodings.c',
  'formats.c',
  'random.c',
  'recipes.c',
  'reference.c',
  'tensor.c',
  c_args: fixture_args,
  dependencies: kernels,
)

executable(
  'kernel_digest',
  'digest.c',
  c_args: fixture_args,
  link_with: kernel_fixtures,
  dependencies: [codec, kernels],
)

foreach name : ['bounds', 'codec', 'dispatch', 'gradients', 'journal', 'masters', 'payloads', 'rules', 'small_state', 'sparse']
  test(
    name,
    executable(
      'test_kernel_' + name,
      'test_@0@.c'.format(name),
      c_args: fixture_args,
      link_with: kernel_fixtures,
      dependencies: [codec, kernels, cmocka],
    ),
    env: {'UBSAN_OPTIONS': 'halt_on_error=1:print_stacktrace=1'},
    suite: 'kernels',
    timeout: 120,
  )
endforeach
