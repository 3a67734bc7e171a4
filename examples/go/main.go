// Runs a model on Go's own slices, which dlferry reads and writes in place.
//
// Usage: go_example MODEL. The model takes three floats and gives two.
package main

/*
#include <dlferry.h>
#include <dlpack/dlpack.h>
#include <stdlib.h>
*/
import "C"

import (
	"errors"
	"fmt"
	"log"
	"os"
	"runtime"
	"unsafe"
)

// check makes one call. Its message belongs to the thread, so the goroutine has to stay on that.
func check(call func() uint32) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if call() != C.DLFERRY_OK {
		return errors.New(C.GoString(C.dlferry_last_error()))
	}
	return nil
}

// wrap makes a tensor of one row over values, which pinner keeps where they are.
func wrap(values []float32, pinner *runtime.Pinner) (tensor *C.DLManagedTensorVersioned, err error) {
	pinner.Pin(&values[0])
	dtype := C.CString("float32")
	defer C.free(unsafe.Pointer(dtype))
	data, size := unsafe.Pointer(&values[0]), C.size_t(4*len(values))
	shape := []C.int64_t{1, C.int64_t(len(values))}
	err = check(func() uint32 {
		return C.dlferry_tensor_wrap(data, size, dtype, &shape[0], 2, nil, &tensor)
	})
	return tensor, err
}

func run(model string, input, output []float32) error {
	path := C.CString(model)
	defer C.free(unsafe.Pointer(path))
	var session *C.DlferrySession
	if err := check(func() uint32 { return C.dlferry_session_open(path, nil, &session) }); err != nil {
		return err
	}
	defer C.dlferry_session_free(session)
	port := C.dlferry_session_input(session, 0)
	fmt.Printf("%s: %s\n", C.GoString(port.name), C.GoString(port.description))

	var pinner runtime.Pinner
	defer pinner.Unpin()
	x, err := wrap(input, &pinner)
	if err != nil {
		return err
	}
	defer C.dlferry_tensor_free(x)
	buffer, err := wrap(output, &pinner)
	if err != nil {
		return err
	}
	defer C.dlferry_tensor_free(buffer)

	options := C.dlferry_run_options_new()
	defer C.dlferry_run_options_free(options)
	return check(func() uint32 {
		name := C.dlferry_session_output_name(session, 0)
		if status := C.dlferry_run_options_output_into(options, name, buffer); status != C.DLFERRY_OK {
			return status
		}
		// The output goes into its buffer, so this stays nil.
		var y *C.DLManagedTensorVersioned
		return C.dlferry_session_run_with(session, nil, &x, 1, nil, &y, 1, C.DLFERRY_COPY_NEVER, options)
	})
}

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: go_example MODEL")
	}
	output := make([]float32, 2)
	if err := run(os.Args[1], []float32{1, 2, 3}, output); err != nil {
		log.Fatal(err)
	}
	fmt.Println(output)
}
