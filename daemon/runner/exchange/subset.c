#include "daemon/runner/exchange/subset.h"

static void send_to(struct engine *engine, unsigned batch, uint32_t to, uint64_t tag,
                    const void *data, size_t size) {
    const struct subset *own = (const struct subset *)engine;
    own->whole->type->send(own->whole, batch, own->members[to], tag, data, size);
}

static void receive_from(struct engine *engine, unsigned batch, uint32_t from, uint64_t tag,
                         void *data, size_t size) {
    const struct subset *own = (const struct subset *)engine;
    own->whole->type->receive(own->whole, batch, own->members[from], tag, data, size);
}

static gradd_code finish(struct engine *engine, unsigned batch, gradd_error *error) {
    const struct subset *own = (const struct subset *)engine;
    return own->whole->type->finish(own->whole, batch, error);
}

void subset_open(struct subset *out, struct engine *whole, const uint32_t *members, uint32_t count,
                 uint32_t label) {
    static const struct engine_type type = {
        .send = send_to, .receive = receive_from, .finish = finish};
    /* One exchange takes 2^32 tags. */
    *out = (struct subset){
        {.type = &type, .count = count, .next_tag = (uint64_t)label << 32}, whole, members};
    for (uint32_t i = 0; i < count; i++) {
        if (members[i] == whole->index)
            out->engine.index = i;
        out->engine.near[i] = whole->near[members[i]];
    }
}
