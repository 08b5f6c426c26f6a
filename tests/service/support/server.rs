//! The example's server, in this process, on a free port.

use std::net::Ipv4Addr;
use std::time::Duration;

use futures::FutureExt;
use futures::channel::oneshot;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use pinframe::testing::Strict;
use pinframe::{Device, DeviceBuilder};
use tokio::net::TcpListener;
use tokio::runtime::{self, Runtime};
use tokio::task::JoinHandle;

use super::client::Client;
use super::samples::assert_clean_in_the_end;
use super::{FOR_EVER, HUNG, MIB};
pub(crate) use crate::example::server::Limits;
use crate::example::server::serve;

/// Limits under which no clock runs out.
pub(crate) fn patient() -> Limits {
    Limits { patience: FOR_EVER, grace: FOR_EVER, ..Limits::new(64 * MIB) }
}

pub(crate) fn impatient() -> Limits {
    Limits { patience: Duration::from_millis(20), ..patient() }
}

pub(crate) struct Server {
    pub(crate) client: Client,
    stop: Option<oneshot::Sender<()>>,
    serving: JoinHandle<std::io::Result<()>>,
    runtime: Runtime,
}

impl Server {
    /// With one thread, a handler that blocks the executor hangs the test.
    pub(crate) fn start(device: &Device, limits: Limits) -> Self {
        Self::start_with(device, limits, PrometheusBuilder::new().build_recorder().handle(), 1)
    }

    pub(crate) fn start_with(
        device: &Device,
        limits: Limits,
        metrics: PrometheusHandle,
        threads: usize,
    ) -> Self {
        let runtime = runtime::Builder::new_multi_thread()
            .worker_threads(threads)
            .enable_all()
            .build()
            .unwrap();
        let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))).unwrap();
        let client = Client(listener.local_addr().unwrap());
        let (device, (stop, stopped)) = (device.clone(), oneshot::channel());
        let serving = runtime.spawn(async move {
            serve(listener, &device, limits, metrics, stopped.map(drop)).await
        });
        Self { client, stop: Some(stop), serving, runtime }
    }

    pub(crate) fn begin_to_stop(&mut self) {
        self.stop = None;
    }

    pub(crate) fn has_stopped(&self) -> bool {
        self.serving.is_finished()
    }

    pub(crate) fn stop(mut self) {
        self.begin_to_stop();
        let outcome =
            self.runtime.block_on(async { tokio::time::timeout(HUNG, self.serving).await });
        outcome.expect("the server stops").unwrap().unwrap();
    }
}

/// Runs `test` against a new server, then checks that its device broke no rule and leaked nothing.
pub(crate) fn with_server(
    builder: DeviceBuilder,
    limits: Limits,
    test: impl FnOnce(Client, &Device, &Strict),
) {
    let strict = Strict::new();
    let device = builder.strict(&strict).build().expect("a device");
    let server = Server::start(&device, limits);
    test(server.client, &device, &strict);
    server.stop();
    drop(device);
    assert_clean_in_the_end(&strict);
}
