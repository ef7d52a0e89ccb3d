#include "daemon/runner/exchange/staged.h"

gradd_code staged_fetch(struct device *device, const struct load *load, gradd_error *error) {
    struct ferry ferry = {device, .to_gpu = false};
    for (const struct load_part *part = load->parts; part < load->parts + load->count; part++) {
        FOR_EACH_SLICE_OF_TENSOR (slice, &device->memory->cuts, part->tensor) {
            if (slice->segment >= device->resident)
                break;
            if (part->ready)
                ferry_add(&ferry, slice, BUFFER_GRADIENT);
            if (part->accumulated)
                ferry_add(&ferry, slice, BUFFER_ACCUMULATOR);
            if (part->staged)
                ferry_add(&ferry, slice, BUFFER_RESIDUAL);
        }
    }
    return ferry_finish(&ferry, error);
}

gradd_code staged_return(struct device *device, const struct load *load, gradd_error *error) {
    struct ferry ferry = {device, .to_gpu = true};
    for (const struct load_part *part = load->parts; part < load->parts + load->count; part++)
        FOR_EACH_SLICE_OF_TENSOR (slice, &device->memory->cuts, part->tensor) {
            if (slice->segment >= device->resident)
                break;
            const struct slice held = memory_held(device->memory, slice);
            ferry_add(&ferry, &held, BUFFER_REDUCED);
            if (part->staged)
                ferry_add(&ferry, slice, BUFFER_STAGED);
        }
    return ferry_finish(&ferry, error);
}

gradd_code staged_carry_weights(struct ferry *ferry, const struct load *load, struct range segments,
                                bool held, gradd_error *error) {
    const struct memory *memory = ferry->device->memory;
    for (const struct load_part *part = load->parts; part < load->parts + load->count; part++) {
        FOR_EACH_SLICE_OF_TENSOR (slice, &memory->cuts, part->tensor) {
            if (!range_overlap(segments, (struct range){slice->segment, 1}).count)
                continue;
            const struct slice own = memory_held(memory, slice);
            struct slice before = *slice;
            struct slice after = own;
            before.count = own.first - slice->first;
            after.first += own.count;
            after.count = slice->count - before.count - own.count;
            ferry_add(ferry, held ? &own : &before, BUFFER_WEIGHTS);
            if (!held)
                ferry_add(ferry, &after, BUFFER_WEIGHTS);
        }
    }
    return ferry_finish(ferry, error);
}

static struct range pooled_segments(const struct device *device) {
    return (struct range){0, device->gpu ? device->memory->cuts.count.segments : 0};
}

gradd_code staged_fetch_weights(struct device *device, const struct load *load, bool just_updated,
                                gradd_error *error) {
    const struct range resident = {0, device->resident};
    return staged_carry_weights(&(struct ferry){device, .to_gpu = false}, load,
                                just_updated ? resident : pooled_segments(device), true, error);
}

gradd_code staged_return_weights(struct device *device, const struct load *load,
                                 gradd_error *error) {
    return staged_carry_weights(&(struct ferry){device, .to_gpu = true}, load,
                                pooled_segments(device), false, error);
}
