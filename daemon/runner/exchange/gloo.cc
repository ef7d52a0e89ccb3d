/* The engine on Gloo's TCP transport. No exception leaves this file. */
#include <gloo/transport/context.h>
#include <gloo/transport/tcp/device.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <mutex>

extern "C" {
#include "common/error.h"
#include "daemon/runner/exchange/engine.h"
}

namespace {

using std::chrono::milliseconds;

struct greeting {
    uint32_t size;
    char address[gloo::transport::Address::kMaxByteSize];
};

struct transfer {
    std::unique_ptr<gloo::transport::UnboundBuffer> buffer;
    bool sending;

    /* False if it was aborted. */
    bool wait(milliseconds timeout) const {
        return sending ? buffer->waitSend(timeout) : buffer->waitRecv(timeout);
    }
};

struct mesh : engine {
    std::shared_ptr<gloo::transport::Device> device;
    std::shared_ptr<gloo::transport::Context> context;
    std::deque<transfer> batches[ENGINE_BATCHES];
    milliseconds timeout;
    gradd_error failure;

    std::mutex lock; /* of the rest */
    const transfer *awaited;
    bool aborted;
};

/* Runs `action` unless the engine has failed, and remembers if that does. */
template <typename Action> gradd_code attempt(mesh &own, gradd_error *error, Action action) {
    try {
        if (own.failure.code == GRADD_OK)
            action();
    } catch (const std::exception &cause) {
        const char *after_place = strstr(cause.what(), "] "); /* in Gloo's source */
        error_set(&own.failure, GRADD_PEER_LOST, "%s",
                  after_place ? after_place + 2 : cause.what());
    }
    if (own.failure.code != GRADD_OK && error)
        *error = own.failure;
    return own.failure.code;
}

/* Only a wait that times out makes Gloo close its connections and let go of every buffer. Without
 * that, its thread could still be writing to them. */
void close_mesh(engine *base) {
    const std::unique_ptr<mesh> own(static_cast<mesh *>(base));
    for (const auto &batch : own->batches) {
        for (const transfer &pending : batch) {
            try {
                while (!pending.wait(milliseconds(0)))
                    continue;
            } catch (const std::exception &) { /* which is the aim */
            }
        }
    }
}

gradd_code open_mesh(const engine_options *options, engine **out, void *greetings,
                     gradd_error *error) {
    std::unique_ptr<mesh> own(new (std::nothrow) mesh{});
    if (!own)
        return FAIL_NO_MEMORY(error);
    static_cast<engine &>(*own) = {&gloo_engine, options->index, options->count, 0, 0, {}};
    own->timeout = milliseconds(static_cast<int64_t>(options->timeout * 1000));
    TRY(attempt(*own, error, [&] {
        gloo::transport::tcp::attr place;
        place.hostname = options->address;
        own->device = gloo::transport::tcp::CreateDevice(place);
        own->context = own->device->createContext(int(own->index), int(own->count));
        /* It is for connecting alone, which cannot be aborted, and waits five times as long. */
        own->context->setTimeout(own->timeout / 5);
        for (uint32_t i = 0; i < own->count; i++) {
            greeting mine = {};
            if (i != own->index) {
                const std::vector<char> bytes = own->context->createPair(int(i))->address().bytes();
                mine.size = uint32_t(bytes.size());
                std::copy(bytes.begin(), bytes.end(), mine.address);
            }
            memcpy(static_cast<greeting *>(greetings) + i, &mine, sizeof mine);
        }
    }));
    *out = own.release();
    return GRADD_OK;
}

gradd_code connect_mesh(engine *base, const void *greetings, gradd_error *error) {
    mesh &own = *static_cast<mesh *>(base);
    return attempt(own, error, [&] {
        for (uint32_t i = 0; i < own.count; i++) {
            greeting theirs;
            memcpy(&theirs, static_cast<const greeting *>(greetings) + i, sizeof theirs);
            const size_t size = std::min<size_t>(theirs.size, sizeof theirs.address);
            if (i != own.index)
                own.context->getPair(int(i))->connect({theirs.address, theirs.address + size});
        }
    });
}

void start(engine *base, unsigned batch, bool sending, uint32_t peer, uint64_t tag, void *data,
           size_t size) {
    mesh &own = *static_cast<mesh *>(base);
    attempt(own, nullptr, [&] {
        own.batches[batch].push_back({own.context->createUnboundBuffer(data, size), sending});
        gloo::transport::UnboundBuffer &buffer = *own.batches[batch].back().buffer;
        if (sending)
            buffer.send(int(peer), tag);
        else
            buffer.recv(int(peer), tag);
        own.bytes_sent += sending ? size : 0;
    });
}

void send(engine *base, unsigned batch, uint32_t to, uint64_t tag, const void *data, size_t size) {
    start(base, batch, true, to, tag, const_cast<void *>(data), size);
}

void receive(engine *base, unsigned batch, uint32_t from, uint64_t tag, void *data, size_t size) {
    start(base, batch, false, from, tag, data, size);
}

/* Returns whether the engine is still wanted. */
bool set_awaited(mesh &own, const transfer *awaited) {
    const std::lock_guard<std::mutex> guard(own.lock);
    own.awaited = awaited;
    return !own.aborted;
}

gradd_code finish(engine *base, unsigned batch, gradd_error *error) {
    mesh &own = *static_cast<mesh *>(base);
    const gradd_code code = attempt(own, error, [&] {
        for (auto &pending = own.batches[batch]; !pending.empty(); pending.pop_front())
            if (!set_awaited(own, &pending.front()) || !pending.front().wait(own.timeout) ||
                !set_awaited(own, nullptr))
                throw std::runtime_error("the exchange was given up");
    });
    set_awaited(own, nullptr);
    return code;
}

void abort_mesh(engine *base) {
    mesh &own = *static_cast<mesh *>(base);
    const std::lock_guard<std::mutex> guard(own.lock);
    own.aborted = true;
    if (own.awaited && own.awaited->sending)
        own.awaited->buffer->abortWaitSend();
    else if (own.awaited)
        own.awaited->buffer->abortWaitRecv();
}

} // namespace

const engine_type gloo_engine = {sizeof(greeting), open_mesh,  connect_mesh, send,   receive,
                                 finish,           abort_mesh, close_mesh,   nullptr};
