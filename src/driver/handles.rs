//! Streams and events that destroy themselves.

use std::ops::Deref;

use super::{EventId, SharedDriver, StreamId};
use crate::error::Result;
use crate::system::LeakedByChild;

pub(crate) struct Stream {
    driver: LeakedByChild<SharedDriver>,
    id: StreamId,
}

impl Stream {
    pub(crate) fn new(driver: &SharedDriver) -> Result<Self> {
        Self::create(driver, false)
    }

    pub(crate) fn urgent(driver: &SharedDriver) -> Result<Self> {
        Self::create(driver, true)
    }

    fn create(driver: &SharedDriver, is_urgent: bool) -> Result<Self> {
        Ok(Self {
            id: driver.create_stream(is_urgent)?,
            driver: LeakedByChild::new(driver.clone()),
        })
    }
}

impl Deref for Stream {
    type Target = StreamId;

    fn deref(&self) -> &StreamId {
        &self.id
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if !self.driver.birth.is_inherited() {
            // SAFETY: the id goes with this value.
            unsafe { self.driver.destroy_stream(&self.id) };
        }
    }
}

pub(crate) struct Event {
    driver: LeakedByChild<SharedDriver>,
    id: EventId,
}

impl Event {
    pub(crate) fn new(driver: &SharedDriver) -> Result<Self> {
        Ok(Self { id: driver.create_event()?, driver: LeakedByChild::new(driver.clone()) })
    }

    pub(crate) fn driver(&self) -> &SharedDriver {
        &self.driver
    }
}

impl Deref for Event {
    type Target = EventId;

    fn deref(&self) -> &EventId {
        &self.id
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if !self.driver.birth.is_inherited() {
            // SAFETY: the id goes with this value.
            unsafe { self.driver.destroy_event(&self.id) };
        }
    }
}
