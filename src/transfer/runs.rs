//! Joining a download's windows into runs, and sampling those for packing.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::plan::Extent;
use super::submission::Submission;
use crate::codec::Shape;
use crate::column::{DeviceColumn, Window};
use crate::error::Result;
use crate::link::{PackableRange, PackingCandidate};
use crate::memory::{ALIGNMENT, DeviceBlock};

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

/// Returns the ranges of each extent that are worth packing. Only an extent that is mostly one buffer has any.
pub(super) fn packable_ranges(
    columns: &[DeviceColumn],
    runs: &[Run<'_>],
    extents: &[Extent],
    submission: &Submission<'_>,
) -> Result<Vec<Vec<PackableRange>>> {
    let mut packable: Vec<_> = extents.iter().map(|_| Vec::new()).collect();
    let Some(probe) = submission.probe() else { return Ok(packable) };
    let mut shapes = HashMap::new();
    for column in columns {
        column.visit_windows(0..column.len(), &mut |window, buffer| {
            if window.len >= probe.shortest_buffer()
                && let Some(shape) = buffer.and_then(|(of, index)| Shape::of(of, index))
            {
                shapes.insert(window.address, (shape, window.len));
            }
        });
    }
    let candidate = |(index, extent): (usize, &Extent)| {
        let [only] = extent.members[..] else { return None };
        let run = &runs[only.item];
        let &(shape, _) = shapes.get(&run.device.start).filter(|(_, len)| 2 * len > run.len())?;
        Some((index, PackingCandidate { block: run.block, device: run.device.clone(), shape }))
    };
    let (positions, candidates): (Vec<_>, Vec<_>) =
        extents.iter().enumerate().filter_map(candidate).unzip();
    for (index, found) in
        positions.into_iter().zip(probe.sample_device(&candidates, submission.bytes())?)
    {
        packable[index] = found;
    }
    Ok(packable)
}
