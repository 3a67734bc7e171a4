// Opens the ONNX Runtime library at argv[1], and then exchanges an OrtValue with dlferry.
#include <dlferry.h>
#include <dlfcn.h>
#include <stdio.h>

int main(int argc, char **argv) {
    if (argc != 2 || !dlopen(argv[1], RTLD_NOW | RTLD_LOCAL)) return 2;
    float data = 1;
    struct DLManagedTensorVersioned *tensor, *round_tripped;
    struct OrtValue *value;
    if (dlferry_tensor_wrap(&data, sizeof data, "float32", NULL, 0, NULL, &tensor)) return 3;
    if (dlferry_to_ort_value(tensor, &value) || dlferry_from_ort_value(value, &round_tripped)) {
        puts(dlferry_last_error());
    } else {
        printf("shared with %s\n", dlferry_runtime_path());
        dlferry_tensor_free(round_tripped);
    }
    dlferry_tensor_free(tensor);
    return 0;
}
