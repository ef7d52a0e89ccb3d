#include "daemon/runner/checkpoint/supply.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "common/relay.h"
#include "daemon/runner/checkpoint/input.h"
#include "daemon/runner/checkpoint/matching.h"

/* In place of a tensor's number: the holding itself, whose elements are its fractions. */
#define THE_HOLDING UINT32_MAX

gradd_code supply_open(struct supply *out, struct device *device, const char *path,
                       gradd_error *error) {
    *out = (struct supply){.base.state = SUPPLIER_OPEN};
    return saved_open(&out->base.saved, device, path, error);
}

static void close_supplier(struct supplier *supplier) {
    if (supplier->state != SUPPLIER_UNOPENED)
        saved_close(&supplier->saved);
    free(supplier->taken);
    for (enum data_file file = 0; file < DATA_FILES; file++)
        free(supplier->targets[file].all);
}

void supply_close(struct supply *supply) {
    close_supplier(&supply->base);
    for (size_t i = 0; supply->others && i < supply->set.count; i++)
        close_supplier(&supply->others[i]);
    free(supply->others);
    set_free(&supply->set);
}

static gradd_code list_others(struct supply *supply, gradd_error *error) {
    const struct saved *base = &supply->base.saved;
    if (supply->others || path_is_of_copy(base->path)) /* which has nothing beside it */
        return GRADD_OK;
    AUTO_FREE char *parent = realpath(base->path, NULL);
    if (parent)
        *strrchr(parent, '/') = '\0';
    AUTO_CLOSE const int fd = openat(base->directory, "..", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (!parent || fd < 0 || !set_list(fd, &base->manifest, &supply->set))
        return input_unreadable(base->path, "..", error);
    if (!(supply->others = calloc(supply->set.count + 1, sizeof *supply->others)))
        return FAIL_NO_MEMORY(error);
    for (size_t i = 0; i < supply->set.count; i++)
        (void)snprintf(supply->others[i].path, PATH_MAX, "%s/%s", parent,
                       supply->set.all[i].entry.name);
    return GRADD_OK;
}

static struct range range_of(const struct saved *saved, uint32_t tensor) {
    const struct holding holding = saved->manifest.author.holding;
    if (tensor == THE_HOLDING)
        return range_between(holding.begin, holding.end);
    return manifest_held(&saved->manifest, tensor,
                         saved->device->memory->control->tensors[tensor].elements);
}

static bool has_element(const struct saved *saved, uint32_t tensor, uint64_t element) {
    const struct range range = range_of(saved, tensor);
    return element >= range.first && element - range.first < range.count;
}

/* It is read only as far as it takes to tell. */
static bool can_give(struct supply *supply, struct supplier *other, uint32_t tensor,
                     uint64_t element) {
    struct saved *saved = &other->saved;
    gradd_error *damage = &supply->damage;
    if (other->state == SUPPLIER_UNOPENED) {
        const bool opened =
            saved_open(saved, supply->base.saved.device, other->path, damage) == GRADD_OK;
        other->state = opened ? SUPPLIER_OPEN : SUPPLIER_UNUSABLE;
    }
    if (other->state == SUPPLIER_UNUSABLE || !has_element(saved, tensor, element))
        return false;
    if (other->state == SUPPLIER_OPEN) {
        const bool whole =
            (tensor == THE_HOLDING || match_job(saved, damage) == GRADD_OK) &&
            saved_verify_file(saved, STATE_FILE, tensor != THE_HOLDING, damage) == GRADD_OK;
        other->state = whole ? SUPPLIER_VERIFIED : SUPPLIER_UNUSABLE;
    }
    return other->state == SUPPLIER_VERIFIED;
}

static gradd_code name_missing(const struct supply *supply, gradd_error *error) {
    const struct saved *base = &supply->base.saved;
    bool present[MAX_RANKS] = {false};
    present[base->manifest.author.rank] = true;
    for (size_t i = 0; i < supply->set.count; i++)
        present[supply->set.all[i].author.rank] = true;
    char ranks[128] = "";
    size_t length = 0;
    for (uint32_t rank = 0; rank < base->manifest.author.world_size && length < 100; rank++)
        if (!present[rank])
            length += (size_t)sprintf(ranks + length, "%s rank %u", length ? "," : "", rank);
    return FAIL(error, GRADD_INVALID_ARGUMENT,
                "%.600s has only rank %u's part of the state, and beside it there is no checkpoint "
                "of step %" PRIu64 " from%s",
                base->path, base->manifest.author.rank, base->manifest.progress.completed_steps,
                length ? ranks : " a rank that held the rest");
}

static gradd_code find_supplier(struct supply *supply, uint32_t tensor, uint64_t element,
                                struct supplier **out, gradd_error *error) {
    *out = &supply->base;
    if (has_element(&supply->base.saved, tensor, element))
        return GRADD_OK;
    TRY(list_others(supply, error));
    for (size_t i = 0; supply->others && i < supply->set.count; i++) {
        *out = &supply->others[i];
        if (holds_any(supply->set.all[i].author.holding) && can_give(supply, *out, tensor, element))
            return GRADD_OK;
    }
    if (supply->damage.code != GRADD_OK)
        return FAIL(error, supply->damage.code, "%s", supply->damage.message);
    return name_missing(supply, error);
}

static gradd_code cover(struct supply *supply, uint32_t tensor, struct range wanted,
                        gradd_error *error) {
    const uint32_t tensors = job_tensor_count(supply->base.saved.device->memory->control);
    while (wanted.count) {
        struct supplier *supplier;
        TRY(find_supplier(supply, tensor, wanted.first, &supplier, error));
        const struct range given = range_overlap(wanted, range_of(&supplier->saved, tensor));
        wanted = (struct range){wanted.first + given.count, wanted.count - given.count};
        if (tensor == THE_HOLDING)
            continue;
        if (!supplier->taken && !(supplier->taken = calloc(tensors + 1, sizeof *supplier->taken)))
            return FAIL_NO_MEMORY(error);
        supplier->taken[tensor] = given;
    }
    return GRADD_OK;
}

gradd_code supply_check(struct supply *supply, struct holding holding, gradd_error *error) {
    return cover(supply, THE_HOLDING, range_between(holding.begin, holding.end), error);
}

struct holding supply_extent(struct supply *supply) {
    gradd_error ignored;
    return cover(supply, THE_HOLDING, (struct range){0, WHOLE_HOLDING}, &ignored) == GRADD_OK
               ? (struct holding){0, WHOLE_HOLDING}
               : supply->base.saved.manifest.author.holding;
}

gradd_code supply_plan(struct supply *supply, gradd_error *error) {
    struct supplier *base = &supply->base;
    const struct job_control *control = base->saved.device->memory->control;
    for (uint32_t i = 0; i < job_tensor_count(control); i++)
        TRY(cover(supply, i, buffer_range(&control->tensors[i], BUFFER_SLOT), error));
    const struct manifest *keys = &base->saved.manifest;
    for (enum data_file file = 0; file < DATA_FILES; file++)
        TRY(match_file(&base->saved, file, (struct share){keys, base->taken}, &base->targets[file],
                       error));
    for (size_t i = 0; i < supply->set.count; i++) {
        struct supplier *other = &supply->others[i];
        if (other->taken)
            TRY(match_file(&other->saved, STATE_FILE, (struct share){keys, other->taken},
                           &other->targets[STATE_FILE], error));
    }
    return GRADD_OK;
}
