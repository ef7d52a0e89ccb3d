/* The job's part of the cost: where its bytes lie, and how long the steps take there. The sizes
 * are those of daemon/jobs/catalog.c, and the placement that of daemon/memory/. */
#include <math.h>

#include "client/lib/plan/candidate.h"
#include "common/paging.h"
#include "common/servers.h"
#include "common/util.h"

#define MB ((double)MIB)
#define RUNNER_BYTES (8 * MB)
#define DAEMON_BYTES (8 * MB)
#define CONTEXT_BYTES (640 * MB) /* of a process on a GPU */
#define REQUEST_SECONDS 300e-6
#define TENSOR_SECONDS 20e-6
#define GPU_REQUEST_SECONDS 1e-3
enum { TENSOR_BYTES = 1024, NEWTON_SCHULZ_FLOPS = 25 /* per element and width */ };

/* Bytes for each parameter that trains. */
struct sizes {
    double weight; /* and as much for the gradient */
    double slots;
    double held;     /* those, the master and the mean gradient: only where the state is held */
    double own;      /* what every rank has besides, and may spill */
    double anchored; /* the same, but never on a GPU */
    double pinned;   /* what every rank has besides, and cannot spill */
};

static struct sizes sizes_of(const struct request *request, const struct candidate *candidate) {
    const enum dtype dtype = dtype_of(candidate);
    const enum state_format format = (enum state_format)candidate->of[DIM_STATE];
    const bool alone = steps_alone(candidate);
    const bool gossips = candidate->of[DIM_ROUTE] == ROUTE_GOSSIP;
    struct sizes sizes = {
        .weight = (double)dtype_size(dtype),
        .slots = request->slots *
                 ((double)state_size(format) + (format == STATE_INT8 ? 1.0 / STATE_BLOCK : 0)),
        .own = (candidate->passes.steps > 1 ? 4 : 0) +
               (is_lossy_method(candidate) || request->config.sparse.enabled ? 4 : 0),
        .anchored = alone && !gossips ? (request->config.team.outer_delay ? 12 : 8) : 0,
        .pinned = alone || is_lossy_method(candidate) ? 4 : 0,
    };
    sizes.held = sizes.slots + (double)master_size(dtype);
    return sizes;
}

/* Who holds the state. */
struct holders {
    double count; /* on a node */
    double share; /* that each of them has */
    bool reduces; /* whether it has a mean gradient for that */
};

static struct holders holders_of(const struct request *request, const struct candidate *candidate,
                                 bool pooled) {
    const struct spread spread = spread_of(&request->machine, candidate->layout);
    const double copies = pooled || steps_alone(candidate) ? spread.replicas : 1;
    struct holders holding = {spread.slices * copies, 1, candidate->layout->replicas > 1};
    const struct team_config *team = &request->config.team;
    if (candidate->of[DIM_SHARDING])
        holding.share = 1 / (spread.nodes * copies);
    else if (candidate->of[DIM_ROUTE] == ROUTE_SERVERS)
        holding.share = team_guests(team) < team->servers.count ? 1.0 / team->servers.count : 0;
    return holding;
}

static double frozen_bytes(const struct request *request, const struct passes *passes) {
    const struct workload *model = &request->model;
    const double size =
        model->frozen_size > 0 ? model->frozen_size : (double)dtype_size((enum dtype)model->dtype);
    return (passes->parameters - passes->trainable) * size;
}

static void lack(struct footprint *out, const char *level, double needed, double room) {
    if (needed - room <= out->lacking)
        return;
    out->lacking = needed - room;
    out->needed = needed;
    out->lacking_level = level;
}

/* Of all steps of one update, for this many elements on a device of this bandwidth. */
static double step_seconds(const struct request *request, const struct candidate *candidate,
                           struct sizes sizes, double held, double own, bool on_gpu) {
    const struct machine *machine = &request->machine;
    const enum state_format format = (enum state_format)candidate->of[DIM_STATE];
    const double steps = (double)candidate->passes.steps;
    const double bandwidth = on_gpu ? machine->gpu.bandwidth : machine->bandwidth;
    const double rule_bandwidth =
        on_gpu ? bandwidth : machine->update_speed[format] * probed_update_bytes(format);
    double seconds = held * (3 * sizes.weight + 2 * sizes.held) / rule_bandwidth +
                     own * (steps - 1) * (sizes.weight + 8) / bandwidth;
    if (request->is_muon)
        seconds += held * NEWTON_SCHULZ_FLOPS * (double)request->model.width /
                   (on_gpu ? machine->gpu.flops[1] : machine->core_flops * machine->threads);
    return seconds;
}

/* Returns the share of the state that stays on the GPU. */
static double fill_gpu(const struct request *request, const struct candidate *candidate,
                       struct sizes sizes, struct holders holding, struct footprint *out) {
    const struct gpu_config *config = &request->config.gpu;
    const struct gpu_figures *gpu = &request->machine.gpu;
    const struct passes *passes = &candidate->passes;
    const enum place place = (enum place)candidate->of[DIM_PLACE];
    const double ranks = ceil((double)request->machine.ranks_per_node / gpu->count);
    const double gradients = place == PLACE_RELEASING ? 0 : passes->trainable * sizes.weight;
    const double ring =
        4 * (double)(config->stream_count * config->segment_elements) * sizes.weight;
    const double state = passes->trainable * (holding.share * (sizes.held + 4 * holding.reduces) +
                                              sizes.own + sizes.pinned);
    const double least = CONTEXT_BYTES * (place == PLACE_NEAR ? 2 : 1) +
                         frozen_bytes(request, passes) + passes->trainable * sizes.weight +
                         gradients + passes->bytes +
                         (place == PLACE_NEAR ? request->model.matrix_scratch : 0);
    double room = gpu->room / ranks - least;
    if (config->memory_limit_mb)
        room = fmin(room, (double)config->memory_limit_mb * MB - 2 * gradients);
    double share = room >= state ? 1 : floor(fmax(room - ring, 0) / state * 100) / 100;
    share = place != PLACE_NEAR ? 0 : config->share > 0 ? fmin(share, config->share) : share;
    out->gpu = ranks * (least + share * state + (share < 1 ? ring : 0));
    lack(out, gpu->name, out->gpu, gpu->room);
    if (place == PLACE_NEAR && share == 0) /* offloading does that better */
        lack(out, gpu->name, fmax(out->gpu, gpu->room) + ranks * state / 100, gpu->room);
    return share;
}

/* Puts these bytes on the disks in their order. Returns the seconds to read and to write a byte. */
static double fill_disks(const struct machine *machine, double bytes, struct footprint *out) {
    double seconds = 0;
    double left = bytes;
    double room = 0;
    for (uint32_t i = 0; i < machine->disk_count; i++) {
        const struct disk_figures *disk = &machine->disks[i];
        const double part = fmin(left, fmax(disk->room - out->disks[i], 0));
        out->disks[i] += part;
        left -= part;
        room += disk->room;
        seconds += part / bytes * (1 / disk->read_speed + 1 / disk->write_speed);
    }
    if (left > 0)
        lack(out, machine->disk_count ? machine->disks->name : "disk", room + left, room);
    return seconds;
}

/* Of one job, on the host. */
struct host_needs {
    double fixed, spillable, mapped;
};

static uint64_t pages_in(double bytes) {
    return (uint64_t)fmin(fmax(bytes / PAGE_BYTES, 0), MAX_PAGES);
}

static void fill_host(const struct request *request, const struct candidate *candidate,
                      struct host_needs holder, struct host_needs other, double holders,
                      double jobs, struct footprint *out) {
    const struct machine *machine = &request->machine;
    const bool mapped = candidate->of[DIM_PLACE] == PLACE_MAPPED;
    /* A mapped job gets no limit, so the daemon sizes its frames by the pool alone. */
    const double room =
        mapped ? machine->pool_room : fmin(machine->pool_room, machine->ram_room - out->trainers);
    const double others = (jobs - holders) * (other.fixed + (mapped ? 0 : other.spillable));
    double limit = floor((room - others) / holders / MB) * MB;
    if (request->config.host_limit_mb)
        limit = fmin(limit, (double)request->config.host_limit_mb * MB);
    double disk_room = 0;
    for (uint32_t i = 0; i < machine->disk_count && out->gpu_share == 0; i++)
        disk_room += machine->disks[i].room / holders;

    const double whole = holder.fixed + holder.spillable;
    uint64_t count = frames_for(pages_in(limit), pages_in(holder.spillable), mapped);
    if (mapped) /* it makes do with fewer */
        count = max_u64(LEAST_FRAMES, min_u64(count, pages_in(limit - holder.fixed)));
    const double frames = (double)(count * PAGE_BYTES);
    /* A few pages of each array cannot leave. */
    const double most = mapped ? holder.spillable : fmin(holder.spillable - 8 * MB, disk_room);
    const double least = fmin(whole, whole - most + (mapped ? frames : LEAST_FRAMES * PAGE_BYTES));
    const double taken = mapped ? least : fmax(fmin(whole, limit), least);
    const double spilled = mapped ? most : taken < whole ? fmin(whole - taken + frames, most) : 0;
    out->jobs = holders * taken + others;
    out->host_limit = spilled > 0 && !mapped ? ceil(taken / MB) * MB : 0;
    lack(out, machine->ram_name, out->trainers + out->jobs, machine->ram_room);
    lack(out, machine->ram_name, out->jobs, machine->pool_room);
    if (request->config.host_limit_mb)
        lack(out, "memory.host_limit_mb", taken, (double)request->config.host_limit_mb * MB);
    if (spilled <= 0)
        return;

    /* Pages leave from the end, so the accumulator, which every step sweeps, is the last to go. */
    const double steps = (double)candidate->passes.steps;
    const double files = jobs * holder.mapped;
    const double swept = fmin(fmax(spilled - (holder.spillable - other.spillable), 0),
                              4 * candidate->passes.trainable);
    const double on_disk = holders * spilled + (mapped ? (jobs - holders) * other.spillable : 0);
    if (mapped && machine->disk_count)
        lack(out, machine->disks->name, files, machine->disks->local ? machine->disks->room : 0);
    out->disk_seconds = fill_disks(machine, on_disk + files, out) *
                        (on_disk + holders * swept * (steps - 1) + files * (steps + 1) / 2 * 1.5);
}

void predict_footprint(const struct request *request, struct candidate *candidate) {
    const struct machine *machine = &request->machine;
    const struct passes *passes = &candidate->passes;
    const enum place place = (enum place)candidate->of[DIM_PLACE];
    const bool on_gpu = machine->gpu.count > 0;
    const bool pooled = on_gpu && place == PLACE_NEAR;
    const struct sizes sizes = sizes_of(request, candidate);
    const struct holders holding = holders_of(request, candidate, pooled);
    const double ranks = machine->ranks_per_node * layout_parts(candidate->layout);
    const double count = passes->trainable;
    const double frozen = frozen_bytes(request, passes);
    const double tensors = (double)request->model.tensors;
    struct footprint out = {
        .trainers = DAEMON_BYTES + machine->ranks_per_node * request->model.trainer_bytes +
                    ranks * (RUNNER_BYTES + (on_gpu ? 0 : passes->bytes + frozen))};
    if (on_gpu)
        out.gpu_share = fill_gpu(request, candidate, sizes, holding, &out);

    const double on_host = 1 - out.gpu_share;
    /* A pooled replica must be able to go through the host at any step. */
    const double staged = candidate->layout->replicas > 1 ? 1 : on_host;
    const double copies = count * 2 * sizes.weight * staged;
    const double buckets =
        candidate->layout->replicas > 1 ? STAGED_BUCKETS * (double)bucket_mb_for(request) * MB : 0;
    const struct host_needs other = {
        .fixed = tensors * TENSOR_BYTES + buckets + count * sizes.pinned * staged +
                 (place == PLACE_MAPPED ? 0 : copies),
        .spillable = count * (sizes.own * staged + sizes.anchored),
        .mapped = place == PLACE_MAPPED ? copies : 0,
    };
    struct host_needs holder = other;
    *(place == PLACE_MAPPED ? &holder.mapped : &holder.fixed) +=
        count * holding.share * 4 * holding.reduces;
    holder.fixed += request->model.matrix_scratch;
    holder.spillable += count * holding.share * sizes.held * on_host;
    if (job_has_checkpoints(&request->config))
        holder.fixed += fmin((double)request->config.checkpoint_buffer_mb * MB,
                             count * (sizes.weight + holding.share * sizes.held));
    fill_host(request, candidate, holder, other, holding.count, ranks, &out);

    const double steps = (double)passes->steps;
    const double cpu =
        step_seconds(request, candidate, sizes, holding.count * holding.share * count * on_host,
                     ranks * count * on_host, false);
    const double gradient = passes->trainable * sizes.weight;
    out.update_seconds = steps * (REQUEST_SECONDS + tensors * TENSOR_SECONDS);
    if (on_gpu) {
        const double copying = gradient * on_host / machine->gpu.host_speed;
        const double resident = passes->trainable * out.gpu_share;
        const double gpu =
            step_seconds(request, candidate, sizes, holding.share * resident, resident, true);
        out.update_seconds += fmax(gpu, fmax(cpu, copying)) +
                              steps * (GPU_REQUEST_SECONDS + 2 * gradient / machine->gpu.bandwidth +
                                       fmax(copying - passes->backward_seconds, 0));
    } else { /* each gradient is copied into the job */
        out.update_seconds += cpu + steps * ranks * 2 * gradient / machine->bandwidth;
    }
    candidate->footprint = out;
}
