// A CUDA runtime over the mock driver, under which ONNX Runtime's real CUDA provider loads and runs.
// Copies work, and the provider's kernels do nothing.
#include <cstring>
#include <utility>

#include "driver.h"

namespace {

constexpr int VERSION = 13000;

// Like NVIDIA's runtime, this selects device 0 for a thread that has no context.
template <typename Function, typename... Arguments> int call_driver(Function function, Arguments... arguments) {
    size_t context = 0;
    if (cuCtxGetCurrent(&context) == OK && context == 0 && cuDevicePrimaryCtxRetain(&context, 0) == OK) {
        cuCtxSetCurrent(context);
    }
    return function(arguments...);
}

}  // namespace

extern "C" {

int cudaGetDeviceCount(int *count) { return *count = DEVICE_COUNT, OK; }

int cudaGetDevice(int *device) {
    size_t context = 0;
    int status = cuCtxGetCurrent(&context);
    *device = context == 0 ? 0 : context - 1;
    return status;
}

int cudaSetDevice(int device) {
    size_t context = 0;
    int status = cuDevicePrimaryCtxRetain(&context, device);
    return status == OK ? cuCtxSetCurrent(context) : status;
}

int cudaRuntimeGetVersion(int *version) { return *version = VERSION, OK; }

int cudaDriverGetVersion(int *version) { return cudaRuntimeGetVersion(version); }

const char *cudaGetErrorString(int status) {
    const char *description = nullptr;
    return cuGetErrorString(status, &description), description;
}

const char *cudaGetErrorName(int status) { return cudaGetErrorString(status); }

// The offsets are those of `cudaDeviceProp` in CUDA 13.
int cudaGetDeviceProperties(char *properties, int) {
    constexpr int WARP_SIZE = 308, THREADS_PER_BLOCK = 320, MAJOR = 360, PROCESSORS = 384;
    std::memset(properties, 0, 1000);
    for (auto [offset, value] : {std::pair{WARP_SIZE, 32}, {THREADS_PER_BLOCK, 1024}, {MAJOR, 8}, {PROCESSORS, 1}}) {
        std::memcpy(properties + offset, &value, sizeof value);
    }
    return OK;
}

int cudaMemGetInfo(size_t *free, size_t *total) { return *free = *total = size_t{1} << 34, OK; }

int cudaMalloc(char **address, size_t size) { return call_driver(cuMemAlloc_v2, address, size); }

int cudaMallocManaged(char **address, size_t size, unsigned flags) {
    return call_driver(cuMemAllocManaged, address, size, flags);
}

int cudaHostAlloc(char **address, size_t size, unsigned) { return call_driver(cuMemHostAlloc, address, size, 0); }

int cudaMallocHost(char **address, size_t size) { return cudaHostAlloc(address, size, 0); }

int cudaStreamCreateWithFlags(Stream **stream, unsigned) { return call_driver(cuStreamCreate, stream, 0); }

int cudaStreamQuery(Stream *stream) { return call_driver(cuStreamQuery, stream); }

int cudaStreamSynchronize(Stream *stream) { return call_driver(cuStreamSynchronize, stream); }

int cudaStreamWaitEvent(Stream *stream, Event *event, unsigned) { return call_driver(cuStreamWaitEvent, stream, event, 0); }

int cudaDeviceSynchronize() { return call_driver(cuCtxSynchronize); }

int cudaStreamBeginCapture(Stream *stream, int) { return call_driver(cuStreamBeginCapture, stream); }

int cudaStreamEndCapture(Stream *stream, Graph **graph) { return call_driver(cuStreamEndCapture, stream, graph); }

int cudaStreamIsCapturing(Stream *stream, int *status) { return call_driver(cuStreamIsCapturing, stream, status); }

int cudaGraphInstantiate(Graph **executable, Graph *graph, unsigned long long) { return *executable = graph, OK; }

int cudaGraphLaunch(Graph *graph, Stream *stream) { return call_driver(cuGraphLaunch, graph, stream); }

int cudaEventCreateWithFlags(Event **event, unsigned) { return call_driver(cuEventCreate, event, 0); }

int cudaEventCreate(Event **event) { return cudaEventCreateWithFlags(event, 0); }

int cudaEventRecord(Event *event, Stream *stream) { return call_driver(cuEventRecord, event, stream); }

int cudaEventSynchronize(Event *event) { return call_driver(cuEventSynchronize, event); }

int cudaLaunchHostFunc(Stream *stream, void (*function)(void *), void *argument) {
    return call_driver(cuLaunchHostFunc, stream, function, argument);
}

int cudaMemcpyAsync(char *target, char *source, size_t size, int, Stream *stream) {
    return call_driver(cuMemcpyAsync, target, source, size, stream);
}

int cudaMemcpy(char *target, char *source, size_t size, int kind) {
    return cudaMemcpyAsync(target, source, size, kind, nullptr);
}

void **__cudaRegisterFatBinary(void *) { return new void *; }

}  // extern "C"
