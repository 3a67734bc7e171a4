// Evaluates one node as a constant folder does, on a session that this program owns:
//
//   TensorProto -> DLManagedTensor -> OrtValue -> Run -> OrtValue -> DLManagedTensor -> TensorProto
//
// Pointer comparisons check that no step between the two messages copies the elements. The
// exception is an input that is misaligned or stored as varints, and the program reports that copy.
//
// Usage: round_trip MODEL INPUT OUTPUT SECOND_OUTPUT. MODEL has one input and one output, and the
// other arguments are TensorProto files. SECOND_OUTPUT is computed with dlferry_session_run.
#include <dlferry.h>
#include <dlpack/dlpack.h>
#include <onnxruntime_cxx_api.h>

#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <iterator>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

using Tensor = std::unique_ptr<DLManagedTensorVersioned, decltype(&dlferry_tensor_free)>;

static void check_status(DlferryStatus status) {
    if (status != DLFERRY_OK) throw std::runtime_error(dlferry_last_error());
}

static void assert_true(bool condition, const char *description) {
    if (!condition) throw std::logic_error(std::string("assertion failed: ") + description);
}

// Reads a TensorProto into a legacy tensor, which shares the message's bytes if possible.
static DLManagedTensor *read_tensor(const char *path) {
    std::ifstream file(path, std::ios::binary);
    auto *bytes = new std::vector<uint8_t>(std::istreambuf_iterator<char>(file), {});
    auto release = [](void *bytes) { delete static_cast<std::vector<uint8_t> *>(bytes); };
    DlferryBytes message{bytes->data(), bytes->size(), bytes, release};
    const auto start = reinterpret_cast<uintptr_t>(message.data);
    DLManagedTensorVersioned *tensor;
    check_status(dlferry_decode_tensor(message, DLFERRY_COPY_IF_NEEDED, &tensor));

    // This program owns the bytes, so it can clear the read-only flag.
    tensor->flags &= ~DLPACK_FLAG_BITMASK_READ_ONLY;
    DLManagedTensor *legacy;
    check_status(dlferry_to_legacy(tensor, DLFERRY_COPY_NEVER, &legacy));
    const auto first = reinterpret_cast<uintptr_t>(legacy->dl_tensor.data);
    const bool is_shared = first > start && first < start + message.len;
    std::cout << (is_shared ? "the input is shared\n" : "the input was copied once\n");
    return legacy;
}

static Tensor from_legacy(DLManagedTensor *legacy) {
    const void *data = legacy->dl_tensor.data;
    DLManagedTensorVersioned *tensor;
    check_status(dlferry_from_legacy(legacy, DLFERRY_COPY_NEVER, &tensor));
    assert_true(tensor->dl_tensor.data == data, "the legacy tensor is shared");
    return {tensor, dlferry_tensor_free};
}

static void write_tensor(const Tensor &tensor, const char *name, const char *path) {
    DlferryBytes message;
    check_status(dlferry_encode_tensor(tensor.get(), name, &message));
    std::ofstream(path, std::ios::binary).write(reinterpret_cast<const char *>(message.data), message.len);
    dlferry_bytes_free(&message);
}

// Runs the session through ONNX Runtime's own API.
static DLManagedTensor *run_on_values(Ort::Session &session, const char *input, const Tensor &x, const char *output) {
    OrtValue *borrowed;
    check_status(dlferry_to_ort_value(x.get(), &borrowed));
    Ort::Value value(borrowed);
    assert_true(value.GetTensorRawData() == x->dl_tensor.data, "the input is borrowed");

    auto results = session.Run(Ort::RunOptions(), &input, &value, 1, &output, 1);
    const void *data = results[0].GetTensorRawData();
    DLManagedTensorVersioned *y;
    check_status(dlferry_from_ort_value(results[0].release(), &y));
    DLManagedTensor *legacy;
    check_status(dlferry_to_legacy(y, DLFERRY_COPY_NEVER, &legacy));
    assert_true(legacy->dl_tensor.data == data, "the output is moved");
    return legacy;
}

// Runs the same session through dlferry, without creating an OrtValue.
static Tensor run_on_tensors(Ort::Session &session, const Tensor &x) {
    DlferrySession *borrowed;
    check_status(dlferry_session_borrow(session, &borrowed));
    DLManagedTensorVersioned *input = x.get(), *y;
    DlferryStatus status = dlferry_session_run(borrowed, nullptr, &input, 1, nullptr, &y, 1, DLFERRY_COPY_NEVER);
    dlferry_session_free(borrowed);
    check_status(status);
    return {y, dlferry_tensor_free};
}

int main(int argc, char **argv) try {
    if (argc != 5) throw std::invalid_argument("usage: round_trip MODEL INPUT OUTPUT SECOND_OUTPUT");
    setenv("ORT_DISABLE_TELEMETRY", "1", 1);
    Ort::Env environment;
    // After this call, dlferry uses the ONNX Runtime that this program is linked to.
    check_status(dlferry_runtime_load(nullptr));
    auto session = std::make_unique<Ort::Session>(environment, argv[1], Ort::SessionOptions());
    std::string input = session->GetInputNames()[0], output = session->GetOutputNames()[0];

    Tensor x = from_legacy(read_tensor(argv[2]));
    Tensor first = from_legacy(run_on_values(*session, input.c_str(), x, output.c_str()));
    Tensor second = run_on_tensors(*session, x);

    // The outputs remain valid after the session and the input are destroyed.
    session.reset();
    x.reset();
    write_tensor(first, output.c_str(), argv[3]);
    write_tensor(second, output.c_str(), argv[4]);
    return 0;
} catch (const std::exception &error) {
    std::cerr << error.what() << '\n';
    return 1;
}
