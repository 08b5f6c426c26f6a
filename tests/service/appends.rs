//! Tables grow by POST, and a refused one changes nothing.

use std::sync::Barrier;
use std::thread;

use crate::support::ipc::{self, ids_in, numbered};
use crate::support::rig::standard;
use crate::support::server::{Limits, patient, with_server};
use crate::support::{KIB, MIB, eventually};

#[test]
fn a_post_creates_or_appends_and_a_put_starts_again() {
    with_server(standard(), patient(), |client, _, _| {
        client.post("t", &numbered(0..3)).assert(201);
        for id in 3..100 {
            client.post("t", &numbered(id..id + 1)).assert(204);
        }
        assert_eq!(ids_in(&client.get("t").body), Vec::from_iter(0..100));
        client.put("t", &numbered(7..9)).assert(204);
        client.post("t", &numbered(9..10)).assert(204);
        assert_eq!(ids_in(&client.get("t").body), [7, 8, 9]);
    });
}

#[test]
fn keep_drops_the_oldest_rows_and_frees_their_memory() {
    with_server(standard(), patient(), |client, device, _| {
        client.post("t?keep=2", &numbered(0..MIB as i64)).assert(201);
        assert_eq!(ids_in(&client.get("t").body), [MIB as i64 - 2, MIB as i64 - 1]);
        client.post("t?keep=3", &numbered(0..2)).assert(204);
        assert_eq!(ids_in(&client.get("t").body), [MIB as i64 - 1, 0, 1]);
        client.post("t?keep=0", &numbered(0..2)).assert(204);
        assert!(ids_in(&client.get("t").body).is_empty());
        eventually("nothing is held", || device.statistics().device.used == 0);
    });
}

#[test]
fn a_refused_request_changes_nothing() {
    let body = numbered(0..3);
    with_server(standard(), Limits { max_tables: 1, ..patient() }, |client, _, _| {
        client.post("t", b"not Arrow").assert(400);
        client.get("t").assert(404);
        client.post("t", &body).assert(201);
        client.post("t?keep=0", &ipc::noise(1, KIB)).assert(400);
        client.post("t?keep=-1", &body).assert_refusal(400, "number of rows");
        client.post("t?kept=1", &body).assert_refusal(400, "unknown");
        client.put("t?keep=1", &body).assert_refusal(400, "unknown");
        client.delete("t?where=id&above=1").assert_refusal(400, "unknown");
        client.post("other", &body).assert_refusal(507, "1 tables");
        assert_eq!(ids_in(&client.get("t").body), [0, 1, 2]);
    });
}

#[test]
fn clients_that_create_one_table_at_once_lose_no_rows() {
    const CLIENTS: i64 = 8;
    with_server(standard(), patient(), |client, _, _| {
        let start = &Barrier::new(CLIENTS as usize);
        let post = |id| {
            start.wait();
            client.post("t", &numbered(id..id + 1)).status
        };
        let statuses: Vec<u16> = thread::scope(|scope| {
            let posts: Vec<_> = (0..CLIENTS).map(|id| scope.spawn(move || post(id))).collect();
            posts.into_iter().map(|post| post.join().unwrap()).collect()
        });
        assert_eq!(statuses.iter().filter(|&&status| status == 201).count(), 1, "{statuses:?}");
        let mut ids = ids_in(&client.get("t").body);
        ids.sort_unstable();
        assert_eq!(ids, Vec::from_iter(0..CLIENTS));
    });
}
