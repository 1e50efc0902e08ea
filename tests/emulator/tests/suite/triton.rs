//! Runs Triton's GEMM and attention, which are known to be correct on real GPUs. Without them, our kernels and the
//! emulator could share one misreading of a fragment layout. `RETORT_PYTHON` names an interpreter that has Triton.

use std::env;
use std::process::Command;

use cudarc::driver::sys::{self, CUfunction_attribute};
use serde_json::{Value, json};

use crate::harness::{Gpu, KERNEL_DIRECTORY, Shape, check, emulate, generate_values, run_command};

/// The PTX and the shared-memory size of each variant.
fn compile_variants(name: &str, constants: &[Value]) -> Vec<Value> {
    let mut command = Command::new(env::var_os("RETORT_PYTHON").unwrap_or("python3".into()));
    command.arg(KERNEL_DIRECTORY.join("compile_triton.py")).arg(name).arg(json!(constants).to_string());
    serde_json::from_str(&run_command(command.env("TRITON_CACHE_DIR", env!("CARGO_TARGET_TMPDIR"))).0).unwrap()
}

fn launch_variant(gpu: &Gpu, name: &str, variant: &Value, grid: [usize; 2], arguments: &[u64]) {
    let function = gpu.load_function(variant["ptx"].as_str().unwrap().as_bytes(), name).unwrap();
    let shared_bytes = variant["shared_bytes"].as_u64().unwrap() as u32;
    let attribute = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    check(unsafe { sys::cuFuncSetAttribute(function, attribute, shared_bytes as i32) });
    let shape = Shape { grid: grid.map(|size| size as u32), shared_bytes, ..Shape::new(1, 128) };
    // Triton appends two scratch pointers, which these kernels do not use.
    check(gpu.launch_function(function, shape, &[arguments, &[0, 0]].concat()));
}

#[test]
#[ignore = "needs Triton"]
fn gemm_is_exact() {
    const ROW_COUNT: usize = 144;
    const COLUMN_COUNT: usize = 128;
    const DEPTH: usize = 320;
    // The tile size, and whether each operand is transposed.
    const CASES: [(usize, bool, bool); 4] =
        [(64, false, false), (64, true, true), (16, false, false), (16, true, true)];
    let outcome = emulate(&["--sm", "80"], |gpu| {
        let constants = CASES.map(|(tile_size, is_left_transposed, is_right_transposed)| {
            json!({"COLUMN_COUNT": COLUMN_COUNT, "DEPTH": DEPTH, "TILE_SIZE": tile_size,
                   "IS_LEFT_TRANSPOSED": is_left_transposed, "IS_RIGHT_TRANSPOSED": is_right_transposed})
        });
        let variants = compile_variants("multiply_matrices", &constants);
        for form in ["cp.async.cg", "mma.sync.aligned.m16n8k16", "x4.shared", "x4.trans", "x2.shared", "x2.trans"] {
            assert!(variants.iter().any(|variant| variant["ptx"].as_str().unwrap().contains(form)), "no {form}");
        }
        let (left, right) = (generate_values(ROW_COUNT * DEPTH, 1), generate_values(DEPTH * COLUMN_COUNT, 2));
        for (case @ (tile_size, is_left_transposed, is_right_transposed), variant) in CASES.into_iter().zip(&variants) {
            let output = gpu.allocate(4 * ROW_COUNT * COLUMN_COUNT);
            let grid = [ROW_COUNT.div_ceil(tile_size), COLUMN_COUNT / tile_size];
            let arguments = [output, gpu.upload(&left), gpu.upload(&right), ROW_COUNT as u64];
            launch_variant(gpu, "multiply_matrices", variant, grid, &arguments);
            for (index, actual) in gpu.download::<f32>(output, ROW_COUNT * COLUMN_COUNT).into_iter().enumerate() {
                let (row, column) = (index / COLUMN_COUNT, index % COLUMN_COUNT);
                let products = (0..DEPTH).map(|inner| {
                    let left_index = if is_left_transposed { inner * ROW_COUNT + row } else { row * DEPTH + inner };
                    let right_index =
                        if is_right_transposed { column * DEPTH + inner } else { inner * COLUMN_COUNT + column };
                    left[left_index].to_f32() * right[right_index].to_f32()
                });
                assert_eq!(actual, products.sum::<f32>(), "case {case:?}, row {row}, column {column}");
            }
        }
    });
    let minimum_count = CASES.len() * ROW_COUNT * COLUMN_COUNT * DEPTH / (16 * 8 * 16);
    assert!(outcome.report["mma_count"].as_u64().unwrap() >= minimum_count as u64);
}

#[test]
#[ignore = "needs Triton"]
fn attention_matches_the_reference() {
    const LENGTH: usize = 208;
    const HEAD_SIZE: usize = 64;
    const TILE_SIZE: usize = 64;
    emulate(&["--sm", "80"], |gpu| {
        let variants =
            compile_variants("compute_attention", &[json!({"HEAD_SIZE": HEAD_SIZE, "TILE_SIZE": TILE_SIZE})]);
        let [queries, keys, values] = [1, 2, 3].map(|seed| generate_values(LENGTH * HEAD_SIZE, seed));
        let output = gpu.allocate(4 * LENGTH * HEAD_SIZE);
        let arguments = [output, gpu.upload(&queries), gpu.upload(&keys), gpu.upload(&values), LENGTH as u64];
        launch_variant(gpu, "compute_attention", &variants[0], [LENGTH.div_ceil(TILE_SIZE), 1], &arguments);

        let actual = gpu.download::<f32>(output, LENGTH * HEAD_SIZE);
        for (row, query) in queries.chunks(HEAD_SIZE).enumerate() {
            let compute_weight = |key: &[half::bf16]| {
                query.iter().zip(key).map(|(query, key)| query.to_f64() * key.to_f64()).sum::<f64>().exp()
            };
            let weights: Vec<f64> = keys.chunks(HEAD_SIZE).take(row + 1).map(compute_weight).collect();
            for channel in 0..HEAD_SIZE {
                let terms = weights
                    .iter()
                    .zip(values.chunks(HEAD_SIZE))
                    .map(|(weight, value)| weight * value[channel].to_f64());
                let expected = terms.sum::<f64>() / weights.iter().sum::<f64>();
                let actual = f64::from(actual[row * HEAD_SIZE + channel]);
                // Rounding a weight to bfloat16 changes it by at most 2^-8 of itself, and no value exceeds 1.
                assert!(
                    (actual - expected).abs() < 1.0 / 256.0,
                    "row {row}, channel {channel}: {actual} != {expected}"
                );
            }
        }
    });
}
