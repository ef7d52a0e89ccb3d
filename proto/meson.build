protoc_c = find_program('protoc-c')

proto_sources = custom_target(
  'gradd.pb-c',
  input: 'gradd.proto',
  output: ['gradd.pb-c.c', 'gradd.pb-c.h'],
  command: [protoc_c, '--proto_path=@CURRENT_SOURCE_DIR@', '--c_out=@OUTDIR@', '@INPUT@'],
)

peer_sources = custom_target(
  'peer.pb-c',
  input: 'peer.proto',
  output: ['peer.pb-c.c', 'peer.pb-c.h'],
  command: [protoc_c, '--proto_path=@CURRENT_SOURCE_DIR@', '--c_out=@OUTDIR@', '@INPUT@'],
)

install_data('gradd.proto', 'peer.proto')
