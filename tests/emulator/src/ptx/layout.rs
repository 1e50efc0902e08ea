//! Assigns rows of the register file to a kernel's registers, and addresses to its variables.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use super::parser::{Operand, ParsedKernel, Variable};
use crate::execution::{Row, SHARED_START, SPECIAL_REGISTERS, Space};

#[derive(Clone, Copy)]
struct LiveRange {
    first_index: usize,
    last_index: usize,
    basic_block: usize,
    /// Defined unconditionally in one basic block, and used nowhere else.
    is_temporary: bool,
}

fn find_live_ranges(kernel: &ParsedKernel) -> Vec<Option<LiveRange>> {
    let label_indices: HashSet<usize> = kernel.labels.values().copied().collect();
    let mut ranges: Vec<Option<LiveRange>> = vec![None; kernel.is_register_wide.len()];
    let mut basic_block = 0;
    for (index, statement) in kernel.statements.iter().enumerate() {
        basic_block += usize::from(label_indices.contains(&index));
        let guard = statement.guard.iter().map(|(predicate, _)| (1, predicate));
        // Sources are visited before the destination, which is operand 0.
        for (position, operand) in guard.chain(statement.operands.iter().enumerate().rev()) {
            let is_temporary = position == 0 && statement.guard.is_none() && !matches!(operand, Operand::Address(..));
            operand.visit_leaves(&mut |leaf| {
                if let &Operand::Register(register) = leaf {
                    let first_use = LiveRange { first_index: index, last_index: index, basic_block, is_temporary };
                    let range = ranges[register].get_or_insert(first_use);
                    range.last_index = index;
                    range.is_temporary &= range.basic_block == basic_block;
                }
            });
        }
    }
    ranges
}

/// The first row of each register, and the row count. Temporaries share rows: PTX has thousands of virtual registers,
/// and a row for each would not fit in the host's cache.
pub fn assign_rows(kernel: &ParsedKernel) -> (Vec<Row>, usize) {
    let mut events = Vec::new();
    for (register, range) in find_live_ranges(kernel).into_iter().enumerate() {
        match range {
            Some(range) if range.is_temporary => {
                events.extend([(range.first_index, false, register), (range.last_index, true, register)]);
            }
            _ => events.push((0, false, register)),
        }
    }
    events.sort_unstable();

    let mut rows = vec![0; kernel.is_register_wide.len()];
    let mut row_count = SPECIAL_REGISTERS.len();
    let mut free_rows = [Vec::new(), Vec::new()];
    for (_, is_release, register) in events {
        let extra_row_count = usize::from(kernel.is_register_wide[register]);
        if is_release {
            free_rows[extra_row_count].push(rows[register]);
        } else if let Some(row) = free_rows[extra_row_count].pop() {
            rows[register] = row;
        } else {
            rows[register] = row_count;
            row_count += 1 + extra_row_count;
        }
    }
    (rows, row_count)
}

#[derive(Default)]
pub struct VariableLayout {
    pub addresses: HashMap<String, u64>,
    pub parameters: Vec<Range<usize>>,
    pub constants: Vec<u8>,
    pub local_bytes: usize,
    /// Includes the padding before dynamic shared memory.
    pub static_shared_bytes: usize,
}

/// Lays out the kernel's own variables and those of the module that it names.
pub fn assign_addresses(kernel: &ParsedKernel, module_variables: &[Variable]) -> VariableLayout {
    let mut used_names = HashSet::new();
    for operand in kernel.statements.iter().flat_map(|statement| &statement.operands) {
        operand.visit_leaves(&mut |leaf| {
            if let &Operand::Name(name) = leaf {
                used_names.insert(name);
            }
        });
    }
    let used_variables = module_variables.iter().filter(|variable| used_names.contains(variable.name.as_str()));
    let mut variables: Vec<&Variable> = kernel.variables.iter().chain(used_variables).collect();
    variables.sort_by_key(|variable| variable.byte_count == 0);

    let mut layout = VariableLayout::default();
    let (mut parameter_bytes, mut constant_bytes) = (0, 0);
    for variable in variables {
        let (end, base) = match variable.space {
            Space::Parameter => (&mut parameter_bytes, 0),
            Space::Shared => (&mut layout.static_shared_bytes, SHARED_START as u64),
            Space::Local => (&mut layout.local_bytes, 0),
            Space::Constant => (&mut constant_bytes, 0),
            // Global variables are read-only tables, reached through their generic address.
            Space::Global => (&mut constant_bytes, (Space::Constant as u64) << 32),
        };
        let offset = end.next_multiple_of(variable.alignment);
        *end = offset + variable.byte_count;
        layout.addresses.insert(variable.name.clone(), base + offset as u64);
        if variable.space == Space::Parameter {
            layout.parameters.push(offset..parameter_bytes);
        } else if matches!(variable.space, Space::Constant | Space::Global) {
            layout.constants.resize(offset, 0);
            layout.constants.extend(&variable.initializer);
            layout.constants.resize(constant_bytes, 0);
        }
    }
    layout
}
