//! Programmatic dependent launch: which writes may still be in progress when the next kernel starts.

use std::ops::Range;

/// Sorted, disjoint ranges of device addresses.
#[derive(Default)]
pub struct AddressSet {
    ranges: Vec<Range<u64>>,
}

impl AddressSet {
    pub fn new(mut ranges: Vec<Range<u64>>) -> Self {
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|next, previous| {
            let is_adjacent = next.start <= previous.end;
            if is_adjacent {
                previous.end = previous.end.max(next.end);
            }
            is_adjacent
        });
        Self { ranges }
    }

    pub fn overlaps(&self, other: Range<u64>) -> bool {
        let index = self.ranges.partition_point(|range| range.end <= other.start);
        self.ranges.get(index).is_some_and(|range| range.start < other.end)
    }
}

/// What one kernel did that matters to a dependent launch after it.
pub struct DependencyLog {
    /// `None` if no dependent launch follows.
    pub writes: Option<Vec<Range<u64>>>,
    pub has_waited: bool,
    /// A thread executed `griddepcontrol.launch_dependents` before its own wait.
    pub has_triggered_early: bool,
}

impl DependencyLog {
    pub fn new(has_dependent: bool) -> Self {
        Self { writes: has_dependent.then(Vec::new), has_waited: false, has_triggered_early: false }
    }

    pub fn merge(&mut self, other: Self) {
        if let (Some(writes), Some(other_writes)) = (&mut self.writes, other.writes) {
            writes.extend(other_writes);
        }
        self.has_waited |= other.has_waited;
        self.has_triggered_early |= other.has_triggered_early;
    }

    /// This kernel's writes, and also `earlier_writes` unless it waited for them before its dependent could start.
    pub fn into_unfinished_writes(self, earlier_writes: AddressSet) -> AddressSet {
        let Some(mut writes) = self.writes else { return AddressSet::default() };
        if self.has_triggered_early || !self.has_waited {
            writes.extend(earlier_writes.ranges);
        }
        AddressSet::new(writes)
    }
}
