/* A bucket's terms are encoded and sent to their lanes' roots. Each root adds them up and, unless
 * it alone holds them, encodes the sum for all. Kernels do all of that; the host learns only sizes,
 * checksums and faults.
 *
 * Nothing long is queued behind a transfer that has not ended: a full stream blocks its caller, who
 * could then not abort. */
#include "daemon/runner/exchange/coded.h"

#include "common/crash.h"
#include "daemon/runner/exchange/consignments.h"

/* One call. The bucket in hand has each lane's elements side by side, in `terms` and in `sums`. */
struct passage {
    struct direct direct;
    enum buffer source;
    struct roster roster;
    struct routes routes;
    uint32_t own_lane; /* or NOBODY */
    uint64_t starts[MAX_RANKS + 1];
    float *terms; /* and then what was not sent of them */
    float *sums;
    int64_t bucket;
    struct depot depot; /* a bay for each lane, and then for each member's terms of `own_lane` */
};

static struct roster speakers(const struct exchange *exchange) {
    struct roster roster = exchange->roster;
    const bool by_node = team_is_hierarchical(&exchange->memory->config.team);
    for (uint32_t member = 0; member < roster.count && by_node; member++)
        for (uint32_t earlier = 0; earlier < member; earlier++)
            roster.idle[member] |= roster.node[earlier] == roster.node[member];
    return roster;
}

static bool is_peer(const struct roster *roster, uint32_t own, uint32_t member) {
    return member != own && !roster->idle[own] && !roster->idle[member];
}

static gradd_code await(struct engine *engine, gradd_error *error) {
    engine->type->collectives->seal(engine, 0);
    return engine->type->finish(engine, 0, error);
}

gradd_code coded_connect(struct direct direct, gradd_error *error) {
    struct engine *engine = direct.engine;
    const struct roster roster = speakers(direct.exchange);
    for (uint32_t member = 0; member < engine->count; member++) {
        if (!is_peer(&roster, engine->index, member))
            continue;
        engine->type->send(engine, 0, member, 0, direct.device->transit.device.base, 1);
        engine->type->receive(engine, 0, member, 0, direct.device->notes.device.base + member, 1);
    }
    return await(engine, error);
}

/* ---- The plan ---- */

static gradd_code cut(struct passage *own, gradd_error *error) {
    const struct direct direct = own->direct;
    struct team_config config = direct.device->memory->config.team;
    config.algorithm = ALGORITHM_DIRECT;
    config.topology = TOPOLOGY_ALL_REDUCE;
    config.gpu_strategy = GPU_DIRECT;
    own->roster = speakers(direct.exchange);
    TRY(routes_for_gradients(&own->routes, &own->roster, &config, error));
    own->own_lane = NOBODY;
    for (uint32_t lane = 0; lane < own->routes.lane_count; lane++)
        if (own->routes.lanes[lane].root == direct.engine->index)
            own->own_lane = lane;
    const struct cutting cutting = {
        .routes = &own->routes,
        .members = direct.engine->count,
        .own = direct.engine->index,
        .bucket_elements = config.bucket_mb * MIB / sizeof(float),
        .parts = direct.load->parts,
        .part_count = direct.load->count,
        .coded = true,
    };
    return buckets_cut(&direct.exchange->buckets, &cutting, error);
}

static struct runs runs_of(const struct passage *own, uint32_t lane) {
    return buckets_find(&own->direct.exchange->buckets, lane, own->bucket);
}

static gradd_code make_room(struct passage *own, gradd_error *error) {
    const struct buckets *buckets = &own->direct.exchange->buckets;
    const uint32_t lanes = own->routes.lane_count;
    struct depot *depot = &own->depot;
    for (uint32_t lane = 0; lane < lanes; lane++) {
        depot->elements[depot->bay_count++] = buckets->lanes[lane].size;
        own->starts[lane + 1] = own->starts[lane] + buckets->lanes[lane].size;
        for (own->bucket = 0; (uint64_t)own->bucket < buckets->count; own->bucket++) {
            const struct runs runs = runs_of(own, lane);
            depot->most_runs = max_u64(depot->most_runs, runs.end - runs.first);
        }
    }
    for (uint32_t member = 0; member < own->roster.count && own->own_lane != NOBODY; member++)
        depot->elements[depot->bay_count++] =
            is_peer(&own->roster, own->direct.engine->index, member)
                ? buckets->lanes[own->own_lane].size
                : 0;
    void *front;
    TRY(depot_open(depot, 2 * own->starts[lanes] * sizeof(float), &front, error));
    own->terms = front;
    own->sums = own->terms + own->starts[lanes];
    return GRADD_OK;
}

/* ---- One bucket ---- */

static void fill(const struct passage *own, float *values, uint32_t pattern, uint64_t count) {
    const struct device *device = own->direct.device;
    gpu_fill(device->gpu, device->stream, values, pattern, count * sizeof *values);
}

/* Between a run's place in the bucket and that buffer. */
static void copy_run(struct device *device, const struct run *run, enum buffer buffer, float *place,
                     bool storing) {
    const struct memory *memory = device->memory;
    FOR_EACH_SLICE_OF_TENSOR (slice, &memory->cuts, run->part->tensor) {
        const struct range part = range_overlap((struct range){run->first, run->count},
                                                (struct range){slice->first, slice->count});
        if (!part.count)
            continue;
        const uint64_t size = part.count * sizeof(float);
        float *own = place + (part.first - run->first);
        if (slice->segment < device->resident) {
            float *array =
                (float *)device_buffers(device, slice).at[buffer] + (part.first - slice->first);
            gpu_copy(device->gpu, device->stream, storing ? array : own, storing ? own : array,
                     size);
            continue;
        }
        void *array = memory_at(memory, part_tensor(memory, run->part), buffer, part.first);
        if (storing)
            gpu_download(device->gpu, device->stream, array, own, size);
        else
            gpu_upload(device->gpu, device->stream, own, array, size);
    }
}

static void load_terms(const struct passage *own) {
    fill(own, own->terms, 0, own->starts[own->routes.lane_count]);
    for (uint32_t lane = 0; lane < own->routes.lane_count && own->source != NO_BUFFER; lane++) {
        const struct runs runs = runs_of(own, lane);
        for (const struct run *run = runs.first; run < runs.end; run++)
            copy_run(own->direct.device, run, own->source, own->terms + own->starts[lane] + run->at,
                     false);
    }
}

static void store_results(const struct passage *own) {
    for (uint32_t lane = 0; lane < own->routes.lane_count && own->source != NO_BUFFER; lane++) {
        const struct runs runs = runs_of(own, lane);
        for (const struct run *run = runs.first; run < runs.end; run++) {
            const uint64_t at = own->starts[lane] + run->at;
            if (lane == own->own_lane || roster_all_hold_all(&own->roster))
                copy_run(own->direct.device, run, BUFFER_REDUCED, own->sums + at, true);
            if (run->part->carriage == CARRY_LOSSY)
                copy_run(own->direct.device, run, BUFFER_STAGED, own->terms + at, true);
        }
    }
}

static struct consignment of_lane(const struct passage *own, uint32_t lane, uint32_t peer) {
    return (struct consignment){runs_of(own, lane), lane, peer};
}

static struct consignment from_member(const struct passage *own, uint32_t member) {
    return (struct consignment){runs_of(own, own->own_lane), own->routes.lane_count + member,
                                member};
}

static void add_up(struct passage *own) {
    const uint32_t index = own->direct.engine->index;
    float *terms = own->terms + own->starts[own->own_lane];
    float *sums = own->sums + own->starts[own->own_lane];
    const uint64_t count = own->starts[own->own_lane + 1] - own->starts[own->own_lane];
    bool add = false;
    for (uint32_t member = 0; member < own->roster.count; member++) {
        if (own->roster.idle[member])
            continue;
        if (member == index)
            depot_take_plain(&own->depot, terms, count, sums, add);
        else
            depot_decode(&own->depot, from_member(own, member), sums, add);
        add = true;
    }
    fill(own, terms, 0, count);
}

static gradd_code pass_up(struct passage *own, gradd_error *error) {
    struct depot *depot = &own->depot;
    depot_begin(depot, own->direct.load->coding, 1);
    for (uint32_t lane = 0; lane < own->routes.lane_count; lane++) {
        if (lane == own->own_lane)
            continue;
        float *terms = own->terms + own->starts[lane];
        const struct consignment out = of_lane(own, lane, own->routes.lanes[lane].root);
        depot_encode(depot, out, terms, terms);
        depot_send(depot, out);
    }
    for (uint32_t member = 0; member < own->roster.count && own->own_lane != NOBODY; member++)
        if (is_peer(&own->roster, own->direct.engine->index, member))
            depot_expect(depot, from_member(own, member));
    TRY(depot_trade(depot, error));
    if (own->own_lane != NOBODY)
        add_up(own);
    return depot_end(depot, error);
}

/* The root takes the sum as the others will get it, and keeps the rest as its residual. */
static gradd_code pass_down(struct passage *own, gradd_error *error) {
    struct depot *depot = &own->depot;
    const uint64_t start = own->starts[own->own_lane];
    depot_begin(depot, own->direct.load->coding, own->roster.count);
    depot_encode(depot, of_lane(own, own->own_lane, NOBODY), own->sums + start, own->terms + start);
    for (uint32_t lane = 0; lane < own->routes.lane_count; lane++)
        if (lane != own->own_lane)
            depot_send(depot, of_lane(own, own->own_lane, own->routes.lanes[lane].root));
    for (uint32_t lane = 0; lane < own->routes.lane_count; lane++)
        if (lane != own->own_lane)
            depot_expect(depot, of_lane(own, lane, own->routes.lanes[lane].root));
    TRY(depot_trade(depot, error));
    for (uint32_t lane = 0; lane < own->routes.lane_count; lane++)
        depot_decode(depot, of_lane(own, lane, own->routes.lanes[lane].root),
                     own->sums + own->starts[lane], false);
    return depot_end(depot, error);
}

static gradd_code pass_bucket(struct passage *own, gradd_error *error) {
    struct engine *engine = own->direct.engine;
    const uint64_t count = own->starts[own->routes.lane_count];
    load_terms(own);
    engine->type->collectives->sum_node(engine, own->terms, count);
    TRY(await(engine, error));
    if (own->roster.idle[engine->index]) {
        fill(own, own->terms, 0, count);
    } else {
        TRY(pass_up(own, error));
        crash_point("exchanging");
        if (!own->routes.sharded && own->routes.lane_count > 1)
            TRY(pass_down(own, error));
    }
    engine->type->collectives->tell_node(engine, own->sums, count * sizeof(float));
    TRY(await(engine, error));
    store_results(own);
    return GRADD_OK;
}

static gradd_code travel(struct passage *own, gradd_error *error) {
    TRY(cut(own, error));
    if (!own->direct.exchange->buckets.count)
        return GRADD_OK;
    TRY(make_room(own, error));
    for (own->bucket = 0; (uint64_t)own->bucket < own->direct.exchange->buckets.count;
         own->bucket++)
        TRY(pass_bucket(own, error));
    return await(own->direct.engine, error);
}

gradd_code coded_exchange(struct direct direct, enum buffer terms, gradd_error *error) {
    struct passage own = {direct, terms,
                          .depot = {direct.device, direct.engine, .exchange = direct.exchange}};
    const uint64_t sent = direct.engine->bytes_sent;
    const gradd_code code = travel(&own, error);
    direct.exchange->sent_bytes += direct.engine->bytes_sent - sent;
    free(own.routes.lanes);
    return code;
}
