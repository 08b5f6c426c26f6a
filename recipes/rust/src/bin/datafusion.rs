//! Sends the batches of a DataFusion query to the GPU, computes there, and queries the result with
//! DataFusion again. The host memory that pinframe takes counts against DataFusion's memory pool.
//!
//! DataFusion 56 uses the same arrow-rs as pinframe, so its batches need no conversion.

use std::error::Error;
use std::sync::Arc;

use datafusion::execution::memory_pool::{
    GreedyMemoryPool, MemoryConsumer, MemoryPool, MemoryReservation,
};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::{ParquetReadOptions, SessionConfig, SessionContext};
use futures::TryStreamExt;
use pinframe::{Accountant, Device, MemoryKind, Query, col};

const MIB: usize = 1 << 20;

/// Asks DataFusion's pool before pinframe takes more host memory. The GPU's memory is not that
/// pool's to give, so only the device's own budget limits it.
struct InPool(MemoryReservation);

impl Accountant for InPool {
    fn try_grow(&self, memory: MemoryKind, bytes: usize) -> bool {
        memory == MemoryKind::Device || self.0.try_grow(bytes).is_ok()
    }

    fn shrink(&self, memory: MemoryKind, bytes: usize) {
        if memory != MemoryKind::Device {
            self.0.shrink(bytes);
        }
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let pool: Arc<dyn MemoryPool> = Arc::new(GreedyMemoryPool::new(512 * MIB));
    let runtime = RuntimeEnvBuilder::new().with_memory_pool(pool.clone()).build_arc()?;
    let session = SessionContext::new_with_config_rt(SessionConfig::new(), runtime);
    let options = ParquetReadOptions::default();
    session.register_parquet("flights", "datasets/flights.parquet", options).await?;

    let accountant = Arc::new(InPool(MemoryConsumer::new("pinframe").register(&pool)));
    let device =
        Device::builder().staging_bytes(32 * MIB).accountant(accountant.clone()).build()?;

    // The batches go up while DataFusion reads on. Merging its small ones saves work on the GPU.
    let source = session.sql("SELECT carrier, dep_delay, arr_delay FROM flights").await?;
    let uploads = device.upload_stream_async(source.execute_stream().await?).merge_up_to(8 * MIB);

    // A query blocks, so `spawn` runs it away from tokio's threads.
    let answers = uploads.and_then(|batch| {
        device.spawn(|device| {
            let gain = col("dep_delay") - col("arr_delay");
            let flights = Query::new(device, batch).with_column("gain", &gain)?;
            device.download(flights.filter(&col("gain").gt(30))?.table())
        })
    });
    let batches = answers.try_concat().await?;

    // The downloaded batches lie in memory that the pool has granted.
    let granted = accountant.0.size();
    assert!(granted > 0 && granted <= pool.reserved());
    println!("pinframe holds {} MiB of DataFusion's pool on {}", granted / MIB, device.info());

    session.register_table("gains", session.read_batches(batches)?.into_view())?;
    let by_carrier = |rows: &str| {
        format!(
            "SELECT carrier, sum(gain) AS minutes FROM {rows} GROUP BY carrier ORDER BY carrier"
        )
    };
    let answer = session.sql(&by_carrier("gains")).await?.to_string().await?;
    println!("{answer}");

    // DataFusion alone must give the same answer.
    let gains = "(SELECT carrier, dep_delay - arr_delay AS gain FROM flights) WHERE gain > 30";
    assert_eq!(answer, session.sql(&by_carrier(gains)).await?.to_string().await?);
    Ok(())
}
