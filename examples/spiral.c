/* Trains a small network through gradd to tell two interleaved spirals apart.
 *
 *     cc spiral.c -o spiral $(pkg-config --cflags --libs gradd) -lm
 *     gradd & ./spiral
 *
 * With --stream it sends bytes instead of sharing memory, and reaches the same weights. */
#include <gradd.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { POINTS = 200, HIDDEN = 64, STEPS = 1000 };
enum { INPUT_LAYER, OUTPUT_LAYER, TENSORS };

/* A hidden unit has two weights and a bias; so has each row of the input layer. */
static const uint64_t shapes[TENSORS][2] = {{HIDDEN, 3}, {HIDDEN, 1}};

struct tensor {
    float *weights, *gradient;
    size_t size; /* in bytes */
};

static gradd_error error;

static void check(gradd_code code) {
    if (code != GRADD_OK) {
        (void)fprintf(stderr, "spiral: %s\n", error.message);
        exit(EXIT_FAILURE);
    }
}

/* Fills in the gradients of the logistic loss. Returns the loss, and counts the right answers. */
static double backward(const struct tensor *tensors, int *right) {
    const struct tensor in = tensors[INPUT_LAYER];
    const struct tensor out = tensors[OUTPUT_LAYER];
    memset(in.gradient, 0, in.size);
    memset(out.gradient, 0, out.size);
    double loss = 0;
    *right = 0;
    for (int point = 0; point < POINTS; point++) {
        const float label = point % 2 ? 1 : -1;
        const float turn = 0.5F + 7.0F * (float)point / POINTS;
        const float x[3] = {label * turn * cosf(turn) / 3, label * turn * sinf(turn) / 3, 1};
        float hidden[HIDDEN];
        float margin = 0;
        for (size_t h = 0; h < HIDDEN; h++) {
            const float *row = in.weights + 3 * h;
            hidden[h] = tanhf(row[0] * x[0] + row[1] * x[1] + row[2]);
            margin += label * out.weights[h] * hidden[h];
        }
        loss += log1p(exp(-(double)margin)) / POINTS;
        *right += margin > 0;
        const float slope = -label / (1 + expf(margin)) / POINTS;
        for (size_t h = 0; h < HIDDEN; h++) {
            out.gradient[h] += slope * hidden[h];
            for (size_t i = 0; i < 3; i++)
                in.gradient[3 * h + i] +=
                    slope * out.weights[h] * (1 - hidden[h] * hidden[h]) * x[i];
        }
    }
    return loss;
}

static void declare(gradd_job *job, bool stream, struct tensor *tensors) {
    static float own_memory[TENSORS][2][3 * HIDDEN]; /* used only when streaming */
    const gradd_tensor declared[TENSORS] = {
        {.name = "input", .shape = shapes[INPUT_LAYER], .dimensions = 2, .dtype = GRADD_FLOAT32},
        {.name = "output", .shape = shapes[OUTPUT_LAYER], .dimensions = 2, .dtype = GRADD_FLOAT32},
    };
    check(gradd_job_declare(job, declared, TENSORS, &error));
    for (uint32_t t = 0; t < TENSORS; t++) {
        gradd_buffer weights;
        gradd_buffer gradient;
        check(gradd_job_buffer(job, t, "weights", &weights, &error));
        check(gradd_job_buffer(job, t, "gradient", &gradient, &error));
        tensors[t] = stream ? (struct tensor){own_memory[t][0], own_memory[t][1], weights.size}
                            : (struct tensor){weights.data, gradient.data, weights.size};
        for (size_t i = 0; i < weights.size / sizeof(float); i++)
            tensors[t].weights[i] = sinf((float)(i * i)) * (t == INPUT_LAYER ? 2.0F : 0.1F);
        if (stream)
            check(gradd_job_write(job, t, "weights", tensors[t].weights, weights.size, &error));
    }
}

int main(int argc, char **argv) {
    const bool stream = argc > 1 && strcmp(argv[1], "--stream") == 0;
    gradd_client *client;
    gradd_job *job;
    struct tensor tensors[TENSORS];
    check(gradd_connect(NULL, &client, &error));
    check(gradd_job_open(client, &(gradd_job_options){.rule = "adamw", .stream = stream}, &job,
                         &error));
    declare(job, stream, tensors);

    for (int step = 0; step <= STEPS; step++) {
        int right;
        const double loss = backward(tensors, &right);
        if (step % 200 == 0)
            printf("step %4d  loss %.9f  right %d of %d\n", step, loss, right, POINTS);
        for (uint32_t t = 0; stream && t < TENSORS; t++)
            check(
                gradd_job_write(job, t, "gradient", tensors[t].gradient, tensors[t].size, &error));
        check(gradd_job_set(job, 0, "lr", 0.05 * (STEPS - step) / STEPS, &error));
        check(gradd_job_step(job, &(gradd_step){.max_grad_norm = 1}, &error));
        for (uint32_t t = 0; stream && t < TENSORS; t++)
            check(gradd_job_read(job, t, "weights", tensors[t].weights, tensors[t].size, &error));
    }

    check(gradd_job_close(job, &error));
    gradd_job_free(job);
    gradd_disconnect(client);
    return EXIT_SUCCESS;
}
