# A cross build needs only kernel_digest, which does without CMocka.
cmocka = dependency('cmocka', required: not meson.is_cross_build(), disabler: true)

subdir('kernels')

if not get_option('kernels_only')
  foreach name : ['balance', 'catalog', 'decide', 'identity', 'placement', 'pool', 'probe', 'segments', 'speed', 'spill', 'text', 'timing']
    test(
      name,
      executable('test_' + name, 'test_@0@.c'.format(name), dependencies: [daemon_parts, cmocka]),
      suite: 'daemon',
      timeout: 120,
    )
  endforeach

  test(
    'library',
    executable(
      'test_library',
      'test_library.c',
      include_directories: root,
      dependencies: [client, jansson, cmocka],
    ),
    args: gradd,
    suite: 'client',
    timeout: 180,
  )

  test(
    'commit',
    executable(
      'test_commit',
      'test_commit.c',
      link_with: kernel_fixtures,
      dependencies: [client, kernels, cmocka, dependency('threads')],
    ),
    args: gradd,
    suite: 'daemon',
    timeout: 300,
  )
endif
