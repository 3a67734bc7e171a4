/* A stub of ONNX Runtime that reports the version in STUB_VERSION. It logs its load and each telemetry-related
 * call to stderr, with the value of ORT_DISABLE_TELEMETRY. Any other call exits the process. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void *log_event(const char *event) {
    const char *value = getenv("ORT_DISABLE_TELEMETRY");
    fprintf(stderr, "%s=%s ", event, value ? value : "unset");
    return NULL;
}

__attribute__((constructor)) static void log_load(void) { log_event("load"); }
static void *enable_events(void *environment) { return log_event("enable"); }
static void *disable_events(void *environment) { return log_event("disable"); }
static void exit_process(void) { _exit(0); }
static const char *get_version(void) { return getenv("STUB_VERSION"); }

static void *create_environment(int level, const char *name, void **environment) {
    *environment = (void *)name;
    return log_event("create");
}

static void *get_api(unsigned version) {
    static void *api[1024];
    for (int index = 0; index < 1024; index++) api[index] = exit_process;
    api[3] = create_environment;
    api[5] = enable_events;
    api[6] = disable_events;
    return api;
}

void *OrtGetApiBase(void) {
    static void *base[] = {get_api, get_version};
    return base;
}
