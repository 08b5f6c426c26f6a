//! A server on loopback that keeps named Arrow tables on the GPU, and answers questions about them
//! while they grow. All requests share one `Device`.
//!
//! ```sh
//! cargo run --example service --features metrics -- [PORT [MAX_BODY_BYTES]]
//!
//! curl -T flights.arrow localhost:8080/tables/flights   # an IPC stream or file, uncompressed
//! curl -o back.arrows localhost:8080/tables/flights     # always an IPC stream
//! curl -X POST -T more.arrow 'localhost:8080/tables/flights?keep=1000000'
//! curl -o late.arrows 'localhost:8080/tables/flights/rows?where=arr_delay&above=60'
//! curl 'localhost:8080/tables/flights/totals?of=arr_delay&where=dest&equals=LAX'
//! curl -o worst.arrows 'localhost:8080/tables/flights/top?by=arr_delay&k=10'
//! curl -X DELETE localhost:8080/tables/flights
//! curl localhost:8080/metrics
//! curl localhost:8080/health
//! ```
//!
//! The port is 8080 by default, and 0 takes a free one. A body may have 256 MiB by default.
//! Start reading at service/server.rs.

#[path = "service/bodies.rs"]
mod bodies;
#[path = "service/ipc.rs"]
mod ipc;
#[path = "service/parameters.rs"]
mod parameters;
#[path = "service/questions.rs"]
mod questions;
#[path = "service/refusal.rs"]
mod refusal;
#[path = "service/server.rs"]
pub(crate) mod server;

use std::error::Error;
use std::net::Ipv4Addr;
use std::process::ExitCode;
use std::time::Duration;

use metrics_exporter_prometheus::PrometheusBuilder;
use pinframe::Device;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use self::server::Limits;

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    if let Err(error) = run(&arguments) {
        eprintln!("service: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

/// Serves until ctrl-c or SIGTERM.
#[tokio::main]
pub(crate) async fn run(arguments: &[String]) -> Result<(), Box<dyn Error>> {
    let (port, limits) = parse(arguments).ok_or("usage: service [PORT [MAX_BODY_BYTES]]")?;
    let metrics = PrometheusBuilder::new().install_recorder()?;
    let device = Device::auto()?;

    // Histograms keep every sample until they are rendered or tidied.
    let histograms = metrics.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            histograms.run_upkeep();
        }
    });

    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let stop = async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    };

    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;
    println!("listening on http://{}", listener.local_addr()?);
    println!("tables of up to {} bytes go to {}", limits.max_body, device.info().name());
    Ok(server::serve(listener, &device, limits, metrics, stop).await?)
}

fn parse(arguments: &[String]) -> Option<(u16, Limits)> {
    let (port, max_body) = match arguments {
        [] => (8080, 256 << 20),
        [port] => (port.parse().ok()?, 256 << 20),
        [port, max_body] => (port.parse().ok()?, max_body.parse().ok()?),
        _ => return None,
    };
    (1..=bodies::LARGEST).contains(&max_body).then(|| (port, Limits::new(max_body)))
}
