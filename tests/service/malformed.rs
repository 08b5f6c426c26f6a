//! Bodies that are not what they claim.

use std::slice;
use std::sync::Arc;

use arrow_array::types::Int8Type;
use arrow_array::{ArrayRef, DictionaryArray, NullArray};
use arrow_ipc::writer::{DictionaryHandling, IpcWriteOptions};
use arrow_ipc::{CompressionType, root_as_footer};
use arrow_schema::DataType;
use rand::Rng;

use crate::support::rig::standard;
use crate::support::samples::{batch_of, integers, nullable_integers, schema_of};
use crate::support::schemas::containers_of;
use crate::support::seeds::{for_each_seed, on_failure};
use crate::support::server::{patient, with_server};
use crate::support::{KIB, arrays, ipc};

#[track_caller]
fn assert_refused(bodies: &[(&[u8], &str)]) {
    with_server(standard(), patient(), |client, _, _| {
        for (body, reason) in bodies {
            client.put("t", body).assert_refusal(400, reason);
        }
        client.get("t").assert(404);
    });
}

/// `body` with each 64-bit `old` made `new`.
fn replaced(body: &[u8], old: i64, new: i64) -> Vec<u8> {
    let swap = |word: &[u8]| {
        if word == old.to_le_bytes() { new.to_le_bytes().to_vec() } else { word.to_vec() }
    };
    let changed: Vec<u8> = body.chunks(8).flat_map(swap).collect();
    assert!(changed != body, "{old} is not there");
    changed
}

#[test]
fn other_formats_are_refused() {
    assert_refused(&[
        (b"", "not Arrow IPC"),
        (b"carrier,delay\nUA,11\n", "not Arrow IPC"),
        (b"PAR1\0\0\0\0PAR1", "not Arrow IPC"),
        (b"ARROW1", "cut off"),
        (&[0; 64], "not Arrow IPC"),
        (&ipc::noise(1, KIB).repeat(2), "follows the stream's end"),
    ]);
}

#[test]
fn a_cut_is_refused_unless_it_falls_between_the_messages_of_a_stream() {
    let batches = [nullable_integers(1, 4), nullable_integers(1, 4)];
    let schema = batches[0].schema();
    let end_of = |count| ipc::stream_with(&schema, &batches[..count], Default::default()).len() - 8;
    let whole_messages = vec![end_of(0), end_of(1), end_of(2)];
    with_server(standard(), patient(), |client, _, _| {
        for (body, expected) in
            [(ipc::stream(&batches), whole_messages), (ipc::file(&batches), vec![])]
        {
            let is_taken = |&length: &usize| client.put("t", &body[..length]).status != 400;
            assert_eq!((0..body.len()).filter(is_taken).collect::<Vec<_>>(), expected);
        }
    });
}

#[test]
fn giant_claims_are_refused() {
    // 1,000 rows have 8,000 bytes of values, which with the validity make 8,128 of data.
    let stream = ipc::stream(&[nullable_integers(1, 1000)]);
    let mut file = ipc::file(&[nullable_integers(1, 4)]);
    let footer_length = file.len() - 10;
    file[footer_length..][..4].copy_from_slice(&i32::MAX.to_le_bytes());
    let nulls = ipc::stream(&[batch_of([Arc::new(NullArray::new(1000)) as ArrayRef])]);
    assert_refused(&[
        (b"\xff\xff\xff\xff\xff\xff\xff\x7f", "cut off"),
        (&file, "cut off"),
        (&replaced(&stream, 8128, 1 << 60), "cut off"),
        (&replaced(&stream, 8128, -8), "cut off"),
        (&replaced(&stream, 8000, 1 << 60), "claim more bytes"),
        (&replaced(&stream, 1000, -1), "rows"),
        (&replaced(&nulls, 1000, 1 << 60), "rows"),
    ]);
}

#[test]
fn a_footer_may_not_list_the_same_bytes_over_and_over() {
    let file = ipc::file(&[batch_of([integers(1, 64 * KIB)]), batch_of([integers(1, 8)])]);
    let (rest, length) = file[..file.len() - 6].split_last_chunk().unwrap();
    let footer =
        root_as_footer(&rest[rest.len() - u32::from_le_bytes(*length) as usize..]).unwrap();
    let offset = |index| footer.recordBatches().unwrap().get(index).offset();
    assert_refused(&[(&replaced(&file, offset(1), offset(0)), "claim more bytes")]);
}

#[test]
fn what_could_grow_without_bound_is_refused() {
    let batch = nullable_integers(1, 1000);
    let compressed = |codec| {
        let options = IpcWriteOptions::default().try_with_compression(Some(codec)).unwrap();
        ipc::stream_with(&batch.schema(), slice::from_ref(&batch), options)
    };
    let growing = [&["a"][..], &["a", "b"]].map(|words| {
        let words: DictionaryArray<Int8Type> = words.iter().copied().collect();
        batch_of([Arc::new(words) as ArrayRef])
    });
    let deltas = IpcWriteOptions::default().with_dictionary_handling(DictionaryHandling::Delta);
    assert_refused(&[
        (&compressed(CompressionType::LZ4_FRAME), "compressed"),
        (&compressed(CompressionType::ZSTD), "compressed"),
        (&ipc::stream_with(&growing[0].schema(), &growing, deltas), "deltas"),
    ]);
}

#[test]
fn random_damage_is_refused_or_gives_a_valid_table() {
    let types = containers_of(&DataType::Utf8View);
    with_server(standard(), patient(), |client, _, _| {
        for_each_seed(1000, |random| {
            let schema = schema_of([types[random.random_range(0..types.len())].clone()]);
            let batches = [arrays::batch(random, &schema, 5)];
            let mut body =
                if random.random() { ipc::stream(&batches) } else { ipc::file(&batches) };
            for _ in 0..random.random_range(1..4) {
                let at = random.random_range(0..body.len());
                body[at] = [0, 1, 0x7f, 0xff, random.random()][random.random_range(0..5)];
            }
            let _note = on_failure(format!("of {schema}"));
            let answer = client.put("t", &body);
            if answer.status != 400 {
                answer.assert(201);
                ipc::read(&client.get("t").assert(200).body);
                client.delete("t").assert(204);
            }
        });
    });
}
