/* The first holder adds up every chunk's sum in the tensors' order, and tells those that need it.
 * So the norm does not depend on where the shards are cut. */
#include "daemon/runner/exchange/reduce.h"

static uint64_t chunks_held(const struct exchange *exchange, uint32_t member,
                            const struct part *part) {
    const uint32_t tensor = (uint32_t)(part->tensor - exchange->memory->control->tensors);
    const struct range held =
        buckets_held(&exchange->buckets, exchange->roster.holding[member], tensor);
    return divide_up(held.count, CHUNK_ELEMENTS);
}

/* In the order of their shards. */
static uint32_t list_holders(const struct roster *roster, uint32_t *holders) {
    uint32_t count = 0;
    for (uint32_t member = 0; member < roster->count; member++) {
        if (!holds_any(roster->holding[member]))
            continue;
        uint32_t at = count++;
        for (; at && roster->holding[holders[at - 1]].begin > roster->holding[member].begin; at--)
            holders[at] = holders[at - 1];
        holders[at] = member;
    }
    return count;
}

static gradd_code add_shards(struct exchange *exchange, struct engine *engine,
                             const struct work *work, const uint32_t *holders, uint32_t count,
                             double *sum, gradd_error *error) {
    const struct part *end = work->parts + work->part_count;
    uint64_t starts[MAX_RANKS + 1] = {0};
    for (uint32_t i = 0; i < count; i++) {
        starts[i + 1] = starts[i];
        for (const struct part *part = work->parts; part < end && i > 0; part++)
            starts[i + 1] += chunks_held(exchange, holders[i], part);
    }
    if (starts[count] >= exchange->sums_size) {
        free(exchange->sums);
        exchange->sums = calloc(starts[count] + 1, sizeof(double));
        exchange->sums_size = exchange->sums ? starts[count] + 1 : 0;
    }
    if (!exchange->sums)
        return FAIL_NO_MEMORY(error);
    for (uint32_t i = 1; i < count; i++)
        if (starts[i + 1] > starts[i])
            engine->type->receive(engine, 0, holders[i], engine->next_tag,
                                  exchange->sums + starts[i],
                                  (starts[i + 1] - starts[i]) * sizeof(double));
    TRY(engine->type->finish(engine, 0, error));
    *sum = 0;
    for (const struct part *part = work->parts; part < end; part++)
        for (uint32_t i = 0; i < count; i++)
            for (uint64_t left = chunks_held(exchange, holders[i], part); left; left--)
                *sum += (i ? exchange->sums : work->chunk_sums)[starts[i]++];
    return GRADD_OK;
}

gradd_code exchange_sum_squares(struct exchange *exchange, struct engine *engine,
                                const struct work *work, double *sum, gradd_error *error) {
    const struct roster *roster = &exchange->roster;
    uint32_t holders[MAX_RANKS] = {0};
    const uint32_t count = list_holders(roster, holders);
    const uint32_t own = engine->index;
    TRY(buckets_know_tensors(&exchange->buckets, exchange->memory, error));
    if (exchange->gradients.sharded && own == holders[0])
        TRY(add_shards(exchange, engine, work, holders, count, sum, error));
    else if (exchange->gradients.sharded && work->chunk_count)
        engine->type->send(engine, 0, holders[0], engine->next_tag, work->chunk_sums,
                           work->chunk_count * sizeof(double));
    const uint64_t tag = engine->next_tag + 1;
    engine->next_tag += 2;
    exchange->sum_squares = *sum;
    for (uint32_t member = 0; member < roster->count; member++) {
        if (member == holders[0] || holds_all(roster->holding[member]))
            continue;
        if (own == holders[0])
            engine->type->send(engine, 0, member, tag, &exchange->sum_squares, sizeof *sum);
        else if (own == member)
            engine->type->receive(engine, 0, holders[0], tag, &exchange->sum_squares, sizeof *sum);
    }
    TRY(engine->type->finish(engine, 0, error));
    *sum = exchange->sum_squares;
    return GRADD_OK;
}
