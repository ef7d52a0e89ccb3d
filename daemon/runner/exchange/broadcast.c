#include "daemon/runner/exchange/reduce.h"

/* Each member passes a piece on while it gets the next. */
gradd_code broadcast_tensor(struct engine *engine, const struct memory *memory, uint32_t index,
                            gradd_error *error) {
    const struct tensor_record *tensor = &memory->control->tensors[index];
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
    return GRADD_OK;
}

gradd_code broadcast_weights(struct engine *engine, const struct memory *memory, uint32_t first,
                             gradd_error *error) {
    for (uint32_t i = first; i < memory->cuts.count.tensors; i++)
        TRY(broadcast_tensor(engine, memory, i, error));
    return engine->type->finish(engine, 0, error);
}
