/* A model of which only sizes are known is taken for a decoder with fused attention, whose blocks
 * have 12 × width² parameters. */
#include <math.h>

#include "client/lib/plan/workload.h"
#include "common/bounds.h"

enum {
    WIDTH_PER_LAYER = 100,
    USUAL_VOCABULARY = 32000,
    TENSORS_PER_BLOCK = 12,
    OPERATIONS_PER_BLOCK = 100,
    /* Per token, in widths. */
    SAVED_BY_BLOCK = 17,
    WORKING_IN_BLOCK = 9,
    MOVED_BY_BLOCK = 200,
};

static void guess_shape(struct workload *model) {
    const double count = model->parameters;
    const double width = model->layers ? sqrt(count / 12 / (double)model->layers)
                                       : cbrt(count / 12 * WIDTH_PER_LAYER);
    if (!model->width)
        model->width = (uint64_t)fmax(round(width), 1);
    const double own = (double)model->width;
    if (!model->vocabulary)
        model->vocabulary = (uint64_t)fmax(fmin(USUAL_VOCABULARY, count / own / 2), 1);
    const double layers = (count - (double)model->vocabulary * own) / (12 * own * own);
    if (!model->layers)
        model->layers = (uint64_t)fmin(fmax(round(layers), 1), MAX_PARTS - 2);
    if (!model->tensors)
        model->tensors = TENSORS_PER_BLOCK * model->layers + 4;
}

gradd_code workload_guess(struct workload *model, gradd_error *error) {
    if (model->parameters < 1)
        return FAIL(error, GRADD_INVALID_ARGUMENT, "the model needs \"parameters\" or \"parts\"");
    guess_shape(model);
    const double size = (double)dtype_size((enum dtype)model->dtype);
    const double tokens = (double)model->sequence;
    const double width = (double)model->width;
    const double words = (double)model->vocabulary;
    const double table = words * width;
    if (table > model->parameters)
        return FAIL(error, GRADD_INVALID_ARGUMENT,
                    "a vocabulary of %.0f at a width of %.0f takes more than the model's %.0f "
                    "parameters; correct one of them",
                    words, width, model->parameters);
    const double each = (model->parameters - table) / (double)model->layers;
    const double hidden = tokens * width * size;
    const double logits = tokens * words * sizeof(float);

    model->guessed = true;
    model->adamw_elements = table;
    model->matrix_scratch = 8 * (4 + 1) * width * width;
    model->trainable = model->parameters;
    model->part_count = (uint32_t)model->layers + 2;
    model->parts[0] = (struct part){.parameters = table,
                                    .trainable = table,
                                    .traffic = {table * size, 4 * hidden},
                                    .saved.each = hidden,
                                    .output.each = hidden,
                                    .working = {2 * table * size, hidden}};
    for (uint32_t i = 1; i <= model->layers; i++)
        model->parts[i] = (struct part){
            .parameters = each,
            .trainable = each,
            .operations = OPERATIONS_PER_BLOCK,
            .flops.each = tokens * (6 * each + 7 * tokens * width),
            .traffic = {3 * each * size, MOVED_BY_BLOCK * hidden},
            .saved.each = SAVED_BY_BLOCK * hidden,
            .output.each = hidden,
            .working = {(table + each / 3) * size, WORKING_IN_BLOCK * hidden},
        };
    model->parts[model->layers + 1] = (struct part){.borrowed = table,
                                                    .flops.each = 6 * tokens * table,
                                                    .traffic = {3 * table * size, 10 * logits},
                                                    .saved.each = 2 * hidden + logits,
                                                    .working = {table * size, 2 * logits}};
    return GRADD_OK;
}
