//! Reads request bodies into a bounded amount of memory.

use std::sync::Arc;

use axum::body::{Body, Bytes, HttpBody};
use axum::http::StatusCode;
use futures::TryStreamExt;
use pinframe::arrow_buffer::Buffer;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::refusal::Refusal;
use super::server::Limits;

/// The bytes that one permit stands for. A request can ask for at most `u32::MAX` permits.
const UNIT: usize = 1024;
pub(super) const LARGEST: usize = u32::MAX as usize * UNIT;

pub(super) struct Bodies {
    room: Arc<Semaphore>,
    limits: Limits,
}

/// A body that holds its permits until the last array that points into it is dropped. After a
/// hang-up, that may be later than the request's end.
struct Counted {
    bytes: Vec<u8>,
    _room: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Bodies {
    pub(super) fn new(limits: Limits) -> Self {
        Self { room: Arc::new(Semaphore::new(limits.body_memory.div_ceil(UNIT))), limits }
    }

    pub(super) async fn read(&self, body: Body) -> Result<Buffer, Refusal> {
        let Limits { max_body, patience, grace, .. } = self.limits;
        let too_large = || {
            let reason = format!("a body may have at most {max_body} bytes");
            Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, reason)
        };
        // All the room is taken at once, or half-read bodies could wait for each other.
        let most = body.size_hint().exact().map_or(max_body, |length| length as usize);
        if most > max_body {
            return Err(too_large());
        }
        let room = self.room.clone().acquire_many_owned(most.div_ceil(UNIT) as u32);
        let Ok(Ok(room)) = timeout(patience, room).await else {
            return Err(Refusal::busy("other requests' bodies fill the memory"));
        };
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(most).map_err(Refusal::busy)?;

        let stalled = |_| Refusal::new(StatusCode::REQUEST_TIMEOUT, "the body stopped coming");
        let mut chunks = body.into_data_stream().map_err(Refusal::bad_input);
        while let Some(chunk) = timeout(grace, chunks.try_next()).await.map_err(stalled)?? {
            if chunk.len() > most - bytes.len() {
                return Err(too_large());
            }
            bytes.extend_from_slice(&chunk);
        }
        Ok(Bytes::from_owner(Counted { bytes, _room: room }).into())
    }
}
