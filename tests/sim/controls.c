/* What tests set and read: everything that sim.h describes. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#include "tests/sim/parts.h"
#include "tests/sim/sim.h"

struct controls controls;
struct counters counters;

/* A failure to come. */
struct order {
    char text[128];
    long passed; /* calls of its kind so far */
};
static struct order standing_order, filed_order;

static double number(const char *variable, double fallback) {
    const char *text = getenv(variable);
    if (!text || !*text)
        return fallback;
    char *end;
    const double value = strtod(text, &end);
    if (*end || !(value >= 0))
        die("a GRADD_SIM_ variable is not a number, or is negative");
    return value;
}

void controls_read(void) {
    const char *directory = getenv("GRADD_SIM_DIR");
    if (!directory || !realpath(directory, controls.directory))
        controls.directory[0] = '\0';
    controls.memory_bytes = (uint64_t)number("GRADD_SIM_MEMORY_MB", 1024) * MIB;
    controls.seeded = number("GRADD_SIM_SEED", -1) >= 0;
    controls.seed = (uint64_t)number("GRADD_SIM_SEED", 0);
    controls.slowdown = number("GRADD_SIM_SLOWDOWN", 1);
    controls.driver_version = (int)number("GRADD_SIM_DRIVER_VERSION", CUDA_VERSION);
    controls.major = (int)number("GRADD_SIM_MAJOR", 9);
    controls.node = (int)number("GRADD_SIM_NODE", 0);
    controls.ignore_waits = number("GRADD_SIM_IGNORE_WAITS", 0) != 0;
    const char *failure = getenv("GRADD_SIM_FAIL");
    (void)snprintf(standing_order.text, sizeof standing_order.text, "%s", failure ? failure : "");
}

struct path path_of(const char *file) {
    struct path path;
    (void)snprintf(path.text, sizeof path.text, "%s/%s", controls.directory, file);
    return path;
}

static CUresult follow(struct order *order, const char *symbol) {
    const size_t length = strcspn(symbol, "_"); /* without "_v2" */
    if (strncmp(order->text, symbol, length) != 0 || order->text[length] != ' ')
        return CUDA_SUCCESS;
    char *rest;
    const CUresult result = (CUresult)strtol(order->text + length, &rest, 10);
    if (order->passed++ < strtol(rest, NULL, 10))
        return CUDA_SUCCESS;
    *order = (struct order){0};
    return result;
}

static CUresult follow_file(const char *symbol) {
    char name[32];
    (void)snprintf(name, sizeof name, "fail.%d", getpid());
    const struct path path = path_of(name);
    struct order found = {0};
    AUTO_CLOSE const int fd = open(path.text, O_RDONLY | O_CLOEXEC);
    if (fd < 0 || read(fd, found.text, sizeof found.text - 1) < 0 ||
        strcmp(found.text, filed_order.text) != 0)
        filed_order = found;
    const CUresult result = follow(&filed_order, symbol);
    if (result != CUDA_SUCCESS)
        unlink(path.text);
    return result;
}

CUresult ordered_failure(const char *symbol) {
    PROPAGATE(follow(&standing_order, symbol));
    return controls.directory[0] ? follow_file(symbol) : CUDA_SUCCESS;
}

void count_launch(const char *kernel) {
    counters.launches++;
    AUTO_CLOSE const int fd =
        open(path_of("launches").text, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
    if (fd >= 0)
        dprintf(fd, "%d %s\n", getpid(), kernel);
}

void gradd_sim_pose(void) { controls.posing = true; }

uint64_t gradd_sim_count(const char *what) {
    static const struct {
        const char *name;
        const _Atomic uint64_t *value;
    } rows[] = {
        {"launches", &counters.launches},
        {"pinned_bytes", &counters.pinned_bytes},
        {"copy_streams", &counters.copy_streams},
        {"uploaded_bytes", &counters.uploaded_bytes},
        {"downloaded_bytes", &counters.downloaded_bytes},
    };
    for (size_t i = 0; i < COUNT_OF(rows); i++)
        if (strcmp(what, rows[i].name) == 0)
            return *rows[i].value;
    die("gradd_sim_count() has no counter of that name");
}
