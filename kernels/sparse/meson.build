# Sets `sparse_sources` and `sparse_variants`, which become part of `kernels`.
sparse_variants = []
foreach isa, flags : isas
  sparse_variants += static_library(
    'sparse_' + isa,
    'variant.c',
    c_args: kernel_args + flags + [
      '-fno-tree-slp-vectorize', # which packs a mask's positions into vectors, at a loss
      '-DVARIANT=sparse_' + isa,
      '-DVEC_TARGET="kernels/vec/@0@.h"'.format(isa),
    ],
    include_directories: root,
  )
endforeach

sparse_sources = files(
  'blocks.c',
  'codec.c',
  'codecs/block.c',
  'codecs/dense.c',
  'codecs/lossless.c',
  'codecs/threshold.c',
  'codecs/topk.c',
  'indices.c',
  'reading.c',
  'selecting.c',
  'writing.c',
)
