//! `ldmatrix` and `mma.sync`. In every fragment, lane `4 * group + member` holds elements `2 * member` and
//! `2 * member + 1` of row `group` of an 8 x 8 matrix. The Triton tests check these layouts; a new form needs one too.

use crate::error::{Result, ensure};
use crate::execution::{Access, AccessKind, Action, FULL_MASK, LANE_COUNT, Lanes, build_lanes};
use crate::ptx::Decoder;

pub fn decode_matrix_load(decoder: &mut Decoder) -> Result<Action> {
    for modifier in ["sync", "aligned", "m8n8", "b16"] {
        decoder.require_any(&[modifier])?;
    }
    decoder.require_any(&["x2", "x4"])?;
    let (is_transposed, space) = (decoder.take("trans"), decoder.take_space());
    let outputs = decoder.get_elements(0)?.iter().map(|element| decoder.resolve_row(element));
    let outputs = outputs.collect::<Result<Vec<_>>>()?;
    ensure!(matches!(outputs.len(), 2 | 4), InvalidPtx, "expected 2 or 4 destinations, got {}", outputs.len());
    let access = Access::new(decoder.get_address(1, space)?, AccessKind::Read, 16);
    // Each group of 8 lanes supplies the row addresses of one matrix.
    let address_mask = FULL_MASK >> (LANE_COUNT - 8 * outputs.len());
    Ok(Action::Collective {
        members: None,
        effect: Box::new(move |warp, block, _| {
            let pointers = block.translate(warp, &access, address_mask, &[])?;
            // SAFETY: `translate` returns pointers that are valid for 16 bytes.
            let rows = build_lanes(|lane| unsafe { pointers[lane].cast::<[u32; 4]>().read_unaligned() });
            for (&output, words) in outputs.iter().zip(rows.as_flattened().as_chunks::<LANE_COUNT>().0) {
                warp.registers.write(output, FULL_MASK, if is_transposed { transpose(words) } else { *words });
            }
            Ok(())
        }),
    })
}

#[inline(always)]
fn transpose(fragment: &Lanes<u32>) -> Lanes<u32> {
    let even_rows = build_lanes(|lane| fragment[8 * (lane % 4) + lane / 8]);
    let odd_rows = build_lanes(|lane| fragment[8 * (lane % 4) + 4 + lane / 8]);
    build_lanes(|lane| {
        let shift = 16 * (lane as u32 / 4 % 2);
        (even_rows[lane] >> shift & 0xFFFF) | (odd_rows[lane] >> shift << 16)
    })
}

/// Adds to `sums` the products over the two values of k that the lanes with index `MEMBER` in their group hold.
/// `left` is the upper and the lower 8 rows of A, and row n of `right` is column n of B.
#[inline(always)]
fn accumulate<const MEMBER: usize>(sums: &mut [Lanes<f32>; 4], left: [&Lanes<u32>; 2], right: &Lanes<u32>) {
    for row_half in 0..2 {
        let row = build_lanes(|lane| left[row_half][lane / 4 * 4 + MEMBER]);
        for column_parity in 0..2 {
            let column = build_lanes(|lane| right[(2 * (lane % 4) + column_parity) * 4 + MEMBER]);
            let sums = &mut sums[2 * row_half + column_parity];
            for lane in 0..LANE_COUNT {
                let sum = f32::from_bits(row[lane] << 16).mul_add(f32::from_bits(column[lane] << 16), sums[lane]);
                sums[lane] = f32::from_bits(row[lane] & !0xFFFF).mul_add(f32::from_bits(column[lane] & !0xFFFF), sum);
            }
        }
    }
}

pub fn decode_matrix_multiply(decoder: &mut Decoder) -> Result<Action> {
    for modifier in ["sync", "aligned", "m16n8k16", "row", "col", "f32", "bf16", "bf16", "f32"] {
        decoder.require_any(&[modifier])?;
    }
    let outputs = decoder.get_element_rows::<4>(0)?;
    let left = decoder.get_element_rows::<4>(1)?;
    let right = decoder.get_element_rows::<2>(2)?;
    let addends = decoder.get_element_rows::<4>(3)?;
    Ok(Action::Collective {
        members: None,
        effect: Box::new(move |warp, block, _| {
            let registers = &mut warp.registers;
            let mut sums = [[0.0; LANE_COUNT]; 4];
            for index in 0..4 {
                sums[index] = registers.read(addends[index]);
            }
            for depth_half in 0..2 {
                let left = [&registers.read(left[2 * depth_half]), &registers.read(left[2 * depth_half + 1])];
                let right = &registers.read(right[depth_half]);
                accumulate::<0>(&mut sums, left, right);
                accumulate::<1>(&mut sums, left, right);
                accumulate::<2>(&mut sums, left, right);
                accumulate::<3>(&mut sums, left, right);
            }
            for (output, values) in outputs.into_iter().zip(sums) {
                registers.write(output, FULL_MASK, values);
            }
            block.counters.mma_count += 1;
            Ok(())
        }),
    })
}
