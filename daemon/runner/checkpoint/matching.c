#include "daemon/runner/checkpoint/matching.h"

#include <float.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "daemon/runner/checkpoint/input.h"

#define DIFFERS(error, ...) FAIL((error), GRADD_INVALID_ARGUMENT, __VA_ARGS__)

static gradd_code compare_description(const struct job_control *control, uint32_t index,
                                      const json_t *saved, gradd_error *error) {
    json_auto_t *own = manifest_describe_tensor(control, index);
    if (!own)
        return FAIL_NO_MEMORY(error);
    const char *key;
    const json_t *value;
    json_object_foreach(own, key, value) {
        const json_t *other = json_object_get(saved, key);
        if (json_equal(value, other))
            continue;
        AUTO_FREE char *is = json_dumps(value, JSON_ENCODE_ANY);
        AUTO_FREE char *was = json_dumps(other, JSON_ENCODE_ANY);
        return DIFFERS(error, "tensor %u (\"%s\") has the %s %s, but had %.260s", index,
                       control->labels[index].name, key, is ? is : "none", was ? was : "none");
    }
    return GRADD_OK;
}

static bool can_take(const struct memory *memory, const struct tensor_record *tensor,
                     const char *name) {
    for (enum buffer buffer = 0; buffer < BUFFER_COUNT; buffer++) {
        const char *own = buffer_name(memory->rule, tensor, buffer);
        /* Between windows an accumulator holds nothing, and within one the job has it. */
        if (own && strcmp(own, name) == 0)
            return buffer_is_saved(tensor, buffer) || buffer_is_for_accumulation(buffer);
    }
    return false;
}

static gradd_code compare_tensor(const struct memory *memory, uint32_t index, const json_t *saved,
                                 gradd_error *error) {
    TRY(compare_description(memory->control, index, saved, error));
    const char *name = memory->control->labels[index].name;
    json_t *buffers = json_object_get(saved, "buffers");
    if (!json_object_get(buffers, "weights"))
        return DIFFERS(error, "\"%s\" had no weights", name);
    if (json_object_get(buffers, "residual") && !memory->config.sparse.enabled &&
        !team_keeps_residuals(&memory->config.team))
        return DIFFERS(
            error, "\"%s\" had a residual, but sparse.enabled is false and nothing is compressed",
            name);
    const json_t *threshold = json_object_get(saved, THRESHOLD_KEY);
    if (threshold && !(json_is_number(threshold) && json_number_value(threshold) >= 0 &&
                       json_number_value(threshold) <= FLT_MAX))
        return DIFFERS(error, "the threshold of \"%s\" is damaged", name);
    const char *buffer;
    const json_t *key;
    json_object_foreach(buffers, buffer, key) {
        if (!json_is_string(key) || !can_take(memory, &memory->control->tensors[index], buffer))
            return DIFFERS(error, "\"%s\" had a %.64s, which its group does not use now", name,
                           buffer);
    }
    const struct rule *rule = memory->rule;
    for (unsigned s = 0; s < RULE_MAX_SLOTS && memory->config.state_format == STATE_INT8; s++)
        if (rule->slots[s] &&
            !json_object_get(buffers, rule->slots[s]) != !json_object_get(buffers, rule->scales[s]))
            return DIFFERS(error, "\"%s\" had only one of %s and %s", name, rule->slots[s],
                           rule->scales[s]);
    return GRADD_OK;
}

static gradd_code compare(const struct memory *memory, const struct manifest *manifest,
                          gradd_error *error) {
    if (strcmp(manifest->rule, memory->rule->name) != 0)
        return DIFFERS(error, "the rule is %s, but was %.64s", memory->rule->name, manifest->rule);
    const char *state = state_format_name((enum state_format)memory->config.state_format);
    if (strcmp(manifest->state, state) != 0)
        return DIFFERS(error,
                       "precision.state is \"%s\", but was \"%.64s\" (only state_dict() converts "
                       "between them)",
                       state, manifest->state);
    if (manifest->progress.accumulated_steps &&
        manifest->accumulation_steps != memory->config.accumulation_steps)
        return DIFFERS(error,
                       "accumulation_steps is %" PRIu64 ", but it had accumulated %u of %" PRIu64,
                       memory->config.accumulation_steps, manifest->progress.accumulated_steps,
                       manifest->accumulation_steps);
    const uint32_t count = job_tensor_count(memory->control);
    const size_t saved_count = json_array_size(manifest->tensors);
    for (uint32_t i = 0; i < count && i < saved_count; i++)
        TRY(compare_tensor(memory, i, json_array_get(manifest->tensors, i), error));
    if (count > saved_count)
        return DIFFERS(error, "\"%s\" is new", memory->control->labels[saved_count].name);
    if (count == saved_count)
        return GRADD_OK;
    const char *name =
        json_string_value(json_object_get(json_array_get(manifest->tensors, count), "name"));
    return DIFFERS(error, "\"%.255s\" is missing", name ? name : "");
}

gradd_code match_job(const struct saved *saved, gradd_error *error) {
    const gradd_code code = compare(saved->device->memory, &saved->manifest, error);
    if (code != GRADD_INVALID_ARGUMENT)
        return code;
    return DIFFERS(error,
                   "cannot load %.300s: %.640s; make the job as it was, or use another checkpoint",
                   saved->path, error->message);
}

struct header {
    const struct saved *saved;
    enum data_file file;
    json_t *entries;
    uint64_t start;
};

static void free_header(struct header *header) { json_decref(header->entries); }
#define AUTO_HEADER __attribute__((cleanup(free_header)))

static gradd_code locate(const struct header *header, const char *key, const char *dtype,
                         uint64_t size, struct span *out, gradd_error *error) {
    const uint64_t data_size = header->saved->manifest.files[header->file].size - header->start;
    const char *found;
    json_int_t begin;
    json_int_t end;
    if (json_unpack(json_object_get(header->entries, key), "{ss s[II!]}", "dtype", &found,
                    "data_offsets", &begin, &end) == 0 &&
        strcmp(found, dtype) == 0 && begin >= 0 && begin <= end && (uint64_t)end <= data_size &&
        (uint64_t)(end - begin) == size) {
        *out = (struct span){header->start + (uint64_t)begin, size};
        return GRADD_OK;
    }
    char how[384];
    (void)snprintf(how, sizeof how, "it has no \"%.300s\" of %" PRIu64 " bytes of %s", key, size,
                   dtype);
    return input_damaged(header->saved->path, data_file_name(header->file), how, error);
}

static gradd_code add_target(const struct header *header, uint32_t index, enum buffer buffer,
                             struct share share, struct targets *targets, gradd_error *error) {
    const struct device *device = header->saved->device;
    const struct memory *memory = device->memory;
    const struct tensor_record *tensor = &memory->control->tensors[index];
    if (buffer_file(buffer) != header->file || !buffer_is_saved(tensor, buffer))
        return GRADD_OK;
    const struct manifest *manifest = &header->saved->manifest;
    const char *key = manifest_key(share.base, index, buffer_name(memory->rule, tensor, buffer));
    const bool is_held = buffer_is_held(buffer);
    const struct range taken = is_held && share.taken ? share.taken[index] : (struct range){0};
    if (!key || (is_held ? !taken.count : manifest != share.base))
        return GRADD_OK;
    const struct range stored = manifest_held(manifest, index, tensor->elements);
    struct target *target = &targets->all[targets->count];
    TRY(locate(header, key, buffer_dtype(tensor, buffer),
               is_held ? buffer_offset(tensor, buffer, stored.count) : buffer_size(tensor, buffer),
               &target->span, error));
    if (is_held) {
        target->span.offset += buffer_offset(tensor, buffer, taken.first - stored.first);
        target->span.size = buffer_offset(tensor, buffer, taken.count);
    }
    target->on_gpu = buffer == BUFFER_WEIGHTS && tensor->home == HOME_POOL;
    target->address = target->on_gpu ? device->shared[tensor->extent][REGION_WEIGHTS].base +
                                           tensor->offset[BUFFER_WEIGHTS]
                                     : memory_at(memory, tensor, buffer, taken.first);
    targets->count += target->span.size != 0;
    return GRADD_OK;
}

static int compare_offsets(const void *first, const void *second) {
    const uint64_t a = ((const struct target *)first)->span.offset;
    const uint64_t b = ((const struct target *)second)->span.offset;
    return (a > b) - (a < b);
}

gradd_code match_file(const struct saved *saved, enum data_file file, struct share share,
                      struct targets *out, gradd_error *error) {
    const uint32_t count = job_tensor_count(saved->device->memory->control);
    *out = (struct targets){calloc((size_t)count * BUFFER_COUNT + 1, sizeof *out->all), 0};
    if (!out->all)
        return FAIL_NO_MEMORY(error);
    AUTO_HEADER struct header header = {.saved = saved, .file = file};
    TRY(saved_header(saved, file, &header.entries, &header.start, error));
    for (uint32_t i = 0; i < count; i++)
        for (enum buffer buffer = 0; buffer < BUFFER_COUNT; buffer++)
            TRY(add_target(&header, i, buffer, share, out, error));
    qsort(out->all, out->count, sizeof *out->all, compare_offsets);
    for (size_t i = 1; i < out->count; i++)
        if (out->all[i].span.offset < out->all[i - 1].span.offset + out->all[i - 1].span.size)
            return input_damaged(saved->path, data_file_name(file), "its tensors overlap", error);
    return GRADD_OK;
}

gradd_code match_record(const struct saved *saved, struct span *out, gradd_error *error) {
    AUTO_HEADER struct header header = {.saved = saved, .file = STATE_FILE};
    TRY(saved_header(saved, STATE_FILE, &header.entries, &header.start, error));
    return locate(&header, RECORD_KEY, "U8", saved->manifest.record.size, out, error);
}
