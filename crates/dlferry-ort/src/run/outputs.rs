//! The results of a run, which can be looked up by name.

use std::{fmt, mem, sync::Arc};

use dlferry_bridge::{Result, Tensor, Value, bail};

use crate::session::signature::Signature;

/// The outputs of a run. The values remain valid after the session and the inputs are dropped.
#[derive(Clone)]
pub struct Outputs {
    pub(crate) signature: Arc<Signature>,
    /// For each value, its index among the graph's outputs.
    pub(crate) output_indices: smallvec::SmallVec<[usize; 4]>,
    /// For each graph output, its first index in `values` if it was returned and has not been
    /// taken.
    pub(crate) value_indices: smallvec::SmallVec<[Option<u32>; 4]>,
    pub(crate) values: Vec<Value>,
}

impl Outputs {
    /// Returns the output `name`.
    ///
    /// # Errors
    /// `Name` if the run did not return that output, or if it has been taken.
    pub fn get(&self, name: &str) -> Result<&Value> {
        let (_, index) = self.find_indices(name)?;
        Ok(&self.values[index])
    }

    /// Returns the output `name` as a numeric tensor.
    ///
    /// # Errors
    /// `Name` as for [`get`](Self::get), and `DType` if the output is not a numeric tensor.
    pub fn tensor(&self, name: &str) -> Result<&Tensor> {
        self.get(name)?.as_tensor().map_err(|error| error.context(format_args!("output {name:?}")))
    }

    /// Moves the output `name` out. Unlike a clone, the result can be modified and exported as
    /// writable without a copy, unless it aliases an input or was requested twice.
    ///
    /// [`iter`](Self::iter) and [`into_values`](Self::into_values) then yield [`Value::None`] at
    /// its index.
    ///
    /// # Errors
    /// `Name` as for [`get`](Self::get).
    pub fn take(&mut self, name: &str) -> Result<Value> {
        let (output_index, index) = self.find_indices(name)?;
        self.value_indices[output_index] = None;
        Ok(mem::replace(&mut self.values[index], Value::None))
    }

    /// Moves the numeric tensor `name` out, as [`take`](Self::take) does.
    ///
    /// ```
    /// use dlferry::{Session, SessionOptions, Tensor};
    ///
    /// # let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/example/model.onnx");
    /// let session = Session::open(model, &SessionOptions::new())?;
    /// let x = Tensor::from_vec(vec![1.0f32, 2.0, 3.0], &[1, 3])?;
    /// let mut y = session.run([("x", &x)])?.take_tensor("y")?;
    /// y.as_mut_slice::<f32>()?[1] = -1.0;
    /// assert_eq!(y.as_slice::<f32>()?, [14.5, -1.0]);
    /// # Ok::<(), dlferry::Error>(())
    /// ```
    ///
    /// # Errors
    /// `Name` as for [`get`](Self::get), and `DType` for another type of output, which is not
    /// removed.
    pub fn take_tensor(&mut self, name: &str) -> Result<Tensor> {
        self.tensor(name)?;
        self.take(name)?.into_tensor()
    }

    /// Returns the index of the output `name` among the graph's outputs, and its index in `values`.
    fn find_indices(&self, name: &str) -> Result<(usize, usize)> {
        let output_index = self.signature.outputs.find_index(name);
        if let Some(output_index) = output_index
            && let Some(index) = self.value_indices[output_index]
        {
            return Ok((output_index, index as usize));
        }
        let returned: Vec<_> = self.iter().map(|(name, _)| name).collect();
        if returned.contains(&name) {
            bail!(Name, "output {name:?} has already been taken; each output can be taken once");
        }
        bail!(Name, "the run returned no output named {name:?}; expected one of {returned:?}")
    }

    /// Returns the names and values, in the requested order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Value)> {
        self.output_indices
            .iter()
            .map(|&output_index| self.signature.outputs.infos[output_index].name())
            .zip(&self.values)
    }

    /// Returns the values, in the requested order.
    pub fn into_values(self) -> Vec<Value> {
        self.values
    }
}

impl fmt::Debug for Outputs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}
