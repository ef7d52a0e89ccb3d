# File by file, since meson-python takes all of a subdirectory, with a checkout's __pycache__. It
# configures anew for every wheel, so the list cannot go stale.
listed = run_command(
  'find', 'gradd', 'gradd_programs', '-name', '*.py', '-o', '-name', 'py.typed',
  check: true,
)
python.install_sources(listed.stdout().split(), preserve_path: true, install_tag: 'wheel')
