#include "client/gradctl/commands.h"

#include <stdio.h>

#include "client/gradctl/fields.h"
#include "client/gradctl/peers.h"
#include "client/gradctl/plan.h"
#include "client/gradctl/probe.h"
#include "client/gradctl/sparse.h"
#include "client/gradctl/table.h"
#include "common/config.h"

static gradd_code run_status(gradd_client *client, char *const *operands, json_t **result,
                             gradd_error *error) {
    (void)operands;
    char *text;
    return parse(gradd_status(client, &text, error), &text, result, error);
}

static void show_status(const json_t *status) {
    json_auto_t *table = json_array();
    FACT(table, "version", "%s", text_of(status, "version"));
    FACT(table, "pid", "%lld", count_of(status, "pid"));
    FACT(table, "uptime", "%s", text_seconds(number_of(status, "uptime_seconds")).text);
    FACT(table, "kernels", "%s", text_of(status, "isa"));
    if (count_of(status, "threads"))
        FACT(table, "threads", "%lld per job", count_of(status, "threads"));
    else
        FACT(table, "threads", "one per CPU of each trainer");
    FACT(table, "jobs", "%lld", count_of(status, "jobs"));
    size_t i;
    const json_t *level;
    json_array_foreach(json_object_get(status, "levels"), i, level) {
        const char *gpu = text_of(level, "gpu");
        const char *path = text_of(level, "path");
        FACT(table, "pool", "%s: %s of %s used%s%s%s%s%s%s", text_of(level, "name"),
             bytes_of(level, "used_bytes").text, bytes_of(level, "capacity_bytes").text,
             *gpu ? " on " : "", text_of(level, "model"), *gpu ? ", " : "", gpu,
             *path ? " in " : "", path);
    }
    if (*text_of(status, "gpu_problem"))
        FACT(table, "no GPU", "%s", text_of(status, "gpu_problem"));
    table_print(table, "ll");
}

static gradd_code run_pools(gradd_client *client, char *const *operands, json_t **result,
                            gradd_error *error) {
    json_auto_t *status = NULL;
    TRY(run_status(client, operands, &status, error));
    *result = json_incref(json_object_get(status, "levels"));
    return GRADD_OK;
}

static struct short_text quota_text(const json_t *level, const char *key, const char *wider) {
    return count_of(level, key) < count_of(level, wider) ? bytes_of(level, key)
                                                         : (struct short_text){"-"};
}

static void show_pools(const json_t *levels) {
    static const char *const headings[] = {"NAME",     "KIND",    "USED",    "CAPACITY",
                                           "PER USER", "PER JOB", "LATENCY", "BANDWIDTH",
                                           "COST",     "WHERE",   NULL};
    json_auto_t *table = table_with(headings);
    size_t i;
    const json_t *level;
    json_array_foreach(levels, i, level) {
        const double latency = number_of(level, "latency_us");
        const double bandwidth = number_of(level, "bandwidth_mb_per_s");
        table_row(table);
        table_cell(table, "%s", text_of(level, "name"));
        table_cell(table, "%s", text_of(level, "kind"));
        table_cell(table, "%s", bytes_of(level, "used_bytes").text);
        table_cell(table, "%s", bytes_of(level, "capacity_bytes").text);
        table_cell(table, "%s", quota_text(level, "per_user_bytes", "capacity_bytes").text);
        table_cell(table, "%s", quota_text(level, "per_job_bytes", "per_user_bytes").text);
        if (latency > 0)
            table_cell(table, "%.*f us", latency < 10 ? 2 : 0, latency);
        else
            table_cell(table, "-");
        if (bandwidth > 0)
            table_cell(table, "%s/s", text_bytes((uint64_t)(bandwidth * (1 << 20))).text);
        else
            table_cell(table, "-");
        table_cell(table, "%g", number_of(level, "cost_factor"));
        table_cell(table, "%s%s%s", text_of(level, "path"), text_of(level, "gpu"),
                   text_of(level, "peer"));
    }
    table_print(table, "llrrrrrrrl");
}

static gradd_code run_gc(gradd_client *client, char *const *operands, json_t **result,
                         gradd_error *error) {
    (void)operands;
    char *text;
    return parse(gradd_collect(client, &text, error), &text, result, error);
}

static void show_gc(const json_t *result) {
    printf("freed %s of RAM; removed %lld file(s) of dead jobs, which took %s\n",
           bytes_of(result, "freed_bytes").text, count_of(result, "removed_files"),
           bytes_of(result, "removed_bytes").text);
}

static gradd_code run_jobs(gradd_client *client, char *const *operands, json_t **result,
                           gradd_error *error) {
    (void)operands;
    char *text;
    return parse(gradd_list_jobs(client, &text, error), &text, result, error);
}

static struct short_text total_memory(const json_t *job) {
    uint64_t total = 0;
    const char *level;
    json_t *bytes;
    json_object_foreach(json_object_get(job, "bytes_by_level"), level, bytes) {
        total += (uint64_t)json_integer_value(bytes);
    }
    return text_bytes(total);
}

static struct short_text duration_of(const json_t *job, const char *key) {
    const double seconds = number_of(job, key);
    return seconds > 0 ? text_seconds(seconds) : (struct short_text){"-"};
}

static void show_jobs(const json_t *jobs) {
    if (json_array_size(jobs) == 0) {
        puts("no jobs");
        return;
    }
    static const char *const headings[] = {"NAME",  "USER",   "STATE",     "RULE",     "PARAMETERS",
                                           "STEPS", "MEMORY", "LAST STEP", "KEPT FOR", NULL};
    json_auto_t *table = table_with(headings);
    size_t i;
    const json_t *job;
    json_array_foreach(jobs, i, job) {
        table_row(table);
        table_cell(table, "%s", text_of(job, "name"));
        table_cell(table, "%s", text_of(job, "user"));
        table_cell(table, "%s", text_of(job, "state"));
        table_cell(table, "%s", text_of(job, "rule"));
        table_cell(table, "%lld", count_of(job, "parameters"));
        table_cell(table, "%lld", count_of(job, "completed_steps"));
        table_cell(table, "%s", total_memory(job).text);
        table_cell(table, "%s", duration_of(job, "last_step_seconds").text);
        table_cell(table, "%s", duration_of(job, "retention_seconds").text);
    }
    table_print(table, "llllrrrrr");
}

static gradd_code run_job(gradd_client *client, char *const *operands, json_t **result,
                          gradd_error *error) {
    char *text;
    return parse(gradd_describe_job(client, *operands, &text, error), &text, result, error);
}

static void show_job(const json_t *job) {
    json_auto_t *table = json_array();
    FACT(table, "name", "%s", text_of(job, "name"));
    FACT(table, "user", "%s", text_of(job, "user"));
    FACT(table, "state", "%s", text_of(job, "state"));
    if (*text_of(job, "failure"))
        FACT(table, "failure", "%s", text_of(job, "failure"));
    FACT(table, "rule", "%s", text_of(job, "rule"));
    FACT(table, "parameters", "%lld in %lld tensors", count_of(job, "parameters"),
         count_of(job, "tensors"));
    FACT(table, "steps", "%lld, with %lld updates", count_of(job, "completed_steps"),
         count_of(job, "completed_updates"));
    if (number_of(job, "loss_scale") != 1)
        FACT(table, "loss scale", "%g", number_of(job, "loss_scale"));
    FACT(table, "memory", "%s, of which %s is state", total_memory(job).text,
         bytes_of(job, "state_bytes").text);
    const char *level;
    json_t *bytes;
    json_t *levels = json_object_get(job, "bytes_by_level");
    json_object_foreach(levels, level, bytes) {
        if (json_object_size(levels) > 1)
            FACT(table, "", "%s in %s", bytes_of(levels, level).text, level);
    }
    if (*text_of(job, "offload_reason"))
        FACT(table, "GPU", "%s, offloaded: %s", text_of(job, "gpu"),
             text_of(job, "offload_reason"));
    else if (*text_of(job, "gpu"))
        FACT(table, "GPU", "%s, with %.0f%% of the state", text_of(job, "gpu"),
             100 * number_of(job, "gpu_share"));
    if (*text_of(job, "compression")) {
        FACT(table, "sent", "%s", bytes_of(job, "bytes_sent").text);
        FACT(table, "compression", "%s, to %.3g of the dense bytes", text_of(job, "compression"),
             number_of(job, "compression_ratio"));
    }
    if (*text_of(job, "compression_reason"))
        FACT(table, "", "because %s", text_of(job, "compression_reason"));
    if (number_of(job, "residual_norm") > 0)
        FACT(table, "residual's norm", "%.3g", number_of(job, "residual_norm"));
    FACT(table, "last step", "%s", duration_of(job, "last_step_seconds").text);
    if (number_of(job, "retention_seconds") > 0)
        FACT(table, "kept for", "%s", duration_of(job, "retention_seconds").text);
    if (*text_of(job, "checkpoint"))
        FACT(table, "checkpoint", "%s", text_of(job, "checkpoint"));
    if (*text_of(job, "checkpoint_failure"))
        FACT(table, "last failed checkpoint", "%s", text_of(job, "checkpoint_failure"));
    if (count_of(job, "runner_restarts"))
        FACT(table, "runners replaced", "%lld", count_of(job, "runner_restarts"));
    if (count_of(job, "trainer_pid"))
        FACT(table, "trainer", "pid %lld", count_of(job, "trainer_pid"));
    if (count_of(job, "runner_pid"))
        FACT(table, "runner", "pid %lld, %s kernels on %lld threads", count_of(job, "runner_pid"),
             text_of(job, "isa"), count_of(job, "threads"));
    table_print(table, "ll");
}

static gradd_code run_rm(gradd_client *client, char *const *operands, json_t **result,
                         gradd_error *error) {
    TRY(gradd_remove_job(client, *operands, error));
    *result = json_pack("{ss}", "removed", *operands);
    return GRADD_OK;
}

static void show_rm(const json_t *result) {
    json_auto_t *table = json_array();
    table_row(table);
    table_cell(table, "removed %s", text_of(result, "removed"));
    table_print(table, "l");
}

static gradd_code run_check_config(gradd_client *client, char *const *operands, json_t **result,
                                   gradd_error *error) {
    (void)client;
    const char *path = *operands;
    json_auto_t *document = NULL;
    TRY(settings_open(path, &document, error));
    const bool is_job =
        settings_misfit(&job_settings, document) < settings_misfit(&node_settings, document);
    const struct settings *table = is_job ? &job_settings : &node_settings;
    union {
        struct node_config node;
        struct job_config job;
    } config;
    TRY(settings_load(table, document, path, &config, error));
    *result = settings_to_json(table, &config);
    return GRADD_OK;
}

const struct command commands[] = {
    {"status", NULL, "the daemon, its kernels and its pools", NEEDS_DAEMON, run_status, show_status,
     NULL, NULL},
    {"pools", NULL, "the levels of memory: use, quotas and speed", NEEDS_DAEMON, run_pools,
     show_pools, NULL, NULL},
    {"peers", NULL, "the other daemons, and the jobs that span ranks", NEEDS_DAEMON, run_peers,
     show_peers, NULL, NULL},
    {"gc", NULL, "move idle jobs to disk, and free what is not needed", NEEDS_DAEMON, run_gc,
     show_gc, NULL, NULL},
    {"jobs", NULL, "your jobs; for an operator, everyone's", NEEDS_DAEMON, run_jobs, show_jobs,
     NULL, NULL},
    {"job", "NAME", "one job in detail", NEEDS_DAEMON, run_job, show_job, NULL, NULL},
    {"sparse", "NAME", "a job's sparse statistics, by parameter", NEEDS_DAEMON, run_sparse,
     show_sparse, NULL, NULL},
    {"threshold", "NAME PARAMETER VALUE", "set a parameter's threshold; `default` for the job's",
     NEEDS_DAEMON, run_threshold, show_threshold, check_threshold, NULL},
    {"rm", "NAME", "end a job and free its memory", NEEDS_DAEMON, run_rm, show_rm, NULL, NULL},
    {"probe", NULL, "what this node's processors, levels and links can do", NEEDS_DAEMON, run_probe,
     show_probe, NULL, probe_options},
    {"plan", "MODEL", "how to train so many parameters (7B), or a safetensors file or folder",
     MAY_USE_DAEMON, run_plan, show_plan, NULL, plan_options},
    {"check-config", "FILE", "print a node's or a job's config as understood; needs no daemon",
     NEEDS_NO_DAEMON, run_check_config, NULL, NULL, NULL},
    {0},
};
