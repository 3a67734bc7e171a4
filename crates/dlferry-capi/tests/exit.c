// Returns from main while other threads are inside ONNX Runtime.
#include <dlferry.h>
#include <dlpack/dlpack.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { WORKER_COUNT = 3 };

static pthread_t workers[WORKER_COUNT];
static atomic_int ready_count, cancelled_count;

static DlferryStatus run_counter_model(int64_t steps) {
    DLManagedTensorVersioned scalar = {
        .version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION},
        .dl_tensor = {.data = &steps, .device = {kDLCPU, 0}, .dtype = {kDLInt, 64, 1}},
    };
    DLManagedTensorVersioned *n = &scalar, *y = NULL;
    DlferrySession *session = NULL;
    DlferryStatus status = dlferry_session_open("counter.onnx", NULL, &session);
    if (status == DLFERRY_OK) status = dlferry_session_run(session, NULL, &n, 1, NULL, &y, 1, 0);
    if (y) y->deleter(y);
    dlferry_session_free(session);
    return status;
}

// The first worker executes one infinite run. The other workers create sessions in a loop.
static void *run_worker(void *is_infinite) {
    DlferryStatus status = run_counter_model(1);
    ready_count++;
    while (status == DLFERRY_OK) status = run_counter_model(is_infinite ? INT64_MAX : 1);
    cancelled_count += status == DLFERRY_CANCELLED;
    return NULL;
}

// Registered first, so this handler runs after dlferry's handler and ONNX Runtime's destructors.
static void join_workers(void) {
    for (int index = 0; index < WORKER_COUNT; index++) pthread_join(workers[index], NULL);
    printf("stopped: %d\n", cancelled_count);
}

// Disable the leak check, because dlferry deliberately leaks objects that are freed during exit.
const char *__asan_default_options(void) { return "leak_check_at_exit=0"; }

int main(void) {
    atexit(join_workers);
    for (int index = 0; index < WORKER_COUNT; index++) {
        pthread_create(&workers[index], NULL, run_worker, index == 0 ? workers : NULL);
    }
    while (ready_count < WORKER_COUNT) usleep(1000);
    usleep(20000);
    return 0;
}
