#include "client/lib/layout.h"

#include <string.h>

struct declaration {
    uint32_t first_tensor;
    const Gradd__V1__Declared *message;
    struct wire_arena arena;
    gradd_mapping *mappings[REGION_COUNT];
};

static void free_declaration(struct declaration *declaration) {
    for (enum region region = 0; region < REGION_COUNT; region++) {
        if (declaration->mappings[region])
            mapping_leave(declaration->mappings[region], region != REGION_STATE);
    }
    wire_arena_free(&declaration->arena);
}

void layout_init(struct layout *layout) { *layout = (struct layout){.fds = {-1, -1, -1}}; }

void layout_free(struct layout *layout) {
    for (size_t i = 0; i < layout->declaration_count; i++)
        free_declaration(&layout->declarations[i]);
    free(layout->declarations);
    for (enum region region = 0; region < REGION_COUNT; region++)
        cleanup_close(&layout->fds[region]);
    layout_init(layout);
}

gradd_code layout_add(struct layout *layout, const Gradd__V1__Declared *declared,
                      struct wire_arena *arena, gradd_error *error) {
    if (declared->n_tensors == 0)
        return GRADD_OK;
    if (declared->n_extents < REGION_COUNT)
        return FAIL(error, GRADD_INTERNAL, "the daemon did not say where the tensors lie");
    struct declaration *all =
        reallocarray(layout->declarations, layout->declaration_count + 1, sizeof *all);
    if (!all)
        return FAIL_NO_MEMORY(error);
    layout->declarations = all;
    struct declaration *added = &all[layout->declaration_count];
    *added = (struct declaration){.first_tensor = layout->tensor_count, .message = declared};
    for (enum region region = 0; region < REGION_COUNT && layout->fds[region] >= 0; region++) {
        const struct span span = {declared->extents[region]->offset,
                                  declared->extents[region]->size};
        const gradd_code code =
            mapping_of_file(layout->fds[region], span, &added->mappings[region], error);
        if (code != GRADD_OK) {
            free_declaration(added);
            return code;
        }
    }
    added->arena = *arena;
    *arena = (struct wire_arena){0};
    layout->declaration_count++;
    layout->tensor_count += (uint32_t)declared->n_tensors;
    return GRADD_OK;
}

void *layout_state_at(const struct layout *layout, struct span span) {
    for (size_t i = 0; i < layout->declaration_count; i++) {
        const gradd_mapping *mapping = layout->declarations[i].mappings[REGION_STATE];
        const uint64_t start = span.offset - mapping->span.offset;
        if (start < mapping->span.size && span.size <= mapping->span.size - start)
            return mapping->base + start;
    }
    return NULL;
}

gradd_code layout_find(const struct layout *layout, uint32_t tensor, const char *name,
                       gradd_buffer *out, gradd_error *error) {
    if (tensor >= layout->tensor_count)
        return FAIL(error, GRADD_INVALID_ARGUMENT,
                    "there is no tensor %u: the job has %u, numbered from 0; declare it first",
                    tensor, layout->tensor_count);
    const struct declaration *declaration = &layout->declarations[layout->declaration_count - 1];
    while (declaration->first_tensor > tensor)
        declaration--;
    const Gradd__V1__TensorLayout *buffers =
        declaration->message->tensors[tensor - declaration->first_tensor];
    for (size_t i = 0; i < buffers->n_buffers; i++) {
        const Gradd__V1__Buffer *buffer = buffers->buffers[i];
        if (strcmp(buffer->name, name) != 0 || (unsigned)buffer->region >= REGION_COUNT)
            continue;
        gradd_mapping *mapping = declaration->mappings[buffer->region];
        *out = (gradd_buffer){
            .data = mapping ? mapping_at(mapping, buffer->offset) : NULL,
            .size = buffer->size,
            .dtype = (gradd_dtype)buffer->dtype,
            .fd = layout->fds[buffer->region],
            .offset = buffer->offset,
            .mapping = mapping,
            .held_first = buffers->held_first,
            .held_count = buffers->held_count,
        };
        return GRADD_OK;
    }
    return FAIL(error, GRADD_NOT_FOUND,
                "tensor %u has no buffer \"%.64s\"; gradd.proto lists those that it can have",
                tensor, name);
}
