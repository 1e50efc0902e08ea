//! `cublasGemmEx` against the formula of its documentation.

use std::ptr;

use cudarc::cublas::sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
use cudarc::cublas::sys::cublasStatus_t::{self, *};
use cudarc::cublas::sys::cudaDataType_t::{self, CUDA_R_16BF, CUDA_R_32F};
use cudarc::cublas::{result, sys};
use cudarc::driver::sys::CUresult;
use half::bf16;

use crate::harness::{Gpu, emulate, generate_values};

const ALPHA: f32 = 0.5;

#[derive(Clone, Copy, Debug)]
struct Case {
    /// m, n and k.
    shape: [usize; 3],
    transpositions: [bool; 2],
    operand_type: cudaDataType_t,
    output_type: cudaDataType_t,
    beta: f32,
    /// The leading dimension of all three matrices.
    stride: usize,
}

const BASE_CASE: Case = Case {
    shape: [5, 3, 7],
    transpositions: [false; 2],
    operand_type: CUDA_R_32F,
    output_type: CUDA_R_32F,
    beta: 0.0,
    stride: 9,
};

fn multiply(gpu: &Gpu, case: Case, [left, right, output]: [u64; 3]) -> cublasStatus_t {
    let [row_count, column_count, depth] = case.shape.map(|size| size as i32);
    let [left_operation, right_operation] =
        case.transpositions.map(|is_set| if is_set { CUBLAS_OP_T } else { CUBLAS_OP_N });
    let (handle, stride) = (result::create_handle().unwrap(), case.stride as i32);
    // SAFETY: alpha and beta are float32, and the emulator checks the device addresses.
    unsafe {
        result::set_stream(handle, gpu.get_stream().cast()).unwrap();
        sys::cublasGemmEx(
            handle,
            left_operation,
            right_operation,
            row_count,
            column_count,
            depth,
            ptr::from_ref(&ALPHA).cast(),
            left as _,
            case.operand_type,
            stride,
            right as _,
            case.operand_type,
            stride,
            ptr::from_ref(&case.beta).cast(),
            output as _,
            case.output_type,
            stride,
            sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
            sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
        )
    }
}

fn check_case(gpu: &Gpu, case: Case) {
    let (Case { shape: [row_count, column_count, depth], stride, .. }, count) = (case, case.stride * case.stride);
    let [left, right, mut initial] = [1, 2, 3].map(|seed| generate_values(count, seed));
    if case.beta == 0.0 {
        initial.fill(bf16::NAN);
    }
    let upload = |values: &[bf16], data_type| match data_type {
        CUDA_R_16BF => gpu.upload(values),
        _ => gpu.upload(&values.iter().map(|value| value.to_f32()).collect::<Vec<_>>()),
    };
    let output = upload(&initial, case.output_type);
    let addresses = [upload(&left, case.operand_type), upload(&right, case.operand_type), output];
    assert_eq!(multiply(gpu, case, addresses), CUBLAS_STATUS_SUCCESS);
    let actual = match case.output_type {
        CUDA_R_16BF => gpu.download::<bf16>(output, count).into_iter().map(bf16::to_f32).collect(),
        _ => gpu.download::<f32>(output, count),
    };

    let get_element = |values: &[bf16], is_transposed: bool, row: usize, column: usize| {
        values[if is_transposed { row * stride + column } else { column * stride + row }].to_f32()
    };
    for (index, actual) in actual.into_iter().enumerate() {
        let (row, column, mut expected) = (index % stride, index / stride, initial[index].to_f32());
        if row < row_count && column < column_count {
            let products = (0..depth).map(|inner| {
                get_element(&left, case.transpositions[0], row, inner)
                    * get_element(&right, case.transpositions[1], inner, column)
            });
            // The sum is exact in float32 for these values, in any order.
            expected = ALPHA * products.sum::<f32>() + if case.beta == 0.0 { 0.0 } else { case.beta * expected };
        }
        if case.output_type == CUDA_R_16BF {
            expected = bf16::from_f32(expected).to_f32();
        }
        assert!(
            actual == expected || (actual.is_nan() && expected.is_nan()),
            "{case:?}, {index}: {actual} != {expected}"
        );
    }
}

#[test]
fn product_matches_the_documented_formula() {
    emulate(&[], |gpu| {
        for (operand_type, output_type) in
            [(CUDA_R_32F, CUDA_R_32F), (CUDA_R_16BF, CUDA_R_32F), (CUDA_R_16BF, CUDA_R_16BF)]
        {
            for transpositions in [[false, false], [false, true], [true, false], [true, true]] {
                for beta in [0.0, 2.0] {
                    check_case(gpu, Case { transpositions, operand_type, output_type, beta, ..BASE_CASE });
                }
            }
        }
        check_case(gpu, Case { shape: [5, 3, 0], beta: 2.0, ..BASE_CASE });
        // Large enough to be split between two threads.
        for transpositions in [[true, false], [false, true]] {
            check_case(gpu, Case { shape: [330, 331, 329], stride: 333, transpositions, ..BASE_CASE });
        }
    });
}

#[test]
fn invalid_arguments_are_rejected() {
    let outcome = emulate(&[], |gpu| {
        let addresses = [gpu.allocate(400), gpu.allocate(400), gpu.allocate(400)];
        assert_eq!(multiply(gpu, Case { stride: 6, ..BASE_CASE }, addresses), CUBLAS_STATUS_INVALID_VALUE);
        assert_eq!(
            multiply(gpu, Case { output_type: CUDA_R_16BF, ..BASE_CASE }, addresses),
            CUBLAS_STATUS_NOT_SUPPORTED
        );
        assert_eq!(multiply(gpu, Case { stride: 16, ..BASE_CASE }, addresses), CUBLAS_STATUS_SUCCESS);
        assert_eq!(gpu.synchronize(), CUresult::CUDA_ERROR_ILLEGAL_ADDRESS);
    });
    assert!(outcome.stderr.contains("the leading dimension of B is 6, expected at least 7"), "{}", outcome.stderr);
    assert!(
        outcome.stderr.contains("cublasGemmEx: 404 bytes at offset 0 are outside allocation 0"),
        "{}",
        outcome.stderr
    );
}
