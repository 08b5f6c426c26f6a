//! Starting and stopping.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Child, Stdio};
use std::time::Duration;

use crate::example;
use crate::support::client::Client;
use crate::support::rig::standard;
use crate::support::server::{Limits, Server, patient};
use crate::support::{KIB, MIB, eventually, ipc, rerun};

/// Leaves no server behind a failed test.
struct Reaped(Child);

impl Drop for Reaped {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn the_program_serves_until_a_signal() {
    if rerun::is_rerun() {
        return example::run(&["0".into(), "10000".into()]).unwrap();
    }
    for signal in [libc::SIGINT, libc::SIGTERM] {
        let mut command = rerun::command("process::the_program_serves_until_a_signal");
        let Reaped(child) = &mut Reaped(command.stdout(Stdio::piped()).spawn().unwrap());
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
        let address = lines.find_map(|line| line.split_once("http://")?.1.parse().ok());
        let address: SocketAddr = address.expect("it prints its address");
        assert!(address.ip().is_loopback());

        let (client, body) = (Client(address), ipc::noise(1, KIB));
        client.put("t", &ipc::noise(1, 10 * KIB)).assert(413);
        client.put("t", &body).assert(201);
        assert!(client.get("t").body == body);
        assert!(client.ask("GET", "/metrics").text().contains("pinframe_transfers_total"));

        // SAFETY: the call takes no pointer, and the child is not reaped, so the id is still its own.
        assert_eq!(unsafe { libc::kill(child.id() as libc::pid_t, signal) }, 0);
        eventually("it exits", || child.try_wait().unwrap().is_some());
        assert_eq!(child.wait().unwrap().code(), Some(0));
    }
}

#[test]
fn bad_arguments_get_the_usage() {
    for arguments in ["--help", "65536", "0 0", "0 1MiB", "0 18446744073709551615", "0 1 2"] {
        let arguments: Vec<_> = arguments.split(' ').map(String::from).collect();
        assert!(example::run(&arguments).unwrap_err().to_string().starts_with("usage"));
    }
}

#[test]
fn a_request_under_way_is_finished_before_the_end() {
    let body = ipc::noise(1, MIB);
    let mut server = Server::start(&standard().build().unwrap(), patient());
    let mut connection = server.client.begin_put("t", body.len()).unwrap();
    server.begin_to_stop();
    connection.send(&body[..KIB]);
    assert!(!server.has_stopped());
    connection.send(&body[KIB..]);
    connection.answer().assert(201);
    server.stop();
}

#[test]
fn a_request_that_waits_for_ever_does_not_hold_up_the_end() {
    let body = ipc::noise(1, 3 * MIB);
    let device = standard().device_budget(4 * MIB).build().unwrap();
    let _hog = device.upload(&ipc::read(&body).1).unwrap();
    let server = Server::start(&device, Limits { grace: Duration::from_secs(3), ..patient() });
    let _waiter = server.client.send_put("t", &body).unwrap();
    eventually("it waits", || device.statistics().waiting_for_memory == 1);
    server.stop();
    eventually("the wait ends", || device.statistics().waiting_for_memory == 0);
}
