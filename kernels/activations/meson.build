codec_variants = []
foreach isa, flags : isas
  codec_variants += static_library(
    'codec_' + isa,
    'variant.c',
    c_args: kernel_args + flags + [
      '-DVARIANT=codec_' + isa,
      '-DVEC_TARGET="kernels/vec/@0@.h"'.format(isa),
    ],
    include_directories: root,
  )
endforeach

codec = declare_dependency(
  link_with: static_library('codec', 'codec.c', link_with: codec_variants, include_directories: root),
  dependencies: kernels,
)
