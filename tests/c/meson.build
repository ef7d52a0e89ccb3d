# A cross build needs only kernel_digest, which does without CMocka.
cmocka = dependency('cmocka', required: not meson.is_cross_build(), disabler: true)

subdir('kernels')
