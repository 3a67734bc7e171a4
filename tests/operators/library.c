/* An operator library with one operator, compiled.NAME, which outputs the float 7.
 *
 * The ONNX Runtime package has no header, so the test defines the required offsets into OrtApi
 * (API_ macros) and OrtCustomOp (OP_ macros). */
#include <stddef.h>
#include <stdint.h>

static const char *api;
static void *domain;
#define CALL(name, ...) (*(void *(*const *)(__VA_ARGS__))(api + API_##name))

static void *create_kernel(const void *op, const void *table, const void *info) { return NULL; }
static void destroy_kernel(void *kernel) {}
static const char *get_name(const void *op) { return NAME; }
static const char *get_provider(const void *op) { return NULL; }
static size_t get_port_count(const void *op) { return 1; }
static int get_port_type(const void *op, size_t index) { return 1; }
static int get_port_characteristic(const void *op, size_t index) { return 0; }

static void compute_output(void *kernel, void *context) {
    const int64_t shape[] = {1};
    void *output;
    float *data;
    CALL(KernelContext_GetOutput, void *, size_t, const int64_t *, size_t, void **)(context, 0, shape, 1, &output);
    CALL(GetTensorMutableData, void *, float **)(output, &data);
    *data = 7;
}

__attribute__((destructor)) static void release_domain(void) { CALL(ReleaseCustomOpDomain, void *)(domain); }

void *RegisterCustomOps(void *options, const char *(*const *get_api)(uint32_t)) {
    static void *op[32];
    api = (*get_api)(7);
    *(uint32_t *)op = 7;
#define SET(entry, function) op[OP_##entry / sizeof(void *)] = function
    SET(CreateKernel, create_kernel);
    SET(KernelCompute, compute_output);
    SET(KernelDestroy, destroy_kernel);
    SET(GetName, get_name);
    SET(GetExecutionProviderType, get_provider);
    SET(GetInputTypeCount, get_port_count);
    SET(GetOutputTypeCount, get_port_count);
    SET(GetInputType, get_port_type);
    SET(GetOutputType, get_port_type);
    SET(GetInputCharacteristic, get_port_characteristic);
    SET(GetOutputCharacteristic, get_port_characteristic);
    CALL(CreateCustomOpDomain, const char *, void **)("compiled", &domain);
    CALL(CustomOpDomain_Add, void *, void *)(domain, op);
    return CALL(AddCustomOpDomain, void *, void *)(options, domain);
}
