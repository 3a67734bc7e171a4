//! The cache key that determines which calls of [`run_op`](super::run_op) share a session.
//!
//! A session depends only on its model and options, so the key contains both. The serialized
//! model includes the operator, its input types and its attributes, with floats compared bitwise
//! and tensors by content.

use std::hash::{Hash, Hasher};

use crate::{CustomOp, SessionOptions};

/// Only this prefix of a model is hashed, so that a lookup does not read a large attribute twice.
const HASHED_BYTES: usize = 256;

pub(super) struct SessionKey {
    pub model: Vec<u8>,
    options: SessionOptions,
}

impl SessionKey {
    pub fn new(model: Vec<u8>, options: &SessionOptions) -> Self {
        Self { model, options: options.clone() }
    }
}

impl PartialEq for SessionKey {
    fn eq(&self, other: &Self) -> bool {
        self.model == other.model && get_fields(&self.options) == get_fields(&other.options)
    }
}

impl Eq for SessionKey {}

impl Hash for SessionKey {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.model.len().hash(state);
        state.write(&self.model[..self.model.len().min(HASHED_BYTES)]);
        // Many cached sessions may have one model, with different options or kernels.
        let SessionOptions { threads, providers, config, ops, .. } = &self.options;
        (threads, providers, config).hash(state);
        ops.iter().for_each(|op| state.write_usize(op.get_identity().0));
    }
}

/// Returns the fields of `options` in a comparable form. Paths are compared as strings, since
/// `Path` treats `ops.so/` and `ops.so` as equal.
fn get_fields(options: &SessionOptions) -> impl PartialEq {
    // The pattern is exhaustive, so a new option does not compile until it is compared.
    let SessionOptions {
        threads,
        optimization,
        arena,
        providers,
        config,
        dims,
        ops,
        libraries,
        base_dir,
        cache,
        cache_size: _,
        log,
        profile,
        save_optimized,
    } = options;
    let paths = [base_dir, cache, profile, save_optimized];
    let paths = paths.map(|path| path.as_ref().map(|path| path.as_os_str()));
    let libraries: Vec<_> = libraries.iter().map(|path| path.as_os_str()).collect();
    let ops: Vec<_> = ops.iter().map(CustomOp::get_identity).collect();
    (threads, optimization, arena, providers, config, dims, log, paths, libraries, ops)
}

#[cfg(test)]
mod tests {
    use std::{collections::HashSet, sync::Arc};

    use dlferry_bridge::{DType, Tensor, Value};

    use super::*;
    use crate::{Attribute, LogLevel, Op, OptimizationLevel, Port, run_op::name_inputs};

    fn make_zeros(dtype: DType, shape: &[i64]) -> Value {
        Tensor::zeros(dtype, shape).unwrap().into()
    }

    fn make_key(op: &Op, inputs: &[Value]) -> SessionKey {
        SessionKey::new(op.build_model(&name_inputs(inputs)).unwrap(), &op.options)
    }

    fn make_options_key(options: &SessionOptions) -> SessionKey {
        SessionKey::new(Vec::new(), options)
    }

    /// Asserts that each case's key is found in a hash set, and differs from every other case's
    /// key.
    fn assert_distinct<T>(cases: &[T], to_key: impl Fn(&T) -> SessionKey) {
        for (index, case) in cases.iter().enumerate() {
            let key = to_key(case);
            assert!(HashSet::from([to_key(case)]).contains(&key), "case {index} is not found");
            for (earlier, other) in cases[..index].iter().enumerate() {
                assert!(key != to_key(other), "cases {earlier} and {index} share a key");
            }
        }
    }

    fn assert_attributes_distinct(values: &[Attribute]) {
        assert_distinct(values, |value| {
            make_key(&Op::new("Test").attribute("a", value.clone()), &[])
        });
    }

    #[test]
    fn session_key_ignores_shapes_and_attribute_order() {
        let first = Op::new("Test").attribute("a", 1i64).attribute("b", 2i64);
        let second = Op::new("Test").attribute("b", 2i64).attribute("a", 1i64);
        let first = make_key(&first, &[make_zeros(DType::FLOAT32, &[2])]);
        let second = make_key(&second, &[make_zeros(DType::FLOAT32, &[3, 4])]);
        assert!(HashSet::from([first]).contains(&second));
    }

    #[test]
    fn session_key_includes_every_operator_field() {
        let make_op = || Op::new("Test");
        let ops = [
            make_op(),
            Op::new("Other"),
            make_op().domain("demo"),
            make_op().domain("demo").opset(2),
            make_op().opset(17),
            make_op().outputs(2),
            make_op().attribute("a", 1i64),
            make_op().attribute("b", 1i64),
            make_op().attribute("a", 2i64),
            make_op().attribute("a", 1f32),
            make_op().attribute("a", [1i64]),
            make_op().attribute("a", "1"),
        ];
        assert_distinct(&ops, |op| make_key(op, &[]));
    }

    #[test]
    fn session_key_compares_floats_bitwise() {
        let floats = [0.0, -0.0, f32::from_bits(0x7fc0_0000), f32::from_bits(0x7fc0_0001)];
        assert_attributes_distinct(&floats.map(Attribute::Float));
        assert_attributes_distinct(&floats.map(|float| Attribute::Floats(vec![float])));
    }

    #[test]
    fn session_key_compares_full_tensor_contents() {
        let len = 4 * HASHED_BYTES;
        let make_tensor_attribute = |last: u8, shape: &[i64]| {
            let mut bytes = vec![0u8; len];
            bytes[len - 1] = last;
            Attribute::Tensor(Tensor::from_vec(bytes, shape).unwrap())
        };
        let shape = [len as i64];
        assert_attributes_distinct(&[
            make_tensor_attribute(0, &shape),
            make_tensor_attribute(1, &shape),
            make_tensor_attribute(0, &[1, len as i64]),
            Attribute::Tensor(Tensor::zeros(DType::INT8, &shape).unwrap()),
        ]);
    }

    #[test]
    fn session_key_includes_input_types_and_indices() {
        let make_float = || make_zeros(DType::FLOAT32, &[1]);
        let inputs = [
            vec![make_float()],
            vec![make_zeros(DType::INT32, &[1])],
            vec![Value::Sequence(vec![make_float()])],
            vec![make_float(), make_float()],
            vec![Value::None, make_float()],
        ];
        assert_distinct(&inputs, |inputs| make_key(&Op::new("Test"), inputs));
    }

    #[test]
    fn session_key_includes_session_options() {
        let new = SessionOptions::new;
        let options = [
            new(),
            new().threads(2),
            new().optimization(OptimizationLevel::Basic),
            new().arena(true),
            new().provider("cuda"),
            new().provider_with("cuda", [("device_id", "1")]),
            new().config("key", "a"),
            new().config("key", "b"),
            new().op_library("path"),
            new().op_library("path/"),
            new().base_dir("path"),
            new().cache("path"),
            new().log(LogLevel::Info),
            new().profile("path"),
            new().save_optimized("path"),
        ];
        assert_distinct(&options, make_options_key);
    }

    #[test]
    fn session_key_includes_every_custom_op_field() {
        let make_op_with_new_kernel = || CustomOp::new("demo", "Test", |_| Ok(()));
        let add_new_inference = |op: CustomOp| op.infer(|_, _| Ok(Vec::new()));
        let op = make_op_with_new_kernel();
        let ops = [
            op.clone(),
            make_op_with_new_kernel(),
            add_new_inference(op.clone()),
            add_new_inference(op.clone()),
            op.clone().input(DType::FLOAT32),
            op.clone().input(DType::INT32),
            op.clone().input(Port::new(DType::INT32).optional()),
            op.clone().output(DType::FLOAT32),
            op.clone().versions(2..),
            op.clone().provider("cuda"),
            op.clone().pure(true),
            op.clone().in_place(0, 0),
            op.clone().alias(0, 0),
        ];
        assert_distinct(&ops, |op| make_options_key(&SessionOptions::new().op(op.clone())));
    }

    #[test]
    fn session_key_keeps_kernel_closures_alive() {
        let state = Arc::new(());
        let captured = state.clone();
        let op = CustomOp::with_state("demo", "Test", move |_| Ok(captured.clone()), |_, _| Ok(()));
        let key = make_options_key(&SessionOptions::new().op(op));
        assert_eq!(Arc::strong_count(&state), 2);
        drop(key);
        assert_eq!(Arc::strong_count(&state), 1);
    }
}
