subdir('runner/checkpoint')

daemon_parts = declare_dependency(
  link_with: static_library(
    'daemon',
    checkpoint_sources,
    'job_rule.c',
    'jobs/adoption.c',
    'jobs/catalog.c',
    'jobs/catalog_adoption.c',
    'jobs/checkpoints.c',
    'jobs/commands.c',
    'jobs/gc.c',
    'jobs/job.c',
    'jobs/opening.c',
    'jobs/process.c',
    'jobs/redeclaring.c',
    'jobs/residence/accounts.c',
    'jobs/residence/declarations.c',
    'jobs/residence/moves.c',
    'jobs/running.c',
    'jobs/sparse.c',
    'jobs/spilling/accounts.c',
    'jobs/spilling/files.c',
    'jobs/spilling/moves.c',
    'jobs/spilling/requests.c',
    'jobs/store.c',
    'lock.c',
    'log.c',
    'memory/balance.c',
    'memory/disk.c',
    'memory/figures.c',
    'memory/gpus.c',
    'memory/levels.c',
    'memory/machine.c',
    'memory/placement.c',
    'memory/pool.c',
    'memory/spill.c',
    'options.c',
    'rpc/identity.c',
    'rpc/listener.c',
    'rpc/operator.c',
    'rpc/requests.c',
    'rpc/responses.c',
    'rpc/server.c',
    'rpc/session.c',
    'rpc/sparse.c',
    'runner/confine.c',
    'runner/cpu_pass.c',
    'runner/decide.c',
    'runner/device.c',
    'runner/gpu_pass.c',
    'runner/memory.c',
    'runner/moves.c',
    'runner/paging/access.c',
    'runner/paging/files.c',
    'runner/paging/frames.c',
    'runner/paging/io.c',
    'runner/paging/loans.c',
    'runner/paging/spill.c',
    'runner/paging/suspension.c',
    'runner/read_ahead.c',
    'runner/runner.c',
    'runner/step.c',
    'runner/trainer.c',
    'runner/work.c',
    'runner/workers.c',
    dependencies: [common, gpu, kernels, liburing, libuv, libsystemd, xxhash, grpc],
  ),
  dependencies: [common, gpu, kernels, liburing, libuv, libsystemd, xxhash, grpc],
)

entry = ['main.c']
wrapped = []
if get_option('crash_points')
  entry += 'failing_allocations.c'
  foreach name : ['malloc', 'calloc', 'realloc', 'reallocarray', 'strdup']
    wrapped += '-Wl,--wrap=' + name
  endforeach
endif

gradd = executable('gradd', entry, dependencies: daemon_parts, link_args: wrapped, install: true)
