//! Loads the Parquet files under a prefix of an `object_store` into one table on the GPU. The next
//! files are fetched while one is decoded.
//!
//! The store here is in memory. For S3, GCS or Azure, turn on that feature of `object_store` and
//! pass its store to `load_prefix`.

use std::error::Error;
use std::fs;

use futures::{StreamExt, TryStreamExt, future, stream};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use pinframe::{Device, DeviceTable, LoadOptions, Loader, Query, col, len};

const FLIGHTS: &str = "datasets/flights.parquet";
/// Each file is fetched whole, so this limits the host memory that the load takes.
const FILES_AT_ONCE: usize = 3;

/// The columns and rows that we want from each file.
fn late_flights(loader: Loader) -> Loader {
    loader.columns(["carrier", "arr_delay"]).filter(col("arr_delay").gt(60))
}

async fn load_prefix(
    device: &Device,
    store: &dyn ObjectStore,
    prefix: &Path,
) -> Result<DeviceTable, Box<dyn Error>> {
    let mut paths: Vec<Path> = store
        .list(Some(prefix))
        .map_ok(|object| object.location)
        .try_filter(|path| future::ready(path.extension() == Some("parquet")))
        .try_collect()
        .await?;
    // A store may list its objects in any order.
    paths.sort();

    let loads = stream::iter(&paths).map(|path| async move {
        let contents = store.get(path).await?.bytes().await?;
        // A load blocks, so `spawn` runs it away from tokio's threads. The contents are not copied.
        let load = device.spawn(|device| {
            device.load(late_flights(Loader::bytes(contents)).open()?, &LoadOptions::new())
        });
        load.await.map_err(|error| Box::<dyn Error>::from(format!("{path}: {error}")))
    });
    let batches: Vec<_> = loads.buffered(FILES_AT_ONCE).try_collect().await?;
    let schema = batches.first().ok_or("the prefix has no Parquet file")?.schema().clone();
    Ok(DeviceTable::try_new(schema, batches)?)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let store = InMemory::new();
    for name in ["flights/part-0.parquet", "flights/part-1.parquet"] {
        store.put(&name.into(), fs::read(FLIGHTS)?.into()).await?;
    }
    store.put(&"flights/_SUCCESS".into(), "".into()).await?;

    let device = Device::auto()?;
    let late = Query::new(&device, load_prefix(&device, &store, &"flights".into()).await?);
    let totals = [len(), col("arr_delay").sum()];
    let answer = late.reduce(&totals)?;
    println!("{} flights were late by {} minutes in all", answer[0], answer[1]);

    // The same files on the local disk must give the same answer.
    let local = late_flights(Loader::files([FLIGHTS, FLIGHTS])).open()?;
    let local = Query::new(&device, device.load(local, &LoadOptions::new())?);
    assert_eq!(answer, local.reduce(&totals)?);
    Ok(())
}
