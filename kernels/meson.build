# Only the loops get instruction-set flags, so the binary starts on any processor of its family.
# Contraction is off because a fused multiply-add must happen in every variant or in none.
kernel_args = ['-ffp-contract=off', '-fno-math-errno']

isas = {'scalar': []}
if host_machine.cpu_family() == 'x86_64'
  isas += {'avx2': ['-mavx2', '-mfma', '-mf16c'], 'avx512': ['-mavx512f']}
elif host_machine.cpu_family() == 'aarch64'
  isas += {'neon': []}
endif

# With sanitizers, optimising one set's loops takes a minute. Tests spend their time in the widest
# set that this machine has, so narrower ones get the same checks at a third of that cost, and
# one that cannot run here gets none.
if get_option('b_sanitize') != 'none' and 'avx2' in isas and not meson.is_cross_build()
  isas += {'scalar': ['-Og']}
  if cc.get_define('__AVX512F__', args: '-march=native') != ''
    isas += {'avx2': isas['avx2'] + ['-Og']}
  else
    isas += {'avx512': isas['avx512'] + ['-Og', '-fno-sanitize=all']}
  endif
endif

# The rules' loops parse nothing, and work in shared memory, whose bounds ASan does not know.
unchecked = get_option('fuzz') ? ['-fno-sanitize=all'] : []

variants = []
foreach isa, flags : isas
  # UBSan makes these slow to compile. The scalar loops are the same source, and have it.
  if isa != 'scalar' and get_option('b_sanitize').contains('undefined')
    flags += '-fno-sanitize=undefined'
  endif
  variants += static_library(
    'variant_' + isa,
    'small_state.c',
    'variant.c',
    c_args: kernel_args + flags + unchecked + [
      '-DVARIANT=variant_' + isa,
      '-DSMALL_UPDATES=small_updates_' + isa,
      '-DVEC_TARGET="kernels/vec/@0@.h"'.format(isa),
    ],
    include_directories: root,
  )
endforeach

subdir('sparse')

kernels = declare_dependency(
  link_with: static_library(
    'kernels',
    'kernels.c',
    'muon.c',
    'outer.c',
    'rule.c',
    'state.c',
    sparse_sources,
    c_args: kernel_args,
    link_with: variants + sparse_variants,
    include_directories: root,
  ),
  dependencies: libm,
  include_directories: root,
)

subdir('activations')
