# Without contraction, the seeded inputs have the same bits on every architecture.
fixture_args = ['-ffp-contract=off']

kernel_fixtures = static_library(
  'kernel_fixtures',
  'encodings.c',
  'formats.c',
  'fuzz_payload.c',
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

# docs/codecs.md says how to run it.
if cc.get_id() == 'clang'
  executable(
    'fuzz_payload',
    'fuzz_payload.c',
    link_args: '-fsanitize=fuzzer',
    dependencies: kernels,
    build_by_default: false,
  )
endif
