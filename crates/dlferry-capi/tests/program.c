// Uses the whole C API, in a copy of docs/example. It is C11 and C++ alike.
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "dlferry.h"

#include <dlpack/dlpack.h>

// What the test found the library's own DLPack structs to be, as static assertions.
#include "layout.h"

#define CHECK(condition)                                                                  \
    do {                                                                                  \
        if (!(condition)) {                                                               \
            fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #condition, dlferry_last_error()); \
            abort();                                                                      \
        }                                                                                 \
    } while (0)
#define OK(call) CHECK((call) == DLFERRY_OK)
#define FAILS(call, status, words) CHECK((call) == (status) && strstr(dlferry_last_error(), words))

typedef DLManagedTensorVersioned Tensor;

static int releases;

static void never_called(Tensor *tensor) { CHECK(!tensor); }

static Tensor matrix(float *data, int64_t *shape, int64_t *strides) {
    Tensor tensor;
    memset(&tensor, 0, sizeof tensor);
    tensor.version.major = DLPACK_MAJOR_VERSION;
    tensor.version.minor = DLPACK_MINOR_VERSION;
    tensor.deleter = never_called;
    tensor.dl_tensor.data = data;
    tensor.dl_tensor.device.device_type = kDLCPU;
    tensor.dl_tensor.ndim = 2;
    tensor.dl_tensor.dtype.code = kDLFloat;
    tensor.dl_tensor.dtype.bits = 32;
    tensor.dl_tensor.dtype.lanes = 1;
    tensor.dl_tensor.shape = shape;
    tensor.dl_tensor.strides = strides;
    return tensor;
}

static float *floats(const Tensor *tensor) { return (float *)tensor->dl_tensor.data; }

static void release_counted(void *context) {
    DlferryBytes *inner = (DlferryBytes *)context;
    inner->release(inner->context);
    releases++;
}

static void encode_and_decode(void) {
    static float data[1024] = {1, 2, 3};
    int64_t shape[] = {4, 256}, strides[] = {256, 1};
    Tensor x = matrix(data, shape, strides), *y;
    DlferryBytes message;
    OK(dlferry_encode_tensor(&x, "x", &message));

    DlferryBytes borrowed = {message.data, message.len, NULL, NULL};
    FAILS(dlferry_decode_tensor(borrowed, DLFERRY_COPY_NEVER, &y), DLFERRY_COPY_REQUIRED, "borrowed");
    Tensor *copy;
    OK(dlferry_decode_tensor(borrowed, DLFERRY_COPY_IF_NEEDED, &copy));

    DlferryBytes given = {message.data, message.len, &message, release_counted};
    OK(dlferry_decode_tensor(given, DLFERRY_COPY_NEVER, &y));
    const uint8_t *start = (const uint8_t *)floats(y);
    CHECK(start > message.data && start < message.data + message.len && releases == 0);
    CHECK((y->flags & DLPACK_FLAG_BITMASK_READ_ONLY) && floats(y)[2] == 3);
    y->deleter(y);
    CHECK(releases == 1 && !memcmp(floats(copy), data, sizeof data));
    copy->deleter(copy);

    OK(dlferry_encode_tensor(&x, NULL, &message));
    DlferryBytes cut = {message.data, 100, &message, release_counted};
    FAILS(dlferry_decode_tensor(cut, DLFERRY_COPY_IF_NEEDED, &y), DLFERRY_MALFORMED, "cut off");
    CHECK(releases == 2);

    FAILS(dlferry_encode_tensor(NULL, "x", &message), DLFERRY_INVALID_ARGUMENT, "NULL");
    FAILS(dlferry_encode_tensor(&x, "x", NULL), DLFERRY_INVALID_ARGUMENT, "out is NULL");
    FAILS(dlferry_load_tensor("input_0.pb", 9, &y), DLFERRY_INVALID_ARGUMENT, "copy policy");
    FAILS(dlferry_load_tensor("none.npy", DLFERRY_COPY_NEVER, &y), DLFERRY_IO, "none.npy");
    x.version.major = 2;
    FAILS(dlferry_encode_tensor(&x, "x", &message), DLFERRY_DLPACK, "version 2");
}

static void load_weights(void) {
    DlferryWeights *weights;
    Tensor *bias;
    OK(dlferry_weights_open("model.onnx", &weights));
    CHECK(dlferry_weights_count(weights) == 2 && !dlferry_weights_name(weights, 2));
    CHECK(!strcmp(dlferry_weights_name(weights, 1), "bias"));
    FAILS(dlferry_weights_tensor(weights, "gain", DLFERRY_COPY_IF_NEEDED, &bias), DLFERRY_NAME, "gain");
    OK(dlferry_weights_tensor(weights, "bias", DLFERRY_COPY_IF_NEEDED, &bias));
    dlferry_weights_free(weights);
    CHECK(bias->dl_tensor.shape[0] == 2 && floats(bias)[0] == 0.5f && floats(bias)[1] == 1);
    bias->deleter(bias);
}

// Runs `model` on a transposed matrix, and saves the result for the oracle.
static void run(const char *model, const char *result) {
    DlferrySessionOptions *options = dlferry_session_options_new();
    DlferrySession *session, *none;
    OK(dlferry_session_options_threads(options, 1));
    OK(dlferry_session_options_optimization(options, "none"));
    OK(dlferry_session_options_cache_size(options, 1 << 20));
    OK(dlferry_session_options_provider(options, "cpu"));
    OK(dlferry_session_open(model, options, &session));
    OK(dlferry_session_options_op_library(options, "libnone.so"));
    FAILS(dlferry_session_open(model, options, &none), DLFERRY_IO, "libnone.so");
    dlferry_session_options_free(options);
    CHECK(dlferry_session_input_count(session) == 1 && dlferry_session_output_count(session) == 1);
    const char *input = dlferry_session_input_name(session, 0);
    const char *output = dlferry_session_output_name(session, 0);
    CHECK(!strcmp(input, "x") && !strcmp(output, "y"));

    float data[] = {1, 0, 2, 0, 3, -2};
    int64_t shape[] = {2, 3}, strides[] = {1, 2};
    Tensor transposed = matrix(data, shape, strides), *x = &transposed, *y = NULL;
    FAILS(dlferry_session_run(session, NULL, &x, 1, NULL, &y, 1, DLFERRY_COPY_NEVER), DLFERRY_COPY_REQUIRED, "strided");
    FAILS(dlferry_session_run(session, &output, &x, 1, NULL, &y, 1, 0), DLFERRY_NAME, "\"y\"");
    FAILS(dlferry_session_run(session, NULL, &x, 1, NULL, &y, 2, 0), DLFERRY_INVALID_ARGUMENT, "count is 2");
    CHECK(!y);
    OK(dlferry_session_run(session, &input, &x, 1, &output, &y, 1, DLFERRY_COPY_IF_NEEDED));
    dlferry_session_free(session);
    OK(dlferry_save_tensor(x, "x.npy", NULL));
    OK(dlferry_save_tensor(y, result, "y"));
    y->deleter(y);
}

// With this key the runtime refuses a model that only the CPU can run.
static void configure(void) {
    DlferrySessionOptions *options = dlferry_session_options_new();
    DlferrySession *session;
    OK(dlferry_session_options_config(options, "session.disable_cpu_ep_fallback", "1"));
    FAILS(dlferry_session_open("model.onnx", options, &session), DLFERRY_RUNTIME, "CPU EP");
    dlferry_session_options_free(options);
}

static void operate(void) {
    DlferrySessionOptions *options = dlferry_session_options_new();
    DlferrySession *session;
    FAILS(dlferry_session_options_optimization(options, "most"), DLFERRY_INVALID_ARGUMENT, "extended");
    OK(dlferry_session_options_optimization(options, "basic"));
    OK(dlferry_session_options_config(options, "session.disable_prepacking", "1"));
    OK(dlferry_session_options_log(options, "error"));
    OK(dlferry_session_options_base_dir(options, "."));
    OK(dlferry_session_options_cache(options, "cache"));
    OK(dlferry_session_options_provider(options, "cuda"));
    OK(dlferry_session_options_provider(options, "cpu"));
    OK(dlferry_session_open("described.onnx", options, &session));
    CHECK(!strcmp(dlferry_session_provider(session, 0), "CPUExecutionProvider"));
    CHECK(strstr(dlferry_session_warning(session, 0), "cuda"));
    CHECK(!dlferry_session_provider(session, 1) && !dlferry_session_warning(session, 1));
    const DlferryModelMetadata *metadata = dlferry_session_metadata(session);
    CHECK(!strcmp(metadata->producer_name, "maker") && !strcmp(metadata->domain, "org.example"));
    CHECK(!strcmp(metadata->description, "of the model") && metadata->version == 7);
    CHECK(!strcmp(metadata->graph_name, "main") && !strcmp(metadata->graph_description, "of the graph"));
    CHECK(metadata->custom_count == 2 && !strcmp(metadata->custom_keys[0], "empty"));
    CHECK(!strcmp(metadata->custom_values[1], "XL"));
    FAILS(dlferry_session_end_profiling(session), DLFERRY_INVALID_ARGUMENT, "not profiling");
    dlferry_session_free(session);

    OK(dlferry_session_options_profile(options, "profile.json"));
    OK(dlferry_session_options_save_optimized(options, "optimized.onnx"));
    OK(dlferry_session_open("model.onnx", options, &session));
    OK(dlferry_session_end_profiling(session));
    dlferry_session_free(session);
    dlferry_session_options_free(options);
}

static DlferryStatus count_for_ever(const DlferrySession *counter, const DlferryRunOptions *options) {
    int64_t steps = INT64_MAX;
    Tensor scalar = matrix((float *)&steps, NULL, NULL), *n = &scalar, *y;
    scalar.dl_tensor.ndim = 0;
    scalar.dl_tensor.dtype.code = kDLInt;
    scalar.dl_tensor.dtype.bits = 64;
    return dlferry_session_run_with(counter, NULL, &n, 1, NULL, &y, 1, DLFERRY_COPY_NEVER, options);
}

static void *cancel(void *token) {
    OK(dlferry_cancel_token_cancel((const DlferryCancelToken *)token));
    return NULL;
}

static void stop(void) {
    DlferrySession *counter;
    DlferryRunOptions *options = dlferry_run_options_new();
    OK(dlferry_session_open("counter.onnx", NULL, &counter));
    FAILS(dlferry_run_options_timeout(options, -1), DLFERRY_INVALID_ARGUMENT, "from 0 up");
    OK(dlferry_run_options_timeout(options, 0.02));
    FAILS(count_for_ever(counter, options), DLFERRY_TIMED_OUT, "timed out");

    DlferryCancelToken *token = dlferry_cancel_token_new();
    pthread_t other;
    OK(dlferry_run_options_timeout(options, 1e300));
    OK(dlferry_run_options_cancel(options, token));
    CHECK(!pthread_create(&other, NULL, cancel, token));
    FAILS(count_for_ever(counter, options), DLFERRY_CANCELLED, "cancelled");
    CHECK(!pthread_join(other, NULL));
    dlferry_cancel_token_free(token);
    dlferry_run_options_free(options);
    dlferry_session_free(counter);
}

static void update_in_place(void) {
    DlferrySession *session;
    DlferryRunOptions *options = dlferry_run_options_new();
    OK(dlferry_session_open("scatter.onnx", NULL, &session));
    OK(dlferry_run_options_in_place(options, "past", "present"));
    float cache[] = {1, 2, 3}, row[] = {9};
    int64_t long_shape[] = {1, 3}, short_shape[] = {1, 1}, strides[] = {3, 1};
    Tensor past = matrix(cache, long_shape, strides), update = matrix(row, short_shape, strides);
    Tensor *inputs[] = {&past, &update}, *present = &past;
    OK(dlferry_session_run_with(session, NULL, inputs, 2, NULL, &present, 1, DLFERRY_COPY_NEVER, options));
    CHECK(!present && cache[0] == 9 && cache[1] == 2);
    past.flags = DLPACK_FLAG_BITMASK_READ_ONLY;
    FAILS(dlferry_session_run_with(session, NULL, inputs, 2, NULL, &present, 1, 0, options), DLFERRY_INVALID_ARGUMENT,
          "read-only");
    dlferry_run_options_free(options);
    dlferry_session_free(session);
}

static const char *execute(void *context, const uint8_t *model, size_t len, const char *const *names,
                           Tensor *const *inputs, size_t input_count, Tensor **outputs, size_t output_count) {
    DlferrySession *session;
    ++*(int *)context;
    CHECK(input_count ? names && inputs : !names && !inputs);
    OK(dlferry_session_from_bytes(model, len, NULL, &session));
    DlferryStatus status =
        dlferry_session_run(session, names, inputs, input_count, NULL, outputs, output_count, DLFERRY_COPY_NEVER);
    dlferry_session_free(session);
    return status == DLFERRY_OK ? NULL : dlferry_last_error();
}

// Fails after filling the outputs, which the fold must then free.
static const char *refuse(void *context, const uint8_t *model, size_t len, const char *const *names,
                          Tensor *const *inputs, size_t input_count, Tensor **outputs, size_t output_count) {
    CHECK(!execute(context, model, len, names, inputs, input_count, outputs, output_count));
    return "not today";
}

static void fold(void) {
    DlferryFoldOptions *options = dlferry_fold_options_new();
    DlferryFoldReport *report;
    int calls = 0;
    const int64_t shape[] = {-1, 3};
    OK(dlferry_fold_options_input_shape(options, "x", shape, 2));
    OK(dlferry_fold_options_dim(options, "batch", 2));
    OK(dlferry_fold_options_max_growth(options, UINT64_MAX));
    OK(dlferry_fold_options_pure(options, "demo", "Scale"));

    OK(dlferry_fold_options_executor(options, refuse, &calls));
    OK(dlferry_fold("model.onnx", "folded.onnx", options, &report));
    CHECK(calls > 0 && dlferry_fold_report_nodes_after(report) == 4);
    CHECK(strstr(dlferry_fold_report_left(report, 0), "not today") && !dlferry_fold_report_left(report, 1));
    dlferry_fold_report_free(report);

    calls = 0;
    OK(dlferry_fold_options_executor(options, execute, &calls));
    OK(dlferry_fold_options_check(options, 1));
    OK(dlferry_fold_options_check_dim(options, "batch", 2));
    OK(dlferry_fold("model.onnx", "folded.onnx", options, &report));
    CHECK(calls >= 3 && dlferry_fold_report_nodes_before(report) == 4);
    CHECK(dlferry_fold_report_nodes_after(report) == 3);
    dlferry_fold_report_free(report);

    // The only constant of this model is a shape, so the executor gets no input.
    DlferryFoldOptions *plain = dlferry_fold_options_new();
    calls = 0;
    OK(dlferry_fold_options_executor(plain, execute, &calls));
    OK(dlferry_fold("filled.onnx", "folded_filled.onnx", plain, &report));
    CHECK(calls > 0 && dlferry_fold_report_nodes_after(report) == 1);
    dlferry_fold_report_free(report);
    dlferry_fold_options_free(plain);

    OK(dlferry_fold_options_executor(options, NULL, NULL));
    OK(dlferry_fold_options_op_library(options, "libnone.so"));
    FAILS(dlferry_fold("model.onnx", "folded.onnx", options, NULL), DLFERRY_IO, "libnone.so");
    dlferry_fold_options_free(options);

    OK(dlferry_fold("model.onnx", "folded_by_default.onnx", NULL, NULL));
    FAILS(dlferry_fold("input_0.pb", "folded.onnx", NULL, NULL), DLFERRY_WRONG_FORMAT, "input_0.pb");
}

static void fuse_compare_and_extract(void) {
    DlferryFoldOptions *options = dlferry_fold_options_new();
    DlferryFoldReport *report;
    remove("fused.onnx");
    OK(dlferry_fold_options_fuse(options, true));
    OK(dlferry_fold_options_check(options, 1));
    OK(dlferry_fold_options_rtol(options, 1e-4));
    OK(dlferry_fold_options_atol(options, 1e-4));
    FAILS(dlferry_fold_options_rtol(options, -1), DLFERRY_INVALID_ARGUMENT, "rtol");
    FAILS(dlferry_fold_options_atol(options, -1), DLFERRY_INVALID_ARGUMENT, "atol");
    OK(dlferry_fold_options_dry_run(options, true));
    OK(dlferry_fold("model.onnx", "fused.onnx", options, &report));
    CHECK(strstr(dlferry_fold_report_fused(report, 0), "into MatMul") && !dlferry_fold_report_fused(report, 1));
    CHECK(dlferry_fold_report_largest_difference(report) < 1e-4 && !fopen("fused.onnx", "rb"));
    dlferry_fold_report_free(report);
    OK(dlferry_fold_options_dry_run(options, false));
    OK(dlferry_fold("model.onnx", "fused.onnx", options, NULL));
    dlferry_fold_options_free(options);

    DlferryComparison *comparison;
    DlferryCompareOptions *checked = dlferry_compare_options_new();
    OK(dlferry_compare_options_check(checked, 2));
    OK(dlferry_compare_options_check_dim(checked, "batch", 5));
    OK(dlferry_compare_options_rtol(checked, 1e-4));
    OK(dlferry_compare_options_atol(checked, 1e-4));
    OK(dlferry_compare("model.onnx", "fused.onnx", checked, &comparison));
    OK(dlferry_compare_options_op_library(checked, "libnone.so"));
    FAILS(dlferry_compare("model.onnx", "fused.onnx", checked, &comparison), DLFERRY_IO, "libnone.so");
    dlferry_compare_options_free(checked);
    CHECK(dlferry_comparison_matches(comparison) && !dlferry_comparison_first_differing_node(comparison));
    CHECK(dlferry_comparison_largest_difference(comparison) < 1e-4);
    dlferry_comparison_free(comparison);
    OK(dlferry_compare("model.onnx", "fused.onnx", NULL, &comparison));
    CHECK(!dlferry_comparison_matches(comparison) && strstr(dlferry_comparison_text(comparison), "Gemm"));
    dlferry_comparison_free(comparison);

    const char *to[] = {"y", "none"};
    OK(dlferry_extract("model.onnx", "part.onnx", NULL, 0, to, 1, NULL));
    OK(dlferry_compare("model.onnx", "part.onnx", NULL, &comparison));
    CHECK(dlferry_comparison_matches(comparison));
    dlferry_comparison_free(comparison);
    FAILS(dlferry_extract("model.onnx", "part.onnx", NULL, 0, to, 2, NULL), DLFERRY_NAME, "none");

    const char *from[] = {"doubled"};
    DlferryBytes warnings;
    OK(dlferry_extract("shapes.onnx", "part.onnx", from, 1, NULL, 0, &warnings));
    CHECK(strstr((const char *)warnings.data, "input \"mask\"") && !warnings.data[warnings.len]);
    dlferry_bytes_free(&warnings);

    OK(dlferry_fold("future.onnx", "folded_future.onnx", NULL, &report));
    CHECK(strstr(dlferry_fold_report_warning(report, 0), "opset 99") && !dlferry_fold_report_warning(report, 1));
    dlferry_fold_report_free(report);
}

static const DlferryValueInfo *value_named(const DlferryInference *inference, const char *name) {
    const DlferryValueInfo *value;
    for (size_t index = 0; (value = dlferry_inference_value(inference, index)); index++) {
        if (!strcmp(value->name, name)) break;
    }
    CHECK(value);
    return value;
}

static void infer(void) {
    DlferryInference *inference;
    OK(dlferry_infer("shapes.onnx", NULL, NULL, &inference));
    const DlferryValueInfo *doubled = value_named(inference, "doubled");
    CHECK(doubled->rank == 2 && doubled->shape[0] == -1 && !strcmp(doubled->dim_names[0], "2 * n"));
    CHECK(strstr(dlferry_inference_loss(inference, 0), "NonZero") && !dlferry_inference_loss(inference, 1));
    CHECK(!dlferry_inference_warning(inference, 0) && !dlferry_inference_value(NULL, 0));
    dlferry_inference_free(inference);

    DlferryInferOptions *options = dlferry_infer_options_new();
    const int64_t shape[] = {5};
    OK(dlferry_infer_options_dim(options, "n", 4));
    OK(dlferry_infer_options_input_shape(options, "mask", shape, 1));
    OK(dlferry_infer("shapes.onnx", "inferred.onnx", options, NULL));
    OK(dlferry_infer_options_dim(options, "length", 4));
    FAILS(dlferry_infer("shapes.onnx", NULL, options, &inference), DLFERRY_NAME, "length");
    dlferry_infer_options_free(options);
}

static void save_weights(void) {
    float data[] = {1, 2, 3, 4, 5, 6};
    int64_t shape[] = {2, 3}, by_rows[] = {3, 1}, by_columns[] = {1, 2};
    Tensor rows = matrix(data, shape, by_rows), columns = matrix(data, shape, by_columns);
    Tensor *tensors[] = {&rows, &columns}, *absent[] = {&rows, NULL};
    const char *names[] = {"rows", "columns"}, *keys[] = {"format"}, *values[] = {"pt"};
    OK(dlferry_save_weights(names, tensors, 2, "whole.safetensors", keys, values, 1, 0, NULL));
    OK(dlferry_save_weights(names, tensors, 2, "cut.safetensors.index.json", NULL, NULL, 0, sizeof data, NULL));
    DlferryBytes warnings;
    OK(dlferry_save_weights(names, tensors, 2, "model.safetensors", NULL, NULL, 0, 0, &warnings));
    CHECK(warnings.len == 0);
    dlferry_bytes_free(&warnings);
    FAILS(dlferry_save_weights(names, tensors, 2, "model.safetensors.index.json", NULL, NULL, 0, 0, NULL),
          DLFERRY_INVALID_ARGUMENT, "instead of these shards");
    const char *twice[] = {"rows", "rows"};
    FAILS(dlferry_save_weights(twice, tensors, 2, "none.npz", NULL, NULL, 0, 0, NULL), DLFERRY_NAME, "rows");
    FAILS(dlferry_save_weights(names, tensors, 2, "none.npz", twice, names, 2, 0, NULL), DLFERRY_NAME, "twice");
    FAILS(dlferry_save_weights(names, tensors, 2, "", NULL, NULL, 0, 0, NULL), DLFERRY_INVALID_ARGUMENT, "empty");
    FAILS(dlferry_save_weights(names, absent, 2, "whole.safetensors", NULL, NULL, 0, 0, NULL), DLFERRY_INVALID_ARGUMENT, "columns");

    DlferryWeights *weights;
    OK(dlferry_weights_open("whole.safetensors", &weights));
    CHECK(!strcmp(dlferry_weights_metadata_key(weights, 0), "format") && !dlferry_weights_metadata_key(weights, 1));
    CHECK(!strcmp(dlferry_weights_metadata_value(weights, 0), "pt"));
    dlferry_weights_free(weights);
}

static void count_legacy_delete(DLManagedTensor *tensor) { ++*(int *)tensor->manager_ctx; }

static void convert_legacy(void) {
    float data[] = {1, 2, 3, 4, 5, 6};
    int64_t shape[] = {2, 3}, strides[] = {3, 1};
    int deleted = 0;
    DLManagedTensor ours = {matrix(data, shape, strides).dl_tensor, &deleted, count_legacy_delete}, *back;
    Tensor *x;
    OK(dlferry_from_legacy(&ours, DLFERRY_COPY_NEVER, &x));
    CHECK(floats(x) == data && x->flags == 0);
    OK(dlferry_to_legacy(x, DLFERRY_COPY_NEVER, &back));
    CHECK(back->dl_tensor.data == data && back->dl_tensor.shape[1] == 3 && deleted == 0);
    back->deleter(back);
    CHECK(deleted == 1);

    OK(dlferry_from_legacy(&ours, DLFERRY_COPY_NEVER, &x));
    x->flags |= DLPACK_FLAG_BITMASK_READ_ONLY;
    FAILS(dlferry_to_legacy(x, DLFERRY_COPY_NEVER, &back), DLFERRY_COPY_REQUIRED, "read-only");
    FAILS(dlferry_from_legacy(&ours, 9, &x), DLFERRY_INVALID_ARGUMENT, "policy");
    FAILS(dlferry_from_legacy(&ours, DLFERRY_COPY_NEVER, NULL), DLFERRY_INVALID_ARGUMENT, "NULL");
    CHECK(deleted == 4);
    OK(dlferry_from_legacy(&ours, DLFERRY_COPY_ALWAYS, &x));
    CHECK(deleted == 5 && floats(x) != data && floats(x)[5] == 6);
    dlferry_tensor_free(x);
    CHECK(dlferry_from_legacy(NULL, DLFERRY_COPY_NEVER, &x) == DLFERRY_INVALID_ARGUMENT);
}

static void wrap_and_rearrange(void) {
    float data[] = {1, 2, 3, 4, 5, 6};
    int64_t shape[] = {2, 3};
    Tensor *x, *copy;
    FAILS(dlferry_tensor_wrap(data, 20, "float32", shape, 2, NULL, &x), DLFERRY_LENGTH, "24 bytes");
    FAILS(dlferry_tensor_wrap(data, 24, "float33", shape, 2, NULL, &x), DLFERRY_DTYPE, "float33");
    FAILS(dlferry_tensor_wrap(data, 24, "float32", shape, 2, "gpu", &x), DLFERRY_INVALID_ARGUMENT, "gpu");
    FAILS(dlferry_tensor_wrap((char *)data + 1, 4, "int32", NULL, 0, NULL, &x), DLFERRY_COPY_REQUIRED, "misaligned");
    OK(dlferry_tensor_wrap(data, 3, "int4", shape, 2, "cuda:1", &x));
    CHECK(x->dl_tensor.dtype.bits == 4 && x->dl_tensor.device.device_id == 1);
    FAILS(dlferry_tensor_to_host(x, &copy), DLFERRY_DEVICE, "cuda:1");
    dlferry_tensor_free(x);
    dlferry_tensor_free(NULL);

    OK(dlferry_tensor_wrap(data, sizeof data, "float32", shape, 2, NULL, &x));
    const Tensor *before = x;
    OK(dlferry_tensor_contiguous(&x, DLFERRY_COPY_IF_NEEDED));
    CHECK(x == before && floats(x) == data && x->flags == 0);
    x->dl_tensor.strides[0] = 1;
    x->dl_tensor.strides[1] = 2;
    FAILS(dlferry_tensor_contiguous(&x, DLFERRY_COPY_NEVER), DLFERRY_COPY_REQUIRED, "strided");
    OK(dlferry_tensor_to_host(x, &copy));
    OK(dlferry_tensor_contiguous(&x, DLFERRY_COPY_IF_NEEDED));
    const float expected[] = {1, 3, 5, 2, 4, 6};
    CHECK(!memcmp(floats(x), expected, sizeof expected) && !memcmp(floats(copy), expected, sizeof expected));
    dlferry_tensor_free(x);
    dlferry_tensor_free(copy);

    uint8_t flags[] = {0, 2};
    struct OrtValue *value;
    OK(dlferry_tensor_wrap(flags, 2, "bool", shape, 1, NULL, &x));
    FAILS(dlferry_to_ort_value(x, &value), DLFERRY_COPY_REQUIRED, "bool");
    OK(dlferry_tensor_contiguous(&x, DLFERRY_COPY_IF_NEEDED));
    OK(dlferry_to_ort_value(x, &value));
    OK(dlferry_from_ort_value(value, &copy));
    CHECK(copy->dl_tensor.data == x->dl_tensor.data && !memcmp(x->dl_tensor.data, "\0\1", 2) && flags[1] == 2);
    dlferry_tensor_free(copy);
    // The leak checker sees whether a value that is refused is released.
    OK(dlferry_to_ort_value(x, &value));
    FAILS(dlferry_from_ort_value(value, NULL), DLFERRY_INVALID_ARGUMENT, "NULL");
    FAILS(dlferry_from_ort_value(NULL, &copy), DLFERRY_INVALID_ARGUMENT, "NULL");
    DlferrySession *session;
    FAILS(dlferry_session_borrow(NULL, &session), DLFERRY_INVALID_ARGUMENT, "NULL");
    dlferry_tensor_free(x);
}

// The caller frees `data`.
static DlferryBytes read_file(const char *path) {
    uint8_t *data = (uint8_t *)malloc(1 << 16);
    FILE *file = fopen(path, "rb");
    CHECK(data && file);
    DlferryBytes bytes = {data, fread(data, 1, 1 << 16, file), NULL, NULL};
    fclose(file);
    return bytes;
}

static void decode_with_name_and_folder(void) {
    DlferryBytes message = read_file("external.pb"), name;
    Tensor *w;
    FAILS(dlferry_decode_tensor(message, DLFERRY_COPY_IF_NEEDED, &w), DLFERRY_EXTERNAL_DATA, "w");
    OK(dlferry_decode_tensor_with(message, "weights", DLFERRY_COPY_NEVER, &w, &name));
    free((void *)message.data);
    CHECK(name.len == 7 && !strcmp((const char *)name.data, "layer/w") && floats(w)[3] == 3);
    dlferry_bytes_free(&name);
    dlferry_bytes_free(&name);
    dlferry_tensor_free(w);

    message = read_file("nul_in_name.pb");
    FAILS(dlferry_decode_tensor_with(message, NULL, DLFERRY_COPY_IF_NEEDED, &w, &name), DLFERRY_NAME, "NUL");
    OK(dlferry_decode_tensor(message, DLFERRY_COPY_IF_NEEDED, &w));
    free((void *)message.data);
    dlferry_tensor_free(w);
}

static void describe_and_fill_a_buffer(void) {
    const char *keys[] = {"device_id"}, *values[] = {"0"};
    DlferrySessionOptions *settings = dlferry_session_options_new();
    OK(dlferry_session_options_provider_with(settings, "cuda", keys, values, 1));
    OK(dlferry_session_options_provider_with(settings, "cpu", NULL, NULL, 0));
    FAILS(dlferry_session_options_provider_with(settings, "cuda", keys, NULL, 1), DLFERRY_INVALID_ARGUMENT, "values");
    DlferrySession *session;
    OK(dlferry_session_open("kinds.onnx", settings, &session));
    dlferry_session_options_free(settings);
    const DlferryValueInfo *port = dlferry_session_input(session, 0);
    CHECK(!strcmp(port->name, "ids") && !strcmp(port->description, "int64[batch, 3, ?]"));
    CHECK(!strcmp(port->dtype, "int64") && port->onnx_dtype == 7 && !port->is_optional);
    CHECK(port->dlpack_code == kDLInt && port->dlpack_bits == 64 && port->rank == 3);
    CHECK(port->shape[0] == -1 && port->shape[1] == 3 && port->shape[2] == -1);
    CHECK(!strcmp(port->dim_names[0], "batch") && !*port->dim_names[1] && !*port->dim_names[2]);
    port = dlferry_session_input(session, 1);
    CHECK(!port->dtype && port->onnx_dtype == 8 && port->dlpack_bits == 0 && port->is_optional);
    port = dlferry_session_output(session, 0);
    CHECK(!port->dtype && port->onnx_dtype == 0 && port->rank == -1 && strstr(port->description, "sequence"));
    port = dlferry_session_output(session, 1);
    CHECK(port->rank == 0 && !port->shape && !port->dim_names);
    CHECK(!dlferry_session_input(session, 2) && !dlferry_session_output(NULL, 0));
    dlferry_session_free(session);

    CHECK(strstr(dlferry_runtime_path(), "libonnxruntime"));
    OK(dlferry_runtime_load(dlferry_runtime_path()));
    FAILS(dlferry_runtime_load("other.so"), DLFERRY_INVALID_ARGUMENT, "loaded already");
    FAILS(dlferry_runtime_register_provider("none", "none.so"), DLFERRY_IO, "none.so");

    float in[] = {1, 2, 3}, out[] = {-1, -1};
    int64_t in_shape[] = {1, 3}, out_shape[] = {1, 2};
    Tensor *x, *buffer, *y;
    OK(dlferry_tensor_wrap(in, sizeof in, "float32", in_shape, 2, NULL, &x));
    OK(dlferry_tensor_wrap(out, sizeof out, "float32", out_shape, 2, NULL, &buffer));
    DlferryRunOptions *options = dlferry_run_options_new();
    OK(dlferry_run_options_output_into(options, "y", buffer));
    dlferry_tensor_free(buffer);
    OK(dlferry_session_open("model.onnx", NULL, &session));
    OK(dlferry_session_run_with(session, NULL, &x, 1, NULL, &y, 1, DLFERRY_COPY_NEVER, options));
    CHECK(!y && out[0] == 14.5f && out[1] == 0);
    /* A caller that wants nothing returned needs no list of outputs. */
    const char *no_names[] = {NULL};
    out[0] = 0;
    OK(dlferry_session_run_with(session, NULL, &x, 1, no_names, NULL, 0, DLFERRY_COPY_NEVER, options));
    CHECK(out[0] == 14.5f);
    FAILS(dlferry_session_run_with(session, NULL, &x, 1, NULL, NULL, 1, DLFERRY_COPY_NEVER, options),
          DLFERRY_INVALID_ARGUMENT, "outputs");
    OK(dlferry_run_options_output_into(options, "y", NULL));
    OK(dlferry_run_options_output_device(options, "cuda"));
    FAILS(dlferry_session_run_with(session, NULL, &x, 1, NULL, &y, 1, DLFERRY_COPY_NEVER, options), DLFERRY_DEVICE, "cuda:0");
    OK(dlferry_run_options_output_device(options, NULL));
    OK(dlferry_session_run_with(session, NULL, &x, 1, NULL, &y, 1, DLFERRY_COPY_NEVER, options));
    CHECK(floats(y) != out && floats(y)[0] == 14.5f);
    dlferry_tensor_free(y);
    dlferry_tensor_free(x);
    dlferry_run_options_free(options);
    dlferry_session_free(session);
}

static void fold_in_memory(void) {
    DlferryBytes model = read_file("model.onnx"), folded;
    DlferryFoldReport *report;
    FAILS(dlferry_fold_bytes(model.data, model.len / 2, NULL, NULL, &folded, NULL), DLFERRY_MALFORMED, "");
    OK(dlferry_fold_bytes(model.data, model.len, NULL, NULL, &folded, &report));
    free((void *)model.data);
    CHECK(dlferry_fold_report_nodes_after(report) == 3 && dlferry_fold_report_nodes_before(report) > 3);
    FILE *file = fopen("folded_in_memory.onnx", "wb");
    CHECK(file && fwrite(folded.data, 1, folded.len, file) == folded.len && !fclose(file));
    dlferry_bytes_free(&folded);
    dlferry_fold_report_free(report);

    model = read_file("weights/outside.onnx");
    FAILS(dlferry_fold_bytes(model.data, model.len, NULL, NULL, &folded, NULL), DLFERRY_EXTERNAL_DATA, "");
    OK(dlferry_fold_bytes(model.data, model.len, "weights", NULL, &folded, NULL));
    free((void *)model.data);
    file = fopen("folded_from_outside.onnx", "wb");
    CHECK(file && fwrite(folded.data, 1, folded.len, file) == folded.len && !fclose(file));
    dlferry_bytes_free(&folded);
}

int main(int argc, char **argv) {
    encode_and_decode();
    convert_legacy();
    wrap_and_rearrange();
    decode_with_name_and_folder();
    describe_and_fill_a_buffer();
    fold_in_memory();
    load_weights();
    run("model.onnx", "y.pb");
    configure();
    operate();
    stop();
    update_in_place();
    fold();
    fuse_compare_and_extract();
    infer();
    save_weights();
    run("folded.onnx", "folded_y.pb");
    if (argc > 1) {
        Tensor *lost;
        OK(dlferry_load_tensor(argv[1], DLFERRY_COPY_ALWAYS, &lost));
        *(Tensor *volatile *)&lost = NULL;
    }
    puts(dlferry_version());
    return 0;
}
