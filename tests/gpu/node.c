#include "tests/gpu/node.h"

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <spawn.h>
#include <sys/wait.h>

#include "tests/gpu/trainer.h"

#define CHILD_TEST "GRADD_TEST_CHILD"
#define PARENT_DIRECTORY "GRADD_TEST_PARENT"

gradd_client *client;
gradd_error error;

static char **arguments;
static char directory[] = "/tmp/gradd-test-XXXXXX";
static pid_t daemon_pid;
static json_t *answer;
static struct gpu *gpus[2];
static struct gpu_block taken;

const char *node_path(const char *file) {
    static char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s/%s", directory, file);
    return path;
}

static void empty_directory(void) {
    DIR *files = opendir(directory);
    if (!files)
        return;
    for (const struct dirent *file; (file = readdir(files));)
        unlinkat(dirfd(files), file->d_name, 0);
    closedir(files);
}

int node_main(int argc, char **argv, const struct CMUnitTest *tests, size_t count) {
    if (argc > 2 || !mkdtemp(directory))
        return EXIT_FAILURE;
    arguments = argv;
    /* The simulated driver writes to all that it allocates, so a small GPU fills up faster. */
    setenv("GRADD_SIM_MEMORY_MB", "128", true);
    cmocka_set_test_filter(getenv(is_child() ? CHILD_TEST : "GRADD_TEST_ONLY"));
    const int failures = _cmocka_run_group_tests("tests", tests, count, NULL, NULL);
    for (size_t i = 0; i < COUNT_OF(gpus); i++)
        if (gpus[i])
            gpu_release(gpus[i]);
    return rmdir(directory) != 0 || failures;
}

void check_code(gradd_code code, gradd_code expected, const char *file, int line) {
    if (code == expected && (code == GRADD_OK || error.code == code))
        return;
    print_error("code %d, not %d: %s\n", code, expected, code == GRADD_OK ? "" : error.message);
    _fail(file, line);
}

void check_contains(const char *text, const char *words, const char *file, int line) {
    if (strstr(text, words))
        return;
    print_error("\"%s\" is not in \"%s\"\n", words, text);
    _fail(file, line);
}

/* ---- Processes ---- */

/* `variables` ends at a null, and overrides this process's own. */
static pid_t spawn(const char *program, char **argv, const char *const *variables,
                   const char *log) {
    size_t count = 0;
    while (environ[count])
        count++;
    const char **all = test_calloc(count + 4, sizeof *all);
    memcpy(all, environ, count * sizeof *all);
    for (; *variables; variables++) {
        size_t i = 0;
        while (all[i] && strncmp(all[i], *variables, strcspn(*variables, "=") + 1) != 0)
            i++;
        all[i] = *variables;
    }
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, node_path(log),
                                     O_WRONLY | O_CREAT | O_TRUNC | O_APPEND, 0600);
    posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
    pid_t pid;
    const int failure = posix_spawnp(&pid, program, &actions, NULL, argv, (char **)all);
    posix_spawn_file_actions_destroy(&actions);
    test_free(all);
    assert_int_equal(failure, 0);
    return pid;
}

/* Shows the log if not. A runner's sanitizers and driver can complain nowhere else. */
static bool ends_cleanly(pid_t pid, const char *log) {
    int status;
    bool clean = waitpid(pid, &status, 0) == pid && status == 0;
    FILE *file = fopen(node_path(log), "re");
    if (!file)
        return false;
    char line[2048];
    while (fgets(line, sizeof line, file))
        clean &= !strstr(line, "Sanitizer:") && !strstr(line, "runtime error:") &&
                 !strstr(line, "Illegal instruction") && !strstr(line, "simulated driver:");
    rewind(file);
    while (!clean && fgets(line, sizeof line, file))
        print_error("%s: %s", log, line);
    (void)fclose(file);
    return clean;
}

bool is_child(void) { return getenv(CHILD_TEST) != NULL; }

pid_t node_start_child(const char *test, const char *variable) {
    char name[256];
    char parent[sizeof PARENT_DIRECTORY + sizeof directory];
    (void)snprintf(name, sizeof name, CHILD_TEST "=%s", test);
    (void)snprintf(parent, sizeof parent, PARENT_DIRECTORY "=%s", directory);
    return spawn("/proc/self/exe", arguments, (const char *[]){name, parent, variable, NULL},
                 "child");
}

void node_await_child(pid_t child) { assert_true(ends_cleanly(child, "child")); }

/* ---- The daemon ---- */

/* With `idle_exit` and `retention`, it does not outlive a test that crashes. */
static void write_config(struct node node) {
    json_auto_t *config = json_pack(
        "{ss si si si s{s{s[{ss ss sI} {ss ss sI}]} s{sf}}}", "socket", node_path("socket"),
        "threads", 2, "idle_exit", 60, "retention", 60, "memory", "hierarchical_memory", "levels",
        "name", "ram", "kind", "host", "capacity_mb", (json_int_t)node.host_mb, "name", "vram",
        "kind", "device", "capacity_mb", (json_int_t)node.device_mb, "cpu_offloading",
        "offload_threshold", node.offload_threshold != 0 ? node.offload_threshold : 0.9);
    assert_int_equal(json_dump_file(config, node_path("config"), 0), 0);
}

static void spawn_daemon(struct node node) {
    write_config(node);
    char *gradd = arguments[1] ? arguments[1] : "gradd";
    char config[PATH_MAX];
    (void)snprintf(config, sizeof config, "%s", node_path("config"));
    daemon_pid = spawn(gradd, (char *[]){gradd, "--config", config, NULL},
                       (const char *[]){node.variable, NULL}, "daemon");
}

void node_replace(struct node node) {
    assert_true(kill(daemon_pid, SIGKILL) == 0 && waitpid(daemon_pid, NULL, 0) == daemon_pid);
    spawn_daemon(node);
}

pid_t node_start(struct node node) {
    spawn_daemon(node);
    assert_soon(gradd_connect(node_path("socket"), &client, NULL) == GRADD_OK);
    return daemon_pid;
}

/* The child's files go to its parent's directory too, so it may be killed. */
void node_join(void) {
    rmdir(directory);
    (void)snprintf(directory, sizeof directory, "%s", getenv(PARENT_DIRECTORY));
    must(gradd_connect(node_path("socket"), &client, &error));
}

static bool daemon_ends_cleanly(void) {
    const pid_t pid = daemon_pid;
    daemon_pid = 0;
    return ends_cleanly(pid, "daemon");
}

void node_await_exit(void) { assert_true(daemon_ends_cleanly()); }

int node_tear_down(void **state) {
    (void)state;
    if (is_simulated())
        sim_has_failed(getpid());
    trainers_free();
    let_go();
    json_decref(answer);
    answer = NULL;
    gradd_disconnect(client);
    client = NULL;
    const bool clean = !daemon_pid || (kill(daemon_pid, SIGTERM) == 0 && daemon_ends_cleanly());
    empty_directory();
    return clean ? 0 : -1;
}

static json_t *member_of(char *text, const char *key) {
    json_decref(answer);
    answer = json_loads(text, 0, NULL);
    gradd_free(text);
    assert_non_null(json_object_get(answer, key));
    return json_object_get(answer, key);
}

json_t *status_fact(const char *key) {
    char *text;
    must(gradd_status(client, &text, &error));
    return member_of(text, key);
}

json_t *job_fact(const char *job, const char *key) {
    char *text;
    must(gradd_describe_job(client, job, &text, &error));
    return member_of(text, key);
}

const char *job_text(const char *job, const char *key) {
    return json_string_value(job_fact(job, key));
}

double job_number(const char *job, const char *key) {
    return json_number_value(job_fact(job, key));
}

uint64_t level_number(int device, const char *key) {
    const char *uuid = device == HOST ? "" : gpu_info(node_gpu(device))->uuid;
    const json_t *levels = status_fact("levels");
    for (size_t i = 0; i < json_array_size(levels); i++) {
        const json_t *level = json_array_get(levels, i);
        if (strcmp(json_string_value(json_object_get(level, "gpu")), uuid) == 0)
            return json_integer_value(json_object_get(level, key));
    }
    fail_msg("the daemon has no level for device %d", device);
    return 0;
}

uint64_t job_bytes(const char *job, int device) {
    return json_integer_value(
        json_object_get(job_fact(job, "bytes_by_level"), device == HOST ? "ram" : "vram"));
}

/* ---- The GPUs ---- */

struct gpu *node_gpu(int device) {
    if (gpus[device])
        return gpus[device];
    int count;
    must(gpu_count(&count, &error));
    if (device > 0 && device >= count)
        skip();
    must(gpu_open(device, &gpus[device], &error));
    return gpus[device];
}

uint64_t granule(void) { return gpu_info(node_gpu(0))->granule; }

uint64_t free_bytes(void) {
    ENTER(gpu, 0);
    return gpu_free_bytes(gpu);
}

bool is_free_again(uint64_t before) {
    return free_bytes() + (is_simulated() ? 0 : 8 * MIB) >= before;
}

void take_all_but(uint64_t bytes) {
    let_go();
    ENTER(gpu, 0);
    /* A real driver does not give away all that it calls free. */
    uint64_t size = gpu_free_bytes(gpu) / granule() * granule();
    while (size && gpu_block_create(gpu, size, &taken, NULL, NULL) != GRADD_OK)
        size -= granule();
    gpu_block_free(gpu, &taken);
    assert_true(size >= bytes);
    if (size > bytes)
        must(gpu_block_create(gpu, size - bytes, &taken, NULL, &error));
}

void take_until_free(uint64_t bytes) {
    let_go();
    ENTER(gpu, 0);
    const uint64_t unused = gpu_free_bytes(gpu);
    assert_true(unused > bytes);
    must(gpu_block_create(gpu, unused - bytes, &taken, NULL, &error));
}

void let_go(void) {
    if (!taken.base)
        return;
    ENTER(gpu, 0);
    gpu_block_free(gpu, &taken);
}

/* ---- The simulated driver ---- */

bool is_simulated(void) { return getenv("GRADD_SIM_DIR") != NULL; }

uint64_t sim_count(const char *what) {
    node_gpu(0);
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    uint64_t (*count)(const char *) = dlsym(driver, "gradd_sim_count");
    dlclose(driver);
    return count(what);
}

unsigned sim_launches(pid_t process, const char *kernel) {
    char text[PATH_MAX];
    (void)snprintf(text, sizeof text, "%s/launches", getenv("GRADD_SIM_DIR"));
    FILE *file = fopen(text, "re");
    if (!file)
        return 0;
    char wanted[128];
    const size_t length = snprintf(wanted, sizeof wanted, "%d %s", process, kernel);
    unsigned count = 0;
    while (fgets(text, sizeof text, file))
        count += strncmp(text, wanted, length) == 0;
    (void)fclose(file);
    return count;
}

static const char *order_path(pid_t process) {
    static char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s/fail.%d", getenv("GRADD_SIM_DIR"), process);
    return path;
}

void sim_fail(pid_t process, const char *call, int result, unsigned good) {
    AUTO_CLOSE const int fd =
        open(order_path(process), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    assert_true(dprintf(fd, "%s %d %u", call, result, good) > 0);
}

bool sim_has_failed(pid_t process) { return unlink(order_path(process)) != 0; }
