// A CUDA driver with two devices and no GPU.
//
// Queued work runs as late as CUDA allows: only when it is synchronized. A missing synchronization,
// or a pinned buffer that is reused too early, therefore always produces a stale value. The host
// cannot read device memory, and freed memory is overwritten. The only kernel is dlferry's gather.
#include "driver.h"

#include <sys/mman.h>

#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <vector>

using Work = std::function<void()>;

struct Graph {
    std::vector<Work> nodes;
};

// Every stream is non-blocking: the default stream does not wait for it.
struct Stream {
    int device;
    std::deque<Work> pending = {};
    size_t completed_count = 0;
    Graph *capture = nullptr;

    size_t get_queued_count() const { return completed_count + pending.size(); }

    void enqueue(Work work) { capture ? capture->nodes.push_back(work) : pending.push_back(work); }

    void run_until(size_t count) {
        while (completed_count < count) {
            auto work = std::move(pending.front());
            pending.pop_front();
            completed_count++;
            work();
        }
    }
};

struct Event {
    Stream *stream = nullptr;
    size_t count = 0;

    void wait() const {
        if (stream) stream->run_until(count);
    }
};

namespace {

constexpr int INVALID_VALUE = 1, OUT_OF_MEMORY = 2, UNAVAILABLE = 46, INVALID_DEVICE = 101;
constexpr int INVALID_CONTEXT = 201, NOT_READY = 600, MISALIGNED_ADDRESS = 716;
constexpr size_t CAPACITY = size_t{1} << 34;

struct Allocation {
    size_t size;
    int device;
};

// The provider calls the driver while the process exits, so nothing here is ever destroyed.
std::recursive_mutex &mutex = *new std::recursive_mutex;
std::deque<Stream> &streams = *new std::deque<Stream>{{0}, {1}};
std::map<char *, Allocation> &allocations = *new std::map<char *, Allocation>;
// A context is its device's ordinal plus 1.
thread_local size_t current_context = 0;
size_t next_offset = 0, downloaded_bytes = 0, pinned_bytes = 0;
bool is_available = true, is_context_active[DEVICE_COUNT];

char *reserve_range(int protection) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    return static_cast<char *>(mmap(nullptr, CAPACITY, protection, flags, -1, 0));
}

// The bytes of a device address are at the same offset in `device_contents`.
char *const device_addresses = reserve_range(PROT_NONE);
char *const device_contents = reserve_range(PROT_READ | PROT_WRITE);
char *const pinned_addresses = reserve_range(PROT_READ | PROT_WRITE);

bool is_in_range(const char *address, const char *start) { return address >= start && address < start + CAPACITY; }

bool is_on_device(const char *address) { return is_in_range(address, device_addresses); }

bool is_pageable(const char *address) { return !is_on_device(address) && !is_in_range(address, pinned_addresses); }

char *get_contents(char *address) {
    return is_on_device(address) ? device_contents + (address - device_addresses) : address;
}

// The handles 0, 1 and 2 are the current device's default stream.
Stream &get_stream(Stream *handle) {
    return reinterpret_cast<size_t>(handle) <= 2 ? streams[current_context - 1] : *handle;
}

template <typename Function> int call_in_context(Function function) {
    std::lock_guard guard(mutex);
    if (!is_available) return UNAVAILABLE;
    if (current_context == 0) return INVALID_CONTEXT;
    function();
    return OK;
}

// The parameter of the kernel in the bridge's gather.ptx.
struct GatherParameters {
    char *source, *target;
    uint64_t first_unit, unit_count;
    uint32_t unit_bytes, rank;
    int64_t axes[64][2];
};

void run_gather(const GatherParameters &gather) {
    for (uint64_t unit = 0; unit < gather.unit_count; unit++) {
        char *source = gather.source;
        int64_t rest = gather.first_unit + unit;
        for (uint32_t axis = 0; axis < gather.rank; axis++) {
            source += rest % gather.axes[axis][0] * gather.axes[axis][1];
            rest /= gather.axes[axis][0];
        }
        std::memcpy(get_contents(gather.target) + unit * gather.unit_bytes, get_contents(source), gather.unit_bytes);
    }
}

}  // namespace

extern "C" {

size_t mock_get_downloaded_bytes() { return downloaded_bytes; }

size_t mock_get_pinned_bytes() { return pinned_bytes; }

size_t mock_get_allocation_count() { return allocations.size(); }

void mock_set_available(int available) { is_available = available; }

int cuInit(unsigned) { return is_available ? OK : UNAVAILABLE; }

int cuGetErrorString(int, const char **description) { return *description = "mock CUDA error", OK; }

int cuDeviceGetCount(int *count) { return *count = DEVICE_COUNT, OK; }

int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, OK; }

int cuDevicePrimaryCtxRetain(size_t *context, int device) {
    if (device < 0 || device >= DEVICE_COUNT) return INVALID_DEVICE;
    is_context_active[device] = true;
    return *context = device + 1, cuInit(0);
}

int cuDevicePrimaryCtxGetState(int device, unsigned *, int *is_active) {
    return *is_active = is_context_active[device], OK;
}

int cuCtxGetCurrent(size_t *context) { return *context = current_context, cuInit(0); }

int cuCtxSetCurrent(size_t context) { return current_context = context, OK; }

int cuCtxSynchronize() {
    return call_in_context([] {
        for (Stream &stream : streams) {
            if (stream.device + 1u == current_context) stream.run_until(stream.get_queued_count());
        }
    });
}

int cuMemAlloc_v2(char **address, size_t size) {
    if (size > CAPACITY / 2) return OUT_OF_MEMORY;
    return call_in_context([&] {
        *address = device_addresses + next_offset;
        next_offset += (size / 256 + 1) * 256;
        allocations[*address] = {size, static_cast<int>(current_context - 1)};
    });
}

// CUDA does not guarantee that this synchronizes with pending work on the memory.
int cuMemFree_v2(char *address) {
    return call_in_context([&] {
        std::memset(get_contents(address), 0xFF, allocations.at(address).size);
        allocations.erase(address);
    });
}

int cuMemHostAlloc(char **address, size_t size, unsigned) {
    return call_in_context([&] {
        *address = pinned_addresses + pinned_bytes;
        pinned_bytes += (size / 256 + 1) * 256;
    });
}

// The host can read managed memory, as it can read pinned memory.
int cuMemAllocManaged(char **address, size_t size, unsigned) {
    return call_in_context([&] {
        cuMemHostAlloc(address, size, 0);
        allocations[*address] = {size, static_cast<int>(current_context - 1)};
    });
}

int cuPointerGetAttribute(void *value, int attribute, char *address) {
    constexpr int DEVICE_ORDINAL = 9;
    std::lock_guard guard(mutex);
    if (!is_on_device(address)) return INVALID_VALUE;
    int device = std::prev(allocations.upper_bound(address))->second.device;
    if (attribute == DEVICE_ORDINAL) return *static_cast<int *>(value) = device, OK;
    return *static_cast<size_t *>(value) = device + 1, OK;
}

// Pageable memory is no longer accessed when this returns. Pinned memory is accessed when the copy runs.
int cuMemcpyAsync(char *target, char *source, size_t size, Stream *stream) {
    return call_in_context([&] {
        if (is_on_device(source) && !is_on_device(target)) downloaded_bytes += size;
        if (is_pageable(target)) {
            cuStreamSynchronize(stream);
            std::memmove(target, get_contents(source), size);
        } else if (is_pageable(source)) {
            std::vector<char> staged(source, source + size);
            get_stream(stream).enqueue([=] { std::memcpy(get_contents(target), staged.data(), size); });
        } else {
            get_stream(stream).enqueue([=] { std::memmove(get_contents(target), get_contents(source), size); });
        }
    });
}

int cuStreamCreate(Stream **stream, unsigned) {
    return call_in_context([&] { *stream = &streams.emplace_back(Stream{static_cast<int>(current_context - 1)}); });
}

int cuStreamQuery(Stream *stream) {
    std::lock_guard guard(mutex);
    return get_stream(stream).pending.empty() ? OK : NOT_READY;
}

int cuStreamSynchronize(Stream *stream) {
    return call_in_context([&] { get_stream(stream).run_until(get_stream(stream).get_queued_count()); });
}

int cuStreamWaitEvent(Stream *stream, Event *event, unsigned) {
    return call_in_context([&] { get_stream(stream).enqueue([recorded = *event] { recorded.wait(); }); });
}

int cuStreamBeginCapture(Stream *stream) { return call_in_context([&] { get_stream(stream).capture = new Graph; }); }

int cuStreamEndCapture(Stream *stream, Graph **graph) {
    return call_in_context([&] {
        *graph = get_stream(stream).capture;
        get_stream(stream).capture = nullptr;
    });
}

int cuStreamIsCapturing(Stream *stream, int *status) {
    return call_in_context([&] { *status = get_stream(stream).capture != nullptr; });
}

int cuGraphLaunch(Graph *graph, Stream *stream) {
    return call_in_context([&] {
        for (Work &node : graph->nodes) get_stream(stream).enqueue(node);
    });
}

int cuEventCreate(Event **event, unsigned) { return call_in_context([&] { *event = new Event; }); }

int cuEventDestroy_v2(Event *event) { return delete event, OK; }

int cuEventRecord(Event *event, Stream *stream) {
    return call_in_context([&] { *event = {&get_stream(stream), get_stream(stream).get_queued_count()}; });
}

int cuEventSynchronize(Event *event) { return call_in_context([&] { event->wait(); }); }

int cuLaunchHostFunc(Stream *stream, void (*function)(void *), void *argument) {
    return call_in_context([&] { get_stream(stream).enqueue([=] { function(argument); }); });
}

int cuModuleLoadData(size_t *module, const char *) { return call_in_context([&] { *module = 1; }); }

int cuModuleGetFunction(size_t *function, size_t, const char *) { return call_in_context([&] { *function = 1; }); }

int cuLaunchKernel(size_t, unsigned block_count, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                   Stream *stream, GatherParameters **parameters, void **) {
    GatherParameters gather = **parameters;
    if (block_count == 0 || is_pageable(gather.target)) return INVALID_VALUE;
    auto address_bits = reinterpret_cast<size_t>(gather.source) | reinterpret_cast<size_t>(gather.target);
    for (uint32_t axis = 0; axis < gather.rank; axis++) address_bits |= gather.axes[axis][1];
    if (address_bits % gather.unit_bytes != 0) return MISALIGNED_ADDRESS;
    return call_in_context([&] {
        if (!is_on_device(gather.target)) downloaded_bytes += gather.unit_count * gather.unit_bytes;
        get_stream(stream).enqueue([=] { run_gather(gather); });
    });
}

}  // extern "C"
