#include "daemon/runner/exchange/own.h"

#include <string.h>
#include <xxhash.h>

#include "daemon/runner/paging/pager.h"

/* The same hash in the widest vectors, which only some builds of the library have. */
XXH64_hash_t XXH3_64bits_withSeed_dispatch(const void *data, size_t size, XXH64_hash_t seed)
    __attribute__((weak));

static uint64_t print_chunk(const void *bytes, uint64_t size, enum buffer buffer,
                            uint64_t element) {
    return (XXH3_64bits_withSeed_dispatch ? XXH3_64bits_withSeed_dispatch
                                          : XXH3_64bits_withSeed)(bytes, size, element + buffer);
}

/* Returns the bytes. */
static uint64_t copy_chunk(const struct memory *memory, const struct load_part *part,
                           enum buffer buffer, struct range chunk, void *out) {
    const struct tensor_record *tensor = part_tensor(memory, part);
    const uint64_t size = buffer_offset(tensor, buffer, chunk.count);
    const void *own = memory_at(memory, tensor, buffer, chunk.first);
    if (buffer_region(buffer) == REGION_STATE)
        pager_read(memory->pager, out, own, size);
    else
        memcpy(out, own, size);
    return size;
}

uint64_t gradient_print(const struct memory *memory, const struct load_part *part) {
    const struct tensor_record *tensor = part_tensor(memory, part);
    uint64_t print = 0;
    FOR_EACH_CHUNK_IN (chunk, range_between(part->first, tensor->elements)) {
        float copy[CHUNK_ELEMENTS];
        if (part->accumulated)
            print += print_chunk(copy, copy_chunk(memory, part, BUFFER_ACCUMULATOR, chunk, copy),
                                 BUFFER_ACCUMULATOR, chunk.first);
        if (part->staged)
            print += print_chunk(copy, copy_chunk(memory, part, BUFFER_RESIDUAL, chunk, copy),
                                 BUFFER_RESIDUAL, chunk.first);
        if (part->ready)
            print += print_chunk(memory_at(memory, tensor, BUFFER_GRADIENT, chunk.first),
                                 buffer_offset(tensor, BUFFER_GRADIENT, chunk.count),
                                 BUFFER_GRADIENT, chunk.first);
    }
    return print;
}

static void read_chunk(const struct own *own, const struct load_part *part, enum buffer buffer,
                       struct range chunk, void *out) {
    const uint64_t size = copy_chunk(own->memory, part, buffer, chunk, out);
    if (own->load->prints)
        own->load->prints[part->tensor] += print_chunk(out, size, buffer, chunk.first);
}

void own_pack(const struct own *own, const struct load_part *part, struct range chunk, void *out) {
    if (part->accumulated)
        read_chunk(own, part, BUFFER_ACCUMULATOR, chunk, out);
    if (part->ready && own_sends_sums(own->memory)) {
        float values[CHUNK_ELEMENTS];
        read_chunk(own, part, BUFFER_GRADIENT, chunk, values);
        const struct gradient gradient = {values, part->accumulated ? out : NULL,
                                          part_tensor(own->memory, part)->gradient_dtype,
                                          own->load->unscales[own->index]};
        kernel_accumulate(own->isa, &gradient, out, chunk.count);
    } else if (part->ready) {
        read_chunk(own, part, BUFFER_GRADIENT, chunk, out);
    } else if (!part->accumulated) {
        memset(out, 0, chunk.count * dtype_size(own_dtype(own->memory, part)));
    }
}

void own_stage(const struct own *own) {
    const struct memory *memory = own->memory;
    const struct load *load = own->load;
    const float decay = (float)memory->config.team.compression.residual_decay;
    for (const struct load_part *part = load->parts; part < load->parts + load->count; part++) {
        const struct tensor_record *tensor = part_tensor(memory, part);
        FOR_EACH_CHUNK_IN (chunk, range_between(part->first, part->staged ? tensor->elements : 0)) {
            float values[CHUNK_ELEMENTS];
            float residual[CHUNK_ELEMENTS];
            own_pack(own, part, chunk, values);
            read_chunk(own, part, BUFFER_RESIDUAL, chunk, residual);
            if (decay != 1)
                kernel_accumulate(own->isa, &(struct gradient){residual, NULL, DTYPE_F32, decay},
                                  residual, chunk.count);
            const struct gradient term = {values, residual, own_dtype(memory, part),
                                          own_scale(own, own->index)};
            kernel_accumulate(own->isa, &term,
                              memory_at(memory, tensor, BUFFER_STAGED, chunk.first), chunk.count);
        }
    }
}

bool gradient_looks_sparse(const struct memory *memory, uint32_t index) {
    const struct tensor_record *tensor = &memory->control->tensors[index];
    const bool pooled = tensor->home == HOME_POOL;
    if (!gradient_is_sampled(memory->control, index) || (pooled && !memory->gradient_samples))
        return false;
    unsigned zeros = 0;
    for (uint64_t i = 0; i < GRADIENT_SAMPLES; i++) {
        uint32_t bits =
            pooled ? memory->gradient_samples[(uint64_t)index * GRADIENT_SAMPLES + i] : 0;
        if (!pooled)
            memcpy(&bits, memory_at(memory, tensor, BUFFER_GRADIENT, gradient_sample(tensor, i)),
                   dtype_size(tensor->gradient_dtype));
        zeros += bits == 0;
    }
    return 2 * zeros >= GRADIENT_SAMPLES;
}
