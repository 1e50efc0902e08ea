//! The division of a scan into tasks: one for each sequence and block of channels, or head.

use std::ops::Range;

use anyhow::Result;

use super::lanes::{LANE_COUNT, Lanes};
use super::matrix::{Matrix, MatrixMut, split_range};
use super::memory::Access;
use super::parallel::run_tasks;
use crate::backend::Tensor;
use crate::backend::operations::Sequences;

pub struct Tile {
    pub rows: Range<usize>,
    /// Channels or heads.
    pub units: Range<usize>,
}

impl Tile {
    /// Returns the tile's channels of each of its rows.
    pub fn load_rows(&self, matrix: Matrix) -> Vec<Lanes> {
        self.rows.clone().map(|row| Lanes::load(&matrix.row(row)[self.units.clone()])).collect()
    }

    /// Returns the tile's channels of a parameter that has one element for each.
    pub fn load_vector(&self, parameter: &[f32]) -> Lanes {
        Lanes::load(&parameter[self.units.clone()])
    }

    /// Returns the tile's channels of each column of a parameter of [channel_count, column_count].
    pub fn load_columns(&self, parameter: &[f32], column_count: usize) -> Vec<Lanes> {
        let get_column = |column| self.units.clone().map(move |channel| parameter[channel * column_count + column]);
        (0..column_count).map(|column| Lanes::collect(get_column(column))).collect()
    }
}

/// The first `LANE_COUNT` columns of one sequence's state, if the operation has one.
pub struct TileState<'a> {
    matrix: Option<MatrixMut<'a>>,
    row_count: usize,
}

impl TileState<'_> {
    pub fn load(&mut self) -> Vec<Lanes> {
        let load_row = |row| self.matrix.as_mut().map_or(Lanes::ZERO, |matrix| Lanes::load(matrix.row(row)));
        (0..self.row_count).map(load_row).collect()
    }

    /// Stores the columns, and moves on to the next ones.
    pub fn store(&mut self, rows: &[Lanes]) {
        if let Some(matrix) = &mut self.matrix {
            store_rows(matrix.take_columns(LANE_COUNT), rows);
        }
    }
}

pub fn store_rows(mut target: MatrixMut, rows: &[Lanes]) {
    rows.iter().enumerate().for_each(|(index, row)| row.store(target.row(index)));
}

pub struct Tiling<'a> {
    access: &'a Access<'a>,
    sequences: Vec<Range<usize>>,
    unit_count: usize,
    tile_unit_count: usize,
}

impl<'a> Tiling<'a> {
    pub fn for_channels(access: &'a Access, sequences: &Sequences, channel_count: usize) -> Self {
        Self { tile_unit_count: LANE_COUNT, ..Self::for_heads(access, sequences, channel_count) }
    }

    pub fn for_heads(access: &'a Access, sequences: &Sequences, head_count: usize) -> Self {
        Self { access, sequences: sequences.get_row_ranges().collect(), unit_count: head_count, tile_unit_count: 1 }
    }

    pub fn list_tiles(&self) -> impl Iterator<Item = Tile> {
        self.sequences.iter().flat_map(|rows| {
            split_range(self.unit_count, self.tile_unit_count).map(|units| Tile { rows: rows.clone(), units })
        })
    }

    fn split_blocks<'b>(&self, mut matrix: MatrixMut<'b>, count_rows: impl Fn(usize) -> usize) -> Vec<MatrixMut<'b>> {
        let width = matrix.shape().1 / self.unit_count * self.tile_unit_count;
        let blocks = self.sequences.iter().map(|rows| matrix.take_rows(count_rows(rows.len())));
        blocks.flat_map(|block| block.split_columns(width)).map(|(_, tile)| tile).collect()
    }

    /// Returns each tile's part of a matrix that has equally many columns for each unit.
    pub fn split_matrix<'b>(&self, matrix: MatrixMut<'b>) -> std::vec::IntoIter<MatrixMut<'b>> {
        self.split_blocks(matrix, |length| length).into_iter()
    }

    pub fn split_output(&self, output: &Tensor) -> Result<std::vec::IntoIter<MatrixMut<'a>>> {
        Ok(self.split_matrix(self.access.write_matrix(output)?))
    }

    pub fn split_optional_output(
        &self,
        output: Option<&Tensor>,
    ) -> Result<impl Iterator<Item = Option<MatrixMut<'a>>> + use<'a>> {
        let mut tiles = output.map(|output| self.split_output(output)).transpose()?.unwrap_or_default();
        Ok(std::iter::repeat_with(move || tiles.next()))
    }

    pub fn split_state(
        &self,
        state: Option<&Tensor>,
        (row_count, column_count): (usize, usize),
    ) -> impl Iterator<Item = TileState<'a>> + use<'a> {
        let split = |state| self.split_blocks(MatrixMut::new(self.access.write(state), column_count), |_| row_count);
        let mut tiles = state.map(split).unwrap_or_default().into_iter();
        std::iter::repeat_with(move || TileState { matrix: tiles.next(), row_count })
    }

    /// Calls `work` on each tile with its item, in parallel, and returns the results in order.
    pub fn run<T: Send, R: Send>(&self, items: impl Iterator<Item = T>, work: impl Fn(&Tile, T) -> R + Sync) -> Vec<R> {
        let tasks: Vec<_> = self.list_tiles().zip(items).collect();
        let mut results: Vec<_> = tasks.iter().map(|_| None).collect();
        run_tasks(tasks.into_iter().zip(&mut results), |((tile, item), result)| *result = Some(work(&tile, item)));
        results.into_iter().flatten().collect()
    }

    /// Adds `sums[tile][columns]` to the gradient of a parameter of [channel_count, columns.len()], in order.
    pub fn accumulate(&self, gradient: &Tensor, sums: &[impl AsRef<[Lanes]>], columns: Range<usize>) {
        let gradient: &mut [f32] = self.access.write(gradient);
        for (tile, sums) in self.list_tiles().zip(sums) {
            for (column, sums) in sums.as_ref()[columns.clone()].iter().enumerate() {
                for (channel, sum) in tile.units.clone().zip(sums.get_values()) {
                    gradient[channel * columns.len() + column] += sum;
                }
            }
        }
    }
}
