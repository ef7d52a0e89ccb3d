/* Every setting. docs/configuration.md describes those that can be changed. */
#include "common/config.h"

#include "common/bounds.h"
#include "common/setting.h"
#include "common/util.h"

#define TEN_YEARS (3650 * 86400.0)

#define FIELD(config, name, low, high)                                                             \
    .offset = offsetof(struct config, name), .least = (low), .most = (high)

/* Known, so that it is refused as unsupported rather than as a misspelling. */
#define FIXED(name, accepted)                                                                      \
    { .key = (name), .type = &setting_fixed, .fallback = (accepted) }

static const struct setting level_rows[] = {
    {"name", &setting_text, "\"ram\"", "the level's name in reports",
     FIELD(level_config, name, 1, LEVEL_NAME_SIZE - 1)},
    {"kind", &setting_fixed, "[\"host\"]", .help = "the kind of memory"},
    {"capacity_mb", &setting_integer, "0",
     "what all jobs together may hold; 0 for 90% of the machine's or the cgroup's memory",
     FIELD(level_config, capacity_mb, 0, 0x1p40)},
    FIXED("path", NULL),
    FIXED("latency_us", NULL),
    FIXED("bandwidth_mb_per_s", NULL),
    FIXED("bandwidth_mbps", NULL),
    FIXED("cost_factor", NULL),
};

static const struct settings level_settings = {level_rows, COUNT_OF(level_rows),
                                               sizeof(struct level_config)};

static const struct setting node_rows[] = {
    {"socket", &setting_text, NULL, "the Unix socket to listen on",
     FIELD(node_config, socket, 0, PATH_MAX - 1)},
    {"state_dir", &setting_text, NULL, "a directory of this daemon's own, for its pid file",
     FIELD(node_config, state_dir, 0, PATH_MAX - 1)},
    {"threads", &setting_integer, "0", "threads per job; 0 for one per CPU of its trainer",
     FIELD(node_config, threads, 0, MAX_THREADS)},
    {"max_jobs", &setting_integer, "256", "the most jobs at once",
     FIELD(node_config, max_jobs, 1, 4096)},
    {"retention", &setting_duration, "\"24h\"", "how long a named job outlives its trainer",
     FIELD(node_config, retention, 0, TEN_YEARS)},
    {"runner_timeout", &setting_duration, "\"60s\"",
     "fail a job whose runner makes no progress on a request for this long",
     FIELD(node_config, runner_timeout, 1, TEN_YEARS)},
    {"idle_exit", &setting_duration, "0", "exit after holding no job for this long; 0 for never",
     FIELD(node_config, idle_exit, 0, TEN_YEARS)},
    {"memory.hierarchical_memory.levels", &setting_list_of_one, "[{}]", "the pools of memory",
     FIELD(node_config, host, 0, 0), .items = &level_settings},
    FIXED("memory.cpu_offloading", NULL),
    FIXED("memory.smart_gc", NULL),
    FIXED("memory.cross_node_pooling", NULL),
    FIXED("quotas", "[{}]"),
    FIXED("listen", NULL),
    FIXED("peers", "[[]]"),
    FIXED("tls", NULL),
    FIXED("metrics", NULL),
};

static const struct setting job_rows[] = {
    {"precision.loss_scale", &setting_loss_scale, "\"none\"",
     "what the loss is multiplied by, and gradients are divided by",
     FIELD(job_config, loss_scale, LEAST_LOSS_SCALE, MOST_LOSS_SCALE)},
    {"memory.gradient_accumulation.accumulation_steps", &setting_integer, "1",
     "steps whose gradients are averaged into one update",
     FIELD(job_config, accumulation_steps, 1, 1 << 20)},
    {"strategy", &setting_fixed, "[\"single\"]", .help = "how ranks share the work"},
    {"precision.state", &setting_fixed, "[\"fp32\"]", .help = "how the rule's state is stored"},
    FIXED("memory.parameter_sharding", "[false]"),
    FIXED("memory.memory_mapping.page_size", "[\"off\"]"),
    FIXED("memory.activation_checkpointing.checkpoint_ratio", "[0]"),
    FIXED("memory.activation_compression.compression_ratio", "[1]"),
    FIXED("sparse.enabled", "[false]"),
    FIXED("sparse.sparsity_threshold", "[1e-8]"),
    FIXED("sparse.min_sparsity_ratio", "[0.1]"),
    FIXED("sparse.block_size", "[32]"),
    FIXED("sparse.adaptive_threshold", "[false]"),
    FIXED("sparse.track_sparse_patterns", "[true]"),
    FIXED("sparse.use_compression", "[true]"),
    FIXED("communication.strategy", "[\"all_reduce\"]"),
    FIXED("communication.gpu_strategy", "[\"direct\"]"),
    FIXED("communication.compression.method", "[\"lossless\", \"none\"]"),
    FIXED("communication.compression.density", "[0.02]"),
    FIXED("communication.compression.warmup_steps", "[0]"),
    FIXED("communication.local_steps", "[1]"),
    FIXED("communication.outer_lr", NULL),
    FIXED("communication.outer_momentum", NULL),
    FIXED("communication.bucket_mb", NULL),
    FIXED("communication.load_balancing", NULL),
    FIXED("communication.interface", NULL),
    FIXED("communication.port_range", NULL),
    FIXED("gpu.acceleration", "[\"auto\", \"cpu\"]"),
    FIXED("gpu.gpu_cpu_load_balance", "[\"auto\"]"),
    FIXED("gpu.use_tensor_cores", "[true]"),
    FIXED("gpu.tile_size", "[16]"),
    FIXED("gpu.stream_count", "[4]"),
    FIXED("gpu.release_gradients", "[false]"),
    FIXED("gpu.memory_limit_mb", NULL),
    FIXED("fault_tolerance.checkpoint_interval", "[\"off\"]"),
    FIXED("fault_tolerance.checkpoint_dir", NULL),
    FIXED("fault_tolerance.max_retries", NULL),
    FIXED("fault_tolerance.peer_timeout", NULL),
    FIXED("fault_tolerance.step_timeout", NULL),
    FIXED("fault_tolerance.min_ranks", "[\"all\"]"),
};

const struct settings node_settings = {node_rows, COUNT_OF(node_rows), sizeof(struct node_config)};
const struct settings job_settings = {job_rows, COUNT_OF(job_rows), sizeof(struct job_config)};
