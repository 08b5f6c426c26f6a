//! Each limit and each kind of error has its status, and the server goes on after it.

use std::time::Duration;

use pinframe::testing::{Call, Fault};

use crate::support::rig::standard;
use crate::support::server::{Limits, impatient, patient, with_server};
use crate::support::{KIB, MIB, eventually, ipc};

#[test]
fn unknown_tables_paths_and_methods() {
    with_server(standard(), patient(), |client, _, _| {
        client.get("t").assert_refusal(404, "no table");
        client.delete("t").assert_refusal(404, "no table");
        client.ask("GET", "/tables/a/b").assert(404);
        client.ask("PATCH", "/tables/t").assert(405);
        client.get("%ff").assert(400);
    });
}

#[test]
fn a_body_may_reach_the_limit_but_not_pass_it() {
    let body = ipc::noise(1, 4 * KIB);
    let (max_body, reason) = (body.len(), &format!("at most {} bytes", body.len()));
    with_server(standard(), Limits { max_body, ..patient() }, |client, _, _| {
        for length in [max_body + 1, 1 << 62] {
            client.begin_put("t", length).err().unwrap().assert_refusal(413, reason);
        }
        let mut chunked = client.begin("PUT", "/tables/t", "Transfer-Encoding: chunked\r\n");
        chunked.send(&[format!("{max_body:x}\r\n").as_bytes(), &body, b"\r\n1\r\n!"].concat());
        chunked.answer().assert_refusal(413, reason);
        client.put("t", &body).assert(201);
    });
}

#[test]
fn names_and_tables_are_counted() {
    let body = ipc::noise(1, KIB);
    with_server(standard(), Limits { max_name: 4, max_tables: 2, ..patient() }, |client, _, _| {
        client.put("fives", &body).assert_refusal(400, "at most 4 bytes");
        client.put("four", &body).assert(201);
        client.put("b", &body).assert(201);
        client.put("c", &body).assert_refusal(507, "2 tables");
        client.put("b", &body).assert(204);
        client.delete("b").assert(204);
        client.put("c", &body).assert(201);
    });
}

#[test]
fn bodies_share_a_bounded_memory() {
    let body = ipc::noise(1, 600 * KIB);
    let limits = Limits { max_body: MIB, body_memory: MIB, ..impatient() };
    with_server(standard(), limits, |client, _, _| {
        let mut first = client.begin_put("a", body.len()).unwrap();
        client.put("b", &body).assert_refusal(503, "bodies");
        client.put("small", &ipc::noise(2, KIB)).assert(201);
        first.send(&body);
        first.answer().assert(201);
        eventually("the room is back", || client.put("b", &body).status == 201);
    });
}

#[test]
fn a_body_that_stops_coming_times_out() {
    let limits = Limits { grace: Duration::from_millis(20), ..patient() };
    with_server(standard(), limits, |client, _, _| {
        client.begin_put("t", KIB).unwrap().answer().assert_refusal(408, "stopped");
    });
}

#[test]
fn what_can_never_fit_is_refused_without_a_wait() {
    let builder = standard().staging_bytes(MIB).host_budget(6 * MIB).device_budget(10 * MIB);
    with_server(builder, patient(), |client, _, _| {
        client.put("t", &ipc::noise(1, 11 * MIB)).assert(507);
        client.put("t", &ipc::noise(1, 8 * MIB)).assert(201);
        client.get("t").assert(507);
    });
}

#[test]
fn a_full_device_asks_for_a_retry() {
    let body = ipc::noise(1, 3 * MIB);
    with_server(standard().device_budget(4 * MIB), impatient(), |client, _, _| {
        client.put("a", &body).assert(201);
        client.put("b", &body).assert(503);
        client.put("a", &ipc::noise(2, 3 * MIB)).assert(503);
        assert!(client.get("a").body == body, "a refused PUT leaves the old table");
        client.delete("a").assert(204);
        eventually("there is room", || client.put("b", &body).status == 201);
    });
}

#[test]
fn a_patient_request_gets_the_room_that_a_delete_makes() {
    let (first, second) = (ipc::noise(1, 3 * MIB), ipc::noise(2, 3 * MIB));
    with_server(standard().device_budget(4 * MIB), patient(), |client, device, _| {
        client.put("a", &first).assert(201);
        let waiter = client.send_put("b", &second).unwrap();
        eventually("it waits", || device.statistics().waiting_for_memory == 1);
        client.delete("a").assert(204);
        waiter.answer().assert(201);
        assert!(client.get("b").body == second);
    });
}

#[test]
fn a_passing_failure_of_the_driver_asks_for_a_retry() {
    let body = ipc::noise(1, 4 * KIB);
    with_server(standard(), patient(), |client, _, strict| {
        client.put("a", &body).assert(201);
        strict.fail_every(Call::CopyToDevice, Fault::Transient);
        strict.fail_every(Call::CopyToHost, Fault::Transient);
        client.put("b", &body).assert(503);
        client.get("a").assert(503);
        assert_eq!(client.ask("GET", "/health").assert(200).text(), "ok\n");

        strict.clear_faults();
        client.get("b").assert(404);
        assert!(client.get("a").body == body);
    });
}

#[test]
fn a_lost_device_fails_every_request_and_its_health() {
    let body = ipc::noise(1, 3 * MIB);
    with_server(standard().device_budget(4 * MIB), patient(), |client, device, strict| {
        client.put("a", &body).assert(201);
        let waiter = client.send_put("b", &body).unwrap();
        eventually("it waits", || device.statistics().waiting_for_memory == 1);

        strict.fail_every(Call::CopyToHost, Fault::Fatal);
        client.get("a").assert(500);
        waiter.answer().assert(500);
        client.put("c", &ipc::noise(1, KIB)).assert(500);
        client.ask("GET", "/health").assert(500);
        client.ask("GET", "/metrics").assert(200);
    });
}
