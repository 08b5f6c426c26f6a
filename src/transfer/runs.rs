//! Joining a download's windows into runs, and sampling those for packing.

use std::ops::Range;
use std::sync::Arc;

use super::plan::Extent;
use super::submission::Submission;
use crate::codec::{Piece, Shape};
use crate::column::{DeviceColumn, Window};
use crate::error::Result;
use crate::link::PackableRange;
use crate::memory::{ALIGNMENT, DeviceBlock, padded};

/// Windows that touch or overlap in one block, and so can travel in one copy.
pub(super) struct Run<'a> {
    pub(super) block: &'a Arc<DeviceBlock>,
    pub(super) device: Range<u64>,
}

impl Run<'_> {
    pub(super) fn len(&self) -> usize {
        (self.device.end - self.device.start) as usize
    }
}

/// Returns the runs, and the position of each window's run. An empty or unwanted window has none.
pub(super) fn find_runs<'a>(
    windows: &[Window<'a>],
    wanted: impl Fn(&Window<'_>) -> bool,
) -> (Vec<Run<'a>>, Vec<Option<usize>>) {
    let mut by_address: Vec<usize> = (0..windows.len()).collect();
    by_address.sort_by_key(|&index| windows[index].address);
    let (mut runs, mut run_of) = (Vec::<Run<'a>>::new(), vec![None; windows.len()]);
    for index in by_address {
        let window = &windows[index];
        let Some(block) = window.block.filter(|_| wanted(window)) else { continue };
        let device = window.with_padding();
        // A run lands aligned, and so must each of its windows.
        let continues = |run: &Run<'_>| {
            Arc::ptr_eq(run.block, block)
                && device.start <= run.device.end
                && (device.start - run.device.start).is_multiple_of(ALIGNMENT as u64)
        };
        match runs.last_mut() {
            Some(run) if continues(run) => run.device.end = run.device.end.max(device.end),
            _ => runs.push(Run { block, device }),
        }
        run_of[index] = Some(runs.len() - 1);
    }
    (runs, run_of)
}

/// Returns the ranges of each extent that are worth packing. Nothing may be writing the runs.
pub(super) fn packable_ranges(
    columns: &[DeviceColumn],
    runs: &[Run<'_>],
    extents: &[Extent],
    submission: &Submission<'_>,
) -> Result<Vec<Vec<PackableRange>>> {
    let nothing = || extents.iter().map(|_| Vec::new()).collect();
    let Some(probe) = submission.probe() else { return Ok(nothing()) };
    let shaped = shaped_windows(columns, probe.shortest_buffer());
    if shaped.is_empty() {
        return Ok(nothing());
    }
    let pieces_of = |extent: &Extent| {
        let mut pieces = Vec::new();
        for member in &extent.members {
            let run = &runs[member.item];
            let Range { start, end } = run.device;
            let within = shaped[shaped.partition_point(|(window, _)| window.start < start)..]
                .iter()
                .take_while(|(window, _)| window.start < end)
                .map(|(it, shape)| {
                    ((it.start - start) as usize..(it.end - start) as usize, *shape)
                });
            let whole = Piece { offset: member.offset, device: start, len: run.len(), shape: None };
            whole.divide(within, &mut pieces);
        }
        pieces
    };
    let pieces: Vec<_> = extents.iter().map(pieces_of).collect();
    let mut blocks: Vec<&DeviceBlock> = runs.iter().map(|run| &**run.block).collect();
    blocks.dedup_by_key(|block| block.address());
    // SAFETY: each piece is part of a run, and the download has waited for the runs' writers.
    unsafe { probe.sample_device(&pieces, &blocks, submission.bytes()) }
}

/// Returns the windows that a codec might shrink, in the order of their addresses.
fn shaped_windows(columns: &[DeviceColumn], shortest: usize) -> Vec<(Range<u64>, Shape)> {
    let mut shaped = Vec::new();
    for column in columns {
        column.visit_windows(0..column.len(), &mut |window, buffer| {
            if padded(window.len) >= shortest
                && let Some(shape) = buffer.and_then(|(of, index)| Shape::of(of, index))
            {
                shaped.push((window.with_padding(), shape));
            }
        });
    }
    shaped.sort_unstable_by_key(|(window, _)| window.start);
    shaped
}
