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

#[test]
fn disjoint_columns_of_one_tensor_are_written_together() {
    for dtype in [F32, Bf16] {
        let backend = Rc::new(CpuBackend::new());
        let device = Device::new(backend.clone(), dtype, true);
        let tensor = device.allocate(dtype, 2, 3).unwrap();
        let access = backend.memory.begin_access();
        for (columns, value) in [(1..3, 1.0), (0..1, 2.0)] {
            access.write_matrix(&tensor.slice_columns(columns)).unwrap().into_rows().for_each(|row| row.fill(value));
        }
        drop(access);
        assert_eq!(device.download_floats(&tensor).unwrap(), [2.0, 1.0, 1.0, 2.0, 1.0, 1.0]);
    }
}

#[test]
#[should_panic(expected = "overlaps another argument")]
fn overlapping_columns_panic() {
    let backend = Rc::new(CpuBackend::new());
    let tensor = Device::new(backend.clone(), F32, true).allocate(F32, 3, 3).unwrap();
    let access = backend.memory.begin_access();
    access.write_elements::<f32>(&tensor.slice_columns(1..3));
    access.write_elements::<f32>(&tensor.slice_rows(1..3).slice_columns(0..2));
}
