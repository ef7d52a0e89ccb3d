#include "daemon/runner/checkpoint/image.h"

#include <endian.h>
#include <string.h>

#include "daemon/runner/paging/pager.h"

enum origin { FROM_HOST, FROM_GPU, FROM_VALUE };

struct source {
    struct span span; /* in the stream */
    enum origin origin;
    uint32_t pattern;
    const char *address;
};

/* One file in the making. Its sources are placed after its header, once the size of that is known.
 */
struct draft {
    struct image *image;
    const struct manifest *manifest;
    json_t *header;
    uint64_t size;
};

static bool add_source(struct draft *draft, struct source source, uint64_t size) {
    struct image *image = draft->image;
    if (image->count == image->room) {
        const uint64_t room = 2 * image->room + 64;
        struct source *sources = reallocarray(image->sources, room, sizeof *sources);
        if (!sources)
            return false;
        image->sources = sources;
        image->room = room;
    }
    source.span = (struct span){draft->size, size};
    image->sources[image->count++] = source;
    draft->size += size;
    return true;
}

/* A piece may have only the held part of its slice. */
static uint64_t order_of(const struct slice *slice) {
    return (uint64_t)slice->tensor << 32 | slice->segment;
}

static int compare_slices(const void *slice, const void *piece) {
    const uint64_t other = order_of(((const struct piece *)piece)->slice);
    return (order_of(slice) > other) - (order_of(slice) < other);
}

static bool is_owed(const struct device *device, const struct slice *slice) {
    const struct pieces *updated = &device->work->on_cpu;
    return device->owes_weights &&
           bsearch(slice, updated->all, updated->count, sizeof *updated->all, compare_slices);
}

static struct source pooled_source(const struct device *device, const struct slice *slice,
                                   enum buffer buffer) {
    const struct memory *memory = device->memory;
    const struct tensor_record *tensor = &memory->control->tensors[slice->tensor];
    const bool on_gpu =
        buffer == BUFFER_WEIGHTS ? !is_owed(device, slice) : slice->segment < device->resident;
    if (on_gpu) { /* state that was asked for since the last move has no place yet, and is zero */
        const char *address = device_buffers(device, slice).at[buffer];
        return (struct source){.origin = address ? FROM_GPU : FROM_VALUE, .address = address};
    }
    if (buffer == BUFFER_WEIGHTS || slice->segment < device->placed)
        return (struct source){.address = memory_at(memory, tensor, buffer, slice->first)};
    return (struct source){
        .origin = FROM_VALUE,
        .pattern = memory_first_pattern(memory, tensor, buffer),
    };
}

/* Takes `shape`. The entry is of the file's next `size` bytes. */
static bool add_entry(struct draft *draft, const char *key, const char *dtype, json_t *shape,
                      uint64_t size) {
    const uint64_t end = draft->size + size;
    json_t *entry = json_pack("{ss so s[II]}", "dtype", dtype, "shape", shape, "data_offsets",
                              (json_int_t)draft->size, (json_int_t)end);
    return json_object_set_new(draft->header, key, entry) == 0;
}

/* As the buffer lies in memory. */
static json_t *shape_of(const struct job_control *control, uint32_t index, enum buffer buffer) {
    if (buffer_is_count(buffer))
        return json_array();
    const struct tensor_record *tensor = &control->tensors[index];
    const uint64_t elements = buffer_range(tensor, buffer).count;
    if (buffer >= BUFFER_SCALES || elements != tensor->elements)
        return json_pack("[I]", (json_int_t)buffer_length(buffer, elements));
    const struct tensor_label *label = &control->labels[index];
    json_auto_t *shape = json_array();
    for (uint64_t i = 0; i < label->dimensions; i++)
        if (json_array_append_new(shape, json_integer((json_int_t)label->shape[label->order[i]])))
            return NULL;
    return json_incref(shape);
}

static bool add_array(struct draft *draft, uint32_t index, enum buffer buffer) {
    const struct device *device = draft->image->device;
    const struct memory *memory = device->memory;
    const struct tensor_record *tensor = &memory->control->tensors[index];
    if (tensor->home != HOME_POOL || buffer_is_count(buffer) ||
        buffer_stays_on_host(tensor, buffer))
        return add_source(draft, (struct source){.address = memory_at(memory, tensor, buffer, 0)},
                          buffer_size(tensor, buffer));
    FOR_EACH_SLICE_OF_TENSOR (whole, &memory->cuts, index) {
        const struct slice held = memory_held(memory, whole);
        const struct slice *slice = buffer_is_held(buffer) ? &held : whole;
        if (!add_source(draft, pooled_source(device, slice, buffer),
                        buffer_offset(tensor, buffer, slice->count)))
            return false;
    }
    return true;
}

static bool add_buffer(struct draft *draft, uint32_t index, enum buffer buffer) {
    const struct memory *memory = draft->image->device->memory;
    const struct tensor_record *tensor = &memory->control->tensors[index];
    return add_entry(
               draft,
               manifest_key(draft->manifest, index, buffer_name(memory->rule, tensor, buffer)),
               buffer_dtype(tensor, buffer), shape_of(memory->control, index, buffer),
               buffer_size(tensor, buffer)) &&
           add_array(draft, index, buffer);
}

/* The widest elements come first, so that all are aligned without the gaps that safetensors bans.
 */
static bool add_buffers(struct draft *draft, enum data_file file) {
    const struct tensor_record *tensors = draft->image->device->memory->control->tensors;
    for (uint64_t width = sizeof(double); width > 0; width /= 2)
        for (uint32_t i = 0; i < json_array_size(draft->manifest->tensors); i++)
            for (enum buffer buffer = 0; buffer < BUFFER_COUNT; buffer++)
                if (buffer_file(buffer) == file && buffer_is_saved(&tensors[i], buffer) &&
                    buffer_element_size(&tensors[i], buffer) == width &&
                    !add_buffer(draft, i, buffer))
                    return false;
    const uint64_t record = draft->manifest->record.size;
    return file != STATE_FILE ||
           add_entry(draft, RECORD_KEY, "U8", json_pack("[I]", (json_int_t)record), record);
}

/* Its length, and then its JSON, padded to a cache line. */
static char *encode_header(const json_t *header, uint64_t *size) {
    AUTO_FREE char *text = json_dumps(header, JSON_COMPACT);
    if (!text)
        return NULL;
    const size_t length = strlen(text);
    *size = round_up(sizeof(uint64_t) + length, 64);
    const uint64_t prefix = htole64(*size - sizeof prefix);
    char *bytes = malloc(*size + 1);
    if (bytes) {
        char *end = stpcpy(mempcpy(bytes, &prefix, sizeof prefix), text);
        memset(end, ' ', (size_t)(bytes + *size - end));
    }
    return bytes;
}

static bool add_file(struct image *image, const struct manifest *manifest, enum data_file file,
                     uint64_t start) {
    /* Transformers refuses a file without this. */
    json_auto_t *header = json_pack("{s{ss}}", "__metadata__", "format", "pt");
    struct draft draft = {image, manifest, header, 0};
    const uint64_t first = image->count;
    uint64_t header_size;
    if (!add_source(&draft, (struct source){0}, 0) || !add_buffers(&draft, file) ||
        !(image->headers[file] = encode_header(header, &header_size)))
        return false;
    image->sources[first] = (struct source){{start, header_size}, .address = image->headers[file]};
    for (uint64_t i = first + 1; i < image->count; i++)
        image->sources[i].span.offset += start + header_size;
    image->files[file] = (struct span){start, header_size + draft.size};
    return true;
}

gradd_code image_make(struct image *out, struct device *device, const struct manifest *manifest,
                      gradd_error *error) {
    *out = (struct image){.device = device};
    if (!add_file(out, manifest, WEIGHTS_FILE, 0) ||
        !add_file(out, manifest, STATE_FILE, image_blocks_through(out, WEIGHTS_FILE) * BLOCK_SIZE))
        return FAIL_NO_MEMORY(error);
    return GRADD_OK;
}

void image_free(struct image *image) {
    for (enum data_file file = 0; file < DATA_FILES; file++)
        free(image->headers[file]);
    free(image->sources);
    *image = (struct image){0};
}

static const struct source *first_ending_after(const struct image *image, uint64_t offset) {
    uint64_t low = 0;
    for (uint64_t high = image->count; low < high;) {
        const uint64_t middle = (low + high) / 2;
        const struct span span = image->sources[middle].span;
        if (span.offset + span.size > offset)
            high = middle;
        else
            low = middle + 1;
    }
    return image->sources + low;
}

static gradd_code copy(const struct image *image, struct span bytes, char *out,
                       gradd_error *error) {
    const struct device *device = image->device;
    const uint64_t begin = bytes.offset;
    const uint64_t end = begin + bytes.size;
    bool downloaded = false;
    for (const struct source *source = first_ending_after(image, begin);
         source < image->sources + image->count && source->span.offset < end; source++) {
        const uint64_t from = max_u64(begin, source->span.offset);
        const uint64_t size = min_u64(end, source->span.offset + source->span.size) - from;
        const uint64_t skipped = from - source->span.offset;
        char *to = out + (from - begin);
        if (source->origin == FROM_VALUE)
            memory_fill(to, source->pattern, size);
        else if (source->origin == FROM_GPU)
            gpu_download(device->gpu, device->stream, to, source->address + skipped, size);
        else if (!pager_read(device->memory->pager, to, source->address + skipped, size))
            return pager_settle(device->memory->pager, error);
        downloaded |= source->origin == FROM_GPU;
    }
    if (!downloaded)
        return GRADD_OK;
    gpu_stream_finish(device->gpu, device->stream);
    return gpu_check(device->gpu, error);
}

gradd_code image_copy_block(const struct image *image, uint64_t block, char *out,
                            gradd_error *error) {
    return copy(image, (struct span){block * BLOCK_SIZE, BLOCK_SIZE}, out, error);
}

gradd_code image_read_array(struct device *device, uint32_t tensor, enum buffer buffer,
                            struct span bytes, char *out, gradd_error *error) {
    __attribute__((cleanup(image_free))) struct image image = {.device = device};
    if (!add_array(&(struct draft){.image = &image}, tensor, buffer))
        return FAIL_NO_MEMORY(error);
    return copy(&image, bytes, out, error);
}
