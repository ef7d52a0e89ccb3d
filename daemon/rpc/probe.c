/* Operator.Probe. */
#include "daemon/probe/probe.h"

#include <grpc/support/alloc.h>
#include <grpc/support/string_util.h>

#include "daemon/rpc/identity.h"
#include "daemon/rpc/services.h"

struct probe_call {
    struct inquiry inquiry;
    struct call *call;
};

static ProtobufCMessage *message_from_json(const ProtobufCMessageDescriptor *type,
                                           const json_t *object);

/* Covers the types that a ProbeReport has. Returns the value's size. */
static size_t store_value(const ProtobufCFieldDescriptor *field, const json_t *value, void *out) {
    switch (field->type) {
    case PROTOBUF_C_TYPE_BOOL:
        *(protobuf_c_boolean *)out = json_is_true(value);
        return sizeof(protobuf_c_boolean);
    case PROTOBUF_C_TYPE_UINT32:
        *(uint32_t *)out = (uint32_t)json_integer_value(value);
        return sizeof(uint32_t);
    case PROTOBUF_C_TYPE_UINT64:
        *(uint64_t *)out = (uint64_t)json_integer_value(value);
        return sizeof(uint64_t);
    case PROTOBUF_C_TYPE_DOUBLE:
        *(double *)out = json_number_value(value);
        return sizeof(double);
    case PROTOBUF_C_TYPE_STRING:
        *(char **)out = gpr_strdup(json_is_string(value) ? json_string_value(value) : "");
        return sizeof(char *);
    default:
        *(ProtobufCMessage **)out = message_from_json(field->descriptor, value);
        return sizeof(ProtobufCMessage *);
    }
}

/* What the object lacks is zero. gRPC's allocator: if this much is not to be had, gRPC cannot go on
 * either. */
static ProtobufCMessage *message_from_json(const ProtobufCMessageDescriptor *type,
                                           const json_t *object) {
    char *message = gpr_malloc(type->sizeof_message);
    protobuf_c_message_init(type, message);
    for (const ProtobufCFieldDescriptor *field = type->fields;
         field < type->fields + type->n_fields; field++) {
        const json_t *value = json_object_get(object, field->name);
        if (field->label != PROTOBUF_C_LABEL_REPEATED) {
            store_value(field, value, message + field->offset);
            continue;
        }
        const size_t count = *(size_t *)(message + field->quantifier_offset) =
            json_array_size(value);
        char *at = *(char **)(message + field->offset) = gpr_malloc(count * sizeof(uint64_t));
        for (size_t i = 0; i < count; i++)
            at += store_value(field, json_array_get(value, i), at);
    }
    return (ProtobufCMessage *)message;
}

static void free_part(void *context, void *part) {
    (void)context;
    gpr_free(part);
}

static void on_answered(struct inquiry *inquiry, const json_t *report, const gradd_error *error) {
    AUTO_FREE struct probe_call *own = CONTAINER_OF(inquiry, struct probe_call, inquiry);
    if (error) {
        call_fail(own->call, error);
        return;
    }
    ProtobufCMessage *message = message_from_json(&gradd__v1__probe_report__descriptor, report);
    call_respond(own->call, message);
    protobuf_c_message_free_unpacked(message, &(ProtobufCAllocator){.free = free_part});
}

/* A GPU that the daemon does not serve is of no use to a job, and is left out. */
static void add_gpu(struct inquiry *inquiry, const struct gpu_pool *gpu) {
    for (uint32_t i = 0; i < inquiry->gpu_count; i++)
        if (inquiry->gpus[i] == gpu)
            return;
    if (gpu)
        inquiry->gpus[inquiry->gpu_count++] = gpu;
}

static gradd_code begin(struct call *call, const Gradd__V1__ProbeRequest *request,
                        gradd_error *error) {
    TRY(jobs_check_open(call->jobs, error));
    if (request->n_gpus > MAX_GPUS)
        return FAIL(error, GRADD_INVALID_ARGUMENT, "a probe takes up to %d GPUs, not %zu", MAX_GPUS,
                    request->n_gpus);
    struct probe_call *own = malloc(sizeof *own);
    if (!own)
        return FAIL_NO_MEMORY(error);
    *own = (struct probe_call){{.caller = call->caller,
                                .is_operator = caller_is_operator(&call->caller),
                                .fresh = request->fresh,
                                .done = on_answered},
                               call};
    for (size_t i = 0; i < request->n_gpus; i++)
        add_gpu(&own->inquiry, gpus_lookup(&call->jobs->gpus, request->gpus[i]));
    probe_ask(call->jobs->probe, &own->inquiry);
    return GRADD_OK;
}

static void on_probe(struct call *call, const void *request) {
    gradd_error error;
    if (begin(call, request, &error) != GRADD_OK)
        call_fail(call, &error);
}

const struct method method_probe = {METHOD_PROBE, &gradd__v1__probe_request__descriptor,
                                    .on_message = on_probe};
