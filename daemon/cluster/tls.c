#include "daemon/cluster/tls.h"

#include <openssl/pem.h>
#include <stdio.h>
#include <string.h>

#include "common/util.h"

#define REFUSE(error, ...) FAIL((error), GRADD_INVALID_ARGUMENT, __VA_ARGS__)
#define INTEGER_ARG(name, number)                                                                  \
    { .type = GRPC_ARG_INTEGER, .key = (name), .value.integer = (number) }
#define MOST_PEM_BYTES MIB

const grpc_channel_args *tls_channel_args(void) {
    static grpc_arg list[] = {
        INTEGER_ARG(GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, MAX_MESSAGE_BYTES),
        INTEGER_ARG(GRPC_ARG_MAX_CONCURRENT_STREAMS, MAX_CALLS_PER_CONNECTION),
        INTEGER_ARG(GRPC_COMPRESSION_CHANNEL_ENABLED_ALGORITHMS_BITSET, 1),
        INTEGER_ARG(GRPC_ARG_ENABLE_PER_MESSAGE_DECOMPRESSION, 0),
        INTEGER_ARG(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, MAX_MESSAGE_BYTES),
        INTEGER_ARG(GRPC_ARG_ENABLE_CHANNELZ, 0),
        /* Or a second daemon would share the port, and answer some of the first one's calls. */
        INTEGER_ARG(GRPC_ARG_ALLOW_REUSEPORT, 0),
        /* A cluster's $https_proxy is its way out, not to its own nodes. */
        INTEGER_ARG(GRPC_ARG_ENABLE_HTTP_PROXY, 0),
        INTEGER_ARG(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1),
        INTEGER_ARG(GRPC_ARG_ENABLE_RETRIES, 0),
        /* So that a new channel is a new connection. */
        INTEGER_ARG(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1),
    };
    static const grpc_channel_args args = {COUNT_OF(list), list};
    return &args;
}

struct pems {
    char ca[MOST_PEM_BYTES + 1], cert[MOST_PEM_BYTES + 1], key[MOST_PEM_BYTES + 1];
};

static gradd_code read_pem(const char *key, const char *path, char *out, gradd_error *error) {
    FILE *file = fopen(path, "rbe");
    gradd_code code = GRADD_OK;
    if (!file || (fread(out, 1, MOST_PEM_BYTES, file) == 0 && ferror(file)))
        code = REFUSE(error, "cannot read tls.%s, %.800s: %m; check the path", key, path);
    else if (fgetc(file) != EOF)
        code = REFUSE(error, "tls.%s, %.800s, is over 1 MiB; leave out what peers do not use", key,
                      path);
    if (file)
        (void)fclose(file);
    return code;
}

static void free_source(BIO **source) { BIO_free(*source); }
#define AUTO_SOURCE __attribute__((cleanup(free_source)))

static void free_certificate(X509 **certificate) { X509_free(*certificate); }

static X509 *first_certificate(const char *text) {
    AUTO_SOURCE BIO *source = BIO_new_mem_buf(text, -1);
    return source ? PEM_read_bio_X509(source, NULL, NULL, "") : NULL;
}

/* gRPC would only log what is wrong with them, at each connection. */
static gradd_code check_pems(const struct cluster_config *paths, const char *ca,
                             grpc_ssl_pem_key_cert_pair pair, gradd_error *error) {
    __attribute__((cleanup(free_certificate))) X509 *authority = first_certificate(ca);
    __attribute__((cleanup(free_certificate))) X509 *own = first_certificate(pair.cert_chain);
    if (!authority || !own)
        return REFUSE(error, "tls.%s, %.800s, holds no certificate; give one in PEM",
                      authority ? "cert" : "ca", authority ? paths->cert : paths->ca);
    AUTO_SOURCE BIO *source = BIO_new_mem_buf(pair.private_key, -1);
    EVP_PKEY *key = source ? PEM_read_bio_PrivateKey(source, NULL, NULL, "") : NULL;
    if (!key)
        return REFUSE(error, "tls.key, %.800s, holds no key; give one in PEM, without a password",
                      paths->key);
    const bool matches = X509_check_private_key(own, key) == 1;
    EVP_PKEY_free(key);
    if (!matches)
        return REFUSE(error, "tls.key, %.400s, is not the key of %.400s; give the two of one node",
                      paths->key, paths->cert);
    if (X509_cmp_current_time(X509_get0_notAfter(own)) < 0)
        return REFUSE(error, "tls.cert, %.800s, has expired; renew it", paths->cert);
    return GRADD_OK;
}

static gradd_code load(struct tls *out, const struct cluster_config *config, struct pems *pems,
                       gradd_error *error) {
    TRY(read_pem("ca", config->ca, pems->ca, error));
    TRY(read_pem("cert", config->cert, pems->cert, error));
    TRY(read_pem("key", config->key, pems->key, error));
    grpc_ssl_pem_key_cert_pair pair = {pems->key, pems->cert};
    TRY(check_pems(config, pems->ca, pair, error));
    out->client = grpc_ssl_credentials_create(pems->ca, &pair, NULL, NULL);
    out->server = grpc_ssl_server_credentials_create_ex(
        pems->ca, &pair, 1, GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY, NULL);
    return GRADD_OK;
}

gradd_code tls_load(struct tls *out, const struct cluster_config *config, gradd_error *error) {
    struct pems *pems = calloc(1, sizeof *pems);
    const gradd_code code = pems ? load(out, config, pems, error) : FAIL_NO_MEMORY(error);
    free(pems);
    return code;
}

void tls_free(struct tls *tls) {
    grpc_channel_credentials_release(tls->client);
    grpc_server_credentials_release(tls->server);
}
