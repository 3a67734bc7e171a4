use dlferry::{interop::ort, *};
use dlferry_support::{assert_fails, models};

use crate::{get_floats, make_vector};

fn make_ort_session() -> ort::session::Session {
    dlferry_support::load_runtime();
    let model = Model::new(models::make_negate_model()).to_bytes().unwrap();
    ort::session::Session::builder(interop::environment().unwrap())
        .unwrap()
        .commit_from_memory(&model)
        .unwrap()
}

#[test]
fn interop_run_accepts_borrowed_ort_session() {
    let (mut ort_session, x) = (make_ort_session(), make_vector(&[1.0, 2.0]));
    let borrowed = interop::run(&mut ort_session, Request::new().input("x", &x)).unwrap();
    assert_eq!(get_floats(&borrowed, "y"), [-1.0, -2.0]);
}

#[test]
fn adopt_accepts_owned_ort_session() {
    let (ort_session, x) = (make_ort_session(), make_vector(&[1.0, 2.0]));
    let adopted = interop::adopt(ort_session).unwrap().run([("x", &x)]).unwrap();
    assert_eq!(get_floats(&adopted, "y"), [-1.0, -2.0]);
}

#[test]
fn ort_values_convert_without_copy() {
    let (mut ort_session, x) = (make_ort_session(), make_vector(&[1.0, 2.0]));
    let input = unsafe { interop::BorrowedValue::new(&x.view()).unwrap().into_ort() };
    assert_eq!(input.try_extract_tensor::<f32>().unwrap().1.as_ptr(), x.data_ptr().cast());
    let output = ort_session.run(ort::inputs!["x" => input]).unwrap().remove("y").unwrap();
    let address = output.try_extract_tensor::<f32>().unwrap().1.as_ptr();
    let y = unsafe { interop::into_tensor(output) }.unwrap();
    drop(ort_session);
    assert_eq!(
        (y.data_ptr(), y.device(), y.as_slice::<f32>().unwrap()),
        (address.cast(), Device::CPU, &[-1.0, -2.0][..])
    );
}

#[test]
fn borrowed_value_rejects_strided_tensor() {
    dlferry_support::load_runtime();
    let strided = Tensor::zeros(DType::INT8, &[2, 2]).unwrap().permute(&[1, 0]).unwrap();
    assert_fails(
        interop::BorrowedValue::new(&strided.view()),
        ErrorKind::CopyRequired(CopyReason::Strided),
        &[],
    );
}
