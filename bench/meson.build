shared_module('roof', 'roof.c', dependencies: dependency('threads'))
executable('round_trip', 'round_trip.c', dependencies: [common, grpc])
