"""Compiles a GEMM and an attention kernel with Triton, without a GPU, and prints the PTX as JSON.

Triton's output is correct on real GPUs, so it checks the emulator's fragment layouts independently of our kernels.
"""

import json
import sys

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def multiply_matrices(
    output: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    row_count: tl.tensor,
    COLUMN_COUNT: tl.constexpr,
    DEPTH: tl.constexpr,
    IS_LEFT_TRANSPOSED: tl.constexpr,
    IS_RIGHT_TRANSPOSED: tl.constexpr,
    TILE_SIZE: tl.constexpr,
) -> None:
    """Row-major float32 output from bfloat16 operands, with a ragged last tile of rows."""
    rows = tl.program_id(0) * TILE_SIZE + tl.arange(0, TILE_SIZE)[:, None]
    columns = tl.program_id(1) * TILE_SIZE + tl.arange(0, TILE_SIZE)[None, :]
    sums = tl.zeros((TILE_SIZE, TILE_SIZE), tl.float32)
    for start in range(0, DEPTH, TILE_SIZE):
        inner = start + tl.arange(0, TILE_SIZE)
        left_offsets = inner[None, :] * row_count + rows if IS_LEFT_TRANSPOSED else rows * DEPTH + inner[None, :]
        right_rows = inner[:, None]
        right_offsets = columns * DEPTH + right_rows if IS_RIGHT_TRANSPOSED else right_rows * COLUMN_COUNT + columns
        left_tile = tl.load(left + left_offsets, mask=rows < row_count, other=0.0)
        sums = tl.dot(left_tile, tl.load(right + right_offsets), sums)
    tl.store(output + rows * COLUMN_COUNT + columns, sums, mask=rows < row_count)


@triton.jit
def compute_attention(
    output: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    length: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    TILE_SIZE: tl.constexpr,
) -> None:
    """Causal attention of one head, with an online softmax and unscaled scores."""
    rows = tl.program_id(0) * TILE_SIZE + tl.arange(0, TILE_SIZE)[:, None]
    channels = tl.arange(0, HEAD_SIZE)[None, :]
    query_tile = tl.load(queries + rows * HEAD_SIZE + channels, mask=rows < length, other=0.0)
    maximum = tl.full((TILE_SIZE, 1), float("-inf"), tl.float32)
    denominator = tl.zeros((TILE_SIZE, 1), tl.float32)
    numerator = tl.zeros((TILE_SIZE, HEAD_SIZE), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * TILE_SIZE, TILE_SIZE):
        positions = start + tl.arange(0, TILE_SIZE)
        offsets = positions[:, None] * HEAD_SIZE + channels
        key_tile = tl.load(keys + offsets, mask=positions[:, None] < length, other=0.0)
        value_tile = tl.load(values + offsets, mask=positions[:, None] < length, other=0.0)
        scores = tl.where(positions[None, :] <= rows, tl.dot(query_tile, tl.trans(key_tile)), float("-inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, 1, keep_dims=True))
        weights = tl.exp(scores - new_maximum)
        correction = tl.exp(maximum - new_maximum)
        denominator = denominator * correction + tl.sum(weights, 1, keep_dims=True)
        numerator = tl.dot(weights.to(tl.bfloat16), value_tile, numerator * correction)
        maximum = new_maximum
    tl.store(output + rows * HEAD_SIZE + channels, numerator / denominator, mask=rows < length)


def compile_kernel(kernel: triton.JITFunction, types: list[str], constants: dict[str, int]) -> dict[str, str | int]:
    """Compiles for sm_80 and 4 warps. Every argument is declared divisible by 16, which cp.async needs."""
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    attributes = {(index,): [["tt.divisibility", 16]] for index in range(len(types))}
    source = ASTSource(kernel, signature, constants, attributes)
    compiled = triton.compile(source, target=GPUTarget("cuda", 80, 32), options={"num_warps": 4, "num_stages": 3})
    return {"ptx": compiled.asm["ptx"], "shared_bytes": compiled.metadata.shared}


def main() -> None:
    """The arguments are a kernel's name and a JSON list with the constants of each variant."""
    kernel, types = {
        "multiply_matrices": (multiply_matrices, ["*fp32", "*bf16", "*bf16", "i32"]),
        "compute_attention": (compute_attention, ["*fp32", "*bf16", "*bf16", "*bf16", "i32"]),
    }[sys.argv[1]]
    json.dump([compile_kernel(kernel, types, constants) for constants in json.loads(sys.argv[2])], sys.stdout)


if __name__ == "__main__":
    main()
