use super::*;

#[test]
#[should_panic(expected = "overlaps another argument")]
fn output_that_overlaps_an_input_panics() {
    let fixture = Fixture::new(F32);
    let rows = &fixture.allocate(F32, 2, 4);
    let _ = fixture.device.add_bias(&AddBias { rows, bias: &rows.slice_rows(1..2) });
}

#[test]
#[should_panic(expected = "does not belong to this CPU backend")]
fn tensor_of_another_backend_panics() {
    let _ = Fixture::new(F32).device.fill_zero(&FillZero { output: &Fixture::new(F32).allocate(F32, 1, 1) });
}

#[test]
fn failed_allocation_is_an_error() {
    let error = Fixture::new(F32).device.allocate(F32, 1 << 30, 1 << 30).unwrap_err();
    assert!(error.to_string().contains("cannot allocate 4611686018427387904 bytes"), "{error}");
}
