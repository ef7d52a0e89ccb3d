/* What a test of the GPU path runs in: a daemon of its own, the GPUs, and other processes. The
 * program's argv[1] is gradd; without one, gradd is found on PATH. $GRADD_TEST_ONLY, a name with
 * wildcards, picks the tests to run. */
#pragma once

#include <gradd.h>
#include <jansson.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "gpu/gpu.h"
#include "tests/c/testing.h"

extern gradd_client *client;
extern gradd_error error;

/* ---- Programs ---- */

int node_main(int argc, char **argv, const struct CMUnitTest *tests, size_t count);

/* Frees what the test has left, and fails unless the daemon then exits without a complaint. */
int node_tear_down(void **state);
#define NODE_TEST(test) cmocka_unit_test_teardown(test, node_tear_down)

/* Runs this program again for the calling test alone, with "NAME=value" added to its environment:
 * a driver reads its variables once. The first form waits, and asserts that the test passed. */
#define run_child(variable) node_await_child(start_child(variable))
#define start_child(variable) node_start_child(__func__, (variable))
pid_t node_start_child(const char *test, const char *variable);
void node_await_child(pid_t child);
bool is_child(void);

/* ---- Assertions ---- */

void check_code(gradd_code code, gradd_code expected, const char *file, int line);
void check_contains(const char *text, const char *words, const char *file, int line);

/* These show `error`, where assert_ok() shows only a number. */
#define must(call) check_code((call), GRADD_OK, __FILE__, __LINE__)
#define assert_contains(text, words) check_contains((text), (words), __FILE__, __LINE__)
#define assert_fails(call, expected, words)                                                        \
    (check_code((call), (expected), __FILE__, __LINE__), assert_contains(error.message, (words)))

#define assert_soon(condition)                                                                     \
    for (int tries = 0; !(condition); tries++)                                                     \
    assert_true(tries < 6000 && usleep(5000) == 0)

/* ---- The daemon ---- */

struct node {
    uint64_t host_mb, device_mb; /* the levels' capacities */
    double offload_threshold;    /* 0 for the default */
    const char *variable;        /* "NAME=value", for the daemon and its runners */
};

/* Starts it, and connects `client`. */
pid_t node_start(struct node node);
/* Kills it and starts another, which `client` is left to find. */
void node_replace(struct node node);
/* Connects a child's `client` to its parent's daemon. */
void node_join(void);
/* Asserts that it exits cleanly, having been told to. */
void node_await_exit(void);

/* A file's path in the test's own directory, from which it is removed. Valid until the next call.
 */
const char *node_path(const char *file);

/* The answers are valid until the next question. */
json_t *status_fact(const char *key);
json_t *job_fact(const char *job, const char *key);
const char *job_text(const char *job, const char *key);
double job_number(const char *job, const char *key);
/* `device` is an ordinal, or HOST. */
enum { HOST = -1 };
uint64_t level_number(int device, const char *key);
uint64_t job_bytes(const char *job, int device);

/* ---- The GPUs, as this process sees them ---- */

/* Skips the test if there is no such GPU. It is not entered, so libgradd must do that itself. */
struct gpu *node_gpu(int device);
uint64_t granule(void);

static inline void leave_gpu(struct gpu *const *gpu) { gpu_leave(*gpu); }
#define ENTER(name, device)                                                                        \
    struct gpu *const name __attribute__((cleanup(leave_gpu))) = node_gpu(device);                 \
    gpu_enter(name)

/* These are about GPU 0. */
uint64_t free_bytes(void);
/* Whether the free memory is as it was. A real driver keeps a little for itself as it goes. */
bool is_free_again(uint64_t before);
/* Takes all but this much, as activations would, until the next call or let_go(). */
void take_all_but(uint64_t bytes);
/* The same, but `bytes` is what the driver then calls free, which is more than it will give. */
void take_until_free(uint64_t bytes);
void let_go(void);

/* ---- The simulated driver (tests/sim/sim.h) ---- */

bool is_simulated(void);
#define needs_simulator()                                                                          \
    do {                                                                                           \
        if (!is_simulated())                                                                       \
            skip();                                                                                \
    } while (0)

uint64_t sim_count(const char *what);
/* How often that process has launched a kernel whose name starts so. */
unsigned sim_launches(pid_t process, const char *kernel);

/* CUresults. The last one lasts as long as the process. */
enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, ILLEGAL_ADDRESS = 700 };
/* After `good` calls of that name, the process's next one fails. */
void sim_fail(pid_t process, const char *call, int result, unsigned good);
/* Whether it has. If not, it no longer will. */
bool sim_has_failed(pid_t process);
