//! Copying columns from one device to another, buffer by buffer.

use std::sync::Arc;

use ahash::RandomState;
use arrow_array::cast::AsArray;
use arrow_array::types::UInt8Type;
use arrow_array::{ArrayRef, UInt64Array};

use super::Compute;
use crate::column::{DeviceBuffer, DeviceTable, TableStructure, Tabular};
use crate::completion::{DrainOnDrop, Role};
use crate::error::Result;
use crate::transfer::DownloadOptions;
use crate::tuning::{MAX_BYTES_THROUGH_HOST, PEER_PATTERN_BYTES, THROUGH_HOST_BUDGET_DIVISOR};

impl Compute {
    /// Blocks until the copy is done, since the two devices share no fences.
    pub(crate) fn copy_to(&self, table: &DeviceTable, target: &Self) -> Result<DeviceTable> {
        target.engine.health().check()?;
        self.engine.wait_for_writes(table.all_columns())?;
        let (structure, parts) = TableStructure::of(table);
        let copies = if target.can_fetch_from(self) {
            target.fetch_from_peer(self, &parts)?
        } else {
            self.send_through_host(&parts, target)?
        };
        // SAFETY: they are the target's new buffers.
        Ok(unsafe { structure.assemble(&copies, target.engine.id) })
    }

    /// A driver's bug or an IOMMU can make copies between two GPUs succeed with the wrong bytes. So
    /// each such route carries a test pattern first. A test that cannot run counts as failed, but
    /// is not remembered.
    fn can_fetch_from(&self, source: &Self) -> bool {
        let driver = self.engine.driver();
        let from = source.engine.driver().info();
        if !driver.can_copy_from(&source.engine.driver().as_peer()) {
            return false;
        }
        if from.selector() == driver.info().selector() {
            return true;
        }
        let route = (from.selector(), from.is_unified());
        if let Some(&is_sound) = self.engine.peer_routes.lock().get(&route) {
            return is_sound;
        }
        let Ok(is_sound) = self.receives_a_pattern_from(source) else { return false };
        if !is_sound {
            let to = driver.info();
            tracing::warn!(target: "pinframe", %from, %to, "peer copies change their bytes, so copies go through the host");
        }
        self.engine.peer_routes.lock().insert(route, is_sound);
        is_sound
    }

    fn receives_a_pattern_from(&self, source: &Self) -> Result<bool> {
        let [source, target] = [source, self].map(|side| {
            side.with_call_options(side.engine.call_options.without_waiting(Role::Internal))
        });
        // The pattern is new each time, so that no earlier one can pass for it in reused memory.
        let hasher = RandomState::new();
        let pattern = UInt64Array::from_iter_values(
            (0..PEER_PATTERN_BYTES / 8).map(|at| hasher.hash_one(at)),
        );
        let sent = source
            .engine
            .upload_buffers(&mut source.engine.call(), &[Arc::new(pattern.clone()) as ArrayRef])?;
        let copies = target.fetch_from_peer(&source, &sent)?;
        let back = target.engine.download_buffers(
            &mut target.engine.call(),
            &copies,
            &DownloadOptions::new().pinned(false),
        )?;
        Ok(back[0].as_primitive::<UInt8Type>().values().inner() == pattern.values().inner())
    }

    fn fetch_from_peer(&self, source: &Self, parts: &[DeviceBuffer]) -> Result<Vec<DeviceBuffer>> {
        let driver = self.engine.driver();
        let peer = source.engine.driver().as_peer();
        self.run([], |job| {
            // Every copy is allocated first, so that a shortage finds nothing queued.
            let copies = parts.iter().map(|part| job.allocate(part.len()));
            let copies = copies.collect::<Result<Vec<_>>>()?;
            let drain = DrainOnDrop::new(self.engine.health(), &**driver, job.stream);
            for (part, copy) in parts.iter().zip(&copies).filter(|(part, _)| !part.is_empty()) {
                let from = part.address();
                let to = copy.address();
                // SAFETY: the parts are written, and outlive the wait or the drain. Each copy is new.
                unsafe { driver.copy_from_peer(&peer, from, to, part.len(), job.stream)? };
            }
            driver.synchronize(job.stream)?;
            drain.disarm();
            Ok(copies)
        })
    }

    fn send_through_host(
        &self,
        parts: &[DeviceBuffer],
        target: &Self,
    ) -> Result<Vec<DeviceBuffer>> {
        let from = &self.engine;
        let to = &target.engine;
        let mut copies = Vec::new();
        let max_bytes = MAX_BYTES_THROUGH_HOST
            .min(from.pools.host.total_usage().budget / THROUGH_HOST_BUDGET_DIVISOR);
        while copies.len() < parts.len() {
            let rest = &parts[copies.len()..];
            let mut bytes = 0;
            let fits = |part: &&DeviceBuffer| {
                bytes += part.len();
                bytes <= max_bytes
            };
            let group = &rest[..rest.iter().take_while(fits).count().max(1)];
            let on_host =
                from.download_buffers(&mut from.call(), group, &DownloadOptions::new())?;
            copies.extend(to.upload_buffers(&mut to.call(), &on_host)?);
        }
        Ok(copies)
    }
}
