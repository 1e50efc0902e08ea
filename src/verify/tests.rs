use std::collections::BTreeSet;

use super::*;

/// Returns the bits of every output of every check, computed with `thread_count` threads.
fn record_all_outputs(thread_count: usize, dtype: DType) -> Vec<(String, Vec<u64>)> {
    rayon::ThreadPoolBuilder::new().num_threads(thread_count).build().unwrap().install(|| {
        let device = create_reference_device(dtype);
        let mut all_outputs = Vec::new();
        for case in create_cases(Purpose::Check, "") {
            let (outputs, result) = case.record_outputs(&device, Mode::Reference, 1);
            result.unwrap();
            assert!(!outputs.is_empty(), "{} records nothing", case.name);
            for output in outputs {
                let name = format!("{} {}", case.name, output.name);
                assert!(output.values.iter().all(|value| value.is_finite()), "{name} is not finite");
                all_outputs.push((name, output.values.into_iter().map(f64::to_bits).collect()));
            }
        }
        all_outputs
    })
}

#[test]
fn cpu_outputs_are_finite_and_independent_of_the_thread_count() {
    for dtype in [DType::F32, DType::Bf16] {
        for (serial, parallel) in record_all_outputs(1, dtype).into_iter().zip(record_all_outputs(3, dtype)) {
            assert!(serial == parallel, "{} differs in {dtype:?}", serial.0);
        }
    }
}

#[test]
fn case_names_are_unique() {
    for purpose in [Purpose::Check, Purpose::LargeCheck, Purpose::Benchmark] {
        let mut names = BTreeSet::new();
        for case in create_cases(purpose, "") {
            assert!(names.insert(case.name.clone()), "{} is repeated", case.name);
        }
        assert!(!names.is_empty());
    }
}

#[test]
fn comparison_rejects_nan_one_wrong_element_and_a_uniform_bias() {
    let limit = Tolerance::ELEMENTWISE.get_limit(DType::Bf16, DType::Bf16);
    let create_output = |values: Vec<f64>| Output { name: "output".to_owned(), values, column_count: 100, limit };
    let expected = create_output(vec![1.0; 10_000]);
    let compare_with = |all: f64, one: f64| {
        let mut values = vec![all; 10_000];
        values[207] = one;
        compare_outputs(&create_output(values), &expected)
    };
    assert!(compare_with(1.001, 1.007).passed);
    assert!(!compare_with(1.01, 1.01).passed);
    for value in [1.1, f64::NAN, f64::INFINITY] {
        let comparison = compare_with(1.0, value);
        assert!(!comparison.passed && comparison.worst_index == [2, 7], "{comparison}");
    }
    let nan = create_output(vec![f64::NAN; 100]);
    assert!(!compare_outputs(&nan, &nan).passed);
}

#[test]
fn report_fails_on_a_mismatch_or_an_error_of_the_device() {
    let verify = |body: fn(&Harness) -> Result<()>| {
        let case = Case { name: "planted".to_owned(), purpose: Purpose::Check, body: Box::new(body) };
        case.verify(&create_reference_device(DType::F32), 1).unwrap()
    };
    assert!(verify(|harness| harness.record("values", &harness.create_operand(2, 3)?, Tolerance::EXACT)).passed);
    let mismatch = verify(|harness| {
        let indices = harness.device.upload_rows(&[(1 << 30) + u32::from(harness.is_reference())])?;
        harness.record("indices", &indices, Tolerance::for_sum(1 << 20))
    });
    assert!(!mismatch.passed && mismatch.error.is_none());
    let failure = verify(|harness| if harness.is_reference() { Ok(()) } else { anyhow::bail!("launch failed") });
    assert!(!failure.passed && failure.error.as_deref() == Some("launch failed"));
}
