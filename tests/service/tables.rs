//! What goes in comes back.

use std::slice;
use std::sync::Arc;

use arrow_ipc::MetadataVersion;
use arrow_ipc::writer::IpcWriteOptions;
use arrow_schema::{DataType, Field, Schema};

use crate::support::oracle::assert_same_batches;
use crate::support::rig::{miniature, standard};
use crate::support::samples::{nullable_integers, schema_of};
use crate::support::schemas::{containers_of, dictionary, leaf_types};
use crate::support::seeds::{on_failure, seeded};
use crate::support::server::{patient, with_server};
use crate::support::{KIB, MIB, arrays, eventually, ipc};

#[test]
fn every_type_comes_back_from_a_stream_and_from_a_file() {
    let types = leaf_types().into_iter().chain(containers_of(&DataType::Utf8));
    with_server(miniature(), patient(), |client, _, _| {
        for data_type in types {
            let _note = on_failure(format!("of {data_type}"));
            let batch = arrays::batch(&mut seeded(1), &schema_of([data_type]), 100);
            let batches = [batch.clone(), batch.slice(7, 50), batch.slice(0, 1)];
            // What Arrow reads of its own stream is what the server was given.
            let (schema, given) = ipc::read(&ipc::stream(&batches));
            for body in [ipc::stream(&batches), ipc::file(&batches)] {
                client.put("t", &body).assert(201);
                let (schema_back, back) = ipc::read(&client.get("t").assert(200).body);
                assert_eq!(schema_back, schema);
                assert_same_batches(&back, &given);
                client.delete("t").assert(204);
            }
        }
    });
}

#[test]
fn a_stream_may_replace_its_dictionaries() {
    let schema = schema_of([dictionary(DataType::Int16, DataType::Utf8)]);
    let body = ipc::stream(&[1, 2, 3].map(|seed| arrays::batch(&mut seeded(seed), &schema, 200)));
    with_server(standard(), patient(), |client, _, _| {
        client.put("t", &body).assert(201);
        assert_same_batches(&ipc::read(&client.get("t").body).1, &ipc::read(&body).1);
    });
}

#[test]
fn a_table_without_batches_keeps_its_schema() {
    let mut schema = Schema::new(vec![Field::new("delay", DataType::Int64, false)]);
    schema.metadata.insert("source".to_string(), "flights".to_string());
    with_server(standard(), patient(), |client, _, _| {
        client.put("t", &ipc::stream_with(&schema, &[], IpcWriteOptions::default())).assert(201);
        assert_eq!(ipc::read(&client.get("t").assert(200).body), (Arc::new(schema), Vec::new()));
    });
}

#[test]
fn old_framing_and_a_missing_end_marker_are_taken() {
    let batch = nullable_integers(2, 100);
    let batches = slice::from_ref(&batch);
    let old = IpcWriteOptions::try_new(8, true, MetadataVersion::V4).unwrap();
    let (old, new) = (ipc::stream_with(&batch.schema(), batches, old), ipc::stream(batches));
    with_server(standard(), patient(), |client, _, _| {
        for (name, body) in [("old", &old[..]), ("open", &new[..new.len() - 8])] {
            client.put(name, body).assert(201);
            assert_same_batches(&ipc::read(&client.get(name).body).1, batches);
        }
    });
}

#[test]
fn a_body_may_come_in_chunks() {
    let body = ipc::noise(1, 100 * KIB);
    with_server(standard(), patient(), |client, _, _| {
        let mut connection = client.begin("PUT", "/tables/t", "Transfer-Encoding: chunked\r\n");
        for chunk in body.chunks(9999).chain([&[][..]]) {
            connection
                .send(&[format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat());
        }
        connection.answer().assert(201);
        assert!(client.get("t").body == body);
    });
}

#[test]
fn a_table_lives_on_the_device_until_it_is_replaced_or_deleted() {
    let (large, small) = (ipc::noise(1, 8 * MIB), ipc::noise(2, 2 * MIB));
    with_server(standard(), patient(), |client, device, _| {
        let used = || device.statistics().device.used;
        client.put("t", &large).assert(201);
        assert!(used() >= 8 * MIB);
        let answer = client.get("t").assert(200);
        assert_eq!(answer.headers["content-type"], "application/vnd.apache.arrow.stream");
        assert!(answer.body == large);

        client.put("t", &small).assert(204);
        assert!(client.get("t").body == small);
        eventually("only the second table is held", || (2 * MIB..3 * MIB).contains(&used()));

        client.delete("t").assert(204);
        eventually("nothing is held", || used() == 0);
        client.get("t").assert(404);
    });
}

#[test]
fn a_response_under_way_outlives_its_table() {
    let body = ipc::noise(1, 16 * MIB);
    with_server(standard(), patient(), |client, _, _| {
        client.put("t", &body).assert(201);
        let mut reader = client.begin_get("t");
        let head = reader.head().assert(200);
        client.delete("t").assert(204);
        client.put("t", &ipc::noise(2, 16 * MIB)).assert(201);
        client.get("t").assert(200);
        assert!(reader.rest_of(head).body == body);
    });
}
