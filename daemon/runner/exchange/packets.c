#include "daemon/runner/exchange/packets.h"

#include <errno.h>
#include <string.h>

#include "common/crash.h"

struct packet packet_at(const struct trip *trip, struct runs runs, enum content content,
                        struct packet_place where) {
    const struct buckets *buckets = &trip->exchange->buckets;
    const uint64_t element = (uint64_t)where.turn % SLOTS * buckets->staging +
                             buckets->lanes[where.lane].staging +
                             where.place * buckets->lanes[where.lane].size + runs.first->at;
    return (struct packet){runs, content, trip->exchange->staging + element * sizeof(float)};
}

enum dtype run_dtype(const struct trip *trip, const struct run *run, enum content content) {
    if (content == OWN)
        return own_dtype(trip->own.memory, run->part);
    return content == RESULT && trip->result == BUFFER_WEIGHTS
               ? part_tensor(trip->own.memory, run->part)->dtype
               : DTYPE_F32;
}

uint64_t run_padded_size(const struct trip *trip, const struct run *run, enum content content) {
    return round_up(run->count, RUN_ALIGNMENT) * dtype_size(run_dtype(trip, run, content));
}

void *run_array(const struct trip *trip, const struct run *run, enum buffer buffer) {
    return memory_at(trip->own.memory, part_tensor(trip->own.memory, run->part), buffer,
                     run->first);
}

static uint64_t plain_size(const struct trip *trip, struct packet packet) {
    uint64_t size = 0;
    const struct run *run = packet.runs.first;
    for (; run + 1 < packet.runs.end; run++)
        size += run_padded_size(trip, run, packet.content);
    return size + run->count * dtype_size(run_dtype(trip, run, packet.content));
}

static bool is_one_run(struct packet packet) { return packet.runs.first + 1 == packet.runs.end; }

static uint64_t tag_of(const struct trip *trip, struct packet packet) {
    return trip->first_tag + 2 * (uint64_t)(packet.runs.first - trip->exchange->buckets.runs) +
           (packet.content == RESULT);
}

/* Of a result, whatever the link, since all must get the same bits. A node that adds its ranks'
 * terms up first need lose nothing by that. */
static enum carriage carriage_of(const struct trip *trip, struct packet packet, uint32_t peer) {
    const struct roster *roster = &trip->exchange->roster;
    const enum carriage carriage = packet.runs.first->part->carriage;
    if (packet.content == RESULT || roster->node[peer] != roster->node[trip->engine->index])
        return carriage;
    return carriage == CARRY_LOSSY && !team_is_hierarchical(&trip->own.memory->config.team)
               ? CARRY_LOSSY
               : CARRY_PLAIN;
}

/* Each staged place has a twin for its coded form, with room for the headers. */
static struct wire wire_of(const struct trip *trip, struct packet packet) {
    _Static_assert(WIRE_HEADER_SIZE + WIRE_RUN_OVERHEAD <= RUN_ALIGNMENT * sizeof(float), "");
    const struct exchange *exchange = trip->exchange;
    return wire_begin(exchange->isa, exchange->wires + 2 * (packet.staged - exchange->staging));
}

static uint64_t wire_room(const struct trip *trip, struct packet packet) {
    return WIRE_HEADER_SIZE + plain_size(trip, packet) +
           (uint64_t)(packet.runs.end - packet.runs.first) * WIRE_RUN_OVERHEAD;
}

void packet_expect(const struct trip *trip, struct packet packet, uint32_t sender) {
    void *place = packet.staged;
    uint64_t size = plain_size(trip, packet);
    if (carriage_of(trip, packet, sender) != CARRY_PLAIN) {
        place = wire_of(trip, packet).start;
        size = wire_room(trip, packet);
    } else if (packet.content == RESULT && is_one_run(packet)) {
        place = run_array(trip, packet.runs.first, trip->result);
    }
    trip->engine->type->receive(trip->engine, trip->turn % SLOTS, sender, tag_of(trip, packet),
                                place, size);
}

static void copy_result(const struct trip *trip, struct packet packet, bool packing) {
    char *packed = packet.staged;
    FOR_EACH_RUN (run, packet.runs) {
        char *array = run_array(trip, run, trip->result);
        memcpy(packing ? packed : array, packing ? array : packed,
               run->count * dtype_size(run_dtype(trip, run, RESULT)));
        packed += run_padded_size(trip, run, RESULT);
    }
}

static void decode(const struct trip *trip, struct packet packet, uint32_t sender) {
    struct wire wire = wire_of(trip, packet);
    const char *problem = wire_open(&wire, wire_room(trip, packet));
    const struct run *run = packet.runs.first;
    for (char *staged = packet.staged; !problem && run < packet.runs.end; run += !problem) {
        problem = wire_take(&wire, run_dtype(trip, run, packet.content),
                            packet.content == RESULT ? run_array(trip, run, trip->result) : staged,
                            run->count);
        staged += run_padded_size(trip, run, packet.content);
    }
    if (problem && trip->damage->code == GRADD_OK)
        error_set(trip->damage, GRADD_PEER_LOST,
                  "a payload of \"%.200s\" from member %u is damaged: %s",
                  trip->own.memory->control->labels[run->part->tensor].name, sender, problem);
}

void packet_unpack(const struct trip *trip, struct packet packet, uint32_t sender) {
    if (carriage_of(trip, packet, sender) != CARRY_PLAIN)
        decode(trip, packet, sender);
    else if (packet.content == RESULT && !is_one_run(packet))
        copy_result(trip, packet, false);
}

static void send_bytes(const struct trip *trip, struct packet packet, uint32_t receiver,
                       const void *data, uint64_t size) {
    if (!trip->engine->near[receiver]) {
        trip->exchange->sent_bytes += size;
        trip->exchange->dense_bytes += plain_size(trip, packet);
    }
    trip->engine->type->send(trip->engine, SLOTS + trip->turn % SLOTS, receiver,
                             tag_of(trip, packet), data, size);
}

/* `values` are packed, or null for the result's arrays. */
static struct wire encode(const struct trip *trip, struct packet packet, const char *values,
                          const struct lossy_coding *lossy) {
    struct wire wire = wire_of(trip, packet);
    FOR_EACH_RUN (run, packet.runs) {
        const void *own = values ? values : run_array(trip, run, trip->result);
        if (lossy)
            wire_add_lossy(&wire, lossy, own, run->count, run_array(trip, run, BUFFER_STAGED));
        else
            wire_add_exact(&wire, run_dtype(trip, run, packet.content), own, run->count);
        if (values)
            values += run_padded_size(trip, run, packet.content);
    }
    wire_seal(&wire);
    return wire;
}

static const char *pack_own(const struct trip *trip, struct packet packet) {
    if (is_one_run(packet) && own_is_in_place(&trip->own, packet.runs.first->part))
        return run_array(trip, packet.runs.first, BUFFER_GRADIENT);
    char *out = packet.staged;
    FOR_EACH_RUN (run, packet.runs) {
        FOR_EACH_CHUNK_IN (chunk, ((struct range){run->first, run->count}))
            own_pack(&trip->own, run->part, chunk,
                     out + (chunk.first - run->first) * dtype_size(run_dtype(trip, run, OWN)));
        out += run_padded_size(trip, run, OWN);
    }
    return packet.staged;
}

void packet_send_up(const struct trip *trip, struct packet packet, uint32_t parent) {
    const enum carriage carriage = carriage_of(trip, packet, parent);
    const char *values = packet.content == OWN ? pack_own(trip, packet) : packet.staged;
    if (carriage == CARRY_PLAIN) {
        send_bytes(trip, packet, parent, values, plain_size(trip, packet));
        return;
    }
    const struct wire wire =
        encode(trip, packet, values, carriage == CARRY_LOSSY ? trip->own.load->coding : NULL);
    if (fault_point("payload", EIO))
        wire.start[wire.size - 1] ^= 1;
    send_bytes(trip, packet, parent, wire.start, wire.size);
}

/* The root takes the result as the others will get it, and keeps the rest as its residual. A sum
 * has room for what every member chose. */
static struct wire encode_result(const struct trip *trip, struct packet packet) {
    if (packet.runs.first->part->carriage != CARRY_LOSSY)
        return encode(trip, packet, NULL, NULL);
    struct lossy_coding coding = *trip->own.load->coding;
    coding.k = min_u64((uint64_t)coding.k * trip->own.members, CHUNK_ELEMENTS);
    const struct wire wire = encode(trip, packet, NULL, &coding);
    decode(trip, packet, trip->engine->index);
    return wire;
}

void packet_send_down(const struct trip *trip, struct packet packet, const struct tree *tree,
                      struct packet received) {
    const uint32_t own = trip->engine->index;
    const uint32_t members = trip->engine->count;
    const void *data = run_array(trip, packet.runs.first, trip->result);
    uint64_t size = plain_size(trip, packet);
    if (carriage_of(trip, packet, own) != CARRY_PLAIN && tree->parent[own] == NOBODY) {
        const struct wire wire = encode_result(trip, packet);
        data = wire.start;
        size = wire.size;
    } else if (carriage_of(trip, packet, own) != CARRY_PLAIN) {
        struct wire wire = wire_of(trip, received);
        if (wire_open(&wire, wire_room(trip, packet)))
            return; /* which unpacking has found too */
        data = memcpy(wire_of(trip, packet).start, wire.start, size = wire.size);
    } else if (!is_one_run(packet)) {
        copy_result(trip, packet, true);
        data = packet.staged;
    }
    /* Each starts with the next member, so that none is sent to by all at once. */
    for (uint32_t i = 1; i < members; i++)
        if (tree->parent[(own + i) % members] == own)
            send_bytes(trip, packet, (own + i) % members, data, size);
}
