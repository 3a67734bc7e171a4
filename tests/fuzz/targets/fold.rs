//! Checks that any model is rejected or folds to a loadable model, whatever the executor returns,
//! and that inferred types can be written to the model.
#![no_main]

use dlferry::{
    fold::{Executor, FoldOptions, InferOptions, fold, infer},
    *,
};

/// An executor that returns its inputs as outputs, often with a mismatched dtype or shape.
struct EchoExecutor;

impl Executor for EchoExecutor {
    fn run(&self, model: &[u8], inputs: &[(&str, Tensor)]) -> Result<Vec<Tensor>> {
        let outputs =
            Model::from_bytes(model.to_vec(), ReadOptions::new()).unwrap().outputs().len();
        Ok(inputs.iter().map(|(_, tensor)| tensor.clone()).cycle().take(outputs).collect())
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Ok(model) = Model::from_bytes(data.to_vec(), ReadOptions::new()) else { return };
    let outputs = model.outputs().len();
    if let Ok(inference) = infer(&model, &InferOptions::new()) {
        inference.annotate(&mut model.clone()).unwrap();
    }
    if let Ok((folded, _)) = fold(model, &EchoExecutor, &FoldOptions::new().memory_limit(16 << 20))
        && let Ok(bytes) = folded.to_bytes()
    {
        assert_eq!(Model::from_bytes(bytes, ReadOptions::new()).unwrap().outputs().len(), outputs);
    }
});
