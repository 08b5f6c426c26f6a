//! A client that leaves gives back all that it held.

use pinframe::Device;

use crate::support::rig::standard;
use crate::support::server::{Limits, patient, with_server};
use crate::support::{KIB, MIB, eventually, ipc};

fn host_used(device: &Device) -> usize {
    device.statistics().host.used
}

#[test]
fn inside_the_body() {
    let (old, new) = (ipc::noise(1, KIB), ipc::noise(2, 600 * KIB));
    let room_for_one = Limits { max_body: MIB, body_memory: MIB, ..patient() };
    with_server(standard(), room_for_one, |client, device, _| {
        client.put("t", &old).assert(201);
        // Without its last 8 bytes, the end marker, a stream would be valid.
        for sent in [0, 1, new.len() / 2, new.len() - 8] {
            client.begin_put("t", new.len()).unwrap().send(&new[..sent]);
        }
        client.put("other", &new).assert(201);
        assert!(client.get("t").body == old);
        assert_eq!(device.statistics().uploads.transfers, 2);
    });
}

#[test]
fn while_the_upload_waits_for_memory() {
    let body = ipc::noise(1, 3 * MIB);
    let room_for_one = Limits { max_body: 4 * MIB, body_memory: 4 * MIB, ..patient() };
    with_server(standard().device_budget(4 * MIB), room_for_one, |client, device, _| {
        client.put("a", &body).assert(201);
        let waiter = client.send_put("b", &body).unwrap();
        eventually("it waits", || device.statistics().waiting_for_memory == 1);
        drop(waiter);
        eventually("the wait ends", || device.statistics().waiting_for_memory == 0);
        eventually("it is counted", || device.statistics().uploads.cancellations == 1);

        client.delete("a").assert(204);
        client.put("c", &body).assert(201);
        client.get("b").assert(404);
    });
}

#[test]
fn while_the_download_waits_for_memory() {
    let body = ipc::noise(1, 6 * MIB);
    let builder = standard().staging_bytes(MIB).host_budget(10 * MIB);
    with_server(builder, patient(), |client, device, _| {
        client.put("t", &body).assert(201);
        let hog = device.allocate_pinned::<u8>(6 * MIB).unwrap();
        let waiter = client.begin_get("t");
        eventually("it waits", || device.statistics().waiting_for_memory == 1);
        drop(waiter);
        eventually("the wait ends", || device.statistics().waiting_for_memory == 0);
        eventually("it is counted", || device.statistics().downloads.cancellations == 1);

        drop(hog);
        assert!(client.get("t").body == body);
    });
}

#[test]
fn inside_the_response() {
    // More than the sockets can take in.
    let body = ipc::noise(1, 48 * MIB);
    with_server(standard(), patient(), |client, device, _| {
        client.put("t", &body).assert(201);
        let before = host_used(device);
        let mut reader = client.begin_get("t");
        reader.head().assert(200);
        reader.receive(&mut [0; 4 * KIB]);
        assert!(host_used(device) >= before + 48 * MIB, "a response counts against the budget");
        drop(reader);
        eventually("the response is freed", || host_used(device) == before);
        assert!(client.get("t").body == body);
    });
}
