//! Runs a request on a dedicated thread, as a future that works with any async runtime.

use std::{thread, time::Duration};

use dlferry_bridge::{CopyPolicy, CopyReason, Device, Result, TensorView, Value, bail, error};
use futures_channel::oneshot;

use crate::{CancelToken, Outputs, Request, Session, run::request::Source};

impl Session {
    /// Runs `request` as [`run_with`](Self::run_with) does, on a dedicated thread and with any
    /// async runtime. The run starts when the future is first polled, and dropping the future
    /// cancels it.
    ///
    /// The future borrows nothing: it shares tensors and copies views.
    ///
    /// # Errors
    /// As for [`run_with`](Self::run_with), and `InvalidArgument` if `request` has an output
    /// buffer.
    pub fn run_async(
        &self,
        request: Request<'_>,
    ) -> impl Future<Output = Result<Outputs>> + Send + use<> {
        let session = self.clone();
        let request = OwnedRequest::from_request(request);
        async move {
            let mut request = request?;
            let guard = CancelOnDrop(CancelToken::new());
            request.tokens.push(guard.0.clone());
            let (sender, receiver) = oneshot::channel();
            thread::Builder::new()
                .name("dlferry-run".into())
                .spawn(move || sender.send(request.run_session(&session)).ok())
                .map_err(|cause| {
                    error!(Runtime, "could not start a thread for the run: {cause}")
                })?;
            receiver.await.map_err(|_| {
                error!(
                    Runtime,
                    "the run's thread panicked before returning the outputs of `run_async`"
                )
            })?
        }
    }
}

struct CancelOnDrop(CancelToken);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

/// A request that borrows nothing, since a future can be leaked while its thread still runs.
struct OwnedRequest {
    inputs: Vec<(String, Value)>,
    outputs: Option<Vec<String>>,
    device: Option<Device>,
    copy: CopyPolicy,
    timeout: Option<Duration>,
    tokens: Vec<CancelToken>,
}

impl OwnedRequest {
    fn from_request(request: Request<'_>) -> Result<Self> {
        let Request { inputs, outputs, buffers, device, copy, timeout, tokens, .. } = request;
        if let Some(buffer) = buffers.first() {
            bail!(
                InvalidArgument,
                "output {:?}: an asynchronous run cannot write to a borrowed buffer",
                buffer.output
            );
        }
        let mut owned_inputs = Vec::with_capacity(inputs.len());
        for (name, input) in inputs {
            let value = match input.0 {
                Source::Tensor(tensor) => tensor.clone().into(),
                Source::Value(value) => value.into_owned(),
                Source::View(view) => copy_view(&view, copy)
                    .map_err(|error| error.context(format_args!("input {name:?}")))?,
            };
            owned_inputs.push((name.into(), value));
        }
        let outputs = outputs.map(|names| names.into_iter().map(Into::into).collect());
        Ok(Self { inputs: owned_inputs, outputs, device, copy, timeout, tokens })
    }

    fn run_session(self, session: &Session) -> Result<Outputs> {
        let Self { inputs, outputs, device, copy, timeout, tokens } = self;
        let outputs = outputs.as_ref().map(|names| names.iter().map(String::as_str).collect());
        let request = Request { outputs, device, copy, timeout, tokens, ..Request::new() };
        session.run_with(request.inputs(inputs.iter().map(|(name, value)| (&**name, value))))
    }
}

fn copy_view(view: &TensorView<'_>, copy: CopyPolicy) -> Result<Value> {
    copy.must_copy(Some(CopyReason::Borrowed))?;
    Ok(view.deep_copy()?.into())
}
