#include "daemon/runner/team/offers.h"

#include <string.h>

#include "common/util.h"

void offers_take(struct offers *offers, uint32_t rank, const void *data, size_t size) {
    struct offer head;
    if (size < sizeof head)
        return;
    memcpy(&head, data, sizeof head);
    if (head.rounds != offers->rounds || head.tensor_count > MAX_TENSORS ||
        size != sizeof head + (head.final ? 0 : tensor_bits_size(head.tensor_count)))
        return;
    offers_withdraw(offers, rank);
    if ((offers->of[rank] = malloc(size)))
        memcpy(offers->of[rank], data, size);
}

void offers_withdraw(struct offers *offers, uint32_t rank) {
    free(offers->of[rank]);
    offers->of[rank] = NULL;
}

/* If all are in their step, that exchanges what is left. */
static bool may_have_round(const struct offers *offers, const uint32_t *ranks, uint32_t count) {
    const struct offer *first = offers->of[ranks[0]];
    bool any_early = false;
    for (uint32_t i = 0; i < count; i++) {
        const struct offer *offer = offers->of[ranks[i]];
        if (!first || !offer || offer->step != first->step ||
            offer->tensor_count != first->tensor_count)
            return false;
        any_early |= !offer->final;
    }
    return any_early;
}

void *offers_match(struct offers *offers, const uint32_t *ranks, uint32_t count, size_t *size) {
    if (!may_have_round(offers, ranks, count))
        return NULL;
    const uint32_t tensor_count = offers->of[ranks[0]]->tensor_count;
    const size_t bytes = tensor_bits_size(tensor_count);
    float *round = malloc(*size = round_size(count, tensor_count));
    if (!round)
        return NULL;
    uint8_t *common = memset(round + count, UINT8_MAX, bytes);
    for (uint32_t i = 0; i < count; i++) {
        const struct offer *offer = offers->of[ranks[i]];
        round[i] = offer->unscale;
        for (size_t byte = 0; byte < bytes && !offer->final; byte++)
            common[byte] &= offer->tensors[byte];
    }
    bool any = false;
    for (size_t byte = 0; byte < bytes; byte++)
        any |= common[byte] != 0;
    if (!any) {
        free(round);
        return NULL;
    }
    offers->rounds++;
    for (uint32_t i = 0; i < count; i++)
        if (!offers->of[ranks[i]]->final)
            offers_withdraw(offers, ranks[i]);
    return round;
}
