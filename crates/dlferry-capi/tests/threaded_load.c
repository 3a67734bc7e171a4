/* Loads ONNX Runtime after starting a thread, when calling setenv() is no longer thread-safe. */
#include <dlferry.h>
#include <pthread.h>
#include <unistd.h>

static void *block_forever(void *argument) {
    pause();
    return argument;
}

int main(void) {
    pthread_t thread;
    return pthread_create(&thread, NULL, block_forever, NULL) || dlferry_runtime_load(NULL);
}
