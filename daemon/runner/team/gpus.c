#include "daemon/runner/team/gpus.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <xxhash.h>

#include "daemon/log.h"
#include "daemon/runner/exchange/coded.h"
#include "daemon/runner/team/meeting.h"
#include "gpu/communicator.h"

/* One failure may only mean that a peer has died, before that is known. */
enum { CONNECT_ATTEMPTS = 2 };

struct equipment {
    uint64_t digest;
    uint64_t node, cuts;
    int64_t version; /* NCCL's */
    char gpu[GPU_UUID_SIZE];
    char obstacle[STAGING_REASON_SIZE];
};

/* A merge is worked out on the host. */
static bool is_always_staged(const struct team_config *config) {
    return config->gpu_strategy == GPU_STAGED || team_steps_alone(config);
}

static void describe(const struct team *team, struct equipment *own) {
    const struct memory *memory = team->work->memory;
    const struct team_record *record = &memory->control->team;
    const struct cuts *cuts = &memory->cuts;
    bool pooled = team->device->gpu;
    for (uint32_t i = 0; i < cuts->count.tensors; i++)
        pooled &= memory->control->tensors[i].home == HOME_POOL;
    gradd_error obstacle = team->nccl_failure;
    int version = 0;
    if (is_always_staged(&memory->config.team))
        error_set(&obstacle, GRADD_UNIMPLEMENTED, "it was asked to");
    else if (!pooled)
        error_set(&obstacle, GRADD_UNIMPLEMENTED, "it has parameters outside a GPU's pool");
    else if (team->nccl_failures < CONNECT_ATTEMPTS)
        obstacle.code = communicators_load(record->place.nccl_library, &version, &obstacle);
    memset(own, 0, sizeof *own);
    own->node = record->place.node;
    own->version = version;
    own->cuts = XXH3_64bits(cuts->slices, cuts->count.slices * sizeof *cuts->slices);
    memcpy(own->gpu, memory->control->description.gpu, GPU_UUID_SIZE - 1);
    if (obstacle.code != GRADD_OK)
        (void)snprintf(own->obstacle, sizeof own->obstacle, "%.400s", obstacle.message);
}

static const struct equipment *equipment_of(const struct team *team, uint32_t member) {
    return team->verdict.data[member];
}

static gradd_code check_holdings(const struct team *team, gradd_error *error) {
    const struct roster *roster = &team->exchange.roster;
    uint64_t held = 0;
    for (uint32_t i = 0; i < roster->count; i++)
        held += excess(roster->holding[i].end, roster->holding[i].begin);
    if (roster_all_hold_all(roster))
        return GRADD_OK;
    if (held != WHOLE_HOLDING)
        return FAIL(error, GRADD_UNIMPLEMENTED, "some ranks hold the state, and others none");
    if (team_is_hierarchical(&config_of(team)->team))
        return FAIL(error, GRADD_UNIMPLEMENTED,
                    "only the host's exchange of shards is hierarchical");
    return GRADD_OK;
}

/* The same on every member. */
static gradd_code check_equipment(const struct team *team, gradd_error *error) {
    const uint32_t *ranks = team->membership.ranks;
    const struct equipment *first = equipment_of(team, 0);
    for (uint32_t i = 0; i < team->membership.count; i++) {
        const struct equipment *other = equipment_of(team, i);
        if (*other->obstacle)
            return FAIL(error, GRADD_UNIMPLEMENTED, "on rank %u, %.400s", ranks[i],
                        other->obstacle);
        if (other->version != first->version)
            return FAIL(error, GRADD_UNIMPLEMENTED,
                        "ranks 0 and %u have different versions of NCCL", ranks[i]);
        if (other->cuts != first->cuts)
            return FAIL(error, GRADD_UNIMPLEMENTED, "ranks 0 and %u differ in gpu.segment_elements",
                        ranks[i]);
        for (uint32_t j = 0; j < i; j++)
            if (memcmp(other->gpu, equipment_of(team, j)->gpu, GPU_UUID_SIZE) == 0)
                return FAIL(error, GRADD_UNIMPLEMENTED,
                            "ranks %u and %u share a GPU, which NCCL does not allow", ranks[j],
                            ranks[i]);
    }
    return check_holdings(team, error);
}

static void find_interface(const char *address, char name[IF_NAMESIZE]) {
    struct ifaddrs *all = NULL;
    getifaddrs(&all);
    for (const struct ifaddrs *each = all; each && !*name; each = each->ifa_next) {
        char text[INET6_ADDRSTRLEN];
        if (each->ifa_addr &&
            getnameinfo(each->ifa_addr, sizeof(struct sockaddr_in6), text, sizeof text, NULL, 0,
                        NI_NUMERICHOST) == 0 &&
            strcmp(text, address) == 0)
            (void)snprintf(name, IF_NAMESIZE, "%.*s", IF_NAMESIZE - 1, each->ifa_name);
    }
    freeifaddrs(all);
}

static void configure(const struct team *team) {
    const struct team_config *config = &config_of(team)->team;
    char interface[IF_NAMESIZE];
    (void)snprintf(interface, sizeof interface, "%s", config->interface);
    find_interface(team->address, interface);
    communicators_configure(config->algorithm == ALGORITHM_RING   ? "ring"
                            : config->algorithm == ALGORITHM_TREE ? "tree"
                                                                  : NULL,
                            interface, *config->interface);
}

static bool has_other_nodes(const struct team *team) {
    const struct roster *roster = &team->exchange.roster;
    for (uint32_t i = 0; i < roster->count; i++)
        if (roster->node[i] != control_of(team)->team.place.node)
            return true;
    return false;
}

static bool seeks_zeros(const struct team *team) {
    return config_of(team)->team.compression.method != METHOD_NONE && has_other_nodes(team);
}

/* NCCL makes its connections, and takes their memory, at their first use. */
static gradd_code try_out(struct team *team, gradd_error *error) {
    struct device *device = team->device;
    struct engine *engine = team->gpu_engine;
    if (team_keeps_residuals(&config_of(team)->team) ||
        (seeks_zeros(team) && roster_all_hold_all(&team->exchange.roster)))
        TRY(coded_connect((struct direct){device, engine, &team->exchange, NULL}, error));
    float *count = (float *)device->transit.host;
    float *sum = (float *)device->transit.device.base;
    *count = 1;
    gpu_upload(device->gpu, device->stream, sum, count, sizeof *count);
    engine->type->collectives->all_reduce(engine, sum, 1);
    gpu_download(device->gpu, device->stream, count, sum, sizeof *count);
    engine->type->collectives->seal(engine, 0);
    TRY(engine->type->finish(engine, 0, error));
    engine->bytes_sent = 0;
    if (*count != (float)engine->count)
        return FAIL(error, GRADD_PEER_LOST, "its sum of %u ones is %g", engine->count, *count);
    return GRADD_OK;
}

/* This does not count against max_retries, since there is another way. */
static gradd_code conclude(struct team *team, gradd_code code, gradd_error *error) {
    const uint64_t epoch = team->membership.epoch;
    member_guard(team->member, epoch, NULL);
    if (code == GRADD_OK)
        return code;
    if (member_is_current(team->member, epoch)) {
        team->nccl_failures++;
        error_set(&team->nccl_failure, code, "NCCL does not work (%.350s)", error->message);
        member_report_failure(team->member, epoch, "");
    }
    team_disband(team);
    TRY(gpu_check(team->device->gpu, error));
    return TEAM_REGROUPS;
}

static gradd_code connect_gpus(struct team *team, gradd_error *error) {
    const struct team_config *config = &config_of(team)->team;
    uint64_t nodes[MAX_RANKS] = {0};
    for (uint32_t i = 0; i < team->membership.count; i++)
        nodes[i] = equipment_of(team, i)->node;
    const struct engine_options options = {
        .index = control_of(team)->team.rank,
        .count = team->membership.count,
        .timeout = config->peer_timeout,
        .gpu = team->device->gpu,
        .stream = team->device->stream,
        .nodes = team_is_hierarchical(config) ? nodes : NULL,
    };
    configure(team);
    AUTO_FREE void *greetings = calloc(MAX_RANKS, nccl_engine.greeting_size);
    if (!greetings)
        return FAIL_NO_MEMORY(error);
    TRY(conclude(team, nccl_engine.open(&options, &team->gpu_engine, greetings, error), error));
    for (uint32_t i = 0; i < options.count; i++)
        team->gpu_engine->near[i] = nodes[i] == nodes[options.index];
    TRY(team_swap_greetings(team, greetings, nccl_engine.greeting_size, error));
    member_guard(team->member, team->membership.epoch, team->gpu_engine);
    gradd_code code = nccl_engine.connect(team->gpu_engine, greetings, error);
    if (code == GRADD_OK)
        code = try_out(team, error);
    return conclude(team, code, error);
}

static void note_way(const struct team *team, const gradd_error *obstacle) {
    struct job_control *control = control_of(team);
    char *noted = control->team.staging_reason;
    const bool wanted = team->device->gpu && !is_always_staged(&config_of(team)->team);
    const char *reason = wanted && obstacle->code != GRADD_OK ? obstacle->message : "";
    if (*reason && strncmp(noted, reason, STAGING_REASON_SIZE) != 0)
        log_own_job(PRIORITY_WARNING, control,
                    "job \"%.*s\" exchanges through the host, and not through NCCL: %s",
                    MAX_JOB_NAME, control->description.name, reason);
    (void)snprintf(noted, STAGING_REASON_SIZE, "%.*s", STAGING_REASON_SIZE - 1, reason);
    control->team.uses_nccl = obstacle->code == GRADD_OK;
    team->device->seeks_zeros = seeks_zeros(team);
    /* A staged pool's gradients reach the host only in the step. */
    team->device->trainer->signals->listening =
        config_of(team)->team.gpu_strategy == GPU_OVERLAPPED &&
        job_averages_gradients(config_of(team)) && (team->gpu_engine || !team->device->gpu);
}

gradd_code team_choose_way(struct team *team, gradd_error *error) {
    if (team->chosen)
        return GRADD_OK;
    struct equipment own;
    describe(team, &own);
    TRY(team_meet(team, TO_FORM, 0, &own.digest, sizeof own, error));
    const bool had_engine = team->gpu_engine;
    gradd_error obstacle = {0};
    if (check_equipment(team, &obstacle) != GRADD_OK)
        team_close_engine(&team->gpu_engine);
    else if (!team->gpu_engine)
        TRY(connect_gpus(team, error));
    if (team->gpu_engine)
        team->nccl_failures = 0;
    if (had_engine && !team->gpu_engine) /* "auto" has timed NCCL */
        team->compression.chosen = false;
    note_way(team, &obstacle);
    team->chosen = true;
    return GRADD_OK;
}

static struct direct begin(struct team *team, const struct load *load) {
    member_guard(team->member, team->membership.epoch, team->gpu_engine);
    return (struct direct){team->device, team->gpu_engine, &team->exchange, load};
}

gradd_code team_end_on_gpus(struct team *team, gradd_code code, gradd_error *error) {
    if (code != GRADD_RESOURCE_EXHAUSTED)
        return team_end_exchange(team, code, error);
    team->nccl_failures = CONNECT_ATTEMPTS - 1; /* and this one */
    return conclude(team, code, error);
}

gradd_code team_reduce_on_gpus(struct team *team, const struct load *load, gradd_error *error) {
    return team_end_on_gpus(team, direct_gradients(begin(team, load), error), error);
}

gradd_code team_try_on_gpus(struct team *team, const struct load *load, gradd_error *error) {
    return direct_trial(begin(team, load), error);
}

gradd_code team_spread_on_gpus(struct team *team, const struct load *load, gradd_error *error) {
    return team_end_exchange(team, direct_weights(begin(team, load), error), error);
}
