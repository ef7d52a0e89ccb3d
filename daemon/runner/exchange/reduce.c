/* Buckets move one hop along their lane's trees in each turn, so all links and the summing are busy
 * at once. A member adds its children's terms and its own in the members' order, so the bits depend
 * on the routes, but on neither the buckets nor the timing. */
#include "daemon/runner/exchange/reduce.h"

#include <string.h>
#include <xxhash.h>

#include "common/crash.h"
#include "daemon/runner/paging/pager.h"

/* What is sent in one turn is used in the next, while more arrives. */
enum { SLOTS = 2 };
_Static_assert(2 * SLOTS <= ENGINE_BATCHES, "");

gradd_code exchange_route(struct exchange *exchange, gradd_error *error) {
    const struct team_config *config = &exchange->memory->config.team;
    TRY(routes_for_gradients(&exchange->gradients, &exchange->roster, config, error));
    return routes_for_weights(&exchange->weights, &exchange->roster, config, error);
}

/* ---- A member's own gradients ---- */

/* A window's sum goes as fp32, and a single gradient as it is. */
static bool sends_sums(const struct memory *memory) {
    return memory->config.accumulation_steps > 1;
}

static const struct tensor_record *tensor_of(const struct memory *memory,
                                             const struct load_part *part) {
    return &memory->control->tensors[part->tensor];
}

/* The same hash in the widest vectors, which only some builds of the library have. */
XXH64_hash_t XXH3_64bits_withSeed_dispatch(const void *data, size_t size, XXH64_hash_t seed)
    __attribute__((weak));

static uint64_t print_chunk(const void *bytes, uint64_t size, enum buffer buffer,
                            uint64_t element) {
    return (XXH3_64bits_withSeed_dispatch ? XXH3_64bits_withSeed_dispatch
                                          : XXH3_64bits_withSeed)(bytes, size, element + buffer);
}

/* Copies a chunk, or its start, and returns the bytes. */
static uint64_t copy_chunk(const struct memory *memory, const struct load_part *part,
                           enum buffer buffer, struct range chunk, void *out) {
    const struct tensor_record *tensor = tensor_of(memory, part);
    const uint64_t size = buffer_offset(tensor, buffer, chunk.count);
    const void *own = memory_at(memory, tensor, buffer, chunk.first);
    if (buffer == BUFFER_ACCUMULATOR)
        pager_read(memory->pager, out, own, size);
    else
        memcpy(out, own, size);
    return size;
}

uint64_t gradient_print(const struct memory *memory, const struct load_part *part) {
    const struct tensor_record *tensor = tensor_of(memory, part);
    uint64_t print = 0;
    for (uint64_t first = part->first; first < tensor->elements; first += CHUNK_ELEMENTS) {
        const struct range chunk = {first, min_u64(CHUNK_ELEMENTS, tensor->elements - first)};
        float sums[CHUNK_ELEMENTS];
        if (part->accumulated)
            print += print_chunk(sums, copy_chunk(memory, part, BUFFER_ACCUMULATOR, chunk, sums),
                                 BUFFER_ACCUMULATOR, first);
        if (part->ready)
            print += print_chunk(memory_at(memory, tensor, BUFFER_GRADIENT, first),
                                 buffer_offset(tensor, BUFFER_GRADIENT, chunk.count),
                                 BUFFER_GRADIENT, first);
    }
    return print;
}

/* One call of a collective. */
struct trip {
    const struct exchange *exchange;
    const struct memory *memory;
    struct engine *engine;
    const struct routes *routes;
    const struct load *load;
    enum buffer result; /* what goes down */
    uint64_t first_tag;
    int64_t turn;
};

static void read_chunk(const struct trip *trip, const struct load_part *part, enum buffer buffer,
                       struct range chunk, void *out) {
    const uint64_t size = copy_chunk(trip->memory, part, buffer, chunk, out);
    if (trip->load->prints)
        trip->load->prints[part->tensor] += print_chunk(out, size, buffer, chunk.first);
}

/* What a message holds: a member's own gradients, the scaled sum of several, or the result. */
enum content { OWN, PARTIAL, RESULT };

static enum dtype dtype_of(const struct trip *trip, const struct run *run, enum content content) {
    const struct tensor_record *tensor = tensor_of(trip->memory, run->part);
    if (content == OWN && !sends_sums(trip->memory))
        return tensor->gradient_dtype;
    return content == RESULT && trip->result == BUFFER_WEIGHTS ? tensor->dtype : DTYPE_F32;
}

static bool is_sent_in_place(const struct trip *trip, const struct load_part *part) {
    return part->ready && !sends_sums(trip->memory) && !trip->load->prints;
}

/* Writes a chunk of this member's gradient as it is sent. */
static void pack_chunk(const struct trip *trip, const struct run *run, struct range chunk,
                       void *out) {
    const struct load_part *part = run->part;
    const struct tensor_record *tensor = tensor_of(trip->memory, part);
    if (part->accumulated)
        read_chunk(trip, part, BUFFER_ACCUMULATOR, chunk, out);
    if (part->ready && sends_sums(trip->memory)) {
        float values[CHUNK_ELEMENTS];
        read_chunk(trip, part, BUFFER_GRADIENT, chunk, values);
        const struct gradient gradient = {values, part->accumulated ? out : NULL,
                                          tensor->gradient_dtype,
                                          trip->load->unscales[trip->engine->index]};
        kernel_accumulate(trip->exchange->isa, &gradient, out, chunk.count);
    } else if (part->ready) {
        read_chunk(trip, part, BUFFER_GRADIENT, chunk, out);
    } else if (!part->accumulated) {
        memset(out, 0, chunk.count * dtype_size(dtype_of(trip, run, OWN)));
    }
}

/* ---- Messages ---- */

struct message_place {
    uint32_t lane, place;
    int64_t turn; /* in which it is sent */
};

static char *staged(const struct trip *trip, struct message_place where, struct runs message) {
    const struct buckets *buckets = &trip->exchange->buckets;
    const uint64_t element = (uint64_t)where.turn % SLOTS * buckets->staging +
                             buckets->lanes[where.lane].staging +
                             where.place * buckets->lanes[where.lane].size + message.first->at;
    return trip->exchange->staging + element * sizeof(float);
}

static uint64_t padded_size(const struct trip *trip, const struct run *run, enum content content) {
    return round_up(run->count, RUN_ALIGNMENT) * dtype_size(dtype_of(trip, run, content));
}

static uint64_t size_of(const struct trip *trip, struct runs message, enum content content) {
    uint64_t size = 0;
    const struct run *run = message.first;
    for (; run + 1 < message.end; run++)
        size += padded_size(trip, run, content);
    return size + run->count * dtype_size(dtype_of(trip, run, content));
}

static bool is_one_run(struct runs message) { return message.first + 1 == message.end; }

static void *array_at(const struct trip *trip, const struct run *run, enum buffer buffer) {
    return memory_at(trip->memory, tensor_of(trip->memory, run->part), buffer, run->first);
}

static uint64_t tag_of(const struct trip *trip, struct runs message, enum content content) {
    return trip->first_tag + 2 * (uint64_t)(message.first - trip->exchange->buckets.runs) +
           (content == RESULT);
}

static void send_to(const struct trip *trip, uint32_t member, struct runs message,
                    enum content content, const void *data) {
    trip->engine->type->send(trip->engine, SLOTS + trip->turn % SLOTS, member,
                             tag_of(trip, message, content), data, size_of(trip, message, content));
}

static void receive_from(const struct trip *trip, uint32_t member, struct runs message,
                         enum content content, void *data) {
    trip->engine->type->receive(trip->engine, trip->turn % SLOTS, member,
                                tag_of(trip, message, content), data,
                                size_of(trip, message, content));
}

#define FOR_EACH_MESSAGE(name, trip, lane, bucket)                                                 \
    for (struct runs name, rest = buckets_find(&(trip)->exchange->buckets, (lane), (bucket));      \
         runs_take_message(&rest, &(name));)

/* ---- One lane's turn ---- */

/* This member's part in it. */
struct leg {
    const struct lane *lane;
    uint32_t number, own;
    int64_t up, down; /* the buckets that it passes on in this turn */
};

static struct leg leg_of(const struct trip *trip, uint32_t number) {
    const struct lane *lane = &trip->routes->lanes[number];
    const uint32_t own = trip->engine->index;
    const int64_t at_root = trip->turn - trip->routes->height;
    return (struct leg){lane, number, own, at_root + tree_depth(&lane->up, own),
                        at_root - tree_depth(&lane->down, own)};
}

static struct message_place place_of(struct leg leg, enum stop stop, int64_t turn) {
    return (struct message_place){leg.number, lane_place(leg.lane, leg.own, stop), turn};
}

static enum content content_from(const struct lane *lane, uint32_t child) {
    return lane->up.children[child] ? PARTIAL : OWN;
}

/* What the others send in this turn, which this member passes on in the next. */
static void expect(const struct trip *trip, struct leg leg) {
    struct message_place where = {leg.number, 0, trip->turn};
    for (uint32_t child = 0; where.place < leg.lane->up.children[leg.own]; child++) {
        if (leg.lane->up.parent[child] != leg.own)
            continue;
        FOR_EACH_MESSAGE (message, trip, leg.number, leg.up + 1)
            receive_from(trip, child, message, content_from(leg.lane, child),
                         staged(trip, where, message));
        where.place++;
    }
    const uint32_t parent = leg.lane->down.parent[leg.own];
    FOR_EACH_MESSAGE (message, trip, leg.number, parent == NOBODY ? -1 : leg.down + 1)
        receive_from(trip, parent, message, RESULT,
                     is_one_run(message)
                         ? array_at(trip, message.first, trip->result)
                         : staged(trip, place_of(leg, FROM_PARENT, trip->turn), message));
}

static bool is_leaf(struct leg leg) {
    return leg.lane->up.parent[leg.own] != NOBODY && !leg.lane->up.children[leg.own];
}

static struct range chunk_of(const struct run *run, uint64_t done) {
    return (struct range){run->first + done, min_u64(CHUNK_ELEMENTS, run->count - done)};
}

static void send_own(const struct trip *trip, struct leg leg) {
    const uint32_t parent = leg.lane->up.parent[leg.own];
    FOR_EACH_MESSAGE (message, trip, leg.number, leg.up) {
        if (is_one_run(message) && is_sent_in_place(trip, message.first->part)) {
            send_to(trip, parent, message, OWN, array_at(trip, message.first, BUFFER_GRADIENT));
            continue;
        }
        char *start = staged(trip, place_of(leg, TO_PARENT, trip->turn), message);
        char *out = start;
        for (const struct run *run = message.first; run < message.end; run++) {
            for (uint64_t i = 0; i < run->count; i += CHUNK_ELEMENTS)
                pack_chunk(trip, run, chunk_of(run, i),
                           out + i * dtype_size(dtype_of(trip, run, OWN)));
            out += padded_size(trip, run, OWN);
        }
        send_to(trip, parent, message, OWN, start);
    }
}

/* Of one sum. `values` is null for this member's own. */
struct term {
    const char *values;
    enum content content;
    float scale;
};

static uint32_t list_terms(const struct trip *trip, struct leg leg, struct runs message,
                           struct term *terms) {
    struct message_place where = {leg.number, 0, trip->turn - 1};
    uint32_t count = 0;
    for (uint32_t member = 0; member < trip->engine->count; member++) {
        const float unscale = sends_sums(trip->memory) ? 1 : trip->load->unscales[member];
        const float scale = unscale / (float)trip->engine->count;
        if (member == leg.own) {
            terms[count++] = (struct term){NULL, OWN, scale};
        } else if (leg.lane->up.parent[member] == leg.own) {
            const enum content content = content_from(leg.lane, member);
            terms[count++] =
                (struct term){staged(trip, where, message), content, content == OWN ? scale : 1};
            where.place++;
        }
    }
    return count;
}

/* A chunk at a time, which stays in the cache. */
static void add_run(const struct trip *trip, const struct run *run, const struct term *terms,
                    uint32_t count, float *sums) {
    for (uint64_t i = 0; i < run->count; i += CHUNK_ELEMENTS) {
        const struct range chunk = chunk_of(run, i);
        for (const struct term *term = terms; term < terms + count; term++) {
            const enum dtype dtype = dtype_of(trip, run, term->content);
            struct gradient gradient = {NULL, term > terms ? sums + i : NULL, dtype, term->scale};
            float packed[CHUNK_ELEMENTS];
            if (term->values || is_sent_in_place(trip, run->part)) {
                const char *start =
                    term->values ? term->values : array_at(trip, run, BUFFER_GRADIENT);
                gradient.values = start + i * dtype_size(dtype);
            } else {
                pack_chunk(trip, run, chunk, packed);
                gradient.values = packed;
            }
            kernel_accumulate(trip->exchange->isa, &gradient, sums + i, chunk.count);
        }
    }
}

static void add_up(const struct trip *trip, struct leg leg) {
    const uint32_t parent = leg.lane->up.parent[leg.own];
    FOR_EACH_MESSAGE (message, trip, leg.number, leg.up) {
        struct term terms[MAX_RANKS];
        const uint32_t count = list_terms(trip, leg, message, terms);
        float *partial = (float *)staged(trip, place_of(leg, TO_PARENT, trip->turn), message);
        for (const struct run *run = message.first; run < message.end; run++) {
            add_run(trip, run, terms, count,
                    parent == NOBODY ? array_at(trip, run, BUFFER_REDUCED)
                                     : partial + (run->at - message.first->at));
            for (struct term *term = terms; term < terms + count; term++)
                if (term->values)
                    term->values += padded_size(trip, run, term->content);
        }
        if (parent != NOBODY)
            send_to(trip, parent, message, PARTIAL, partial);
    }
}

static void copy_result(const struct trip *trip, struct runs message, char *packed, bool packing) {
    for (const struct run *run = message.first; run < message.end; run++) {
        char *array = array_at(trip, run, trip->result);
        memcpy(packing ? packed : array, packing ? array : packed,
               run->count * dtype_size(dtype_of(trip, run, RESULT)));
        packed += padded_size(trip, run, RESULT);
    }
}

static void pass_down(const struct trip *trip, struct leg leg) {
    const struct tree *down = &leg.lane->down;
    const uint32_t members = trip->engine->count;
    FOR_EACH_MESSAGE (message, trip, leg.number, leg.down) {
        if (!is_one_run(message) && down->parent[leg.own] != NOBODY)
            copy_result(trip, message,
                        staged(trip, place_of(leg, FROM_PARENT, trip->turn - 1), message), false);
        if (!down->children[leg.own])
            continue;
        char *data = array_at(trip, message.first, trip->result);
        if (!is_one_run(message)) {
            data = staged(trip, place_of(leg, TO_CHILDREN, trip->turn), message);
            copy_result(trip, message, data, true);
        }
        /* Each starts with the next member, so that none is sent to by all at once. */
        for (uint32_t i = 1; i < members; i++)
            if (down->parent[(leg.own + i) % members] == leg.own)
                send_to(trip, (leg.own + i) % members, message, RESULT, data);
    }
}

/* ---- The whole ---- */

static gradd_code take_turn(const struct trip *trip, gradd_error *error) {
    struct engine *engine = trip->engine;
    const uint32_t lanes = trip->routes->lane_count;
    TRY(engine->type->finish(engine, SLOTS + trip->turn % SLOTS, error));
    for (uint32_t lane = 0; lane < lanes; lane++)
        expect(trip, leg_of(trip, lane));
    for (uint32_t i = 1; i <= lanes; i++) {
        const struct leg leg = leg_of(trip, (engine->index + i) % lanes);
        if (is_leaf(leg))
            send_own(trip, leg);
    }
    crash_point(trip->routes->sums ? "exchanging" : "spreading");
    TRY(engine->type->finish(engine, (trip->turn + 1) % SLOTS, error));
    for (uint32_t lane = 0; lane < lanes; lane++) {
        const struct leg leg = leg_of(trip, lane);
        if (trip->routes->sums && !is_leaf(leg))
            add_up(trip, leg);
        pass_down(trip, leg);
    }
    return GRADD_OK;
}

static gradd_code travel(struct exchange *exchange, struct engine *engine,
                         const struct routes *routes, const struct load *load, gradd_error *error) {
    const struct memory *memory = exchange->memory;
    struct buckets *buckets = &exchange->buckets;
    const struct cutting cutting = {
        routes,        engine->count,
        engine->index, memory->config.team.bucket_mb * MIB / sizeof(float),
        load->parts,   load->count};
    TRY(buckets_know_tensors(buckets, memory, error));
    TRY(buckets_cut(buckets, &cutting, error));
    const uint64_t size = SLOTS * buckets->staging * sizeof(float) + 1;
    if (size > exchange->staging_size) {
        free(exchange->staging);
        exchange->staging_size = (exchange->staging = calloc(1, size)) ? size : 0;
    }
    if (!exchange->staging)
        return FAIL_NO_MEMORY(error);

    struct trip trip = {exchange,
                        memory,
                        engine,
                        routes,
                        load,
                        routes->sums ? BUFFER_REDUCED : BUFFER_WEIGHTS,
                        .first_tag = engine->next_tag};
    engine->next_tag += UINT64_C(1) << 32; /* whether or not this member has any runs */
    for (; (uint64_t)trip.turn < buckets->count + routes->height + routes->reach; trip.turn++)
        TRY(take_turn(&trip, error));
    for (unsigned batch = 0; batch < 2 * SLOTS; batch++)
        TRY(engine->type->finish(engine, batch, error));
    return GRADD_OK;
}

gradd_code exchange_gradients(struct exchange *exchange, struct engine *engine,
                              const struct load *load, gradd_error *error) {
    return travel(exchange, engine, &exchange->gradients, load, error);
}

gradd_code exchange_weights(struct exchange *exchange, struct engine *engine,
                            const struct load *load, gradd_error *error) {
    return travel(exchange, engine, &exchange->weights, load, error);
}

/* Each member passes a piece on while it gets the next. */
gradd_code broadcast_weights(struct engine *engine, const struct memory *memory, uint32_t first,
                             gradd_error *error) {
    for (uint32_t i = first; i < memory->cuts.count.tensors; i++) {
        const struct tensor_record *tensor = &memory->control->tensors[i];
        char *weights = memory_at(memory, tensor, BUFFER_WEIGHTS, 0);
        const uint64_t total = buffer_size(tensor, BUFFER_WEIGHTS);
        for (uint64_t done = 0; done < total; done += MIB) {
            const uint64_t size = min_u64(MIB, total - done);
            const uint64_t tag = engine->next_tag++;
            if (engine->index > 0)
                engine->type->receive(engine, 0, engine->index - 1, tag, weights + done, size);
            TRY(engine->type->finish(engine, 0, error));
            if (engine->index + 1 < engine->count)
                engine->type->send(engine, 0, engine->index + 1, tag, weights + done, size);
        }
    }
    return engine->type->finish(engine, 0, error);
}
