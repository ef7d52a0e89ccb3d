#include "daemon/runner/exchange/buckets.h"

#include "common/matrices.h"

/* Packing this many elements takes about as long as a packet of their own. */
enum { LONG_RUN = 16 * CHUNK_ELEMENTS };

uint32_t lane_place(const struct lane *lane, uint32_t member, enum stop stop) {
    return lane->up.children[member] + (stop > TO_PARENT && lane->up.parent[member] != NOBODY) +
           (stop > FROM_PARENT && lane->down.parent[member] != NOBODY) +
           (stop > TO_CHILDREN && lane->down.children[member]);
}

gradd_code buckets_know_tensors(struct buckets *buckets, const struct memory *memory,
                                gradd_error *error) {
    const struct job_control *control = memory->control;
    const uint32_t tensors = memory->cuts.count.tensors;
    if (tensors == buckets->berth_count)
        return GRADD_OK;
    struct berth *berths = reallocarray(buckets->berths, tensors + 1, sizeof *berths);
    if (!berths)
        return FAIL_NO_MEMORY(error);
    buckets->berths = berths;
    buckets->berth_count = tensors;
    for (uint32_t first = 0, end = 0; first < tensors; first = end) {
        uint64_t total = 0;
        for (; end < tensors && control->tensors[end].extent == control->tensors[first].extent;
             total += berths[end++].elements)
            berths[end] = (struct berth){total, control->tensors[end].elements, 0,
                                         tensor_is_matrix(memory->rule, &control->tensors[end])};
        for (uint32_t i = first; i < end; i++)
            berths[i].total = total;
    }
    return GRADD_OK;
}

static struct range share_of(const struct buckets *buckets, const struct routes *routes,
                             uint32_t lane, const struct load_part *part) {
    const uint64_t elements = buckets->berths[part->tensor].elements;
    const struct range wanted = range_between(part->first, elements);
    if (routes->sharded)
        return range_overlap(wanted,
                             buckets_held(buckets, routes->lanes[lane].holding, part->tensor));
    const uint64_t chunks = divide_up(elements, CHUNK_ELEMENTS);
    const uint64_t place =
        (lane + part->tensor + part->shift) % routes->lane_count; /* for tensors of few chunks */
    return range_overlap(wanted,
                         range_between(chunks * place / routes->lane_count * CHUNK_ELEMENTS,
                                       chunks * (place + 1) / routes->lane_count * CHUNK_ELEMENTS));
}

/* All lanes get about as many buckets. Together they are at most the job's bucket_mb, and so small
 * that no member stages more than it is charged for. */
static void size_buckets(struct buckets *buckets, const struct cutting *cutting) {
    const struct routes *routes = cutting->routes;
    uint64_t totals[MAX_RANKS] = {0};
    uint64_t all = 0;
    for (uint32_t lane = 0; lane < routes->lane_count; lane++) {
        for (uint32_t i = 0; i < cutting->part_count; i++)
            totals[lane] +=
                round_up(share_of(buckets, routes, lane, &cutting->parts[i]).count, RUN_ALIGNMENT);
        all += totals[lane];
    }
    for (uint32_t member = 0; member < cutting->members; member++) {
        uint64_t staged = 0;
        for (uint32_t lane = 0; lane < routes->lane_count; lane++)
            staged += totals[lane] * lane_place(&routes->lanes[lane], member, STOPS);
        all = max_u64(
            all, divide_up(2 * staged << cutting->coded, STAGED_BUCKETS)); /* two turns at once */
    }
    const uint64_t count = max_u64(divide_up(all, cutting->bucket_elements), 1);
    buckets->staging = 0;
    for (uint32_t lane = 0; lane < routes->lane_count; lane++) {
        buckets->lanes[lane].size = round_up(divide_up(totals[lane], count), CHUNK_ELEMENTS);
        buckets->lanes[lane].staging = buckets->staging;
        buckets->staging +=
            buckets->lanes[lane].size * lane_place(&routes->lanes[lane], cutting->own, STOPS);
    }
}

static bool append(struct buckets *buckets, uint64_t *count, struct run run) {
    if (*count == buckets->room) {
        struct run *runs = reallocarray(buckets->runs, 2 * *count + 64, sizeof *runs);
        if (!runs)
            return false;
        buckets->runs = runs;
        buckets->room = 2 * *count + 64;
    }
    buckets->runs[(*count)++] = run;
    buckets->count = max_u64(buckets->count, run.bucket + 1);
    return true;
}

gradd_code buckets_cut(struct buckets *buckets, const struct cutting *cutting, gradd_error *error) {
    size_buckets(buckets, cutting);
    buckets->count = 0;
    uint64_t count = 0;
    for (uint32_t lane = 0; lane < cutting->routes->lane_count; lane++) {
        buckets->lanes[lane].first_run = count;
        struct run run = {0};
        for (run.part = cutting->parts; run.part < cutting->parts + cutting->part_count;
             run.part++) {
            for (struct range rest = share_of(buckets, cutting->routes, lane, run.part);
                 rest.count;) {
                const uint64_t room = buckets->lanes[lane].size - run.at;
                run.first = rest.first;
                run.count =
                    rest.count <= room ? rest.count : room / CHUNK_ELEMENTS * CHUNK_ELEMENTS;
                if (run.count && !append(buckets, &count, run))
                    return FAIL_NO_MEMORY(error);
                rest = (struct range){rest.first + run.count, rest.count - run.count};
                run.at = rest.count ? 0 : run.at + round_up(run.count, RUN_ALIGNMENT);
                run.bucket += rest.count > 0;
            }
        }
        buckets->lanes[lane].end_run = count;
    }
    return GRADD_OK;
}

struct runs buckets_find(const struct buckets *buckets, uint32_t lane, int64_t bucket) {
    uint64_t first = buckets->lanes[lane].first_run;
    const uint64_t last = buckets->lanes[lane].end_run;
    for (uint64_t end = last; first < end;) {
        const uint64_t middle = (first + end) / 2;
        if (buckets->runs[middle].bucket < bucket)
            first = middle + 1;
        else
            end = middle;
    }
    uint64_t end = first;
    while (end < last && buckets->runs[end].bucket == bucket)
        end++;
    return first < end ? (struct runs){buckets->runs + first, buckets->runs + end}
                       : (struct runs){0};
}

static bool go_together(const struct run *a, const struct run *b) {
    return a->count < LONG_RUN && b->count < LONG_RUN && a->part->carriage == b->part->carriage &&
           a->part->staged == b->part->staged;
}

bool runs_take_packet(struct runs *rest, struct runs *packet) {
    if (rest->first == rest->end)
        return false;
    const struct run *end = rest->first + 1;
    while (end < rest->end && go_together(rest->first, end))
        end++;
    *packet = (struct runs){rest->first, end};
    rest->first = end;
    return true;
}
