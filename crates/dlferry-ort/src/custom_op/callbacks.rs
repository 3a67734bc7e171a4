//! The C callbacks through which ONNX Runtime calls a custom operator. Panics are caught.
//!
//! An `OrtStatus` carries only a message. The original `Error` is therefore stored, in the
//! [`NativeOp`] during a load and in a thread-local during a run, and is retrieved on failure.
#![allow(unsafe_code)]

use std::{
    any::Any,
    cell::Cell,
    ffi::{CString, c_char, c_int, c_void},
    panic::{AssertUnwindSafe, catch_unwind},
    ptr,
};

use dlferry_bridge::{Error, Result, error, internal::ForkSafeMutex};
use sys::{
    ONNXTensorElementDataType as Element, OrtCustomOp,
    OrtCustomOpInputOutputCharacteristic as Presence, OrtMemType,
};

use super::{
    Attributes, CustomOp, KernelContext, Port, Usage, attributes::Source, definition::Kernel,
    hints, infer,
};
use crate::api::{call, get, read_c_string, sys, to_c_string};

/// A custom operator's `OrtCustomOp` table and state. `table` is the first field, so a pointer to
/// `table` is also a pointer to the `NativeOp`.
#[repr(C)]
pub(super) struct NativeOp {
    table: OrtCustomOp,
    op: CustomOp,
    name: CString,
    provider: Option<CString>,
    input_elements: Vec<Element>,
    output_elements: Vec<Element>,
    /// The first error during the load. ONNX Runtime ignores the errors of shape inference.
    load_error: ForkSafeMutex<Option<Error>>,
}

/// The kernel instance of one node.
struct NodeKernel {
    native: *const NativeOp,
    kernel: Kernel,
    /// For each output, `true` unless the node omits it.
    outputs: Vec<bool>,
    name: String,
}

thread_local! {
    /// The error of the last kernel that failed on this thread.
    static LAST_KERNEL_ERROR: Cell<Option<Error>> = const { Cell::new(None) };
}

/// Returns the original kernel error, with its kind and source, if that error caused `error`.
#[cold]
pub(crate) fn take_kernel_error(error: &Error) -> Option<Error> {
    let Ok(Some(last_error)) = LAST_KERNEL_ERROR.try_with(Cell::take) else { return None };
    // The stored error may be from an earlier run, so `error` must contain its message.
    let is_quoted =
        error.to_string().contains(format_status_message(&last_error).to_string_lossy().trim());
    if is_quoted { Some(last_error) } else { None }
}

/// Defines a callback that only reads the [`NativeOp`].
macro_rules! getter {
    (|$native:ident $(, $index:ident)?| -> $result:ty { $body:expr }) => {{
        unsafe extern "system" fn get(table: *const OrtCustomOp $(, $index: usize)?) -> $result {
            // SAFETY: `table` is the first field of a `NativeOp`, which outlives the session.
            let $native = unsafe { &*table.cast::<NativeOp>() };
            $body
        }
        Some(get)
    }};
}

impl NativeOp {
    pub fn new(op: &CustomOp, provider: Option<&str>, usage: &Usage) -> Result<Box<Self>> {
        let infers_shapes = op.infer.is_some() && !usage.may_omit_inputs;
        let table = OrtCustomOp {
            version: sys::ORT_API_VERSION,
            CreateKernel: None,
            KernelCompute: None,
            CreateKernelV2: Some(create_kernel),
            KernelComputeV2: Some(compute_kernel),
            KernelDestroy: Some(destroy_kernel),
            InferOutputShapeFn: if infers_shapes { Some(infer_shapes) } else { None },
            GetName: getter!(|native| -> *const c_char { native.name.as_ptr() }),
            GetExecutionProviderType: getter!(|native| -> *const c_char {
                native.provider.as_ref().map_or(ptr::null(), |name| name.as_ptr())
            }),
            GetInputTypeCount: getter!(|native| -> usize { native.op.inputs.len() }),
            GetOutputTypeCount: getter!(|native| -> usize { native.op.outputs.len() }),
            GetInputType: getter!(|native, index| -> Element {
                get_element_type(&native.input_elements, index)
            }),
            GetOutputType: getter!(|native, index| -> Element {
                get_element_type(&native.output_elements, index)
            }),
            GetInputCharacteristic: getter!(|native, index| -> Presence {
                get_presence(get_port(&native.op.inputs, index))
            }),
            GetOutputCharacteristic: getter!(|native, index| -> Presence {
                match get_port(&native.op.outputs, index) {
                    // ONNX Runtime allows a required output of unspecified type only if exactly one
                    // other port has an unspecified type.
                    any if any.is_any() && any.min_count().is_none() => {
                        Presence::INPUT_OUTPUT_OPTIONAL
                    }
                    other => get_presence(other),
                }
            }),
            GetInputMemoryType: getter!(|native, index| -> OrtMemType {
                if get_port(&native.op.inputs, index).on_host {
                    OrtMemType::OrtMemTypeCPUInput
                } else {
                    OrtMemType::OrtMemTypeDefault
                }
            }),
            GetVariadicInputMinArity: getter!(|native| -> c_int {
                get_min_count(&native.op.inputs)
            }),
            GetVariadicOutputMinArity: getter!(|native| -> c_int {
                get_min_count(&native.op.outputs)
            }),
            GetVariadicInputHomogeneity: getter!(|native| -> c_int {
                is_homogeneous(&native.op.inputs)
            }),
            GetVariadicOutputHomogeneity: getter!(|native| -> c_int {
                is_homogeneous(&native.op.outputs)
            }),
            // ONNX Runtime retains one version per operator name, regardless of the model's opset,
            // so the registry selects the version instead.
            GetStartVersion: None,
            GetEndVersion: None,
            GetMayInplace: hints::register_pairs(&op.sharing.in_place)?,
            ReleaseMayInplace: Some(hints::release_pairs),
            GetAliasMap: hints::register_pairs(&op.sharing.aliases)?,
            ReleaseAliasMap: Some(hints::release_pairs),
        };
        let get_element_types = |ports: &[Port]| {
            ports.iter().map(|port| port.get_element_type()).collect::<Result<_>>()
        };
        Ok(Box::new(Self {
            table,
            op: op.clone(),
            name: to_c_string(&op.name)?,
            provider: provider.map(to_c_string).transpose()?,
            input_elements: get_element_types(&op.inputs)?,
            output_elements: get_element_types(&op.outputs)?,
            load_error: ForkSafeMutex::new(None),
        }))
    }

    pub fn table(&self) -> *const OrtCustomOp {
        ptr::from_ref(self).cast()
    }

    pub fn take_load_error(&self) -> Option<Error> {
        self.load_error.lock().take()
    }

    fn record_load_error(&self, error: Error) {
        let mut load_error = self.load_error.lock();
        // A later `error` is dropped after the lock is released, since its destructor may run user
        // code.
        if load_error.is_none() {
            *load_error = Some(error);
        }
    }

    /// Calls `callback`, converts a panic into an error, and prefixes any error with the operator
    /// name.
    fn catch_panic<T>(&self, callback: impl FnOnce() -> Result<T>) -> Result<T> {
        let result = catch_unwind(AssertUnwindSafe(callback))
            .unwrap_or_else(|panic| Err(make_panic_error(panic)));
        result.map_err(|error| error.context(self.op.format_label()))
    }
}

/// Returns the port at `index`, or the last port, which may be variadic, if `index` is past the
/// end.
fn get_port(ports: &[Port], index: usize) -> Port {
    ports.get(index).copied().unwrap_or_else(|| get_last_port(ports))
}

fn get_last_port(ports: &[Port]) -> Port {
    ports.last().copied().unwrap_or(Port::any())
}

fn get_element_type(elements: &[Element], index: usize) -> Element {
    elements.get(index).copied().unwrap_or(Element::ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED)
}

fn get_presence(port: Port) -> Presence {
    match port.min_count() {
        Some(_) => Presence::INPUT_OUTPUT_VARIADIC,
        None if port.is_optional() => Presence::INPUT_OUTPUT_OPTIONAL,
        None => Presence::INPUT_OUTPUT_REQUIRED,
    }
}

fn get_min_count(ports: &[Port]) -> c_int {
    get_last_port(ports).min_count().unwrap_or(1).into()
}

fn is_homogeneous(ports: &[Port]) -> c_int {
    (!get_last_port(ports).mixed).into()
}

fn make_panic_error(panic: Box<dyn Any + Send>) -> Error {
    let message =
        panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
    error!(Runtime, "the callback panicked: {}", message.unwrap_or("no message"))
}

const SUCCESS: sys::OrtStatusPtr = sys::OrtStatusPtr(ptr::null_mut());

/// Returns the first 1024 bytes of the message of `error`, since ONNX Runtime truncates a status.
fn format_status_message(error: &Error) -> CString {
    let text = error.to_string().replace('\0', "\\0");
    CString::new(&text[..text.floor_char_boundary(1024)]).unwrap_or_default()
}

fn create_status(error: &Error) -> sys::OrtStatusPtr {
    let message = format_status_message(error);
    // SAFETY: ONNX Runtime copies the message.
    unsafe { (ort::api().CreateStatus)(sys::OrtErrorCode::ORT_FAIL, message.as_ptr()) }
}

unsafe extern "system" fn create_kernel(
    table: *const OrtCustomOp,
    _: *const sys::OrtApi,
    info: *const sys::OrtKernelInfo,
    out: *mut *mut c_void,
) -> sys::OrtStatusPtr {
    // SAFETY: `table` points to a `NativeOp`, and the other arguments are valid during this call.
    unsafe {
        let native = &*table.cast::<NativeOp>();
        let has_output = |index| {
            let mut size = 0;
            // `size` includes the NUL terminator, and an omitted output has an empty name.
            call!(KernelInfo_GetOutputName(info, index, ptr::null_mut(), &mut size))
                .map(|()| size > 1)
        };
        let node = native.catch_panic(|| {
            let outputs = (0..get!(KernelInfo_GetOutputCount(info))?)
                .map(has_output)
                .collect::<Result<_>>()?;
            let mut size = 0;
            call!(KernelInfo_GetNodeName(info, ptr::null_mut(), &mut size))?;
            let mut name = vec![0; size + 1];
            call!(KernelInfo_GetNodeName(info, name.as_mut_ptr(), &mut size))?;
            Ok(NodeKernel {
                native,
                name: read_c_string(name.as_ptr()),
                kernel: (native.op.build)(&Attributes::new(Source::Kernel(info)))?,
                outputs,
            })
        });
        match node {
            Ok(node) => {
                *out = Box::into_raw(Box::new(node)).cast();
                SUCCESS
            }
            Err(error) => {
                let status = create_status(&error);
                native.record_load_error(error);
                status
            }
        }
    }
}

unsafe extern "system" fn compute_kernel(
    node: *mut c_void,
    raw: *mut sys::OrtKernelContext,
) -> sys::OrtStatusPtr {
    // SAFETY: `node` was created by `create_kernel`, and concurrent runs only read it.
    unsafe {
        let node = &*node.cast::<NodeKernel>();
        let native = &*node.native;
        let result = native.catch_panic(|| {
            let mut context =
                KernelContext::new(raw, &native.op.name, &native.op.sharing, &node.outputs)?;
            (node.kernel)(&mut context)?;
            context.finalize_outputs()
        });
        let Err(mut error) = result else { return SUCCESS };
        if !node.name.is_empty() {
            error = error.context(format_args!("node {:?}", node.name));
        }
        let status = create_status(&error);
        let _ = LAST_KERNEL_ERROR.try_with(|last_error| last_error.set(Some(error)));
        status
    }
}

unsafe extern "system" fn destroy_kernel(node: *mut c_void) {
    if !node.is_null() {
        // SAFETY: `node` was created by `create_kernel`, and is not used after this call.
        let node = unsafe { Box::from_raw(node.cast::<NodeKernel>()) };
        let _ = catch_unwind(AssertUnwindSafe(move || drop(node)));
    }
}

unsafe extern "system" fn infer_shapes(
    table: *const OrtCustomOp,
    context: *mut sys::OrtShapeInferContext,
) -> sys::OrtStatusPtr {
    // SAFETY: `table` points to a `NativeOp`, and `context` is valid during this call.
    unsafe {
        let native = &*table.cast::<NativeOp>();
        if let Some(function) = &native.op.infer
            && let Err(error) =
                native.catch_panic(|| infer::infer_output_types(&**function, context))
        {
            native.record_load_error(error);
        }
    }
    SUCCESS
}
