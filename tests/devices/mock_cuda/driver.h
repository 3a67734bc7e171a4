// The part of the mock driver that the mock runtime calls.
#pragma once
#include <cstddef>

constexpr int OK = 0, DEVICE_COUNT = 2;

struct Stream;
struct Event;
struct Graph;

extern "C" {
int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(size_t *context, int device);
int cuCtxGetCurrent(size_t *context);
int cuCtxSetCurrent(size_t context);
int cuCtxSynchronize();
int cuMemAlloc_v2(char **address, size_t size);
int cuMemAllocManaged(char **address, size_t size, unsigned flags);
int cuMemHostAlloc(char **address, size_t size, unsigned flags);
int cuMemcpyAsync(char *target, char *source, size_t size, Stream *stream);
int cuStreamCreate(Stream **stream, unsigned flags);
int cuStreamQuery(Stream *stream);
int cuStreamSynchronize(Stream *stream);
int cuStreamWaitEvent(Stream *stream, Event *event, unsigned flags);
int cuStreamBeginCapture(Stream *stream);
int cuStreamEndCapture(Stream *stream, Graph **graph);
int cuStreamIsCapturing(Stream *stream, int *status);
int cuGraphLaunch(Graph *graph, Stream *stream);
int cuEventCreate(Event **event, unsigned flags);
int cuEventRecord(Event *event, Stream *stream);
int cuEventSynchronize(Event *event);
int cuLaunchHostFunc(Stream *stream, void (*function)(void *), void *argument);
int cuGetErrorString(int status, const char **description);
}
