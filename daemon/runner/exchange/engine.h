/* What moves bytes between a team's members: a mesh of connections, for one membership. The
 * collectives are built on it (reduce.h), so that their order of summation is gradd's own and any
 * of them can be given up.
 *
 * One thread at a time, but for `abort`. After any failure, an engine can only be closed. This
 * header is both C and C++. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "common/bounds.h"
#include "gradd.h"

/* Transfers are waited for by batch. So many batches may be open at once. */
enum { ENGINE_BATCHES = 4 };

struct engine;

struct engine_options {
    uint32_t index, count; /* of this member, and of all */
    const char *address;   /* this member's own, in numbers */
    double timeout;
    uint16_t first_port, last_port; /* to listen on; 0 for any */
    /* For an engine of device memory. */
    struct gpu *gpu;
    struct CUstream_st *stream;
    const uint64_t *nodes; /* each member's, to sum within each node first; or null */
};

/* An engine of device memory has these too. They work in place, and in the order of its stream. An
 * all-reduce leaves the same bits on every member. Those with a root are not for an engine that has
 * `nodes`. */
struct engine_collectives {
    void (*all_reduce)(struct engine *engine, float *values, uint64_t count);
    void (*reduce)(struct engine *engine, float *values, uint64_t count, uint32_t root);
    void (*broadcast)(struct engine *engine, void *data, uint64_t size, uint32_t root);
    /* To the first member of each node, and from it. Without `nodes` they do nothing. */
    void (*sum_node)(struct engine *engine, float *values, uint64_t count);
    void (*tell_node)(struct engine *engine, void *data, uint64_t size);
    /* Starts the sends and receives since the last one. They are between first members of nodes,
     * meet in their order whatever their tags, and are of equal size. */
    void (*swap)(struct engine *engine);
    /* Swaps; `finish` then waits for all that the stream has been given so far. */
    void (*seal)(struct engine *engine, unsigned batch);
};

struct engine_type {
    size_t greeting_size;
    /* Makes a greeting for each member, in `greetings`. `connect` takes each one's for this member.
     */
    gradd_code (*open)(const struct engine_options *options, struct engine **out, void *greetings,
                       gradd_error *error);
    gradd_code (*connect)(struct engine *engine, const void *greetings, gradd_error *error);
    /* A send meets the receive with the same `tag`, which must be at least as large. `finish`
     * reports a failure of either. Their memory is in use until it returns, or the engine is
     * closed. */
    void (*send)(struct engine *engine, unsigned batch, uint32_t to, uint64_t tag, const void *data,
                 size_t size);
    void (*receive)(struct engine *engine, unsigned batch, uint32_t from, uint64_t tag, void *data,
                    size_t size);
    gradd_code (*finish)(struct engine *engine, unsigned batch, gradd_error *error);
    /* Makes `finish` fail at once, now or later. */
    void (*abort)(struct engine *engine);
    void (*close)(struct engine *engine);
    const struct engine_collectives *collectives;
};

struct engine {
    const struct engine_type *type;
    uint32_t index, count;
    uint64_t next_tag, bytes_sent;
    bool near[MAX_RANKS]; /* by member: on this node, so not counted in `bytes_sent` */
};

/* For host memory, over TCP. */
extern const struct engine_type gloo_engine;
/* For device memory. The caller has entered its GPU, and loaded NCCL (gpu/communicator.h). */
extern const struct engine_type nccl_engine;
