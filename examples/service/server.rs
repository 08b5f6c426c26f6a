//! The routes, and those handlers that store tables. The others are in questions.rs.
//!
//! No handler cancels anything by name. When a client hangs up, axum drops the handler's future,
//! and with it the transfer that it awaits.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::{Path, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use futures::{FutureExt, stream};
use metrics_exporter_prometheus::PrometheusHandle;
use parking_lot::Mutex;
use pinframe::{Device, DeviceTable, GrowingTable, WhenShort};
use tokio::net::TcpListener;
use tokio::task::spawn_blocking;

use super::bodies::Bodies;
use super::parameters::Parameters;
use super::refusal::Refusal;
use super::{ipc, questions};

/// The limits on clients. The device's own budgets bound the tables and the responses.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    /// The most bytes in one request's body.
    pub(crate) max_body: usize,
    /// The most bytes in all bodies at once. It must be at least `max_body`.
    pub(crate) body_memory: usize,
    pub(crate) max_tables: usize,
    /// The most bytes in a table's name.
    pub(crate) max_name: usize,
    /// The time that a request may wait for each kind of memory.
    pub(crate) patience: Duration,
    /// The time for which a client may pause inside a body, or hold up the shutdown.
    pub(crate) grace: Duration,
}

impl Limits {
    pub(crate) fn new(max_body: usize) -> Self {
        Self {
            max_body,
            body_memory: 4 * max_body,
            max_tables: 1024,
            max_name: 128,
            patience: Duration::from_secs(5),
            grace: Duration::from_secs(10),
        }
    }
}

pub(super) struct Service {
    pub(super) device: Device,
    tables: Mutex<Tables>,
    bodies: Bodies,
    limits: Limits,
    metrics: PrometheusHandle,
}

type Tables = HashMap<String, Arc<GrowingTable>>;
pub(super) type Shared = State<Arc<Service>>;

/// Serves until `stop`, and then until the requests under way end or their grace does.
pub(crate) async fn serve(
    listener: TcpListener,
    device: &Device,
    limits: Limits,
    metrics: PrometheusHandle,
    stop: impl Future<Output = ()> + Send + 'static,
) -> io::Result<()> {
    let device = device.when_short(WhenShort::WaitFor(limits.patience));
    let bodies = Bodies::new(limits);
    let routes = Router::new()
        .route("/tables/{name}", get(get_table).put(put_table).post(post_rows).delete(delete_table))
        .route("/tables/{name}/rows", get(questions::get_rows))
        .route("/tables/{name}/totals", get(questions::get_totals))
        .route("/tables/{name}/top", get(questions::get_top))
        .route("/metrics", get(get_metrics))
        .route("/health", get(get_health))
        .with_state(Arc::new(Service {
            device,
            tables: Mutex::default(),
            bodies,
            limits,
            metrics,
        }));

    let stop = stop.shared();
    tokio::select! {
        outcome = axum::serve(listener, routes).with_graceful_shutdown(stop.clone()) => outcome,
        () = stop.then(|()| tokio::time::sleep(limits.grace)) => Ok(()),
    }
}

impl Service {
    /// Another request may delete or replace the table meanwhile, and this one stays whole.
    fn table(&self, name: &str) -> Option<Arc<GrowingTable>> {
        self.tables.lock().get(name).cloned()
    }

    /// Later appends never touch a snapshot, so each answer is about one state of the table.
    pub(super) fn snapshot(&self, name: &str) -> Result<DeviceTable, Refusal> {
        Ok(self.table(name).ok_or_else(no_such_table)?.snapshot())
    }

    async fn upload(&self, name: &str, body: Body) -> Result<DeviceTable, Refusal> {
        let max_name = self.limits.max_name;
        if name.len() > max_name {
            return Err(Refusal::bad_input(format!("a name may have at most {max_name} bytes")));
        }
        let body = self.bodies.read(body).await?;
        // Arrow panics on some damaged input.
        let decoded = spawn_blocking(move || ipc::decode(&body)).await;
        let (schema, batches) = decoded.map_err(Refusal::bad_input)?.map_err(Refusal::bad_input)?;

        let resident = self.device.upload_async(&batches).await?;
        // A table without batches still has its schema.
        Ok(DeviceTable::try_new(schema, resident.into_batches())?)
    }

    async fn append(
        &self,
        table: Arc<GrowingTable>,
        rows: DeviceTable,
        keep: Option<usize>,
    ) -> Result<Arc<GrowingTable>, Refusal> {
        // An append may block while it joins small batches.
        let appended = self.device.spawn(move |_| {
            table.append(&rows)?;
            if let Some(keep) = keep {
                table.keep_newest(keep);
            }
            Ok(table)
        });
        Ok(appended.await?)
    }

    /// A table gets its name only once it has its rows, so a refused request leaves nothing behind.
    async fn unnamed_table(
        &self,
        rows: DeviceTable,
        keep: Option<usize>,
    ) -> Result<Arc<GrowingTable>, Refusal> {
        let table = GrowingTable::new(&self.device, rows.schema().clone());
        self.append(Arc::new(table), rows, keep).await
    }

    fn check_room(&self, tables: &Tables, name: &str) -> Result<(), Refusal> {
        let max_tables = self.limits.max_tables;
        if tables.len() >= max_tables && !tables.contains_key(name) {
            let reason = format!("there are {max_tables} tables already; delete one");
            return Err(Refusal::new(StatusCode::INSUFFICIENT_STORAGE, reason));
        }
        Ok(())
    }
}

async fn put_table(
    State(service): Shared,
    Path(name): Path<String>,
    parameters: Parameters,
    body: Body,
) -> Result<StatusCode, Refusal> {
    parameters.refuse_the_rest()?;
    let table = service.unnamed_table(service.upload(&name, body).await?, None).await?;

    let mut tables = service.tables.lock();
    service.check_room(&tables, &name)?;
    let replaced = tables.insert(name, table).is_some();
    Ok(if replaced { StatusCode::NO_CONTENT } else { StatusCode::CREATED })
}

async fn post_rows(
    State(service): Shared,
    Path(name): Path<String>,
    mut parameters: Parameters,
    body: Body,
) -> Result<StatusCode, Refusal> {
    let keep = parameters.take_count("keep")?;
    parameters.refuse_the_rest()?;
    let rows = service.upload(&name, body).await?;

    let table = match service.table(&name) {
        Some(table) => table,
        None => {
            let table = service.unnamed_table(rows.clone(), keep).await?;
            let mut tables = service.tables.lock();
            service.check_room(&tables, &name)?;
            match tables.entry(name) {
                // Another request has made the table meanwhile, and its rows must not be lost.
                Entry::Occupied(theirs) => theirs.get().clone(),
                Entry::Vacant(place) => {
                    place.insert(table);
                    return Ok(StatusCode::CREATED);
                }
            }
        }
    };
    service.append(table, rows, keep).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn get_table(
    State(service): Shared,
    Path(name): Path<String>,
    parameters: Parameters,
) -> Result<Response, Refusal> {
    parameters.refuse_the_rest()?;
    send_table(&service.device, service.snapshot(&name)?).await
}

pub(super) async fn send_table(device: &Device, table: DeviceTable) -> Result<Response, Refusal> {
    let batches = device.download_async(&table).await?;

    // The pieces point into the download, so it counts against the host budget until it is sent.
    let encoded = spawn_blocking(move || ipc::encode(table.schema(), &batches)).await;
    let pieces = encoded.map_err(Refusal::bug)?.map_err(Refusal::bug)?;
    let headers = [
        (header::CONTENT_TYPE, "application/vnd.apache.arrow.stream".to_string()),
        (header::CONTENT_LENGTH, pieces.iter().map(|piece| piece.len()).sum::<usize>().to_string()),
    ];
    let pieces = pieces.into_iter().map(|piece| io::Result::Ok(Bytes::from(piece)));
    Ok((headers, Body::from_stream(stream::iter(pieces))).into_response())
}

async fn delete_table(
    State(service): Shared,
    Path(name): Path<String>,
    parameters: Parameters,
) -> Result<StatusCode, Refusal> {
    // A client that adds a condition does not mean to delete every row.
    parameters.refuse_the_rest()?;
    service.tables.lock().remove(&name).ok_or_else(no_such_table)?;
    Ok(StatusCode::NO_CONTENT)
}

async fn get_metrics(State(service): Shared) -> Result<String, Refusal> {
    // Like `health`, this asks the driver, which can block.
    let render = move || {
        service.device.record_metrics();
        service.metrics.render()
    };
    spawn_blocking(render).await.map_err(Refusal::bug)
}

async fn get_health(State(service): Shared) -> Result<&'static str, Refusal> {
    spawn_blocking(move || service.device.health()).await.map_err(Refusal::bug)??;
    Ok("ok\n")
}

fn no_such_table() -> Refusal {
    Refusal::new(StatusCode::NOT_FOUND, "no table has this name")
}
