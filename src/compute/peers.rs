//! Copying columns from one device to another, buffer by buffer.

use super::Compute;
use crate::column::{DeviceBuffer, DeviceTable, Parcel, Tabular};
use crate::error::Result;
use crate::system::MIB;
use crate::transfer::DownloadOptions;

/// About this much passes through the host at a time, or one buffer if that is larger.
const THROUGH_HOST: usize = 256 * MIB;

impl Compute {
    /// Blocks until the copy is done, since the two devices share no fences.
    pub(crate) fn copy_to(&self, table: &DeviceTable, target: &Self) -> Result<DeviceTable> {
        target.engine.health().check()?;
        let written = self.after_writes(table.all_columns())?;
        written.map_or(Ok(()), |written| self.engine.terms.wait_for(&written))?;
        let (parcel, parts) = Parcel::of(table);
        let copies = match target.engine.driver().reach(&self.engine.driver().as_peer()) {
            true => target.fetch_from_peer(self, &parts)?,
            false => self.send_through_host(&parts, target)?,
        };
        // SAFETY: they are the target's new buffers.
        Ok(unsafe { parcel.assemble(&copies, target.engine.id) })
    }

    fn fetch_from_peer(&self, source: &Self, parts: &[DeviceBuffer]) -> Result<Vec<DeviceBuffer>> {
        let (driver, peer) = (self.engine.driver(), source.engine.driver().as_peer());
        self.run([], |job| {
            // All of them first, so that a shortage finds nothing queued.
            let copies = parts.iter().map(|part| job.allocate(part.len()));
            let copies = copies.collect::<Result<Vec<_>>>()?;
            let mut pairs = parts.iter().zip(&copies).filter(|(part, _)| !part.is_empty());
            // SAFETY: the parts are written, and outlive the wait or the drain. Each copy is new.
            let queued = pairs.try_for_each(|(part, copy)| unsafe {
                driver.copy_from_peer(&peer, part.address(), copy.address(), part.len(), job.stream)
            });
            let done = queued.and_then(|()| driver.synchronize(job.stream));
            done.inspect_err(|_| self.engine.health().drain(&**driver, job.stream)).map(|()| copies)
        })
    }

    fn send_through_host(
        &self,
        parts: &[DeviceBuffer],
        target: &Self,
    ) -> Result<Vec<DeviceBuffer>> {
        let (from, to, mut copies) = (&self.engine, &target.engine, Vec::new());
        let most = THROUGH_HOST.min(from.pools.host.usage(false).budget / 4);
        while copies.len() < parts.len() {
            let (rest, mut bytes) = (&parts[copies.len()..], 0);
            let fits = |part: &&DeviceBuffer| {
                bytes += part.len();
                bytes <= most
            };
            let group = &rest[..rest.iter().take_while(fits).count().max(1)];
            copies.extend(to.upload_bytes(&from.download_bytes(group, &DownloadOptions::new())?)?);
        }
        Ok(copies)
    }
}
