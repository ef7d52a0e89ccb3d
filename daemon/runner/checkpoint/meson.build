checkpoint_sources = files(
  'directory.c',
  'finding.c',
  'image.c',
  'input.c',
  'loading.c',
  'manifest.c',
  'matching.c',
  'output.c',
  'ring.c',
  'saved.c',
  'writing.c',
)
