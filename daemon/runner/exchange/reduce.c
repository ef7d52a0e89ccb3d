/* Buckets move one hop along their lane's trees in each turn, so all links and the summing are busy
 * at once. A member adds its children's terms and its own in the members' order, so the bits depend
 * on the routes, but on neither the buckets nor the timing. */
#include "daemon/runner/exchange/reduce.h"

#include <string.h>

#include "common/crash.h"
#include "daemon/runner/exchange/packets.h"

gradd_code exchange_route(struct exchange *exchange, gradd_error *error) {
    const struct team_config *config = &exchange->memory->config.team;
    TRY(routes_for_gradients(&exchange->gradients, &exchange->roster, config, error));
    return routes_for_weights(&exchange->weights, &exchange->roster, config, error);
}

#define FOR_EACH_PACKET(name, trip, lane, bucket)                                                  \
    for (struct runs name, rest = buckets_find(&(trip)->exchange->buckets, (lane), (bucket));      \
         runs_take_packet(&rest, &(name));)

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

static struct packet packet_for(const struct trip *trip, struct leg leg, struct runs runs,
                                enum stop stop, int64_t turn) {
    const bool is_own = !leg.lane->up.children[leg.own] && !runs.first->part->staged;
    return packet_at(trip, runs,
                     stop != TO_PARENT ? RESULT
                     : is_own          ? OWN
                                       : PARTIAL,
                     (struct packet_place){leg.number, lane_place(leg.lane, leg.own, stop), turn});
}

/* From `child`, which is this member's child number `place`. */
static struct packet packet_from(const struct trip *trip, struct leg leg, struct runs runs,
                                 uint32_t child, uint32_t place, int64_t turn) {
    const bool is_own = !leg.lane->up.children[child] && !runs.first->part->staged;
    return packet_at(trip, runs, is_own ? OWN : PARTIAL,
                     (struct packet_place){leg.number, place, turn});
}

/* What the others send in this turn, which this member passes on in the next. */
static void expect(const struct trip *trip, struct leg leg) {
    for (uint32_t child = 0, place = 0; place < leg.lane->up.children[leg.own]; child++) {
        if (leg.lane->up.parent[child] != leg.own)
            continue;
        FOR_EACH_PACKET (runs, trip, leg.number, leg.up + 1)
            packet_expect(trip, packet_from(trip, leg, runs, child, place, trip->turn), child);
        place++;
    }
    const uint32_t parent = leg.lane->down.parent[leg.own];
    FOR_EACH_PACKET (runs, trip, leg.number, parent == NOBODY ? -1 : leg.down + 1)
        packet_expect(trip, packet_for(trip, leg, runs, FROM_PARENT, trip->turn), parent);
}

static bool is_leaf(struct leg leg) {
    return leg.lane->up.parent[leg.own] != NOBODY && !leg.lane->up.children[leg.own];
}

/* Of one sum. `values` is null for this member's own. */
struct term {
    const char *values;
    enum content content;
    uint32_t member;
};

static uint32_t take_terms(const struct trip *trip, struct leg leg, struct runs runs,
                           struct term *terms) {
    uint32_t count = 0;
    for (uint32_t member = 0, place = 0; member < trip->engine->count; member++) {
        if (member == leg.own) {
            terms[count++] = (struct term){NULL, runs.first->part->staged ? PARTIAL : OWN, member};
        } else if (leg.lane->up.parent[member] == leg.own) {
            const struct packet packet =
                packet_from(trip, leg, runs, member, place++, trip->turn - 1);
            packet_unpack(trip, packet, member);
            terms[count++] = (struct term){packet.staged, packet.content, member};
        }
    }
    return count;
}

/* A chunk at a time, which stays in the cache. */
static void add_run(const struct trip *trip, const struct run *run, const struct term *terms,
                    uint32_t count, float *sums) {
    const struct load_part *part = run->part;
    FOR_EACH_CHUNK_IN (chunk, ((struct range){run->first, run->count})) {
        const uint64_t i = chunk.first - run->first;
        for (const struct term *term = terms; term < terms + count; term++) {
            const enum dtype dtype = run_dtype(trip, run, term->content);
            float packed[CHUNK_ELEMENTS];
            struct gradient gradient = {packed, term > terms ? sums + i : NULL, dtype,
                                        term->content == OWN ? own_scale(&trip->own, term->member)
                                                             : 1};
            const char *start = term->values;
            if (!start && (part->staged || own_is_in_place(&trip->own, part)))
                start = run_array(trip, run, part->staged ? BUFFER_STAGED : BUFFER_GRADIENT);
            if (start)
                gradient.values = start + i * dtype_size(dtype);
            else
                own_pack(&trip->own, part, chunk, packed);
            kernel_accumulate(trip->exchange->isa, &gradient, sums + i, chunk.count);
        }
        if (part->carriage == CARRY_LOSSY) /* nothing is left over, unless it is coded next */
            memset((float *)run_array(trip, run, BUFFER_STAGED) + i, 0,
                   chunk.count * sizeof(float));
    }
}

static void add_up(const struct trip *trip, struct leg leg, struct packet sum) {
    struct term terms[MAX_RANKS];
    const uint32_t count = take_terms(trip, leg, sum.runs, terms);
    FOR_EACH_RUN (run, sum.runs) {
        add_run(trip, run, terms, count,
                leg.lane->up.parent[leg.own] == NOBODY
                    ? run_array(trip, run, BUFFER_REDUCED)
                    : (float *)sum.staged + (run->at - sum.runs.first->at));
        for (struct term *term = terms; term < terms + count; term++)
            if (term->values)
                term->values += run_padded_size(trip, run, term->content);
    }
}

static void pass_up(const struct trip *trip, struct leg leg) {
    const uint32_t parent = leg.lane->up.parent[leg.own];
    FOR_EACH_PACKET (runs, trip, leg.number, leg.up) {
        const struct packet packet = packet_for(trip, leg, runs, TO_PARENT, trip->turn);
        if (parent == NOBODY || packet.content == PARTIAL)
            add_up(trip, leg, packet);
        if (parent != NOBODY && trip->damage->code == GRADD_OK)
            packet_send_up(trip, packet, parent);
    }
}

static void pass_down(const struct trip *trip, struct leg leg) {
    const struct tree *down = &leg.lane->down;
    FOR_EACH_PACKET (runs, trip, leg.number, leg.down) {
        const struct packet received = packet_for(trip, leg, runs, FROM_PARENT, trip->turn - 1);
        if (down->parent[leg.own] != NOBODY)
            packet_unpack(trip, received, down->parent[leg.own]);
        if (down->children[leg.own] && trip->damage->code == GRADD_OK)
            packet_send_down(trip, packet_for(trip, leg, runs, TO_CHILDREN, trip->turn), down,
                             received);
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
            pass_up(trip, leg);
    }
    crash_point(trip->routes->sums ? "exchanging" : "spreading");
    TRY(engine->type->finish(engine, (trip->turn + 1) % SLOTS, error));
    for (uint32_t lane = 0; lane < lanes; lane++) {
        const struct leg leg = leg_of(trip, lane);
        if (trip->routes->sums && !is_leaf(leg) &&
            !lane_passes_by(leg.lane, &trip->exchange->roster, leg.own))
            pass_up(trip, leg);
        pass_down(trip, leg);
    }
    return trip->damage->code ? FAIL(error, trip->damage->code, "%s", trip->damage->message)
                              : GRADD_OK;
}

/* Pages that are never touched cost nothing. */
static bool make_room(char **room, uint64_t *room_size, uint64_t size) {
    if (size >= *room_size) {
        free(*room);
        *room_size = (*room = calloc(1, size + 1)) ? size + 1 : 0;
    }
    return *room != NULL;
}

static gradd_code travel(struct exchange *exchange, struct engine *engine,
                         const struct routes *routes, const struct load *load, gradd_error *error) {
    const struct memory *memory = exchange->memory;
    struct buckets *buckets = &exchange->buckets;
    struct cutting cutting = {routes,        engine->count,
                              engine->index, memory->config.team.bucket_mb * MIB / sizeof(float),
                              load->parts,   load->count,
                              false};
    for (uint32_t i = 0; i < load->count; i++)
        cutting.coded |= load->parts[i].carriage != CARRY_PLAIN;
    TRY(buckets_cut(buckets, &cutting, error));
    const uint64_t size = SLOTS * buckets->staging * sizeof(float);
    if (!make_room(&exchange->staging, &exchange->staging_size, size) ||
        !make_room(&exchange->wires, &exchange->wires_size, cutting.coded ? 2 * size : 0))
        return FAIL_NO_MEMORY(error);

    struct trip trip = {
        exchange,
        engine,
        routes,
        {memory, exchange->isa, load, engine->index, engine->count - exchange->roster.guests},
        routes->sums ? BUFFER_REDUCED : BUFFER_WEIGHTS,
        .first_tag = engine->next_tag,
        .damage = &(gradd_error){0},
    };
    engine->next_tag += UINT64_C(1) << 32; /* whether or not this member has any runs */
    for (; (uint64_t)trip.turn < buckets->count + routes->height + routes->reach; trip.turn++)
        TRY(take_turn(&trip, error));
    for (unsigned batch = 0; batch < 2 * SLOTS; batch++)
        TRY(engine->type->finish(engine, batch, error));
    return GRADD_OK;
}

gradd_code exchange_gradients(struct exchange *exchange, struct engine *engine,
                              const struct load *load, gradd_error *error) {
    TRY(buckets_know_tensors(&exchange->buckets, exchange->memory, error));
    own_stage(&(struct own){exchange->memory, exchange->isa, load, engine->index,
                            engine->count - exchange->roster.guests});
    return travel(exchange, engine, &exchange->gradients, load, error);
}

gradd_code exchange_staged(struct exchange *exchange, struct engine *engine,
                           const struct routes *routes, const struct load *load,
                           gradd_error *error) {
    return travel(exchange, engine, routes, load, error);
}

gradd_code exchange_weights(struct exchange *exchange, struct engine *engine,
                            const struct load *load, gradd_error *error) {
    TRY(buckets_know_tensors(&exchange->buckets, exchange->memory, error));
    return travel(exchange, engine, &exchange->weights, load, error);
}
